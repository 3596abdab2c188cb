"""Quantizing a matrix whose rows are summed over, by the core's scales."""

import torch
import torch.nn.functional as F

from ampbridge.backend import Arithmetic, Quantizer
from ampbridge_torch.autocast.rounding import flushed
from ampbridge_torch.ops import TorchOps

BLOCK = 32
_EXPONENT_BITS = 0x7F800000
_SPACING = {"float8_e4m3fn": 2.0**-3, "float8_e5m2": 2.0**-2}
"""The distance from 1 to the next value."""


def _padded(x: torch.Tensor, axis: int, block: int) -> torch.Tensor:
    missing = -x.shape[axis] % block
    return F.pad(x, (0, missing) if axis else (0, 0, 0, missing)) if missing else x


def _in_blocks(x: torch.Tensor, axis: int, block: int) -> torch.Tensor:
    return x.unflatten(axis, (x.shape[axis] // block, block))


def _round_(x: torch.Tensor, dtype: str) -> torch.Tensor:
    """Round float32 values in place. On a CPU a cast to FP8 and back takes several times as long.

    Adding a large enough power of two pushes out the bits that the format lacks. What is not finite stays as it is.
    """
    info = torch.finfo(getattr(torch, dtype))
    power = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(info.smallest_normal, info.max)
    power.mul_(1.5 * 2**23 * _SPACING[dtype])
    return torch.copysign((x + power).sub_(power), x, out=x)


class TorchFp8Ops:
    """`ampbridge.backend.Fp8Ops` for torch."""

    def largest(self, x: torch.Tensor, axis: int | None, block: int | None) -> torch.Tensor:
        if axis is None or block is None:
            return x.amax() if axis is None else x.amax(axis, keepdim=True)
        return _in_blocks(_padded(x, axis, block), axis, block).amax(axis + 1)

    def spread(self, scales: torch.Tensor, like: torch.Tensor, axis: int, block: int) -> torch.Tensor:
        return scales.repeat_interleave(block, axis).narrow(axis, 0, like.shape[axis])

    def power_below(self, x: torch.Tensor) -> torch.Tensor:
        return (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)

    def round_fp8(self, x: torch.Tensor, dtype: str) -> torch.Tensor:
        return _round_(x.clone(), dtype)


class Operand:
    """A matrix that is not empty, times its scales. The product sums over its last axis.

    No finite value can exceed the format's largest by as much as rounds up, so nothing is clamped.
    """

    def __init__(self, x: torch.Tensor, quantizer: Quantizer, *, is_gradient: bool) -> None:
        self._length, self._format = x.shape[1], quantizer.format(is_gradient=is_gradient)
        self._axis = axis = int(not x.t().is_contiguous())
        x = (x if axis else x.t()).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        self._whole = self._scaled = _padded(x, axis, BLOCK) if quantizer.recipe == "mx" else x
        self._scales = quantizer.scales(self._whole, axis, is_gradient=is_gradient)
        if quantizer.recipe == "mx":
            self._scaled, self._scales = (
                _in_blocks(self._whole, axis, BLOCK),
                self._scales.unsqueeze(axis + 1),
            )
        self._scaled.mul_(self._scales)

    def _as_given(self) -> torch.Tensor:
        return (self._whole if self._axis else self._whole.t())[:, : self._length]

    def inverse_scales(self) -> torch.Tensor:
        """One number, or under `rowwise` a column with one for each row."""
        inverse = self._scales.reciprocal()
        return inverse.reshape(-1, 1) if inverse.ndim else inverse

    def codes(self) -> torch.Tensor:
        """The FP8 values in float32. Like `dequantized` and `stored`, it uses the operand up."""
        _round_(self._scaled, self._format)
        return self._as_given()

    def dequantized(self, *, exact: bool) -> torch.Tensor:
        _round_(self._scaled, self._format).div_(self._scales)
        return flushed(self._as_given()) if exact else self._as_given()

    def stored(self) -> torch.Tensor:
        """A contiguous FP8 tensor. An infinity becomes NaN, since the cast could saturate it."""
        self._whole.add_(self._whole - self._whole)
        return self._as_given().to(getattr(torch, self._format)).contiguous()


def quantizer_on(device: torch.device, recipe: str) -> Quantizer:
    """torch rounds a float32 product or quotient correctly, so this serves `exact` too."""
    return Quantizer(recipe, Arithmetic(TorchOps(device)), TorchFp8Ops())
