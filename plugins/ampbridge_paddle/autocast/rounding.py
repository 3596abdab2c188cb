"""Emulated half precision: values are rounded to a half dtype, and held in float32 or float64.

On a CPU, Paddle has casts to the half dtypes and few other kernels for them. The dtype that holds the rounded
values is called the compute dtype.
"""

from typing import Any

import paddle

from ampbridge.backend import Tensor
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.kernels.numpy_kernels import TINY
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
    changes = (dtype, p.dtype_of(x)) != ("float32", "float32")
    if paddle.in_dynamic_mode() and changes and numpy_kernels.is_large(x):
        return numpy_kernels.rounded(x, dtype, compute_dtype)
    if p.dtype_of(x) == "float64" and dtype != "float16":  # float16 has nothing that small.
        x = flush_to_float32(x, p.full((), TINY, "float64"))
    x = p.cast(x, "float32")
    return p.cast(x if dtype == "float32" else p.cast(p.to_half(x, dtype), "float32"), compute_dtype)


class _Rounded(paddle.autograd.PyLayer):
    """Differentiable rounding, which saves no tensor for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: str, compute_dtype: str, round_gradient: bool) -> Tensor:
        ctx.settings = dtype, p.dtype_of(x), round_gradient
        return round_value(x, dtype, compute_dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        dtype, source, round_gradient = ctx.settings
        return rounded(gradient, dtype, source) if round_gradient else p.cast(gradient, source)


def hookable(x: Tensor) -> Tensor:
    """Return a view of a result of `rounded`, because Paddle ignores a hook on a PyLayer's own output."""
    return p.view(x) if p.is_eager(x) and not x.stop_gradient else x


def rounded(x: Tensor, dtype: str, compute_dtype: str, round_gradient: bool = True) -> Tensor:
    """Round `x` to `dtype` differentiably. The gradient is rounded too, unless `round_gradient` is false."""
    if paddle.in_dynamic_mode():
        if x.stop_gradient or not paddle.is_grad_enabled():
            return round_value(x, dtype, compute_dtype)
        return _Rounded.apply(x, dtype, compute_dtype, round_gradient)
    if not round_gradient:
        x = p.cast(x, compute_dtype)
        # A number and its rounding are so close that their difference is exact.
        error = p.subtract(round_value(x, dtype, compute_dtype), x)
        return p.add(x, p.detach(p.where(p.isfinite(x), error, p.full((), 0, compute_dtype))))
    if p.dtype_of(x) == "float64" and dtype != "float16":
        # Subtracted, not masked as in `flush_to_float32`: a value of 0 has a gradient too.
        normal = p.greater_equal(p.absolute(x), p.full((), TINY, "float64"))
        x = p.subtract(x, p.detach(p.where(normal, p.full((), 0, "float64"), x)))
    value = round_value(p.cast(x, "float32"), dtype)
    if dtype == "float16":
        value = p.affine(p.affine(value, _FLUSH_FACTOR), 1 / _FLUSH_FACTOR)
    return p.cast(value, compute_dtype)
