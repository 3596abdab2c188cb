"""Small routines that several plugins need."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.spec.ops import Array


def map_nested(convert: Callable[[Any], Any], value: Any, *, named: bool = False) -> Any:
    """Convert everything inside plain lists, tuples and dicts.

    Args:
        convert: Called on each leaf, tensor or not.
        value: The nested value.
        named: Whether to look inside named tuples and subclasses of dict too, such as a model's output.

    Returns:
        A value of the same structure.
    """
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([map_nested(convert, item, named=named) for item in value])
    if kind is dict:
        return {key: map_nested(convert, item, named=named) for key, item in value.items()}
    if named and isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*[map_nested(convert, item, named=named) for item in value])
    if named and isinstance(value, dict):
        items = {key: map_nested(convert, item, named=named) for key, item in value.items()}
        if hasattr(value, "__dataclass_fields__"):
            return kind(**items)
        value = copy.copy(value)
        value.update(items)
        return value
    return convert(value)


def nested_items(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Go through everything inside lists, tuples, mappings and dataclasses.

    Args:
        value: The nested value.
        path: What leads to it.

    Returns:
        Each leaf, after the subscripts that lead to it, such as `['pixels'][0]`.
    """
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from nested_items(item, f"{path}[{key!r}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from nested_items(getattr(value, field.name, None), f"{path}.{field.name}")
    else:
        yield path, value


def word_set(text: str) -> frozenset[str]:
    """Write a long list of operations as plain words.

    Args:
        text: The names, with white space between them.

    Returns:
        The names.
    """
    return frozenset(text.split())


def word_table(**kinds: str) -> dict[str, str]:
    """Write a table of operations and their kinds as plain words.

    Args:
        **kinds: For each kind, such as `conv`, the names of its operations with white space between them.

    Returns:
        The kind of each operation.
    """
    return {name: kind for kind, text in kinds.items() for name in text.split()}


def gather_text(text: str, all_gather: Callable[[Array], Sequence[Array]]) -> list[str]:
    """Implement `Replicas.share_text` without pickling.

    Args:
        text: This process's text.
        all_gather: Takes an int32 vector of the same length on every process, and returns all of them.

    Returns:
        Every process's text, in order.
    """
    data = text.encode(errors="backslashreplace")
    sizes = [int(size[0]) for size in all_gather(np.array([len(data)], np.int32))]
    parts = all_gather(np.frombuffer(data.ljust(4 * (max(sizes) // 4 + 1)), np.int32).copy())
    return [part.tobytes()[:size].decode() for part, size in zip(parts, sizes, strict=True)]
