"""Replacing attributes for as long as any thread needs them, and then restoring the originals.

A thread declares all that it needs, and the attributes are brought into line with that. So a call that was
interrupted at any line is mended by the next one.
"""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ampbridge.backend import shared_lock
from ampbridge_tensorflow.private import Target

Patches: TypeAlias = Mapping[Target, Callable[[Any], Any]]
"""For each attribute, a function from the original (None if there is none) to its replacement."""

_ABSENT = object()
_lock = shared_lock()
_needed: dict[int, Sequence[Patches]] = {}
"""The patches of each thread that has any."""
_originals: dict[Target, Any] = {}
"""For each attribute that may be patched, its owner's own value from before."""
_applied: set[Target] = set()
"""The attributes that surely are patched."""


def _restore(target: Target) -> None:
    _applied.discard(target)
    owner, name = target
    if _originals[target] is not _ABSENT:
        setattr(owner, name, _originals[target])
    elif name in vars(owner):
        delattr(owner, name)
    del _originals[target]


def _apply(target: Target, replace: Callable[[Any], Any]) -> None:
    owner, name = target
    _originals[target] = vars(owner).get(name, _ABSENT)
    replacement = replace(getattr(owner, name, None))
    is_static = isinstance(_originals[target], staticmethod)
    setattr(owner, name, staticmethod(replacement) if is_static else replacement)
    _applied.add(target)


def require(patches: Sequence[Patches]) -> None:
    """Make these the patches that this thread needs. One that another thread has applied is shared with it."""
    with _lock:
        _needed[threading.get_ident()] = patches
        if not patches:
            del _needed[threading.get_ident()]
        wanted: dict[Target, Callable[[Any], Any]] = {}
        for stack in _needed.values():
            for table in stack:
                wanted |= table
        for target in [t for t in _originals if t not in wanted or t not in _applied]:
            _restore(target)
        for target, replace in wanted.items():
            if target not in _applied:
                _apply(target, replace)


def release_lock() -> None:
    """Release the lock if an interrupt left this thread holding it, so that other threads can go on."""
    with contextlib.suppress(RuntimeError):
        while True:
            _lock.release()
