"""The core's operations and cells. The core's tensors are plain arrays here, as they need no gradients."""

import math
from collections.abc import Sequence

import numpy as np

import tinynet
from ampbridge.backend import Array, Cell, Ops, Shape, Tensor, round_array


class NumpyOps(Ops):
    where = staticmethod(np.where)
    both, either = staticmethod(np.logical_and), staticmethod(np.logical_or)
    negate, isfinite = staticmethod(np.logical_not), staticmethod(np.isfinite)
    abs, sqrt = staticmethod(np.abs), staticmethod(np.sqrt)
    exp, log, cos = staticmethod(np.exp), staticmethod(np.log), staticmethod(np.cos)
    sum, max = staticmethod(np.sum), staticmethod(np.max)

    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        return np.array(value, dtype)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return np.asarray(x, dtype)

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        return round_array(np.asarray(x), dtype)

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return np.concatenate([np.ravel(tensor) for tensor in tensors])

    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


class TinyCell(Cell):
    def __init__(self, tensor: tinynet.Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> Shape:
        return self.tensor.value.shape

    @property
    def dtype(self) -> str:
        return self.tensor.value.dtype.name

    def read(self) -> Tensor:
        return self.tensor.value

    def write(self, value: Tensor) -> None:
        self.tensor.value = np.array(value, self.tensor.value.dtype)

    def numpy(self) -> Array:
        return self.tensor.value.copy()

    def load(self, value: Array) -> None:
        self.write(value)
