"""Cells: the tensors that keep a run's state, parameters and buffers from step to step."""

import operator
from collections.abc import Iterable
from typing import cast

import numpy as np
import torch

from ampbridge.backend import Array, Cell, Shape, Tensor
from ampbridge_torch.autocast.rounding import HALF_TYPES


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: torch.Tensor) -> Array:
    dtype = torch.float32 if tensor.dtype in HALF_TYPES else tensor.dtype
    array: Array = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()
    return array


def state_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return an uninitialised float32 tensor that is laid out as `tensor` is.

    For an array of 4 MB or more NumPy asks Linux for huge pages, and torch does not. An update streams through
    them a few percent faster.
    """
    if tensor.device.type != "cpu" or tensor.numel() < 2**20 or not tensor.is_contiguous():
        return torch.empty_like(tensor, dtype=torch.float32)
    memory = np.empty(tensor.numel() + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # A vector must not straddle two cache lines.
    return torch.from_numpy(memory[start : start + tensor.numel()].reshape(tensor.shape))


def from_numpy(array: Array) -> torch.Tensor:
    """A CPU tensor to copy from. It shares the array's memory where torch can."""
    return torch.from_numpy(np.require(array, requirements=["C", "W", "A"]))


def in_place(cells: Iterable[Cell]) -> list[torch.Tensor]:
    """The cells' own tensors, on their own devices, for a kernel that runs without gradients."""
    if torch.compiler.is_compiling():
        return [cast(TensorCell, cell).tensor for cell in cells]
    return list(map(_own_tensor, cells))


_own_tensor = operator.attrgetter("tensor")


class TensorCell(Cell):
    """`home` is the run's device if the tensor may be on another. The core then reads a copy that is there."""

    def __init__(self, tensor: torch.Tensor, home: torch.device | None = None) -> None:
        self.tensor, self._home = tensor, home

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return type_name(self.tensor.dtype)

    def detached(self) -> torch.Tensor:
        tensor = self.tensor
        return tensor.detach() if tensor.requires_grad else tensor

    def read(self) -> Tensor:
        return self.detached() if self._home is None else self.detached().to(self._home)

    def write(self, value: Tensor) -> None:
        self.detached().copy_(value)

    def numpy(self) -> Array:
        return to_numpy(self.tensor)

    def load(self, value: Array) -> None:
        if value.ndim == 0 and not self.tensor.is_cpu:  # A copy from the host would wait for the device.
            self.detached().fill_(value.item())
        else:
            self.detached().copy_(from_numpy(value))

    def follow_layout(self, parameter: torch.Tensor) -> None:
        """Lay the state out as its parameter now is, which `model.to(memory_format=...)` may have changed."""
        if self.tensor.shape == parameter.shape and self.tensor.stride() != parameter.stride():
            self.tensor.data = torch.empty_like(parameter, dtype=self.tensor.dtype).copy_(self.tensor)


class ParameterCell(TensorCell):
    """A parameter, of the type that it has once the run is installed."""

    def __init__(self, parameter: torch.nn.Parameter, dtype: str, home: torch.device | None) -> None:
        super().__init__(parameter, home)
        self._dtype = dtype

    @property
    def dtype(self) -> str:
        return self._dtype
