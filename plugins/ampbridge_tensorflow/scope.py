"""Which region this thread is in. The patches are shared by all threads, and ask here before they act."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ampbridge_tensorflow import private
from ampbridge_tensorflow.patching import Patches, patched
from ampbridge_tensorflow.private import Function
from ampbridge_tensorflow.region import Region


class _Thread(threading.local):
    def __init__(self) -> None:
        self.region: Region | None = None
        self.open: list[tuple[Region, Patches]] = []
        """Suspended ones too, outermost first."""


thread = _Thread()


def call_in(region: Region | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in one of this thread's open regions, or in none."""
    before, thread.region = thread.region, region
    try:
        return function(*args, **kwargs)
    finally:
        thread.region = before


@contextlib.contextmanager
def opened(region: Region, patches: Patches) -> Iterator[None]:
    with patched(patches):
        before, thread.region = thread.region, region
        thread.open.append((region, patches))
        try:
            yield
        finally:
            thread.open.pop()
            thread.region = before


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    before, thread.region = thread.region, None
    try:
        yield
    finally:
        thread.region = before
        drop_copies()


def drop_copies(variable: Any = None) -> None:
    for region, _ in thread.open:
        region.copies.drop(variable)


def in_region(action: Function) -> Callable[[Function], Function]:
    """A patch that, in a region, suspends it and calls `action(region, original, *arguments)`."""

    def replace(original: Function) -> Function:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            region = thread.region
            if region is None:
                return original(*args, **kwargs)
            thread.region = None
            try:
                return action(region, original, *args, **kwargs)
            finally:
                thread.region = region

        private.hide_from_autograph(replacement)
        return replacement

    return replace
