"""The core's operations and cells in torch tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ampbridge.backend import Array, Cell, Ops, Shape, Tensor
from ampbridge_torch import private
from ampbridge_torch.rounding import TINY, quickly_rounded

HALF_TYPES = (torch.float16, torch.bfloat16)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: torch.Tensor) -> Array:
    dtype = torch.float32 if tensor.dtype in HALF_TYPES else tensor.dtype
    array: Array = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()
    return array


def state_like(tensor: torch.Tensor) -> torch.Tensor:
    """Uninitialised float32, laid out as `tensor` is.

    For an array of 4 MB or more NumPy asks Linux for huge pages, and torch does not. An update streams through
    them a few percent faster.
    """
    if tensor.device.type != "cpu" or tensor.numel() < 2**20 or not tensor.is_contiguous():
        return torch.empty_like(tensor, dtype=torch.float32)
    memory = np.empty(tensor.numel() + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # A vector must not straddle two cache lines.
    return torch.from_numpy(memory[start : start + tensor.numel()].reshape(tensor.shape))


def _constant(value: float | tuple[float, ...], dtype: str, device: torch.device) -> torch.Tensor:
    if isinstance(value, tuple):
        return torch.tensor(value, dtype=getattr(torch, dtype), device=device)
    return torch.full((), value, dtype=getattr(torch, dtype), device=device)


_shared_constant = functools.lru_cache(maxsize=256)(_constant)


class TorchOps(Ops):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        fresh = torch.compiler.is_compiling() or torch.is_inference_mode_enabled()
        key = value if isinstance(value, int | float) else tuple(value)
        return (_constant if fresh else _shared_constant)(key, dtype, self._device)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        return quickly_rounded(x, getattr(torch, dtype))

    def narrow(self, x: Tensor) -> Tensor:
        # The flush comes last, so that a compiler finds no pair of casts to cancel with the next widening.
        return x.to(torch.float32).masked_fill(x.abs() < TINY, 0)

    def zeros(self, shape: Shape) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._device)

    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        return torch.where(condition, yes, no)

    def both(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.logical_and(a, b)

    def either(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.logical_or(a, b)

    def negate(self, a: Tensor) -> Tensor:
        return torch.logical_not(a)

    def isfinite(self, x: Tensor) -> Tensor:
        return torch.isfinite(x)

    def abs(self, x: Tensor) -> Tensor:
        return torch.abs(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return torch.sqrt(x)

    def exp(self, x: Tensor) -> Tensor:
        return torch.exp(x)

    def log(self, x: Tensor) -> Tensor:
        return torch.log(x)

    def cos(self, x: Tensor) -> Tensor:
        return torch.cos(x)

    def sum(self, x: Tensor) -> Tensor:
        return torch.sum(x)

    def max(self, x: Tensor) -> Tensor:
        return torch.max(x) if x.numel() else x.new_zeros(())

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) > 1 and not torch.compiler.is_compiling():
            return private.flatten_all(list(tensors))
        return torch.cat([t.reshape(-1) for t in tensors])

    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = vector.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class TensorCell(Cell):
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    @property
    def tensor(self) -> torch.Tensor:
        return self._tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return type_name(self.tensor.dtype)

    def read(self) -> Tensor:
        tensor = self.tensor
        return tensor.detach() if tensor.requires_grad else tensor

    def write(self, value: Tensor) -> None:
        self.read().copy_(value)

    def numpy(self) -> Array:
        return to_numpy(self.tensor)

    def load(self, value: Array) -> None:
        self.read().copy_(torch.from_numpy(value.copy()))


class StateCell(TensorCell):
    """A tensor of the run's own. An update reads hundreds, so `read` does nothing else."""

    def read(self) -> Tensor:
        return self._tensor


class ParameterCell(TensorCell):
    """A parameter, of the type that it has once the run is installed."""

    def __init__(self, parameter: torch.nn.Parameter, dtype: torch.dtype) -> None:
        super().__init__(parameter)
        self._shape, self._dtype = tuple(parameter.shape), type_name(dtype)

    def read(self) -> Tensor:
        return self._tensor.detach()

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> str:
        return self._dtype


class BufferCell(TensorCell):
    """A buffer, looked up on each use because a forward pass may bind a new tensor to its name."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self._module, self._name = module, name
        tensor = self.tensor
        self._floating_type = (
            tensor.dtype if tensor is not None and tensor.is_floating_point() else torch.float32
        )

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self._module, self._name)

    def keep_type(self) -> None:
        """A tensor bound inside a region has the region's type; a floating buffer keeps its own."""
        tensor = self.tensor
        if tensor is not None and tensor.is_floating_point() and tensor.dtype != self._floating_type:
            setattr(self._module, self._name, tensor.to(self._floating_type))


def _after_check(name: str) -> Callable[..., Any]:
    def read(self: "Watched", *args: Any, **kwargs: Any) -> Any:
        self.on_read()
        return getattr(self.as_subclass(torch.Tensor), name)(*args, **kwargs)

    return read


class Watched(torch.Tensor):
    """A report's field: an ordinary tensor, except that reading its value raises the run's alarms."""

    __torch_function__ = private.plain_results()
    on_read: Callable[[], None]

    __array__ = _after_check("__array__")
    __bool__ = _after_check("__bool__")
    __deepcopy__ = _after_check("__deepcopy__")
    __float__ = _after_check("__float__")
    __format__ = _after_check("__format__")
    __int__ = _after_check("__int__")
    __reduce_ex__ = _after_check("__reduce_ex__")
    __repr__ = _after_check("__repr__")
    item = _after_check("item")
    numpy = _after_check("numpy")
    tolist = _after_check("tolist")


def watched(tensor: torch.Tensor, on_read: Callable[[], None]) -> torch.Tensor:
    field = tensor.as_subclass(Watched)
    field.on_read = on_read
    return field
