"""The backward pass, from a gradient tape."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from ampbridge import AmpError
from ampbridge.backend import Tensor
from ampbridge_tensorflow.autocast.rounding import dense, with_shape
from ampbridge_tensorflow.compiling import in_v1_graph
from ampbridge_tensorflow.private import tapes
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import unwrap


@contextlib.contextmanager
def recording(variables: Sequence[Any]) -> Iterator[tf.GradientTape]:
    """Record on a tape that watches these variables, even those that TensorFlow does not consider trainable."""
    with tapes.new_tape() as tape:
        tape.watch([strategies.local(v) for v in map(unwrap, variables) if not v.trainable])
        yield tape


def check_tape(tape: Any, retain_graph: bool) -> None:
    """Refuse a tape that cannot give the gradients that `amp.backward` asks for."""
    if not isinstance(tape, tf.GradientTape):
        raise AmpError(
            "In TensorFlow amp.backward needs the tape that recorded the loss: compute the loss in "
            "`with tf.GradientTape() as tape, amp.autocast():`, then call amp.backward(loss, tape=tape)."
        )
    if in_v1_graph():
        raise AmpError(
            "A v1 graph would run the parts of a step in no order, or not at all. Use amp.step, or put "
            "autocast, backward and update in one tf.function."
        )
    if not tapes.has_gradients(tape, repeatedly=retain_graph):
        raise AmpError(
            "This tape gives gradients only once, and only after it has recorded. For several losses from "
            "one forward pass use tf.GradientTape(persistent=True)."
        )


def scaled_gradients(tape: Any, loss: Tensor, scale: Tensor, variables: Sequence[Any]) -> list[Tensor | None]:
    """Return the dense gradient of `loss * scale` for each variable, or None if it is unused."""
    # Seeding the backward pass with the scale is the same as multiplying the loss, and needs no open tape.
    seed = tf.fill(tf.shape(loss), tf.cast(scale, loss.dtype))
    found = tape.gradient(loss, [strategies.local(unwrap(v)) for v in variables], output_gradients=seed)
    return [
        None if gradient is None else with_shape(dense(gradient), v.shape)
        for v, gradient in zip(variables, found, strict=True)
    ]
