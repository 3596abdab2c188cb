"""The generator behind `paddle.amp.auto_cast`, and how to stand in for it."""

import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

import paddle

Guard = Callable[..., Generator[None, None, None]]
GUARD: Any = inspect.unwrap(paddle.amp.amp_guard)
"""A function that `auto_cast` decorates holds this very object, so no new name for it would reach there."""
own_guard: Guard = types.FunctionType(GUARD.__code__, GUARD.__globals__, argdefs=GUARD.__defaults__)
"""A copy of it, which stays as it is."""


def _forward(*args: Any, _stand_in: Guard, **kwargs: Any) -> Generator[None, None, None]:
    """It is a generator, as `GUARD` is. Python 3.13 warns of a function that gets another kind of code."""
    yield from _stand_in(*args, **kwargs)


def redirection(stand_in: Guard) -> dict[str, tuple[Any, Any]]:
    """Return the attributes that make `GUARD` call `stand_in`, in order, with their old and new values."""
    return {
        "__kwdefaults__": (None, {"_stand_in": stand_in}),
        "__code__": (own_guard.__code__, _forward.__code__),
    }


def settings(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return the arguments of one call by name, with the defaults."""
    call = inspect.signature(own_guard).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments
