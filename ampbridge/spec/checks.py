"""Checks of users' settings. Each error gives the setting, the value received and what is allowed."""

import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from ampbridge.spec.errors import SettingError

FLOAT32_TINY = 2.0**-126
FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127
INT32_MAX = 2**31 - 1

T = TypeVar("T")


def printable(name: object) -> str:
    """A name, a path or other text from outside, with every character that a terminal would not show escaped."""
    text = str(name)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shown(value: object) -> str:
    """The value's repr, cut to a length that suits a message."""
    try:
        text = printable(repr(value))
    except (ValueError, RecursionError):  # An int of thousands of digits, or deep nesting.
        return "a value too large to show"
    return text if len(text) <= 80 else text[:77] + "..."


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a wrong one; empty if none is near."""
    text = word[:200] if isinstance(word, str) else shown(word)
    nearest = difflib.get_close_matches(text, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    raise SettingError(
        f"{name} must be one of {', '.join(allowed)}; got {shown(value)}.{suggestion(value, allowed)}"
    )


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise SettingError(f"{name} must be True or False; got {shown(value)}.")


def number(
    name: str,
    value: object,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float = FLOAT32_MAX,
    below: float | None = None,
) -> float:
    """A real number that float32 can hold, within the given bounds."""
    if (
        isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) <= FLOAT32_MAX  # type: ignore[operator]
    ):
        real = float(value)
        low = (least is None or real >= least) and (above is None or real > above)
        if low and real <= most and (below is None or real < below):
            return real
    limits = {"at least": least, "above": above, "at most": most, "below": below}
    wanted = " and ".join(f"{k} {v:g}" for k, v in limits.items() if v not in (None, FLOAT32_MAX))
    raise SettingError(f"{name} must be a finite float32 number {wanted}; got {shown(value)}.")


def integer(name: str, value: object, *, least: int, below: int = INT32_MAX) -> int:
    if isinstance(value, float) and math.isfinite(value) and value.is_integer():
        value = int(value)
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if whole and least <= int(value) < below:  # type: ignore[call-overload]
        return int(value)  # type: ignore[call-overload,no-any-return]
    raise SettingError(f"{name} must be a whole number from {least} to {below - 1}; got {shown(value)}.")


def scale(name: str, value: object) -> float:
    """A loss scale: it never leaves float32's normal range."""
    return number(name, value, least=FLOAT32_TINY)


def words(name: str, value: object) -> tuple[str, ...]:
    """One string or several, as a tuple."""
    if isinstance(value, str):
        return (value,)
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(v, str) for v in value):
        return tuple(sorted(value) if isinstance(value, set | frozenset) else value)
    raise SettingError(f"{name} must be a string or a list of strings; got {shown(value)}.")


def known_keys(where: str, given: Iterable[object], known: Collection[str], noun: str = "setting") -> None:
    for key in given:
        if key not in known:
            hint = suggestion(key, known) or f" The {noun}s are {', '.join(known)}."
            raise SettingError(f"{where} has no {noun} {shown(key)}.{hint}")


def settle(frozen: object, **values: object) -> None:
    """Store checked values on a frozen dataclass while it is being made."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def called(where: str, function: Callable[..., T], settings: Mapping[str, Any], *args: Any) -> T:
    """Call a function with a user's settings, naming any that is unknown or missing."""
    signature = inspect.signature(function)
    known_keys(where, settings, signature.parameters)
    try:
        signature.bind(*args, **settings)
    except TypeError as error:
        raise SettingError(f"{where}: {error}.") from error
    return function(*args, **settings)
