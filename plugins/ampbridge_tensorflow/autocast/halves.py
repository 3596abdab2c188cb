"""Half tensors that the user's code sees as float32.

Code that was written for float32 takes its constants' type from `x.dtype`, and TensorFlow never promotes mixed
operands. So under `native` that code gets a float32 tensor which *stands for* a half one. An operation that can run
in half precision takes the half tensor from it. The float32 one is then left unused: a graph prunes it, and a tape
does not keep it.

To a tape, the half tensor that an operation takes is a function of the float32 one. So a gradient with respect to
what the user holds is complete.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ampbridge.backend import HALF_TYPES, Casting
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast import operations
from ampbridge_tensorflow.autocast.rounding import dense
from ampbridge_tensorflow.private import compilers, tapes
from ampbridge_tensorflow.state.cells import current_graph

_TWIN, _TAKEN, _LINKS, _GRADIENT = (f"_ampbridge_{name}" for name in ("twin", "taken", "links", "gradient"))
_RECTIFIED = "_ampbridge_rectified"
_MOST_SHARED = 8
"""The most gradients of one tensor that are added in the half type, in which a long sum stops growing."""
_LONGEST_RECIPE = 4
"""A longer chain of operations is not computed again for a gradient, which then takes the half result."""


def are_kept(casting: Casting) -> bool:
    """Whether half-precision values are held in half tensors under these rules."""
    return not casting.exact and casting.dtype in HALF_TYPES


class Recipe(NamedTuple):
    """How to compute a float32 tensor again."""

    run: Callable[[], tf.Tensor]
    length: int = 0
    """The most operations in a row that this takes."""


class Twin(NamedTuple):
    """The half form of a float32 tensor."""

    dtype: tf.DType
    tensor: tf.Tensor | None
    """None if it is to be cast when it is needed."""
    is_equal: bool
    """Whether both hold the same values. If not, the float32 tensor is the more precise."""
    recipe: Recipe | None = None
    """Gives the float32 tensor of an operation that ran in both types."""


def twin_of(value: object, dtype: tf.DType) -> Twin | None:
    """Return the half form of a float32 tensor, if it has one of this type."""
    twin: Twin | None = getattr(value, _TWIN, None)
    return twin if twin is not None and twin.dtype is dtype else None


def _cast(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.Cast(x=x, DstT=dtype)


def _converted(x: tf.Tensor, dtype: tf.DType, backward: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Cast between float32 and a half type. Unlike TensorFlow's own cast, it leaves no operand on a tape."""
    half = x.dtype if dtype is tf.float32 else dtype
    if compilers.in_xla() and not devices.has_tensor_cores(half.name):
        # XLA removes a cast down and back up, which is all the rounding that an emulated product has.
        def pinned(value: tf.Tensor) -> tf.Tensor:
            if dtype is half:
                return compilers.xla_barrier(_cast(value, half))
            return _cast(compilers.xla_barrier(value), dtype)

        return tapes.with_gradient(pinned, backward, x)
    if not tapes.is_recording():
        return _cast(x, dtype)
    result = tapes.unrecorded(_cast, x, dtype)
    tapes.record([result], [x], lambda gradient: [backward(gradient)])
    return result


def _gradient_up(gradient: tf.Tensor) -> tf.Tensor:
    wide = widened(dense(gradient))
    if not isinstance(gradient, tf.IndexedSlices):
        setattr(wide, _GRADIENT, gradient)
    return wide


def _half_gradient(gradient: tf.Tensor, dtype: tf.DType) -> tf.Tensor | None:
    """Return the half gradient that a float32 one was widened from, if no other was added to it."""
    half = getattr(gradient, _GRADIENT, None)
    return half if half is not None and half.dtype is dtype else None


