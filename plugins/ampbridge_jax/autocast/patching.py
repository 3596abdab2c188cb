"""Replacing an attribute of a class or a module for as long as any thread needs it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ampbridge.backend import shared_lock
from ampbridge_jax.undo import surely, undone_by

_LOCK = shared_lock()
_USERS: dict[tuple[object, str], set[object]] = {}
_ORIGINALS: dict[tuple[object, str], Any] = {}


@contextlib.contextmanager
def patched(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """`wrap` takes the original. What it returns must do the same as that in a thread that is not in a block."""
    key, user = (owner, name), object()

    def leave() -> None:
        with surely(_LOCK):
            users = _USERS.get(key, set()) - {user}
            if not users and key in _ORIGINALS:
                setattr(owner, name, _ORIGINALS[key])
                del _ORIGINALS[key]
            _USERS[key] = users
            if not users:
                del _USERS[key]

    with undone_by(leave):
        with surely(_LOCK):
            _USERS.setdefault(key, set()).add(user)
            if key not in _ORIGINALS:
                setattr(owner, name, wrap(_ORIGINALS.setdefault(key, vars(owner)[name])))
        yield
