"""Calling Keras's built-in layers under `native`, with half tensors in and out."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from ampbridge_tensorflow.autocast import halves, lineage, roles, scope
from ampbridge_tensorflow.autocast.context import AutocastContext
from ampbridge_tensorflow.autocast.policies import KerasPolicy
from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.private import Function, keras_models
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import unwrap
from ampbridge_tensorflow.structure import mixed_dtype

_LINEAR = (keras.layers.Dense, keras.layers.EinsumDense)


def map_tensors(convert: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    """Convert the floating tensors in a layer's arguments or results. Each keeps its Keras mask."""
    if isinstance(structure, tf.Tensor):
        converted = convert(structure) if structure.dtype.is_floating else structure
        return structure if converted is structure else keras_models.with_mask_of(structure, converted)
    if type(structure) in (list, tuple):
        return type(structure)([map_tensors(convert, item) for item in structure])
    if type(structure) is dict:
        return {key: map_tensors(convert, item) for key, item in structure.items()}
    if tf.nest.is_nested(structure) and any(map(is_floating, tf.nest.flatten(structure))):
        return tf.nest.map_structure(partial(map_tensors, convert), structure)
    return structure


def role_in(context: AutocastContext, layer: Any, args: Any, kwargs: Any) -> str | None:
    """Return a layer's role, if Keras's own policy does what the run's casting rules ask of this call."""
    casting = context.casting
    if not (context.keeps_halves and roles.is_builtin(layer)) or context.verdict not in (None, "half"):
        return None
    if casting.allow_ops or casting.deny_ops or not casting.promote:
        return None
    parts = keras_models.all_layers(layer)
    for part in parts:
        verdict = context.verdicts.get(id(part), context.verdict)
        if verdict not in (None, "half") or mixed_dtype(part) not in (None, casting.dtype):
            return None
        if casting.fp8 and isinstance(part, _LINEAR) and casting.quantizes("linear", verdict):
            return None
    role = roles.role_of(layer, parts, context.half)
    return role if role and roles.suits(role, tf.nest.flatten((args, kwargs)), context.half) else None


def in_half(context: AutocastContext, call: Function, args: Any, kwargs: Any) -> Any:
    """Call one of Keras's or TensorFlow's own functions on half tensors, as under a mixed policy."""
    taken: dict[int, tf.Tensor] = {}  # Self-attention is given one tensor several times.

    def take(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype is not context.half and id(tensor) not in taken:
            taken[id(tensor)] = context.take(context.widen(tensor))
        return taken.get(id(tensor), tensor)

    args, kwargs = map_tensors(take, (args, kwargs))
    return scope.call_under(KerasPolicy(context.half), call, *args, **kwargs)


def gelu(original: Function, features: tf.Tensor, approximate: bool = False, name: Any = None) -> tf.Tensor:
    """`tf.nn.gelu` of a half tensor. The cube in its approximation has no float16 gradient beyond 147."""
    if not approximate or features.dtype is not tf.float16:
        return original(features, approximate, name)
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which is 0 or 1 in float16 where the square is cut off.
    square, slope = tf.minimum(features * features, 64.0), math.sqrt(8 / math.pi)
    return features * tf.sigmoid(features * (square * (0.044715 * slope) + slope))


def _normalise(context: AutocastContext, call: Function, args: Any, kwargs: Any) -> Any:
    """Run a built-in norm in float32. As under a mixed policy, its result is half if its input is."""

    def widen(tensor: tf.Tensor) -> tf.Tensor:
        if halves.is_rectified(tensor) and tensor.dtype is tf.float32:  # Its gradient needs no guard here.
            tensor = context.take(tensor)
        return halves.widened(tensor) if tensor.dtype is context.half else context.widen(tensor)

    is_half = roles.are_half(tf.nest.flatten((args, kwargs)), context.half, equal=True)
    args, kwargs = map_tensors(widen, (args, kwargs))
    result = scope.call_under(KerasPolicy(tf.float32), call, *args, **kwargs)
    return map_tensors(partial(halves.narrowed if is_half else halves.offered, dtype=context.half), result)


def call(context: AutocastContext, role: str, original: Function, layer: Any, args: Any, kwargs: Any) -> Any:
    """Call a layer that has a role. Its results may be half tensors."""
    if role == "norm":
        return _normalise(context, partial(original, layer), args, kwargs)
    result = in_half(context, partial(original, layer), args, kwargs)
    if is_floating(result) and roles.rectifies(layer, tf.nest.flatten((args, kwargs))):
        halves.mark_rectified(result)
    return result


def look_up(context: AutocastContext, original: Function, layer: Any, args: Any, kwargs: Any) -> Any:
    """Run a built-in embedding on its master weight, and round only the rows that it finds."""
    rows = scope.call_in(context.entered(within="lookup"), original, layer, *args, **kwargs)
    tag = context.tags.get(id(strategies.local(unwrap(layer.embeddings))))
    if tag is None or not (tag.half and context.casting.half_weights):
        return halves.offered(rows, context.half)
    return lineage.with_origin_of(rows, keras_models.with_mask_of(rows, context.to_half(rows)))
