"""The operators that `native` arithmetic replaces. Each replacement takes the original's arguments."""

import math
from collections.abc import Callable
from typing import Any

from ampbridge.backend import Tensor
from ampbridge_paddle.private import primitives as p

# Paddle's relu turns NaN into 0, which would hide an overflow in the forward pass.


def relu(x: Tensor) -> Tensor:
    return p.clip(x, 0.0, math.inf)


def relu_(x: Tensor) -> Tensor:
    return p.clip_(x, 0.0, math.inf)


REPLACEMENTS: dict[str, Callable[..., Any]] = {"relu": relu}
IN_PLACE: dict[str, Callable[..., Any]] = {"relu_": relu_}

HIDE_OVERFLOW = ("softmax", "log_softmax", "cross_entropy_with_softmax")
"""Their CPU kernels clamp the shifted logits, which gives a row with inf or NaN a finite result."""


def showing_overflow(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run one of `HIDE_OVERFLOW`, and make its result NaN in each such row. A score of -inf is only a mask."""
    result, is_loss = function(*args, **kwargs), name == "cross_entropy_with_softmax"
    axis = kwargs.get("axis", args[-1] if len(args) > 1 else -1)
    if not len(args[0].shape):
        return result
    poison = p.detach(p.affine(p.reduce_sum(relu(p.detach(args[0])), axis % len(args[0].shape)), 0.0))
    return (result[0], p.add(result[1], poison)) if is_loss else p.add(result, poison)
