"""Recognising an activation by what it does, since most are functions that no layer list shows."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ampbridge.backend import Array
from ampbridge.porting.profiles import Profile, least_gap, profile


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _leaky(slope: float) -> Callable[[Array], Array]:
    return lambda x: np.where(x > 0, x, slope * x)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu with the tanh approximation": lambda x: (
        x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    ),
    "gelu with the sigmoid approximation": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    **{f"leaky relu with the slope {slope}": _leaky(slope) for slope in (0.01, 0.02, 0.05, 0.1, 0.2, 0.3)},
    "softmax": lambda x: np.exp(_log_softmax(x)),
    "log softmax": _log_softmax,
    "the exact gelu (erf)": lambda x: x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)),
}
_TOLERANCE = 1e-7
"""A framework may hold a constant of the formula in float32."""


def recognised(x: Array, sides: Sequence[Sequence[Profile]]) -> list[tuple[str, Profile] | None]:
    """For each side, an activation that turns `x` into one of that side's tensors, with the profile of the result."""
    found: list[tuple[str, Profile] | None] = [None] * len(sides)
    with np.errstate(all="ignore"):
        plain = profile(x)
        for name, activation in _ACTIVATIONS.items():
            if not all(found) and (result := profile(activation(x))).gap(plain) > _TOLERANCE:
                for side, seen in enumerate(sides):
                    if found[side] is None and least_gap([result], seen) <= _TOLERANCE:
                        found[side] = name, result
    return found
