"""Under `exact`, the operators whose kernels hold a setting in another precision than docs/spec.md gives it.

Each function takes the operator, followed by its arguments.
"""

import functools
import math
from typing import Any

from ampbridge.backend import Tensor, float32_setting
from ampbridge_paddle.autocast.arguments import Function
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private import shapes
from ampbridge_paddle.terms import Term

_NEARLY_A_SIXTH = 0.1666667
"""How Paddle writes the slope of `hardsigmoid`, which it defines as 1/6."""


def _rounding(position: int, original: Function, *args: Any) -> Any:
    return original(*args[:position], float32_setting(args[position]), *args[position + 1 :])


def _unless_float32(formula: Function) -> Function:
    """Use a `formula` of a term and the settings, unless the kernel's float32 holds those exactly."""

    def mended(original: Function, x: Tensor, *settings: float) -> Tensor:
        if all(math.isinf(value) or float32_setting(value) == value for value in settings):
            return original(x, *settings)
        return formula(Term(x), *settings).tensor

    return mended


def _exponential(x: Term, alpha: float, width: float = 1.0) -> Term:
    is_low = x <= 0
    low = x.like(0).unless(is_low, x)  # A large value would overflow, and make the gradient NaN.
    return x.unless(is_low, ((low / width).exp() - 1) * alpha)


def _clamped(x: Term, low: float, high: float) -> Term:
    return x.unless(x <= low, low).unless(x >= high, high)


def _hardsigmoid(x: Term, slope: float, offset: float) -> Term:
    return _clamped((x / 6 if slope == _NEARLY_A_SIXTH else x * slope) + offset, 0, 1)


def _softplus(
    original: Function, x: Tensor, beta: float = 1, threshold: float = 20, _name: Any = None
) -> Tensor:
    return _unless_float32(_softplus_formula)(original, x, beta, threshold)


def _softplus_formula(x: Term, beta: float, threshold: float) -> Term:
    is_curved = x * beta <= threshold
    curved = (x.like(0).unless(is_curved, x) * beta).exp() + 1
    return x.unless(is_curved, Term(p.log(curved.tensor)) / beta)


def _leaky(x: Tensor, slope: float) -> Tensor:
    """At 0 its gradient is the slope, as in the other frameworks."""
    return Term(x).unless(Term(x) <= 0, Term(x) * slope).tensor


def _layer_norm(
    original: Function, x: Tensor, weight: Any, bias: Any, epsilon: float, first_axis: int
) -> Tensor:
    """Apply the weight separately. If it needs no gradient, the CPU's kernel leaves it out of the input's too."""
    result = original(x, None, None, float32_setting(epsilon), first_axis)
    for operator, operand in ((p.multiply, weight), (p.add, bias)):
        if operand is not None:
            result = operator(result, shapes.reshape(operand, shapes.sizes_of(x)[first_axis:]))
    return result


def _rrelu(original: Function, x: Tensor, lower: float, upper: float, is_test: bool) -> Tensor:
    return _leaky(x, (lower + upper) / 2) if is_test else original(x, lower, upper, is_test)


def _huber_loss(original: Function, x: Tensor, label: Tensor, delta: float) -> Tensor:
    if float32_setting(delta) == delta:
        return original(x, label, delta)
    distance = abs(Term(x) - Term(label))
    return (distance * distance * 0.5).unless(distance >= delta, (distance - 0.5 * delta) * delta).tensor


def _label_smooth(original: Function, label: Tensor, prior: Tensor | None, epsilon: float) -> Tensor:
    kept, count = Term(label) * (1 - epsilon), Term(shapes.as_tensor(shapes.sizes_of(label)[-1], label))
    share = epsilon / count.cast("float64") if prior is None else Term(p.reshape(prior, [-1])) * epsilon
    return (kept + share).tensor


def root(total: Term, order: float) -> Term:
    """Return a root of a sum of powers. At 0, its gradient is 0."""
    is_zero = abs(total) <= 0
    return (total.unless(is_zero, 1) ** (1 / order)).unless(is_zero, 0)


def _p_norm(original: Function, x: Tensor, *settings: Any) -> Tensor:
    order, axis, _, keeps_axis, is_whole = settings
    if order in (0, 1, 2, math.inf, -math.inf) or not len(x.shape):
        return original(x, *settings)
    sizes, axis = shapes.sizes_of(x), axis % len(x.shape)
    total = p.reduce_sum((abs(Term(x)) ** order).tensor, None if is_whole else axis)
    left = [1 if is_whole or each == axis else size for each, size in enumerate(sizes)]
    left = left if keeps_axis else [] if is_whole else left[:axis] + left[axis + 1 :]
    return shapes.reshape(root(Term(total), order).tensor, left)


def _clip(original: Function, x: Tensor, low: Any, high: Any) -> Tensor:
    """A program holds the bounds in float32. One that was left out is the largest number of some dtype."""
    if p.is_eager(x) or p.is_tensor(low) or p.is_tensor(high):
        return original(x, low, high)
    if all(abs(bound) > 1e38 or float32_setting(bound) == bound for bound in (low, high)):
        return original(x, low, high)
    return Term(x).unless(Term(x) < low, low).unless(Term(x) > high, high).tensor


def _pow(original: Function, x: Tensor, exponent: Any) -> Tensor:
    if p.is_tensor(exponent) or isinstance(exponent, complex):
        return original(x, exponent)
    return _unless_float32(Term.__pow__)(original, x, exponent)


MENDED: dict[str, Function] = {
    **dict.fromkeys(("group_norm", "instance_norm"), functools.partial(_rounding, 3)),
    "layer_norm": _layer_norm,
    "leaky_relu": lambda original, x, slope: _leaky(x, float32_setting(slope)),
    "elu": functools.partial(_rounding, 1),
    "celu": lambda original, x, alpha: _exponential(Term(x), alpha, alpha).tensor,
    "selu": _unless_float32(lambda x, scale, alpha: _exponential(x, alpha) * scale),
    "hardsigmoid": _unless_float32(_hardsigmoid),
    "hardtanh": _unless_float32(_clamped),
    "hardshrink": _unless_float32(lambda x, limit: x.unless(abs(x) <= limit, 0)),
    "softshrink": _unless_float32(
        lambda x, limit: (x - limit).unless(x <= 0, x + limit).unless(abs(x) <= limit, 0)
    ),
    "softplus": _softplus,
    "thresholded_relu": _unless_float32(lambda x, limit, value: x.unless(x <= limit, value)),
    "rrelu": _rrelu,
    "huber_loss": _huber_loss,
    "label_smooth": _label_smooth,
    "p_norm": _p_norm,
    "clip": _clip,
    "pow": _pow,
}
