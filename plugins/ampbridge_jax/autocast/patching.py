"""Replacing an attribute of a class or a module for as long as any thread needs it."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

_LOCK = threading.Lock()
_USERS = Counter[tuple[object, str]]()
_ORIGINALS: dict[tuple[object, str], Any] = {}


@contextlib.contextmanager
def patched(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """`wrap` takes the original. What it returns must do the same as that in a thread that is not in a block."""
    key = owner, name
    with _LOCK:
        if key not in _ORIGINALS:
            _ORIGINALS[key] = vars(owner)[name]
            setattr(owner, name, wrap(_ORIGINALS[key]))
        _USERS[key] += 1
    try:
        yield
    finally:
        with _LOCK:
            _USERS[key] -= 1
            if not _USERS[key]:
                del _USERS[key]
                setattr(owner, name, _ORIGINALS.pop(key))
