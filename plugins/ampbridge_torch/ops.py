"""The primitives that the core's step computes with, on torch tensors."""

import math
from collections.abc import Sequence

import torch

from ampbridge.backend import Ops, Shape, Tensor
from ampbridge_torch.autocast.rounding import TINY, round_to, rounded
from ampbridge_torch.placement import has_float64, is_capturing, on_host
from ampbridge_torch.private import foreach

_MOST_CONSTANTS = 1024


class TorchOps(Ops):
    """Where the device lacks float64, as Apple's does, float32 stands in for it."""

    where = staticmethod(torch.where)
    both = staticmethod(torch.logical_and)
    either = staticmethod(torch.logical_or)
    negate = staticmethod(torch.logical_not)
    abs = staticmethod(torch.abs)
    sqrt = staticmethod(torch.sqrt)
    exp = staticmethod(torch.exp)
    log = staticmethod(torch.log)
    cos = staticmethod(torch.cos)
    sum = staticmethod(torch.sum)
    tally = staticmethod(torch.add)
    at_least = staticmethod(torch.maximum)
    at_most = staticmethod(torch.minimum)

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.has_float64 = has_float64(device)
        self._constants: dict[tuple[float | tuple[float, ...], str], torch.Tensor] = {}
        """None is ever dropped, since a captured CUDA graph would go on reading its memory."""

    def _type(self, name: str) -> torch.dtype:
        return getattr(torch, name if self.has_float64 or name != "float64" else "float32")

    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        value = value if isinstance(value, int | float) else tuple(value)
        if torch.compiler.is_compiling():
            return self._make(value, self._type(dtype))
        tensor = self._constants.get((value, dtype))
        if tensor is None:
            tensor = self._make(value, self._type(dtype))
            is_lasting = not torch.is_inference_mode_enabled() and not is_capturing(self._device)
            if is_lasting and len(self._constants) < _MOST_CONSTANTS:
                self._constants[value, dtype] = tensor
        return tensor

    def _make(self, value: float | tuple[float, ...], dtype: torch.dtype) -> torch.Tensor:
        if not isinstance(value, tuple):
            return torch.full((), value, dtype=dtype, device=self._device)
        if not value or on_host(self._device) or torch.compiler.is_compiling():
            return torch.tensor(value, dtype=dtype, device=self._device)
        # A copy from the host would wait for the device. The core's vectors hold few distinct values.
        scalars = {number: self._make(number, dtype) for number in set(value)}
        return torch.stack([scalars[number] for number in value])

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(self._type(dtype))

    def isfinite(self, x: Tensor) -> Tensor:
        """`torch.isfinite` launches four kernels."""
        return x.abs() < math.inf

    def one_minus_exp(self, x: Tensor) -> Tensor:
        return super().one_minus_exp(x) if self.has_float64 else -torch.expm1(x)

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        """Only a compiler needs the custom operator, whose overhead an eager call can do without."""
        return (rounded if torch.compiler.is_compiling() else round_to)(x, getattr(torch, dtype), False)

    def narrow(self, x: Tensor) -> Tensor:
        # The flush comes last, so that a compiler finds no pair of casts to cancel with the next widening.
        return x.to(torch.float32).masked_fill(x.abs() < TINY, 0)

    def zeros(self, shape: Shape) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._device)

    def transpose(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.permute(axes)

    def max(self, x: Tensor) -> Tensor:
        return torch.max(x) if x.numel() else x.new_zeros(())

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) > 1 and not torch.compiler.is_compiling():
            return foreach.flatten_all(list(tensors))
        return torch.cat([t.reshape(-1) for t in tensors])

    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = vector.split([math.prod(shape) for shape in shapes])
        return [
            part if len(shape) == 1 else part.view(shape) for part, shape in zip(parts, shapes, strict=True)
        ]


class GatheringOps(TorchOps):
    """For weights on several devices. The core casts or packs a gradient first, which brings it to the run's."""

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(self._device, self._type(dtype))

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return super().pack([tensor.to(self._device) for tensor in tensors])
