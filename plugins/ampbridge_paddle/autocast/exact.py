"""Operators that a region does not take as they are. Each has the arguments of the one that it replaces."""

import math
from collections.abc import Callable
from typing import Any

from ampbridge.backend import Tensor
from ampbridge_paddle.private import primitives as p


def relu(x: Tensor) -> Tensor:
    """Paddle's turns NaN into 0, which would hide an overflow in the forward pass."""
    return p.clip(x, 0.0, math.inf)


# Paddle's softmax, log-softmax and cross entropy clamp the shifted logits at -64.


def _shifted(x: Tensor, axis: int) -> Tensor:
    return p.subtract(x, p.detach(p.largest(x, axis)))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    powers = p.exp(_shifted(x, axis))
    return p.divide(powers, p.total(powers, axis))


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = _shifted(x, axis)
    return p.subtract(shifted, p.log(p.total(p.exp(shifted), axis)))


def cross_entropy_with_softmax(
    x: Tensor, label: Tensor, soft: bool, use_softmax: bool, stable: bool, ignore_index: int, axis: int
) -> tuple[Tensor, Tensor]:
    axis %= len(x.shape)
    logs = log_softmax(x, axis) if use_softmax else p.log(x)
    if soft:
        return p.exp(logs), p.affine(p.total(p.multiply(logs, label), axis), -1.0)
    label = p.cast(label, "int64")
    counts = p.not_equal(label, p.full((), ignore_index, "int64"))
    index = p.detach(p.multiply(label, p.cast(counts, "int64")))
    losses = p.affine(p.take_along(logs, index, axis), -1.0)
    return p.exp(logs), p.where(counts, losses, p.full((), 0, p.dtype_of(x)))


# A program holds Python numbers in float32.


def scale(x: Tensor, factor: Any, bias: float, bias_after_scale: bool) -> Tensor:
    factor = factor if p.is_tensor(factor) else p.full((), factor, "float64")
    shift = p.full((), bias, "float64")
    return p.add(p.multiply(x, factor), shift) if bias_after_scale else p.multiply(p.add(x, shift), factor)


EXACT: dict[str, Callable[..., Any]] = {
    "relu": relu,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "cross_entropy_with_softmax": cross_entropy_with_softmax,
    "scale": scale,
}
NATIVE: dict[str, Callable[..., Any]] = {"relu": relu}
