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
