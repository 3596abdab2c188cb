"""Half values in float32 or float64 carriers. A CPU has casts to the half types, and little else for them."""

from typing import Any

import paddle

from ampbridge.backend import Tensor
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.kernels.numpy_kernels import NUDGE, TINY
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private.operators import raw

# A program's backward pass can only multiply. Going down and up by this flushes NUDGE's range to 0.
_DIP = 2.0**90


def has_half_kernels(dtype: str) -> bool:
    if dtype == "float32":
        return True
    if paddle.get_device() == "cpu":
        return False
    return bool(
        (paddle.amp.is_float16_supported if dtype == "float16" else paddle.amp.is_bfloat16_supported)()
    )


def to_half(x: Tensor, dtype: str) -> Tensor:
    """float32 `x` in a real half type."""
    return p.cast(p.affine(x, 1.0, NUDGE) if dtype == "float16" else x, dtype)


def flushed(x: Tensor, tiny: Tensor) -> Tensor:
    """float64 `x` as float32, and 0 where its magnitude is below `tiny`."""
    normal = p.cast(p.greater_equal(p.absolute(x), tiny), "float32")
    return p.multiply(p.cast(x, "float32"), normal)


def round_value(x: Tensor, dtype: str, carrier: str = "float32") -> Tensor:
    """`x` rounded to `dtype` by way of float32, and held in `carrier`. From float64, subnormals flush first."""
    if (
        paddle.in_dynamic_mode()
        and (dtype, p.dtype_of(x)) != ("float32", "float32")
        and numpy_kernels.is_large(x)
    ):
        return numpy_kernels.rounded(x, dtype, carrier)
    if p.dtype_of(x) == "float64" and dtype != "float16":  # float16 has nothing that small
        x = flushed(x, p.full((), TINY, "float64"))
    x = p.cast(x, "float32")
    return p.cast(x if dtype == "float32" else p.cast(to_half(x, dtype), "float32"), carrier)


class _Rounded(paddle.autograd.PyLayer):
    """It saves nothing for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: str, carrier: str, gradient_too: bool) -> Tensor:
        ctx.settings = dtype, p.dtype_of(x), gradient_too
        return round_value(x, dtype, carrier)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        dtype, source, gradient_too = ctx.settings
        return rounded(gradient, dtype, source) if gradient_too else p.cast(gradient, source)


def hookable(x: Tensor) -> Tensor:
    """A result of `rounded` for the user. Paddle ignores a hook on a PyLayer's output, but not on its view."""
    return raw.reshape(x, x.shape) if p.is_eager(x) and not x.stop_gradient else x


def rounded(x: Tensor, dtype: str, carrier: str, gradient_too: bool = True) -> Tensor:
    """`x` rounded to `dtype` and held in `carrier`. Its gradient is rounded likewise, or passes as it is."""
    if paddle.in_dynamic_mode():
        if x.stop_gradient or not paddle.is_grad_enabled():
            return round_value(x, dtype, carrier)
        return _Rounded.apply(x, dtype, carrier, gradient_too)
    if not gradient_too:
        x = p.cast(x, carrier)
        # A number and its rounding are so close that their difference is exact.
        error = p.subtract(round_value(x, dtype, carrier), x)
        return p.add(x, p.detach(p.where(p.isfinite(x), error, p.full((), 0, carrier))))
    if p.dtype_of(x) == "float64" and dtype != "float16":
        # Subtracted, not masked as in `flushed`: a value of 0 has a gradient too.
        normal = p.greater_equal(p.absolute(x), p.full((), TINY, "float64"))
        x = p.subtract(x, p.detach(p.where(normal, p.full((), 0, "float64"), x)))
    value = round_value(p.cast(x, "float32"), dtype)
    if dtype == "float16":
        value = p.affine(p.affine(value, _DIP), 1 / _DIP)
    return p.cast(value, carrier)
