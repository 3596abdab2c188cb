"""Replacing attributes for as long as any thread needs them, and then restoring the originals."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from ampbridge_tensorflow.private import Target

Patches: TypeAlias = Mapping[Target, Callable[[Any], Any]]
"""For each attribute, a function from the original (None if there is none) to its replacement."""

_ABSENT = object()
_lock = threading.RLock()
_users: dict[Target, int] = {}
_originals: dict[Target, Any] = {}


def _acquire(target: Target, replace: Callable[[Any], Any]) -> None:
    if target not in _users:
        owner, name = target
        own = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replace(getattr(owner, name, None)))
        _originals[target] = own
    _users[target] = _users.get(target, 0) + 1


def _release(target: Target) -> None:
    _users[target] -= 1
    if not _users[target]:
        del _users[target]
        original = _originals.pop(target)
        if original is _ABSENT:
            delattr(*target)
        else:
            setattr(*target, original)


@contextlib.contextmanager
def patched(patches: Patches) -> Iterator[None]:
    """Apply the patches inside the block. A patch that another block has applied is shared with it."""
    held = []
    try:
        with _lock:
            for target, replace in patches.items():
                _acquire(target, replace)
                held.append(target)
        yield
    finally:
        with _lock:
            for target in reversed(held):
                _release(target)
