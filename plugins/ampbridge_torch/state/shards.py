"""FSDP2's sharded tensors. The step sees a replica's shard as a plain tensor; the host sees the whole."""

import sys
from typing import Any

import torch

from ampbridge.backend import Array, Shape, Tensor
from ampbridge_torch.state.cells import TensorCell, to_numpy


def _api() -> Any:
    """Nothing is sharded unless the user has imported this, and the import takes a second."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: object) -> bool:
    api = _api()
    return api is not None and isinstance(tensor, api.DTensor)


def shard_of(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return the full tensor. If it is sharded, every replica must make this call."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def sharded_like(model: Tensor, value: Any) -> Any:
    """`value` split as `model` is, if that is sharded and has its shape. Every replica holds all of it."""
    if not is_sharded(model) or getattr(value, "shape", None) != model.shape:
        return value
    return _api().distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)


def as_gradient_of(parameter: Tensor, shard: Tensor) -> Tensor:
    """Wrap a local gradient as a DTensor that is sharded as the parameter is."""
    mesh, places = parameter.device_mesh, parameter.placements
    return _api().DTensor.from_local(shard, mesh, places, shape=parameter.shape, stride=parameter.stride())


class ShardCell(TensorCell):
    @property
    def shape(self) -> Shape:
        return tuple(self.read().shape)

    @property
    def full_shape(self) -> Shape:
        return tuple(self.tensor.shape)

    def read(self) -> Tensor:
        return shard_of(self.tensor)

    def numpy(self) -> Array:
        return to_numpy(whole(self.tensor))

    def load(self, value: Array) -> None:
        self.write(shard_of(sharded_like(self.tensor, torch.from_numpy(value.copy()).to(self.tensor.device))))
