"""The state of gradient tapes, and recording on them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, forwardprop_util
from tensorflow.python.eager import record as recording
from tensorflow.python.ops import resource_variable_ops

from ampbridge_tensorflow.private import Function, until_undone

is_recording: Callable[[], bool] = recording.could_possibly_record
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


def unrecorded(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with every tape paused. If that is interrupted, `saved` lets them go on."""
    if pywrap_tfe.TFE_Py_TapeSetIsStopped():
        return function(*args, **kwargs)
    try:
        pywrap_tfe.TFE_Py_TapeSetStopOnThread()
        return function(*args, **kwargs)
    finally:
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()


def saved() -> Callable[[], None]:
    """Return a function that pauses this thread's tapes or lets them record, whichever they do now."""
    was_paused = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    stop, restart = pywrap_tfe.TFE_Py_TapeSetStopOnThread, pywrap_tfe.TFE_Py_TapeSetRestartOnThread
    return lambda: (stop if was_paused else restart)()


def record(results: list[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Function) -> None:
    """Tell the tapes that `results` come from `inputs`. They keep nothing but `backward`, which gives a list."""
    if not tf.executing_eagerly():
        backward = functools.partial(_in_gradient_scope, tf.get_current_name_scope(), backward)
    recording.record_operation("Ampbridge", results, list(inputs), backward)


def _in_gradient_scope(forward_scope: str, backward: Function, *gradients: Any) -> Any:
    """Name the operations as TensorFlow names its own gradients, by which a profile tells the two passes apart."""
    with tf.name_scope(f"gradient_tape/{forward_scope}".rstrip("/") + "/"):
        return backward(*gradients)


def gradients_of(
    name: str,
    attributes: Mapping[str, Any],
    inputs: list[tf.Tensor],
    results: list[tf.Tensor] | None,
    gradient: tf.Tensor,
    unneeded: tuple[int, ...] = (),
) -> list[Any]:
    """Call the gradient function that TensorFlow has for an operation, without running the operation."""
    listed = tuple(item for pair in attributes.items() for item in pair)
    found = backprop._gradient_function(name, listed, len(inputs), inputs, results, [gradient], unneeded, "")
    return list(found) if isinstance(found, list | tuple) else [found]


def is_differentiated(x: tf.Tensor) -> bool:
    """Whether a tape or forward mode follows `x`."""
    return bool(recording.should_record_backprop([x]) or (x.dtype.is_floating and has_tangent(x)))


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
        record([result], [x], lambda gradient: [backward(gradient)])
    return result


def has_tangent(x: tf.Tensor) -> bool:
    """Whether forward mode is differentiating `x`. It cannot follow a backward function that opens a tape."""
    return bool(forwardprop_util.pack_tangents([x]).tangents)


def has_gradients(tape: tf.GradientTape, *, repeatedly: bool) -> bool:
    """Whether the tape has recorded and is not used up. Only a persistent one gives gradients repeatedly."""
    return tape._tape is not None and (bool(tape._persistent) or not repeatedly)
