"""Using a frozen half weight, such as the base under adapters, without keeping a copy of it.

An operation gets the weight in the wide dtype, and a tape would keep that copy until the backward pass.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast import lineage
from ampbridge_tensorflow.private import Function, tapes

_STORED = "_ampbridge_stored"


def widened(half: tf.Tensor, widen: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Return a frozen weight in the wide dtype, from where `stored` finds it again."""
    wide = widen(half)
    setattr(wide, _STORED, half)
    lineage.start(wide, half)
    return wide


def stored(tensor: tf.Tensor) -> tf.Tensor:
    """Return the half tensor that a frozen weight was widened from. Any other tensor is returned as it is."""
    return getattr(tensor, _STORED, tensor)


def unkept(run: Function, inputs: list[Any], half: tf.DType | None = None) -> Function:
    """Return a `run` for a product whose backward pass widens its large frozen operand again.

    That pass repeats the product, to differentiate it. A graph is left to plan its own memory.

    Args:
        run: Runs the product, given its inputs and attributes.
        inputs: The inputs before any rounding.
        half: The type that the operands are rounded to, if any. It must leave the weight as it is.
    """
    operands = tf.nest.flatten(inputs)
    if len(operands) != 2 or not tf.executing_eagerly() or stored(operands[1]) is operands[1]:
        return run
    weight = stored(operands[1])
    if half not in (None, weight.dtype) or weight.shape.num_elements() < devices.LARGE:
        return run
    if tapes.has_tangent(operands[0]):
        return run
    structure = tf.nest.map_structure(lambda _: None, inputs)

    def run_unkept(inputs: list[Any], attributes: dict[str, Any]) -> tf.Tensor:
        x, wide = tf.nest.flatten(inputs)

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            with tapes.new_tape() as tape:
                tape.watch(x)
                product = run(tf.nest.pack_sequence_as(structure, [x, tf.cast(weight, x.dtype)]), attributes)
            return tape.gradient(product, x, gradient)

        return tapes.with_gradient(
            lambda value: run(tf.nest.pack_sequence_as(structure, [value, wide]), attributes), backward, x
        )

    return run_unkept
