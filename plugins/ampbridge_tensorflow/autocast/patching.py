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
_applied: dict[Target, tuple[Any, int]] = {}
"""For each patched attribute, its owner's own value from before, and the number of blocks that use the patch."""


def _acquire(target: Target, replace: Callable[[Any], Any]) -> None:
    owner, name = target
    original, users = _applied.get(target) or (vars(owner).get(name, _ABSENT), 0)
    if not users:
        setattr(owner, name, replace(getattr(owner, name, None)))
    _applied[target] = original, users + 1


def _release(target: Target) -> None:
    original, users = _applied.pop(target)
    if users > 1:
        _applied[target] = original, users - 1
    elif original is _ABSENT:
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
