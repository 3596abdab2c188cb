"""The primitives that the core's step computes with, on torch tensors."""

import functools
import math
from collections.abc import Sequence

import torch

from ampbridge.backend import Ops, Shape, Tensor
from ampbridge_torch.autocast.rounding import TINY, round_to, rounded
from ampbridge_torch.private import foreach


def _constant(value: float | tuple[float, ...], dtype: str, device: torch.device) -> torch.Tensor:
    if isinstance(value, tuple):
        return torch.tensor(value, dtype=getattr(torch, dtype), device=device)
    return torch.full((), value, dtype=getattr(torch, dtype), device=device)


_shared_constant = functools.lru_cache(maxsize=256)(_constant)


class TorchOps(Ops):
    where = staticmethod(torch.where)
    both = staticmethod(torch.logical_and)
    either = staticmethod(torch.logical_or)
    negate = staticmethod(torch.logical_not)
    isfinite = staticmethod(torch.isfinite)
    abs = staticmethod(torch.abs)
    sqrt = staticmethod(torch.sqrt)
    exp = staticmethod(torch.exp)
    log = staticmethod(torch.log)
    cos = staticmethod(torch.cos)
    sum = staticmethod(torch.sum)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        fresh = torch.compiler.is_compiling() or torch.is_inference_mode_enabled()
        key = value if isinstance(value, int | float) else tuple(value)
        return (_constant if fresh else _shared_constant)(key, dtype, self._device)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        """Only a compiler needs the custom operator, whose overhead an eager call can do without."""
        return (rounded if torch.compiler.is_compiling() else round_to)(x, getattr(torch, dtype), False)

    def narrow(self, x: Tensor) -> Tensor:
        # The flush comes last, so that a compiler finds no pair of casts to cancel with the next widening.
        return x.to(torch.float32).masked_fill(x.abs() < TINY, 0)

    def zeros(self, shape: Shape) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._device)

    def max(self, x: Tensor) -> Tensor:
        return torch.max(x) if x.numel() else x.new_zeros(())

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) > 1 and not torch.compiler.is_compiling():
            return foreach.flatten_all(list(tensors))
        return torch.cat([t.reshape(-1) for t in tensors])

    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = vector.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
