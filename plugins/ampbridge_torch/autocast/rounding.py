"""Rounding as a custom operator. A compiler cannot look inside it, so it cannot optimize it away."""

from typing import Any

import torch

from ampbridge.backend import FORMATS

HALF_TYPES = tuple(getattr(torch, name) for name, row in FORMATS.items() if row.is_half)
NARROW_RANGES = {getattr(torch, name): row.largest for name, row in FORMATS.items() if row.has_narrow_range}
"""The largest value of each type that has fewer exponent bits than float32."""
TINY = FORMATS["float32"].smallest_normal
"""The smallest normal float32."""


def flushed(x: torch.Tensor) -> torch.Tensor:
    """float32 `x` with its subnormals set to zero, in one pass."""
    return torch.hardshrink(x, TINY * (1 - 2.0**-23))


def round_to(x: torch.Tensor, dtype: torch.dtype, gradient_too: bool) -> torch.Tensor:
    """`x` rounded to `dtype` by way of float32, in its own type. From float64, subnormals flush first."""
    single = x.to(torch.float32)
    if x.dtype == torch.float64 and dtype != torch.float16:  # float16 has nothing that small
        single = flushed(single)
    return single.to(dtype).to(x.dtype, copy=x.dtype == dtype)


rounded = torch.library.custom_op("ampbridge::rounded", round_to, mutates_args=())


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.dtype, ctx.gradient_too = inputs


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return rounded(gradient, ctx.dtype, True) if ctx.gradient_too else gradient, None, None


rounded.register_fake(lambda x, dtype, gradient_too: torch.empty_like(x))
rounded.register_autograd(_backward, setup_context=_remember)
