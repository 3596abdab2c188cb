"""A linear layer's product as a custom operator, whose derivatives are the two backward products.

It saves its operands as they are, and each product quantizes them afresh.
"""

from typing import Any

import torch
import torch.nn.functional as F

from ampbridge_torch import devices
from ampbridge_torch.fp8.quantizing import Operand, quantizer_on
from ampbridge_torch.private import autograd, dispatcher, scaled_mm


def _compute(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, recipe: str, is_gradient: bool
) -> torch.Tensor:
    """`F.linear` of two matrices that are half, or float64 under `exact`. `is_gradient` is said of `x`."""
    with autograd.without_function_modes(), dispatcher.without_autocast():
        device, dtype, exact = x.device, x.dtype, x.dtype == torch.float64
        if not x.numel() or not w.numel():
            return F.linear(x, w, bias)
        quantizer = quantizer_on(device, recipe)
        left, right = Operand(x, quantizer, is_gradient=is_gradient), Operand(w, quantizer, is_gradient=False)
        if not exact and scaled_mm.fits(w) and devices.has_fp8_kernels(device, recipe, dtype):
            scales = left.inverse_scales(), right.inverse_scales()
            result = scaled_mm.linear(left.stored(), right.stored(), *scales, dtype)
            return result if bias is None else result.add_(bias)
        # bfloat16 holds every FP8 value, times any power of two.
        is_half = dtype == torch.bfloat16 and devices.has_half_kernels(device, "bfloat16")
        if is_half and recipe == "tensorwise":
            codes = F.linear(left.codes().to(dtype), right.codes().to(dtype))
            result = codes.float().mul_(left.inverse_scales()).mul_(right.inverse_scales())
            return (result if bias is None else result.add_(bias)).to(dtype)
        wide = dtype if is_half or exact else torch.float32
        a, b = (operand.dequantized(exact=exact).to(wide) for operand in (left, right))
        return F.linear(a, b, None if bias is None else bias.to(wide)).to(dtype)


_operator = torch.library.custom_op("ampbridge::fp8_linear", _compute, mutates_args=())


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, w, _, ctx.recipe, _ = inputs
    wanted = ctx.needs_input_grad
    ctx.save_for_backward(x if wanted[1] else None, w if wanted[0] else None)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    (x, w), wanted = ctx.saved_tensors, ctx.needs_input_grad
    return (
        linear(gradient, w.t(), None, ctx.recipe, True) if wanted[0] else None,
        linear(gradient.t(), x.t(), None, ctx.recipe, True) if wanted[1] else None,
        gradient.sum(0, dtype=gradient.dtype) if wanted[2] else None,
        None,
        None,
    )


def _vmapped(info: Any, axes: Any, *operands: Any) -> tuple[torch.Tensor, int]:
    """Each sample has scales of its own."""

    def sample(index: int) -> list[Any]:
        return [x if axis is None else x.select(axis, index) for x, axis in zip(operands, axes, strict=False)]

    return torch.stack([_operator(*sample(index)) for index in range(info.batch_size)]), 0


_operator.register_fake(lambda x, w, *_: x.new_empty(x.shape[0], w.shape[0]))
_operator.register_autograd(_backward, setup_context=_remember)
_operator.register_vmap(_vmapped)


class _Transformable(torch.autograd.Function):
    """The operator as `torch.func` and forward mode need it. Dynamo cannot trace this form."""

    generate_vmap_rule = True
    backward = staticmethod(_backward)

    @staticmethod
    def forward(x: torch.Tensor, w: torch.Tensor, bias: Any, recipe: str, is_gradient: bool) -> torch.Tensor:
        return _operator(x, w, bias, recipe, is_gradient)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.recipe = inputs[3]
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def jvp(ctx: Any, of_x: torch.Tensor, of_w: torch.Tensor, of_bias: Any, *_: None) -> torch.Tensor:
        x, w = ctx.saved_tensors
        return linear(of_x, w, of_bias, ctx.recipe, False) + linear(x, of_w, None, ctx.recipe, False)


def linear(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, recipe: str, is_gradient: bool
) -> torch.Tensor:
    if not torch.compiler.is_compiling() and autograd.is_transforming():
        return _Transformable.apply(x, w, bias, recipe, is_gradient)
    return _operator(x, w, bias, recipe, is_gradient)
