"""The operators that `exact` arithmetic replaces. Each replacement takes the original's arguments."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from ampbridge.backend import Tensor
from ampbridge_paddle.autocast import exact_settings, exact_windows, operations
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private.operators import raw
from ampbridge_paddle.terms import Term


def relu(x: Tensor) -> Tensor:
    """It passes NaN on, as that of `native` does, and has no gradient at 0."""
    return Term(x).unless(Term(x) <= 0, 0).tensor


# Paddle's softmax, log-softmax and cross entropy clamp the shifted logits at -64.


def _shifted(x: Tensor, axis: int) -> Tensor:
    return p.subtract(x, p.detach(p.reduce_max(x, axis)))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    powers = p.exp(_shifted(x, axis))
    return p.divide(powers, p.reduce_sum(powers, axis))


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = _shifted(x, axis)
    return p.subtract(shifted, p.log(p.reduce_sum(p.exp(shifted), axis)))


def cross_entropy_with_softmax(
    x: Tensor, label: Tensor, soft: bool, use_softmax: bool, stable: bool, ignore_index: int, axis: int
) -> tuple[Tensor, Tensor]:
    axis %= len(x.shape)
    logs = log_softmax(x, axis) if use_softmax else p.log(x)
    if soft:
        return p.exp(logs), p.affine(p.reduce_sum(p.multiply(logs, label), axis), -1.0)
    label = p.cast(label, "int64")
    counts = p.not_equal(label, p.scalar_beside(x, ignore_index, "int64"))
    index = p.detach(p.multiply(label, p.cast(counts, "int64")))
    losses = p.affine(p.take_along(logs, index, axis), -1.0)
    return p.exp(logs), p.where(counts, losses, p.scalar_beside(x, 0, p.dtype_of(x)))


# Paddle passes Python numbers through float32.


def scale(x: Tensor, factor: Any, bias: float, bias_after_scale: bool) -> Tensor:
    factor = factor if p.is_tensor(factor) else p.scalar_beside(x, factor, "float64")
    shift = p.scalar_beside(x, bias, "float64")
    if bias_after_scale:
        return p.add(p.multiply(_copy(x), factor), shift)
    return p.multiply(p.add(x, shift), factor)


def _copy(x: Tensor) -> Tensor:
    return p.copy(x) if p.is_eager(x) and not x.stop_gradient else x


def saving_copies(function: Callable[..., Tensor], x: Tensor, number: Tensor) -> Tensor:
    """Run arithmetic whose number is now a tensor. It then saves its operand or result, which the model may write."""
    return _copy(function(_copy(x), number))


def number_operand(name: str, x: Tensor, value: Any) -> Any:
    """Return the Python operand of a tensor's operator as a float64 tensor, and anything else as it is."""
    if not isinstance(value, numbers.Real):
        return value
    is_power = name in operations.POWERS or name == "pow"
    if is_power and float(np.float32(float(value))) == value:
        return value
    if name in operations.ARITHMETIC or name in operations.COMPARISONS or name in operations.POWERS:
        return p.scalar_beside(x, float(value), "float64")
    return value


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "relu": relu,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "cross_entropy_with_softmax": cross_entropy_with_softmax,
    "scale": scale,
}
MENDED = exact_settings.MENDED | exact_windows.MENDED
"""Replacements that take the operator itself first, and may call it."""


def _in_place(compute: Callable[..., Tensor], x: Tensor, *settings: Any) -> Tensor:
    return p.overwrite(x, _copy(compute(_copy(x), *settings)))


IN_PLACE: dict[str, Callable[..., Any]] = {
    "relu_": functools.partial(_in_place, relu),
    **{
        f"{name}_": functools.partial(_in_place, functools.partial(MENDED[name], getattr(raw, name)))
        for name in ("leaky_relu", "elu", "hardtanh", "thresholded_relu")
    },
}
