"""Cells: the tensors that keep a run's state, parameters and buffers from step to step."""

import numpy as np
import torch

from ampbridge.backend import Array, Cell, Shape, Tensor
from ampbridge_torch.autocast.arguments import is_floating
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


class TensorCell(Cell):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return type_name(self.tensor.dtype)

    def read(self) -> Tensor:
        """An update reads hundreds of cells, so this does nothing else."""
        return self.tensor

    def write(self, value: Tensor) -> None:
        self.read().copy_(value)

    def numpy(self) -> Array:
        return to_numpy(self.tensor)

    def load(self, value: Array) -> None:
        self.read().copy_(torch.from_numpy(value.copy()))


class ParameterCell(TensorCell):
    """A parameter, of the type that it has once the run is installed."""

    def __init__(self, parameter: torch.nn.Parameter, dtype: str) -> None:
        super().__init__(parameter)
        self._dtype = dtype

    def read(self) -> Tensor:
        return self.tensor.detach()

    @property
    def dtype(self) -> str:
        return self._dtype


class BufferCell(TensorCell):
    """A buffer, looked up on each use because a forward pass may bind a new tensor to its name."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self._module, self._name = module, name
        self._floating_type = self.tensor.dtype if is_floating(self.tensor) else torch.float32

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self._module, self._name)

    def read(self) -> Tensor:
        return self.tensor.detach() if self.tensor.requires_grad else self.tensor

    def keep_type(self) -> None:
        """Restore the buffer's dtype, since a tensor that was bound to it inside autocast may have another."""
        if is_floating(self.tensor) and self.tensor.dtype != self._floating_type:
            setattr(self._module, self._name, self.tensor.to(self._floating_type))
