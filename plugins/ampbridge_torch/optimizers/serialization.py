"""The state of a torch optimizer or scheduler as JSON and arrays, so that no checkpoint needs pickle."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ampbridge import CheckpointError
from ampbridge.backend import Array, map_nested
from ampbridge_torch.state.cells import from_numpy, to_numpy
from ampbridge_torch.state.shards import whole


@dataclass(frozen=True)
class _Stored:
    tensor: torch.Tensor
    on_host: bool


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


def decode(value: Any, arrays: Mapping[str, Array]) -> Any:
    """Undo `encode`, but leave each tensor in its array, so that checking a checkpoint copies nothing."""
    if isinstance(value, list):
        return [decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        name = value["tensor"]
        if name not in arrays or list(arrays[name].shape) != value["shape"]:
            raise CheckpointError(f"it lacks the optimizer state {name!r} of shape {tuple(value['shape'])}")
        return _Stored(from_numpy(arrays[name]), bool(value["on_host"]))
    if "tuple" in value:
        return tuple(decode(value["tuple"], arrays))
    table = dict(decode(value.get("counter", value.get("dict")), arrays))
    return collections.Counter(table) if "counter" in value else table


def placed(value: Any, device: torch.device, *, scalars_too: bool = False) -> Any:
    """Copy the tensors in what `decode` returned to `device`. A scalar that was on the host stays there."""

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, _Stored):
            return leaf
        stays = leaf.on_host and leaf.tensor.ndim == 0 and not scalars_too
        return leaf.tensor.to("cpu" if stays else device, copy=True)

    return map_nested(place, value)
