"""A product of half operands, whose weight's gradient can be summed over the devices in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ampbridge.backend import Tensor
from ampbridge_jax.autocast.operations import PRODUCTS, Operation
from ampbridge_jax.autocast.rounding import round_to
from ampbridge_jax.autocast.values import FLOAT32, cast
from ampbridge_jax.devices import is_cpu
from ampbridge_jax.private import equations


def half_product(
    operation: Operation, operands: Sequence[Tensor], half: Any, keeps_sum: bool, is_wide: Sequence[bool]
) -> Tensor:
    """The result stays float32 if it `keeps_sum`. `is_wide` marks the operands whose gradient's sum does."""
    result_type, types, rest = FLOAT32 if keeps_sum else half, [x.dtype for x in operands], operands[2:]

    def plain(a: Tensor, b: Tensor) -> Tensor:
        both = [_kept(cast(a, half)), _kept(cast(b, half))]
        both = [*(map(_for_float32_sum, both) if keeps_sum else both), *rest]
        return _kept(operation.bind(both, preferred_element_type=result_type, precision=None)[0])

    if rest or not any(is_wide):
        return plain(*operands[:2])

    def forward(a: Tensor, b: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        halves = cast(a, half), cast(b, half)
        return plain(*halves), halves

    def backward(halves: tuple[Tensor, Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
        def to(place: int, gradient: Tensor, other: Tensor) -> Tensor:
            linear = (lambda x: plain(x, other)) if place == 0 else (lambda x: plain(other, x))
            return jax.linear_transpose(linear, halves[place])(gradient)[0]

        found = []
        for place in (0, 1):
            if is_wide[place]:
                wide = _with_float32_sum(
                    lambda *both, place=place: to(place, *both), gradient, halves[1 - place]
                )
                found.append(round_to(wide, half.name))
            else:
                found.append(to(place, gradient, halves[1 - place]))
        return tuple(map(cast, found, types))

    product = jax.custom_vjp(plain)
    product.defvjp(forward, backward)
    return product(*operands)


def _kept(x: Tensor) -> Tensor:
    """On a CPU, XLA computes bfloat16 in float32. It keeps this rounding, and that of the gradient, and no other."""
    return jax.lax.reduce_precision(x, 8, 7) if x.dtype == jax.numpy.bfloat16 and is_cpu() else x


def _for_float32_sum(x: Tensor) -> Tensor:
    """For some shapes, XLA has no CPU kernel that takes bfloat16 and gives float32."""
    return cast(x, FLOAT32) if x.dtype == jax.numpy.bfloat16 and is_cpu() else x


def _with_float32_sum(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Run a transposed product with a float32 result. XLA reduces across devices in the type of that result."""
    jaxpr, names, constants = equations.opened(jax.make_jaxpr(function)(*operands))
    known = dict(zip([*names, *jaxpr.invars], [*constants, *operands], strict=True))
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        arrays = [
            variable.val if hasattr(variable, "val") else known[variable] for variable in equation.invars
        ]
        if name in PRODUCTS:
            params = {**params, "preferred_element_type": FLOAT32}
            arrays = [_for_float32_sum(_kept(x)) for x in arrays]
        if name not in ("convert_element_type", "reduce_precision"):
            arrays = equations.bind(equation.primitive, params, arrays)
        known.update(zip(equation.outvars, arrays, strict=True))
    return cast(known[jaxpr.outvars[0]], FLOAT32)
