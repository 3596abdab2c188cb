"""Running an operation on half tensors as a GPU would: in float32, with the result rounded once."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import tensorflow as tf

from ampbridge.backend import map_nested
from ampbridge_tensorflow.autocast import halves, operations
from ampbridge_tensorflow.autocast.rounding import dense, map_floating, with_shape
from ampbridge_tensorflow.private import Function, tapes


class Rounded(NamedTuple):
    """An operation's result. If it is a product and a bias follows, the sum is rounded in its place."""

    output: Any
    unrounded: Callable[[], Any] | None = None
    """Gives the result before rounding, unless the device's own kernel computed it."""

    def rearranged(self, output: tf.Tensor, run: Function, inputs: list[Any], attributes: Any) -> Self:
        """Follow the result through an operation that only moves its values."""
        before, rest = self.unrounded, inputs[1:]
        return type(self)(output, before and (lambda: run([before(), *rest], attributes)))


def is_half(value: object, dtype: tf.DType) -> bool:
    """Whether it is a tensor of this half type."""
    return isinstance(value, tf.Tensor) and value.dtype is dtype


def emulate(
    name: str | None,
    inputs: list[Any],
    attributes: dict[str, Any],
    run: Function,
    half: tf.DType,
    unrounded: Callable[[], tf.Tensor] | None = None,
) -> Rounded:
    """Run an operation in float32, forward and backward, for a tape that keeps its half operands only.

    Args:
        name: The operation, or None if `run` is not TensorFlow's own kernel for one.
        inputs: Its inputs, of which those of the type `half` are widened.
        attributes: Its attributes.
        run: Runs it.
        half: The half type.
        unrounded: Gives the first input before it was rounded.
    """

    def forward() -> Rounded:
        wide = map_nested(lambda x: halves.widened(x) if is_half(x, half) else x, inputs[bool(unrounded) :])
        if unrounded is not None:
            wide = [with_shape(unrounded(), inputs[0].shape), *wide]
        result = run(wide, attributes)
        if isinstance(result, tf.Tensor) and result.dtype is tf.float32:
            return Rounded(halves.narrowed(result, half), lambda: result)
        return Rounded(map_floating(lambda x: halves.narrowed(x, half), result))

    operands = inputs[0] if name == "Einsum" else inputs
    if name is None or not tf.executing_eagerly() or not tapes.is_recording():
        return forward()  # A graph plans its own memory.
    if name not in operations.NEED_ONLY_INPUTS or not all(isinstance(x, tf.Tensor) for x in operands):
        return forward()
    unneeded = tuple(index for index, x in enumerate(operands) if not tapes.is_differentiated(x))
    # The gradient of a sum needs its terms' shapes at most.
    kept = [] if name == "BiasAdd" else list(operands)

    def backward(gradient: tf.Tensor) -> list[tf.Tensor | None]:
        wide = halves.widened(dense(gradient))
        given = kept if name in operations.ADDITIONS else [widen(x) for x in kept]
        found = tapes.gradients_of(name, attributes, given, None, wide, unneeded)
        return [
            None if g is None or i in unneeded else gradient if g is wide else halves.narrowed(g, half)
            for i, g in enumerate(found)
        ]

    def widen(x: tf.Tensor) -> tf.Tensor:
        return halves.widened(x) if x.dtype is half else x

    result: Rounded = tapes.unrecorded(forward)
    tapes.record([result.output], operands, backward)
    return result
