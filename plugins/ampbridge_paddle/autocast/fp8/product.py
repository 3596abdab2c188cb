"""A product of two matrices that are quantized, whose gradients are two more such products."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle

from ampbridge.backend import FORMATS, Tensor
from ampbridge_paddle.autocast.fp8.quantizing import quantized
from ampbridge_paddle.private import own_amp, product_gradients
from ampbridge_paddle.private import primitives as p


class Factor(NamedTuple):
    """One operand. `matrix` makes it, so that an eager backward pass keeps no reshaped or widened copy."""

    matrix: Callable[[], Tensor]
    summed: int
    """The axis that the product sums over."""
    is_gradient: bool = False


def _gradient_factors(factors: Sequence[Factor], place: int, gradient: Tensor) -> list[Factor]:
    """Return the factors whose product is the gradient of the one in this `place`."""
    other = factors[1 - place]
    pair = [Factor(lambda: gradient, 1 - place, True), other._replace(summed=1 - other.summed)]
    return pair if factors[place].summed else pair[::-1]


def _multiplied(factors: Sequence[Factor], matrices: Sequence[Tensor]) -> Tensor:
    return p.matmul(matrices[0], matrices[1], factors[0].summed == 0, factors[1].summed == 1)


def _quantized(factor: Factor, x: Tensor, recipe: str) -> Tensor:
    return p.cast(quantized(x, factor.summed, recipe, factor.is_gradient), p.dtype_of(x))


def product(factors: Sequence[Factor], recipe: str) -> Tensor:
    """Return the matrix with a row for each of the first factor's vectors, and a column for each of the second's."""
    with own_amp.switched(own_amp.OFF):
        return (_eager if paddle.in_dynamic_mode() else _in_program)(factors, recipe)


def _eager(factors: Sequence[Factor], recipe: str) -> Tensor:
    matrices = [factor.matrix() for factor in factors]
    places = [place for place, x in enumerate(matrices) if paddle.is_grad_enabled() and not x.stop_gradient]
    with paddle.no_grad():
        value = _multiplied(
            factors, [_quantized(*pair, recipe) for pair in zip(factors, matrices, strict=True)]
        )
    values = [value, *(p.full(value.shape, 0, p.dtype_of(value), value.place) for _ in places[1:])]
    terms = [
        _Term.apply(matrices[place], _Settings(factors, place, recipe, values.pop(0))) for place in places
    ]
    return functools.reduce(p.add, terms) if terms else value


class _Settings:
    """Paddle would search a tuple for tensors."""

    def __init__(self, factors: Sequence[Factor], place: int, recipe: str, value: Tensor) -> None:
        # A factor's own gradient does not need its value.
        self.factors = [f._replace(matrix=tuple) if own == place else f for own, f in enumerate(factors)]
        self.place, self.recipe, self.value = place, recipe, value


class _Term(paddle.autograd.PyLayer):
    """A given value that carries one factor's gradient. `paddle.grad` can fail on a PyLayer of two tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: _Settings) -> Tensor:
        ctx.settings, value, settings.value = settings, settings.value, None
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        settings: _Settings = ctx.settings
        return product(_gradient_factors(settings.factors, settings.place, gradient), settings.recipe)


def _with_gradient(value: Tensor, x: Tensor) -> Tensor:
    """Return `value`, which is `x` quantized, so that a gradient passes on to `x`. Their difference is exact."""
    if x.stop_gradient:
        return value
    finite = p.clip(x, -FORMATS["float32"].largest, FORMATS["float32"].largest)
    finite.stop_gradient = True
    return p.add(x, p.subtract(value, finite))


def _in_program(factors: Sequence[Factor], recipe: str) -> Tensor:
    matrices = [factor.matrix() for factor in factors]
    seen = [_with_gradient(_quantized(f, x, recipe), x) for f, x in zip(factors, matrices, strict=True)]
    result = _multiplied(factors, seen)

    def rule(step: product_gradients.Backward) -> list[Tensor | None]:
        # With one scale a tensor, an operand is the same in all its products.
        is_reused = recipe == "tensorwise" and step.is_last
        held = [step.fetch(x) for x in (seen if is_reused else matrices)]
        again = [f._replace(matrix=lambda x=x: x) for f, x in zip(factors, held, strict=True)]  # type: ignore[misc]
        gradient = _quantized(Factor(tuple, 0, True), step.gradient, recipe) if is_reused else step.gradient

        def gradient_of(place: int) -> Tensor:
            pair = _gradient_factors(again, place, gradient)
            if not step.is_last:
                return product(pair, recipe)
            return _multiplied(
                pair, [f.matrix() if is_reused else _quantized(f, f.matrix(), recipe) for f in pair]
            )

        with own_amp.switched(own_amp.OFF):
            return [gradient_of(place) if is_wanted else None for place, is_wanted in enumerate(step.wanted)]

    product_gradients.replace(result, rule)
    return result
