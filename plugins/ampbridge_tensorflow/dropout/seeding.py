"""Which masks this thread's dropout draws from, and how they follow a pass into other threads and recomputations."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from ampbridge.backend import Masks
from ampbridge_tensorflow.private import Function, functions, until_undone
from ampbridge_tensorflow.state.cells import current_graph


class Seeding(NamedTuple):
    """The masks of a forward pass, and what is known of the place that it has reached."""

    masks: Masks
    graph: tf.Graph | None
    """The graph that the pass is traced into, or None under eager execution."""
    in_attention: bool = False
    in_evaluated_rnn: bool = False
    unsupported: str | None = None
    """The construct around this place, if it cannot give its dropout the right masks."""

    def is_here(self) -> bool:
        """False in an input pipeline's graph, and in those that Keras and AutoGraph trace to learn a shape."""
        return functions.is_within(current_graph(), self.graph)


class _Thread(threading.local):
    seeding: Seeding | None = None


thread = _Thread()


@contextlib.contextmanager
def _using(seeding: Seeding | None) -> Iterator[None]:
    before = thread.seeding
    with until_undone(lambda: setattr(thread, "seeding", before)):
        thread.seeding = seeding
        yield


def dropping(masks: Masks) -> AbstractContextManager[None]:
    """Return the context of a forward pass that draws from these masks."""
    return _using(Seeding(masks, current_graph()))


def noting(**facts: Any) -> AbstractContextManager[None]:
    """Return a context in which these fields of this thread's `Seeding` hold, if it has one."""
    return _using(thread.seeding and thread.seeding._replace(**facts))


def unseeded(function: Function) -> Any:
    """Call a function whose dropout is left to the framework."""
    with _using(None):
        return function()


def replayer() -> Callable[[], AbstractContextManager[None]]:
    """Return what makes a context in which the masks from here on come again, also after the pass has ended."""
    seeding = thread.seeding
    if seeding is None or not seeding.is_here():
        return contextlib.nullcontext
    start = seeding.masks.position

    @contextlib.contextmanager
    def replaying() -> Iterator[None]:
        with _using(seeding._replace(graph=current_graph())), seeding.masks.replaying(start):
            yield

    return replaying


def in_replicas(run: Function, function: Function) -> Any:
    """Return `run(function)`, where each replica's thread goes on from the site that this one has reached."""
    seeding = thread.seeding
    if seeding is None:
        return run(function)
    copies: list[Masks] = []

    def inside(*args: Any, **kwargs: Any) -> Any:
        copies.append(copy.copy(seeding.masks))
        with _using(seeding._replace(masks=copies[-1], graph=current_graph())):
            return function(*args, **kwargs)

    functions.hide_from_autograph(inside)
    result = run(inside)
    seeding.masks.position = max((masks.position for masks in copies), key=lambda position: position.site)
    return result
