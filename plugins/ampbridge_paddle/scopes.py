"""Changes that last for a block, and that can be undone wherever an interrupt strikes.

A `finally` clause is not enough, because Ctrl-C can land just before it or inside it. So each thread lists how
to undo its changes before it makes them, and `save` returns a function that undoes whatever is still listed.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Scope] = []


_thread = _Thread()


class Scope:
    """A context manager that calls `begin` and `end`. `end` may run twice, or after only a part of `begin`."""

    def __init__(self, begin: Callable[[], object], end: Callable[[], object]) -> None:
        self._begin, self._end = begin, end

    def __enter__(self) -> None:
        _thread.open.append(self)
        try:
            self._begin()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        # An abandoned generator leaves its block when it is collected, which may be in a later step.
        if self in _thread.open:
            _unwind(_thread.open.index(self))


def _unwind(depth: int) -> None:
    scopes = _thread.open
    while len(scopes) > depth:
        scopes[-1]._end()
        scopes.pop()


def save() -> Callable[[], None]:
    """Return a function that ends every scope which this thread has opened since."""
    return functools.partial(_unwind, len(_thread.open))


def overriding(owner: Any, **values: Any) -> Scope:
    """Set attributes on one object for the length of the block."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}

    def put_back() -> None:
        for name in values.keys() - before.keys():
            attributes.pop(name, None)
        attributes.update(before)

    return Scope(lambda: attributes.update(values), put_back)
