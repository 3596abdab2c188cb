"""The rounded copies of weights that an autocast block has made, like torch's autocast weight cache.

A weight has one copy, so that the gradients of all its uses are summed before they are rounded. A copy is
valid only for the tapes that recorded its creation, and only in the graph where it was created. So each tape
that starts inside the block gets its own copies. They are created in the graph where that tape started, and
the body of a loop captures them from there.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ampbridge_tensorflow.autocast import lineage
from ampbridge_tensorflow.private import functions, tapes
from ampbridge_tensorflow.state.cells import current_graph


class WeightCache:
    """One set of copies for the block itself, and one for each tape that is open inside it."""

    def __init__(self) -> None:
        self._frames: list[tuple[Any, Any, dict[object, tf.Tensor]]] = [(None, current_graph(), {})]
        """Each tape, with the graph where it started and its copies."""
        self._origins: weakref.WeakSet[lineage.Origin] = weakref.WeakSet()
        self.epoch = object()
        """It is another object after any change in what the tapes record."""

    def tapes_changed(self) -> None:
        """Note that a tape has started, stopped, or begun to watch a tensor."""
        self.epoch = object()

    def with_lineage(self, copy: tf.Tensor, master: tf.Tensor) -> tf.Tensor:
        """Return a variable's copy, as the start of a lineage that lasts until all copies are dropped."""
        self._origins.add(lineage.start(copy, master))
        return copy

    def get(self, variable: tf.Variable, make: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Return the variable's copy for the innermost tape. If there is none, `make` creates it."""
        (_, home, copies), graph = self._frames[-1], current_graph()
        if not tapes.is_recording() or not functions.is_within(graph, home):
            return make()
        key = variable.ref()
        if key in copies:
            tapes.note_access(variable)
        else:
            with contextlib.nullcontext() if home in (graph, None) else home.as_default():
                copies[key] = make()
        return copies[key]

    def tape_started(self, tape: tf.GradientTape) -> None:
        """Begin a new set of copies, which this tape will record."""
        self.tapes_changed()
        self._frames.append((tape, current_graph(), {}))

    def tape_stopped(self, tape: tf.GradientTape) -> None:
        """Forget the copies that were made for this tape."""
        self.tapes_changed()
        self._frames = [frame for frame in self._frames if frame[0] is not tape]

    def drop(self, variable: tf.Variable | None = None) -> None:
        """Forget the copies of one variable, or of all variables."""
        while variable is None and self._origins:
            self._origins.pop().expire()
        for _, _, copies in self._frames:
            if variable is None:
                copies.clear()
            else:
                copies.pop(variable.ref(), None)
