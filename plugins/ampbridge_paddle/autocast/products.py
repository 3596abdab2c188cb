"""The emulated matrix product of dygraph under `native`, with its roundings, as one node of the backward pass.

It computes what rounding each operand and the result would. On small tensors that takes half the time. It
serves only `amp.step`, where every call of `paddle.grad` is seen: `private.partial_gradients` says why.
"""

import math
from typing import Any, NamedTuple

import paddle

from ampbridge.backend import Tensor
from ampbridge_paddle.autocast import kept
from ampbridge_paddle.autocast.rounding import hookable, round_quickly, rounded
from ampbridge_paddle.private import partial_gradients
from ampbridge_paddle.private import primitives as p


class Product(NamedTuple):
    """The arguments of `x @ y + bias`."""

    x: Tensor
    y: Tensor
    bias: Tensor | None = None
    transpose_x: bool = False
    transpose_y: bool = False

    def is_simple(self) -> bool:
        """Return whether all is float32, and nothing is broadcast but one matrix and its bias."""
        x, y, bias = self.x, self.y, self.bias
        if not (p.is_eager(x) and p.is_eager(y)) or self.transpose_x:
            return False
        left, right = x.shape, y.shape
        fits = len(left) >= 2 and (len(right) == 2 or (len(left) == len(right) and left[:-2] == right[:-2]))
        if bias is not None and not (fits and bias.shape == right[1:] and p.dtype_of(bias) == "float32"):
            return False
        return fits and 0 not in left and 0 not in right and p.dtype_of(x) == p.dtype_of(y) == "float32"

    def in_half(self, dtype: str, keeper: kept.Keeper) -> Tensor:
        operands = [self.x, self.y] if self.bias is None else [self.x, self.y, self.bias]
        if paddle.is_grad_enabled() and not all(operand.stop_gradient for operand in operands):
            return hookable(_Rounded.apply(*operands, settings=_Settings(self, dtype, keeper)))
        return _value(self, round_quickly(self.x, dtype), round_quickly(self.y, dtype), dtype)


class _Settings:
    """Paddle would search a tuple for tensors."""

    def __init__(self, product: Product, dtype: str, keeper: kept.Keeper) -> None:
        self.product, self.dtype, self.keeper = product, dtype, keeper


def _value(product: Product, x: Tensor, y: Tensor, dtype: str) -> Tensor:
    result = p.matmul(x, y, transpose_y=product.transpose_y)
    if product.bias is not None:
        p.add_(result, round_quickly(product.bias, dtype))
    return round_quickly(result, dtype)


class _Rounded(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, *operands: Tensor, settings: _Settings) -> Tensor:
        copies = [round_quickly(operand, settings.dtype) for operand in operands[:2]]
        ctx.settings, ctx.has_gradient = settings, [not operand.stop_gradient for operand in operands]
        ctx.factors = [
            settings.keeper.keep(operand) if math.prod(copy.shape) >= kept.MIN_SIZE else copy
            for operand, copy in zip(operands, copies, strict=False)
        ]
        return _value(settings.product, copies[0], copies[1], settings.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        product, dtype = ctx.settings.product, ctx.settings.dtype
        wanted = [
            has and partial_gradients.is_needed(t) for t, has in zip(product, ctx.has_gradient, strict=False)
        ]
        is_recorded = paddle.is_grad_enabled()  # It is for a derivative of the gradient.

        def rounding(tensor: Tensor) -> Tensor:
            return rounded(tensor, dtype, "float32") if is_recorded else round_quickly(tensor, dtype)

        def factor(index: int) -> Tensor:
            held = ctx.factors[index]
            value = round_quickly(held.value(), dtype) if isinstance(held, kept.Kept) else held
            if is_recorded and ctx.has_gradient[index]:
                operand = rounding(product[index])
                return p.add(operand, p.detach(p.subtract(value, operand)))  # It may have been written to.
            return value

        gradient, found = rounding(gradient), [None] * len(wanted)
        if wanted[0]:
            found[0] = rounding(p.matmul(gradient, factor(1), transpose_y=not product.transpose_y))
        is_shared = len(ctx.factors[1].shape) < len(gradient.shape)
        if is_shared:
            gradient = p.as_matrix(gradient)
        if wanted[1]:
            x = p.as_matrix(factor(0)) if is_shared else factor(0)
            found[1] = rounding(p.matmul(*((gradient, x) if product.transpose_y else (x, gradient)), True))
        if wanted[2:] == [True]:
            found[2] = rounding(p.column_sums(gradient))
        return tuple(found)
