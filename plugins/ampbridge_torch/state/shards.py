"""FSDP2's sharded tensors. The step sees a replica's shard as a plain tensor; the host sees the whole."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ampbridge.backend import Array, Shape, Tensor
from ampbridge_torch.state.cells import TensorCell, from_numpy, to_numpy


def _api() -> Any:
    """Nothing is sharded unless the user has imported this, and the import takes a second."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: object) -> bool:
    api = _api()
    return api is not None and isinstance(tensor, api.DTensor)


def shard_of(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def first_place(tensor: Tensor) -> int:
    """How many elements come before this replica's shard. If only the rows are split, that is its true place."""
    if not is_sharded(tensor) or not tensor.numel():
        return 0
    mesh, shape, place = tensor.device_mesh, list(tensor.shape), 0
    for index, (how, own) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
        if not how.is_replicate():
            shape[how.dim] = -(-shape[how.dim] // mesh.size(index))
            place += own * math.prod(shape)
    return place


def computing_device(parameters: Iterable[Tensor], home: torch.device) -> torch.device:
    """Where the passes run: at `home`, unless FSDP2 has offloaded the shards from their mesh's device."""
    kind = next((p.device_mesh.device_type for p in parameters if is_sharded(p)), home.type)
    return home if kind == home.type else torch.device(kind)


def whole(tensor: Tensor) -> Tensor:
    """Return the full tensor. If it is sharded, every replica must make this call."""
    if not is_sharded(tensor):
        return tensor
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # It may be offloaded to the CPU.


def sharded_like(model: Tensor, value: Any) -> Any:
    """`value` split as `model` is, if that is sharded and has its shape. Every replica holds all of it."""
    if not is_sharded(model) or getattr(value, "shape", None) != model.shape:
        return value
    mesh, api = model.device_mesh, _api()
    everywhere = api.DTensor.from_local(value, mesh, [api.Replicate()] * mesh.ndim, run_check=False)
    return everywhere.redistribute(mesh, model.placements).to(model.device)


def as_gradient_of(parameter: Tensor, shard: Tensor) -> Tensor:
    """Wrap a local gradient as a DTensor that is sharded as the parameter is."""
    mesh, places = parameter.device_mesh, parameter.placements
    gradient = _api().DTensor.from_local(
        shard, mesh, places, shape=parameter.shape, stride=parameter.stride()
    )
    return gradient.to(parameter.device)  # from_local moves an offloaded shard to the mesh's device.


class ShardCell(TensorCell):
    def __init__(self, sharded: torch.Tensor) -> None:
        self._sharded, self._home = sharded, None

    @property
    def tensor(self) -> torch.Tensor:
        return shard_of(self._sharded)

    @property
    def full_shape(self) -> Shape:
        return tuple(self._sharded.shape)

    def numpy(self) -> Array:
        return to_numpy(whole(self._sharded))

    def load(self, value: Array) -> None:
        self.write(shard_of(sharded_like(self._sharded, from_numpy(value).to(self._sharded.device))))