def narrowed(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Cast float32 to a half type."""
    return _converted(x, dtype, _gradient_up)


def widened(half: tf.Tensor, *, spares_zeros: bool = False) -> tf.Tensor:
    """Cast to float32. The rows of a gather's gradient are summed before they are rounded.

    With `spares_zeros`, a gradient from float32 is dropped where `half` is 0.
    """
    dtype, gate = half.dtype, half if spares_zeros else None

    def backward(gradient: tf.Tensor) -> tf.Tensor:
        if (known := _half_gradient(gradient, dtype)) is not None:
            return known
        narrow = narrowed(dense(gradient), dtype)
        return narrow if gate is None else tf.where(tf.equal(gate, 0), tf.zeros((), dtype), narrow)

    return _converted(half, tf.float32, backward)


def mark_rectified(half: tf.Tensor) -> tf.Tensor:
    """Note that its zeros are a ReLU's, which pass no gradient on.

    The gradient of `log(y + 1e-7)` at such a zero is infinite in float16, and ReLU's kernel would make it NaN.
    """
    if half.dtype is tf.float16:
        setattr(half, _RECTIFIED, True)
    return half


def is_rectified(value: object) -> bool:
    """Whether it is a half tensor with that mark, or stands for one."""
    return hasattr(value, _RECTIFIED)


def standing_for(half: tf.Tensor) -> tf.Tensor:
    """Return the float32 tensor that stands for a half one."""
    wide = widened(half, spares_zeros=is_rectified(half))
    setattr(wide, _TWIN, Twin(half.dtype, half, is_equal=True))
    if is_rectified(half):
        setattr(wide, _RECTIFIED, True)
    return wide


def with_twin_like(source: object, copy: Any) -> Any:
    """Let the operations that follow treat a copy of a tensor as they treat the tensor itself."""
    if (twin := getattr(source, _TWIN, None)) is not None and copy is not source:
        setattr(copy, _TWIN, twin._replace(tensor=None))
    return copy


def rounded(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Round float32 and its gradient to a half type, and return what stands for the result."""
    twin = twin_of(x, dtype)
    return x if twin is not None and twin.is_equal else standing_for(take(x, dtype))


def offered(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Let the operations that follow take a float32 result in half precision. Any others get it unrounded."""
    if twin_of(x, dtype) is None:
        setattr(x, _TWIN, Twin(dtype, None, is_equal=False))
    return x


def is_in_both_types(value: object, dtype: tf.DType) -> bool:
    """Whether it is a result of `in_both_types`."""
    twin = twin_of(value, dtype)
    return twin is not None and twin.tensor is not None and not twin.is_equal


def _for_backward(x: Any, half: Any) -> Recipe:
    """Say how a backward pass gets a float32 operand again, so that only half tensors are kept for it."""
    twin = twin_of(x, half.dtype) if isinstance(half, tf.Tensor) else None
    if twin is None:
        return Recipe(lambda: x)
    if twin.recipe is not None and twin.recipe.length < _LONGEST_RECIPE:
        return twin.recipe
    return Recipe(lambda: widened(half))


def in_both_types(
    name: str,
    inputs: list[Any],
    operands: list[Any],
    result: tf.Tensor,
    forward: Callable[[list[Any]], tf.Tensor],
) -> tf.Tensor:
    """Run an operation again that gave `result` for its inputs' half `operands`, for what follows in float32.

    A probability rounds to 0 or to 1 long before its logarithm is out of range, and the terms of a dot product
    leave float16's range when their factors reach 256.
    """
    dtype, recipes = result.dtype, list(map(_for_backward, inputs, operands))
    followed = [index for index, x in enumerate(inputs) if twin_of(x, dtype) is not None]
    unneeded = tuple(index for index in range(len(inputs)) if index not in followed)

    # A graph knows the shapes of its tensors without keeping them.
    shaped = inputs if name in operations.NEED_ONLY_SHAPES and not tf.executing_eagerly() else None

    def backward(gradient: tf.Tensor) -> list[tf.Tensor | None]:
        if (known := _half_gradient(gradient, dtype)) is not None:
            return [known, *(None for _ in followed)]
        again = shaped or [recipe.run() for recipe in recipes]
        results = None if name in operations.NEED_ONLY_INPUTS else [forward(again)]
        found = tapes.gradients_of(name, {}, again, results, dense(gradient), unneeded)
        return [None, *(found[index] for index in followed)]

    wide = tapes.unrecorded(forward, inputs)
    tapes.record([wide], [result, *(inputs[index] for index in followed)], backward)
    own = Recipe(lambda: forward([each.run() for each in recipes]), 1 + max(each.length for each in recipes))
    setattr(wide, _TWIN, Twin(dtype, result, is_equal=False, recipe=own))
    return wide


def take(x: tf.Tensor, dtype: tf.DType, epoch: object = None) -> tf.Tensor:
    """Return a float32 tensor in a half type, without a cast if it stands for such a tensor.

    Args:
        x: The float32 tensor.
        dtype: The half type.
        epoch: Calls that give the same object share one result, so that their gradients are added in the half
            type. It must change whenever a tape starts, stops or watches.
    """
    twin = twin_of(x, dtype)
    if twin is None:
        return narrowed(x, dtype)
    eager, is_recording = tf.executing_eagerly(), tapes.is_recording()
    # Only a tape can be told of the shortcut. Any other derivative follows the graph's own edges.
    if not (eager or (is_recording and _is_local(x))):
        return narrowed(x, dtype)
    shared_in, half, uses = getattr(x, _TAKEN, (None, None, 0))
    if epoch is None or shared_in is not epoch or uses == _MOST_SHARED:
        half, uses = narrowed(x, dtype) if twin.tensor is None else _shortcut(x, twin.tensor), 0
    if is_recording:
        setattr(x, _TAKEN, (epoch, half, uses + 1))
    return half


def _is_local(x: tf.Tensor) -> bool:
    """Whether it belongs to the function that is being traced, which need not capture it."""
    return bool(tf.inside_function() and tf.is_symbolic_tensor(x) and x.graph is current_graph())


def _shortcut(x: tf.Tensor, twin: tf.Tensor) -> tf.Tensor:
    half = tapes.unrecorded(tf.raw_ops.Identity, input=twin)
    tapes.record([half], [x], lambda gradient: [_gradient_up(gradient)])
    if not tf.executing_eagerly():
        setattr(x, _LINKS, [*shortcuts_around(x), half])
    return half


def without_shortcut(value: Any, dtype: tf.DType) -> Any:
    """Return a tensor in such a form that, in a graph too, all that is computed from it leads back to it."""
    twin = twin_of(value, dtype)
    if twin is None or twin.tensor is None or tf.executing_eagerly():
        return value
    return (
        standing_for(narrowed(value, dtype)) if twin.is_equal else with_twin_like(value, tf.identity(value))
    )


def shortcuts_around(x: object) -> Sequence[Any]:
    """Return the half tensors that were taken from `x` in a graph, and that no edge of it leads to from `x`."""
    return getattr(x, _LINKS, ())
