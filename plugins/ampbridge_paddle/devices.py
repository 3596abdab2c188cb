"""Which devices have half-precision kernels."""

import paddle


def on_cpu() -> bool:
    return bool(paddle.get_device() == "cpu")


def has_half_kernels(dtype: str) -> bool:
    """Return whether the current device computes products in `dtype`. A CPU does so only in float32."""
    if dtype == "float32":
        return True
    is_supported = paddle.amp.is_float16_supported if dtype == "float16" else paddle.amp.is_bfloat16_supported
    return not on_cpu() and bool(is_supported())
