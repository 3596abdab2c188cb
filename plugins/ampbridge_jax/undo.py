"""Changes that last for a context, and are taken back even if an interrupt strikes the line that would do so."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pending: list[Callable[[], object]] = []


_THREAD = _Thread()


def _unwind(pending: list[Callable[[], object]], depth: int) -> None:
    while len(pending) > depth:
        pending[-1]()
        pending.pop()


class undone_by:
    """A context that ends with `undo`, which must be harmless before the change and when it is called twice."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        self._pending, self._depth = _THREAD.pending, len(_THREAD.pending)
        self._pending.append(self._undo)

    def __exit__(self, *_: object) -> None:
        # A context that a failure abandoned has been undone already, and ends only when it is collected.
        if self._pending[self._depth : self._depth + 1] == [self._undo]:
            _unwind(self._pending, self._depth)


def save_modes() -> Callable[[], None]:
    """Return a function that undoes whatever this thread has begun since, and not ended."""
    return functools.partial(_unwind, _THREAD.pending, len(_THREAD.pending))


@contextlib.contextmanager
def surely(manager: AbstractContextManager[Any]) -> Iterator[None]:
    """One of JAX's own contexts."""
    entered: list[object] = []
    with undone_by(lambda: entered and manager.__exit__(entered.clear(), None, None)):  # type: ignore[func-returns-value]
        entered.append(manager.__enter__())
        yield


class setting(undone_by):
    """A context in which attributes have these `values`."""

    def __init__(self, holder: object, **values: Any) -> None:
        self._attributes, self._values = vars(holder), values
        super().__init__(
            functools.partial(self._attributes.update, {name: getattr(holder, name) for name in values})
        )

    def __enter__(self) -> None:
        super().__enter__()
        self._attributes.update(self._values)
