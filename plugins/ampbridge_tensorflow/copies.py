"""A region's working copies: one for each weight, so that its gradients are summed before they are rounded.

A copy is only good for the tapes that saw it made, and in the graph that it was made in. So each tape that
starts inside the region gets copies of its own, and they are made in the graph where that tape started,
which a loop's body then captures.
"""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from ampbridge_tensorflow import private


def _current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


class _Frame:
    def __init__(self, tape: tf.GradientTape | None) -> None:
        self.tape, self.graph = tape, _current_graph()
        self.copies: dict[object, tf.Tensor] = {}


class Copies:
    def __init__(self) -> None:
        self._frames = [_Frame(None)]

    def get(self, variable: tf.Variable, make: Callable[[], tf.Tensor]) -> tf.Tensor:
        frame, graph = self._frames[-1], _current_graph()
        if not private.is_recording() or not private.is_within(graph, frame.graph):
            return make()
        key = variable.ref()
        if key in frame.copies:
            private.note_access(variable)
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
        """Forget one variable's copies, or all."""
        for frame in self._frames:
            if variable is None:
                frame.copies.clear()
            else:
                frame.copies.pop(variable.ref(), None)
