"""Quantizing the operands of a linear layer's products to FP8. docs/spec.md states the recipes."""

from typing import Protocol

import ml_dtypes

from ampbridge.spec.arithmetic import Arithmetic
from ampbridge.spec.checks import FLOAT32_MAX
from ampbridge.spec.ops import Tensor

RECIPES = ("tensorwise", "rowwise", "mx")
BLOCK = 32
"""How many values share a scale under `mx`."""
_LEAST_AMAX = {"tensorwise": 1e-12, "rowwise": 1e-12, "mx": 2.0**-118}
"""A smaller amax counts as this one, so that every scale is a normal float32 number."""


class Fp8Ops(Protocol):
    """What the recipes need of a framework's float32 matrices, beside `Ops`."""

    def largest(self, x: Tensor, axis: int | None, block: int | None) -> Tensor:
        """Return the largest of `x`, which is not negative: of all of it, or along `axis`, which keeps the size 1.

        With a `block`, the axis keeps one element for each run of that many, of which the last may be short.
        """

    def spread(self, scales: Tensor, like: Tensor, axis: int, block: int) -> Tensor:
        """Return `scales`, one for each `block` along `axis`, repeated to the shape of `like`."""

    def power_below(self, x: Tensor) -> Tensor:
        """Return the largest power of two that is not above `x`, a normal positive number."""

    def round_fp8(self, x: Tensor, dtype: str) -> Tensor:
        """Return `x` rounded to nearest-even in `dtype`, as float32. It is within that format's range."""


class Quantizer:
    """One recipe, for float32 matrices.

    Args:
        recipe: One of `tensorwise`, `rowwise` and `mx`.
        f: The arithmetic.
        ops: The framework's further operations.
    """

    def __init__(self, recipe: str, f: Arithmetic, ops: Fp8Ops) -> None:
        self.recipe, self._f, self._ops = recipe, f, ops

    def format(self, *, is_gradient: bool = False) -> str:
        """Return the name of an operand's format. `is_gradient` is for the gradient of the layer's output."""
        return "float8_e5m2" if is_gradient and self.recipe == "tensorwise" else "float8_e4m3fn"

    def _limit(self, is_gradient: bool) -> float:
        return _LIMITS[self.format(is_gradient=is_gradient)]

    def scales(self, x: Tensor, axis: int, *, is_gradient: bool = False) -> Tensor:
        """Return what `x` is multiplied by, in the shape that `Fp8Ops.largest` gives.

        `axis` is the one that the product sums over, and `is_gradient` is as in `format`.
        """
        f, ops, recipe, limit = self._f, self._f.ops, self.recipe, self._limit(is_gradient)
        amax = self._ops.largest(
            ops.abs(x), None if recipe == "tensorwise" else axis, BLOCK if recipe == "mx" else None
        )
        amax = ops.where(amax <= f.number(FLOAT32_MAX), amax, f.number(FLOAT32_MAX))
        amax = ops.at_least(amax, f.number(_LEAST_AMAX[recipe]))
        if recipe == "mx":  # The largest power of two under which nothing saturates. No step here rounds.
            power = self._ops.power_below(amax)
            fits = amax <= power * f.number(limit / 256)
            return f.div(ops.where(fits, f.number(256), f.number(128)), power)
        scale = f.div(f.number(limit), amax)
        return scale if recipe == "tensorwise" else self._ops.power_below(scale)

    def emulated(self, x: Tensor, axis: int, *, is_gradient: bool = False) -> Tensor:
        """Return `x` quantized and scaled back, for a product that sums over `axis`. `is_gradient` is as in `format`.

        An element that is not finite stays so, since saturating it would hide an overflow from the step.
        """
        f, ops, limit = self._f, self._f.ops, self._limit(is_gradient)
        scale = self.scales(x, axis, is_gradient=is_gradient)
        scale = self._ops.spread(scale, x, axis, BLOCK) if self.recipe == "mx" else scale
        scaled = ops.at_most(ops.at_least(f.mul(x, scale), f.number(-limit)), f.number(limit))
        codes = self._ops.round_fp8(scaled, self.format(is_gradient=is_gradient))
        return ops.where(ops.isfinite(x), f.div(codes, scale), x)


_LIMITS = {
    name: float(ml_dtypes.finfo(getattr(ml_dtypes, name)).max) for name in ("float8_e4m3fn", "float8_e5m2")
}
