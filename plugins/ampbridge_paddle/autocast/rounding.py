"""Emulated half precision: values are rounded to a half dtype, and held in float32 or float64.

On a CPU, Paddle has casts to the half dtypes and few other kernels for them. The dtype that holds the rounded
values is called the compute dtype.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle

from ampbridge.backend import FORMATS, Tensor
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.kernels.numpy_kernels import TINY
from ampbridge_paddle.private import ir, operators, places
from ampbridge_paddle.private import primitives as p

# A program's backward pass cannot add `primitives.NUDGE`, since it only multiplies. Scaling the gradient down
# and up again by this factor flushes the range that the CPU's float16 cast gets wrong to 0.
_FLUSH_FACTOR = 2.0**90


def flush_to_float32(x: Tensor, tiny: Tensor) -> Tensor:
    """Cast float64 `x` to float32, with 0 wherever its magnitude is below `tiny`."""
    normal = p.cast(p.greater_equal(p.absolute(x), tiny), "float32")
    return p.multiply(p.cast(x, "float32"), normal)


def round_value(x: Tensor, dtype: str, compute_dtype: str = "float32") -> Tensor:
    """Round `x` to `dtype` by way of float32. From float64, subnormals are flushed to zero first."""
    source = p.dtype_of(x)
    changes = (dtype, source) != ("float32", "float32")
    if paddle.in_dynamic_mode() and changes and numpy_kernels.is_worth_rounding(x, source):
        return numpy_kernels.rounded(x, source, dtype, compute_dtype)
    if source == "float64" and dtype != "float16":  # float16 has nothing that small.
        x = flush_to_float32(x, p.scalar_beside(x, TINY, "float64"))
    x = p.cast(x, "float32")
    return p.cast(x if dtype == "float32" else p.cast(p.to_half(x, dtype), "float32"), compute_dtype)


def round_quickly(x: Tensor, dtype: str) -> Tensor:
    """Round an eager float32 tensor to a half dtype. It may give 0 in place of -0, and has no gradient."""
    if numpy_kernels.is_worth_rounding(x, "float32"):
        return numpy_kernels.rounded(x, "float32", dtype, "float32", signed_zeros=False)
    return p.round_trip(x, dtype)


def saturated(x: Tensor, dtype: str) -> Tensor:
    """Cast `x`. If it has no gradient it may be a mask, whose -1e9 then stays finite in a real float16."""
    if dtype == "float16" and x.stop_gradient and p.dtype_of(x) == "float32":
        x = p.clip(x, -FORMATS[dtype].largest, math.inf)
    return p.cast(x, dtype)


def _for_autocast(x: Tensor, dtype: str, compute_dtype: str) -> Tensor:
    is_native = p.dtype_of(x) == compute_dtype == "float32" != dtype
    return round_quickly(x, dtype) if is_native else round_value(x, dtype, compute_dtype)


class _Rounded(paddle.autograd.PyLayer):
    """Differentiable rounding, which saves no tensor for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: "_Settings") -> Tensor:
        ctx.settings = settings
        return _for_autocast(x, settings.dtype, settings.compute_dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        settings: _Settings = ctx.settings
        if settings.before_gradient is not None:
            settings.before_gradient()
        if settings.round_gradient:
            return rounded(gradient, settings.dtype, settings.source)
        return p.cast(gradient, settings.source)


@dataclass(slots=True)
class _Settings:
    source: str
    dtype: str
    compute_dtype: str
    round_gradient: bool
    before_gradient: Callable[[], None] | None


def hookable(x: Tensor) -> Tensor:
    """Return a view of a result of `rounded`, because Paddle ignores a hook on a PyLayer's own output."""
    return p.view(x) if p.is_eager(x) and not x.stop_gradient else x


def rounded(
    x: Tensor,
    dtype: str,
    compute_dtype: str,
    round_gradient: bool = True,
    before_gradient: Callable[[], None] | None = None,
) -> Tensor:
    """Round `x` to `dtype` differentiably. The gradient is rounded too, unless `round_gradient` is false.

    In dygraph, the backward pass calls `before_gradient` before it reaches the operator that made `x`.
    """
    if paddle.in_dynamic_mode():
        if x.stop_gradient or not paddle.is_grad_enabled():
            return _for_autocast(x, dtype, compute_dtype)
        return _Rounded.apply(
            x, _Settings(p.dtype_of(x), dtype, compute_dtype, round_gradient, before_gradient)
        )
    if not round_gradient:
        x = p.cast(x, compute_dtype)
        # A number and its rounding are so close that their difference is exact.
        error = p.subtract(round_value(x, dtype, compute_dtype), x)
        return p.add(x, p.detach(p.where(p.isfinite(x), error, p.scalar_beside(x, 0, compute_dtype))))
    if p.dtype_of(x) == "float64" and dtype != "float16":
        # Subtracted, not masked as in `flush_to_float32`: a value of 0 has a gradient too.
        normal = p.greater_equal(p.absolute(x), p.scalar_beside(x, TINY, "float64"))
        x = p.subtract(x, p.detach(p.where(normal, p.scalar_beside(x, 0, "float64"), x)))
    value = round_value(p.cast(x, "float32"), dtype)
    if dtype == "float16":
        value = p.affine(p.affine(value, _FLUSH_FACTOR), 1 / _FLUSH_FACTOR)
    return p.cast(value, compute_dtype)


def mend_gradients() -> None:
    """Call this after appending a backward pass. Where Paddle's cast truncates, it makes that pass round."""
    if operators.TRUNCATES_FLOAT16 and places.is_cpu(places.default()):
        with ir.optimizer_role():
            ir.before_float16_gradients(p.at_nearest_float16)
