"""Parses JSON within limits, so that no later code meets a value that it cannot convert, compare or print."""

import functools
import json
import math
import sys
from collections.abc import Callable
from typing import Any

DEEPEST_NESTING = 32
TOO_DEEP = f"is nested too deeply, beyond the limit of {DEEPEST_NESTING} levels"
TOO_LONG = "has a number that is too long"

_MOST_DIGITS = sys.float_info.max_10_exp

MakeObject = Callable[[list[tuple[str, Any]]], dict[str, Any]]


class BeyondLimit(ValueError):
    """A text is too deep, or has too long a number. The message is a predicate that lacks its subject."""


def parse_float(text: str) -> float:
    """Convert as `float` does, but raise `BeyondLimit` for so many digits that they would read as infinity."""
    value = float(text)
    if len(text) > _MOST_DIGITS and math.isinf(value):
        raise BeyondLimit(TOO_LONG)
    return value


def _parse_int(text: str) -> int:
    if len(text) > _MOST_DIGITS:
        raise BeyondLimit(TOO_LONG)
    return int(text)


@functools.cache
def _decoder(make_object: MakeObject | None) -> json.JSONDecoder:
    return json.JSONDecoder(parse_float=parse_float, parse_int=_parse_int, object_pairs_hook=make_object)


def parse_json(text: str, make_object: MakeObject | None = None) -> Any:
    """Parse one JSON value.

    Args:
        text: The JSON.
        make_object: Makes a dict of each object's keys and values, in place of `dict`.

    Returns:
        The value.

    Raises:
        BeyondLimit: It is nested too deeply, or has a number with more digits than a float can hold.
        ValueError: It is not JSON.
    """
    try:
        value = _decoder(make_object).decode(text)
    except RecursionError as error:
        raise BeyondLimit(TOO_DEEP) from error
    could_be_deep = isinstance(value, dict | list) and text.count("{") + text.count("[") > DEEPEST_NESTING
    level = [value] if could_be_deep else []
    for _ in range(DEEPEST_NESTING):
        inner = (v.values() if isinstance(v, dict) else v for v in level)
        level = [v for values in inner for v in values if type(v) in (dict, list)]
        if not level:
            return value
    raise BeyondLimit(TOO_DEEP)
