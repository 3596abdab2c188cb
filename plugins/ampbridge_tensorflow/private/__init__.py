"""Every use of TensorFlow's and Keras's private API, one module for each subject.

The tests in tests/plugins/tensorflow/private notice when any of it changes.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]
Target: TypeAlias = tuple[Any, str]
"""An attribute of a module or a class, as its owner and its name."""


@contextlib.contextmanager
def swapped(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Give an instance's attribute another value inside the block, without Keras tracking that value."""
    attributes = vars(instance)
    was_own, before = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        attributes[name] = before
        if not was_own:
            del attributes[name]
