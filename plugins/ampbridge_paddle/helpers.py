"""Plain Python that several of the plugin's modules need."""

import contextlib
from collections.abc import Iterator
from typing import Any


def listed(value: Any) -> list[Any]:
    """Return as a list what Paddle takes as one value, several or None."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


@contextlib.contextmanager
def overriding(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes on one object for the length of the block."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)
