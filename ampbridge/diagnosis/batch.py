"""Finding NaN and infinity in a batch."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ampbridge.backend import Backend, nested_items


class BadValue(NamedTuple):
    """The first element of one array that is not finite."""

    argument: str
    """Such as `argument 0 (x)` or `argument 'labels'`, followed by the keys that lead to the array."""
    position: tuple[int, ...]
    value: complex
    total: int
    """How many such elements the array has."""
    may_be_mask: bool
    """Whether all of them are -inf."""


def bad_values(
    backend: Backend, loss_fn: Callable[..., Any], batch: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Iterator[BadValue]:
    names = dict(enumerate(_parameter_names(loss_fn)))
    labels = [f"argument {i} ({names[i]})" if i in names else f"argument {i}" for i in range(len(batch))]
    arguments = [*zip(labels, batch, strict=True), *((f"argument {k!r}", v) for k, v in keywords.items())]
    for label, argument in arguments:
        for path, leaf in nested_items(argument):
            is_plain = isinstance(leaf, float | np.ndarray | np.generic)
            array = np.asarray(leaf) if is_plain else backend.values_of(leaf)
            if array is None or not (array.dtype.kind in "fc" or array.dtype.name == "bfloat16"):
                continue
            if (bad := ~np.isfinite(array)).any():
                position = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
                is_mask = bool((array[bad] == -np.inf).all())
                yield BadValue(label + path, position, array[position].item(), int(bad.sum()), is_mask)


def _parameter_names(loss_fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(getattr(loss_fn, "forward", loss_fn)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
