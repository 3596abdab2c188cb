"""Rounding as a custom operator. A compiler cannot look inside it, so it cannot optimize it away."""

from typing import Any

import torch

from ampbridge.backend import FORMATS
from ampbridge_torch.private.autograd import is_transforming

HALF_TYPES = tuple(getattr(torch, name) for name, row in FORMATS.items() if row.is_half)
LARGEST = {dtype: torch.finfo(dtype).max for dtype in (*HALF_TYPES, torch.float32)}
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


_operator = torch.library.custom_op("ampbridge::rounded", round_to, mutates_args=())


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.dtype, ctx.gradient_too = inputs


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return rounded(gradient, ctx.dtype, True) if ctx.gradient_too else gradient, None, None


_operator.register_fake(lambda x, dtype, gradient_too: torch.empty_like(x))
_operator.register_autograd(_backward, setup_context=_remember)
_operator.register_vmap(lambda info, dims, x, *settings: (_operator(x, *settings), dims[0]))


class _Transformable(torch.autograd.Function):
    """The operator as `torch.func` and forward mode need it. Dynamo cannot trace this form."""

    generate_vmap_rule = True
    setup_context, backward = staticmethod(_remember), staticmethod(_backward)

    @staticmethod
    def forward(x: torch.Tensor, dtype: torch.dtype, gradient_too: bool) -> torch.Tensor:
        return _operator(x, dtype, gradient_too)

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: None) -> torch.Tensor:
        """No loss scale protects a tangent from underflow, so it is not rounded."""
        return tangent.clone()


def rounded(x: torch.Tensor, dtype: torch.dtype, gradient_too: bool) -> torch.Tensor:
    """`round_to` with a derivative, which is rounded as well if `gradient_too`."""
    if not torch.compiler.is_compiling() and is_transforming():
        return _Transformable.apply(x, dtype, gradient_too)
    return _operator(x, dtype, gradient_too)
