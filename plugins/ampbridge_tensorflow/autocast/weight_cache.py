"""The rounded copies of weights that an autocast block has made, like torch's autocast weight cache.

A weight has one copy, so that the gradients of all its uses are summed before they are rounded. A copy is
valid only for the tapes that recorded its creation, and only in the graph where it was created. So each tape
that starts inside the block gets its own copies. They are created in the graph where that tape started, and
the body of a loop captures them from there.
"""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from ampbridge_tensorflow.private import functions, tapes
from ampbridge_tensorflow.state.cells import current_graph


class _Frame:
    def __init__(self, tape: tf.GradientTape | None) -> None:
        self.tape, self.graph = tape, current_graph()
        self.copies: dict[object, tf.Tensor] = {}


class WeightCache:
    """One set of copies for the block itself, and one for each tape that is open inside it."""

    def __init__(self) -> None:
        self._frames = [_Frame(None)]

    def get(self, variable: tf.Variable, make: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Return the variable's copy for the innermost tape. If there is none, `make` creates it."""
        frame, graph = self._frames[-1], current_graph()
        if not tapes.is_recording() or not functions.is_within(graph, frame.graph):
            return make()
        key = variable.ref()
        if key in frame.copies:
            tapes.note_access(variable)
        else:
            home = None if frame.graph is graph else frame.graph
            with contextlib.nullcontext() if home is None else home.as_default():
                frame.copies[key] = make()
        return frame.copies[key]

    def tape_started(self, tape: tf.GradientTape) -> None:
        self._frames.append(_Frame(tape))

    def tape_stopped(self, tape: tf.GradientTape) -> None:
        self._frames = [frame for frame in self._frames if frame.tape is not tape]

    def drop(self, variable: tf.Variable | None = None) -> None:
        """Forget the copies of one variable, or of all variables."""
        for frame in self._frames:
            if variable is None:
                frame.copies.clear()
            else:
                frame.copies.pop(variable.ref(), None)
