"""The state of gradient tapes, and recording on them."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.ops import resource_variable_ops

from ampbridge_tensorflow.private import Function, until_undone

is_recording: Callable[[], bool] = record.could_possibly_record
"""Whether any tape may record the next operation."""

note_access: Callable[[tf.Variable], None] = resource_variable_ops.variable_accessed
"""Tell the tapes and `tf.custom_gradient` that a variable is used, as reading it does."""


@contextlib.contextmanager
def not_recording() -> Iterator[None]:
    """Pause every tape, as `torch.no_grad` does."""
    was_paused = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    with until_undone(lambda: None if was_paused else pywrap_tfe.TFE_Py_TapeSetRestartOnThread()):
        pywrap_tfe.TFE_Py_TapeSetStopOnThread()
        yield


@contextlib.contextmanager
def new_tape() -> Iterator[tf.GradientTape]:
    """Record on a new tape inside the block."""
    tape = tf.GradientTape()
    with until_undone(lambda: tape.__exit__(None, None, None)):  # That does nothing if it is not recording.
        yield tape.__enter__()


def with_gradient(forward: Function, backward: Function, x: tf.Tensor) -> tf.Tensor:
    """Do what `tf.custom_gradient` does for a function of one tensor, at a fraction of its eager cost."""

    def both(value: tf.Tensor) -> tuple[tf.Tensor, Function]:
        with not_recording():
            return forward(value), backward

    if not tf.executing_eagerly():
        return tf.custom_gradient(both)(x)
    result, _ = both(x)
    if result is not x:
        record.record_operation("Round", [result], [x], lambda gradient: [backward(gradient)])
    return result


def has_tangent(x: tf.Tensor) -> bool:
    """Whether forward mode is differentiating `x`. It cannot follow a backward function that opens a tape."""
    return bool(forwardprop_util.pack_tangents([x]).tangents)


def has_gradients(tape: tf.GradientTape, *, repeatedly: bool) -> bool:
    """Whether the tape has recorded and is not used up. Only a persistent one gives gradients repeatedly."""
    return tape._tape is not None and (bool(tape._persistent) or not repeatedly)
