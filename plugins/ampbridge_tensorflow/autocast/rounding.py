"""Rounding a tensor to a narrower type while it keeps its own dtype, in a way that XLA cannot remove."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ampbridge.backend import FORMATS
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.private import compilers, tapes

_SMALLEST_NORMAL = FORMATS["float32"].smallest_normal


def is_floating(value: object) -> bool:
    """Whether it is a floating-point tensor."""
    return isinstance(value, tf.Tensor) and bool(value.dtype.is_floating)


def map_floating(convert: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    """Apply `convert` to every floating-point tensor in a nested structure."""
    return tf.nest.map_structure(lambda x: convert(x) if is_floating(x) else x, structure)


def _pinned_cast(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Cast behind a barrier. XLA removes a cast down and back up, and merges two narrowing casts into one."""
    x = tf.cast(x, dtype)
    return compilers.xla_barrier(x) if compilers.in_xla() else x


def narrow(x: tf.Tensor) -> tf.Tensor:
    """Cast float64 to float32, flushing subnormal results to zero."""
    return _pinned_cast(tf.where(tf.abs(x) < _SMALLEST_NORMAL, tf.zeros((), x.dtype), x), tf.float32)


def _round(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    single = x
    if x.dtype == tf.float64:  # In a type of narrow range, float32's subnormals become zero without a flush.
        single = _pinned_cast(x, tf.float32) if FORMATS[dtype.name].has_narrow_range else narrow(x)
    return tf.cast(single if dtype == tf.float32 else _pinned_cast(single, dtype), x.dtype)


_round_in_one_pass = compilers.xla_function(_round)


def round_values(x: tf.Tensor, dtype: tf.DType, *, is_weight: bool = False) -> tf.Tensor:
    """Round `x` to `dtype` by way of float32. The result is not meant to be differentiated.

    Only a large weight is rounded by one XLA kernel. An activation is not, because its shape may change from
    batch to batch, and because `tf.vectorized_map` cannot rewrite an XLA barrier.
    """
    is_large = is_weight and x.dtype == tf.float64 and devices.is_worth_fusing(x.shape)
    return (_round_in_one_pass if is_large and not compilers.in_xla() else _round)(x, dtype)


def dense(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """Convert a sparse gradient, such as an embedding's, to a dense one, summing its repeated rows."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])


def with_shape(x: tf.Tensor, shape: Any) -> tf.Tensor:
    """Do what `tf.ensure_shape` does, with no operation if the shape is known already."""
    return x if x.shape == shape else tf.ensure_shape(x, shape)


def with_dense_gradient(x: tf.Tensor) -> tf.Tensor:
    """Return `x`, with the rows of a gather's gradient summed here, before anything can round them."""
    reshaped = tf.reshape(x, tf.shape(x))
    reshaped.set_shape(x.shape)
    return reshaped


def rounded(
    x: tf.Tensor, dtype: tf.DType, gradient_too: bool = True, *, is_weight: bool = False
) -> tf.Tensor:
    """Round differentiably. With `gradient_too`, the gradient is rounded after it is summed over all uses."""

    def backward(gradient: tf.Tensor) -> tf.Tensor:
        return rounded(dense(gradient), dtype, is_weight=is_weight) if gradient_too else gradient

    return tapes.with_gradient(lambda value: round_values(value, dtype, is_weight=is_weight), backward, x)
