"""Every use of TensorFlow's and Keras's private API, one module for each subject.

The tests in tests/plugins/tensorflow/private notice when any of it changes.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]
Target: TypeAlias = tuple[Any, str]
"""An attribute of a module or a class, as its owner and its name."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.undos: list[Callable[[], None]] = []


_thread = _Thread()


def undo_point() -> Callable[[], None]:
    """Return a function that ends every `until_undone` block that this thread begins from now on."""
    undos, depth = _thread.undos, len(_thread.undos)

    def unwind() -> None:
        while len(undos) > depth:
            undos[-1]()
            undos.pop()

    return unwind


@contextlib.contextmanager
def until_undone(undo: Callable[[], None]) -> Iterator[None]:
    """Call `undo` when the block ends, or sooner from `undo_point` if an error has skipped its end.

    It must be safe to call twice, and before the change that it undoes.
    """
    undos = _thread.undos
    undos.append(undo)
    try:
        yield
    finally:
        if undo in undos:
            undo()
            undos.remove(undo)


@contextlib.contextmanager
def swapped(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Give an instance's attribute another value inside the block, without Keras tracking that value."""
    attributes = vars(instance)
    was_own, before = name in attributes, attributes.get(name)

    def undo() -> None:
        attributes[name] = before
        if not was_own:
            del attributes[name]

    with until_undone(undo):
        attributes[name] = value
        yield
