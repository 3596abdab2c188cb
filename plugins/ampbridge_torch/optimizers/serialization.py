"""The state of a torch optimizer or scheduler as JSON and arrays, so that no checkpoint needs pickle."""

import collections
from collections.abc import Mapping
from typing import Any

import torch

from ampbridge import CheckpointError
from ampbridge.backend import Array
from ampbridge_torch.state.cells import to_numpy
from ampbridge_torch.state.shards import whole


def encode(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    """Return a tree of state as JSON. Tensors go into `arrays`, and types that JSON lacks are tagged."""
    if isinstance(value, torch.Tensor):
        arrays[path] = to_numpy(whole(value).to_dense())
        return {"tensor": path, "shape": list(value.shape), "on_host": value.device.type == "cpu"}
    if isinstance(value, dict):
        items = [
            [encode(k, path, arrays), encode(v, f"{path}/{k}".lstrip("/"), arrays)] for k, v in value.items()
        ]
        return {"counter" if isinstance(value, collections.Counter) else "dict": items}
    if isinstance(value, list | tuple):
        items = [encode(item, f"{path}/{index}", arrays) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if getattr(value, "shape", None) == ():
        return value.item()
    raise CheckpointError(f"Cannot save {path}: a {type(value).__name__} could only be pickled.")


def decode(value: Any, arrays: Mapping[str, Array], device: torch.device) -> Any:
    if isinstance(value, list):
        return [decode(item, arrays, device) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        name = value["tensor"]
        if name not in arrays or list(arrays[name].shape) != value["shape"]:
            raise CheckpointError(f"it lacks the optimizer state {name!r} of shape {tuple(value['shape'])}")
        tensor = torch.from_numpy(arrays[name].copy())
        # Most optimizers keep their counters on the host, and their moments beside the weights.
        return tensor if value["on_host"] and tensor.ndim == 0 else tensor.to(device)
    if "tuple" in value:
        return tuple(decode(value["tuple"], arrays, device))
    table = dict(decode(value.get("counter", value.get("dict")), arrays, device))
    return collections.Counter(table) if "counter" in value else table
