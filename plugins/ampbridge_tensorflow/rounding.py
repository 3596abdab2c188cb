"""Rounding that keeps its operand's type, and that no compiler drops."""

import tensorflow as tf

from ampbridge_tensorflow import devices, private

_TINY = 2.0**-126


def _pinned_cast(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """XLA removes a cast to a narrower type and back, and merges two narrowing casts into one."""
    x = tf.cast(x, dtype)
    return private.barrier(x) if private.in_xla() else x


def narrow(x: tf.Tensor) -> tf.Tensor:
    """float64 to float32, with subnormals flushed."""
    return _pinned_cast(tf.where(tf.abs(x) < _TINY, tf.zeros((), x.dtype), x), tf.float32)


def _round(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    single = x
    if x.dtype == tf.float64:  # float16 has nothing small enough to need the flush
        single = _pinned_cast(x, tf.float32) if dtype == tf.float16 else narrow(x)
    return tf.cast(single if dtype == tf.float32 else _pinned_cast(single, dtype), x.dtype)


_round_in_one_pass = private.fused(_round)


def round_values(x: tf.Tensor, dtype: tf.DType, *, is_weight: bool = False) -> tf.Tensor:
    """`x` rounded to `dtype` by way of float32, outside autodiff.

    Only a weight goes to XLA: a batch's shape may change, and `tf.vectorized_map` cannot rewrite a barrier.
    """
    fuses = is_weight and x.dtype == tf.float64 and devices.is_worth_fusing(x.shape) and not private.in_xla()
    return (_round_in_one_pass if fuses else _round)(x, dtype)


def dense(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """An embedding's gradient with its repeated rows summed."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])


def rounded(
    x: tf.Tensor, dtype: tf.DType, gradient_too: bool = True, *, is_weight: bool = False
) -> tf.Tensor:
    """`round_values` with a gradient: the incoming one, summed over all uses and then rounded or not."""

    def backward(gradient: tf.Tensor) -> tf.Tensor:
        return rounded(dense(gradient), dtype, is_weight=is_weight) if gradient_too else gradient

    return private.with_gradient(lambda value: round_values(value, dtype, is_weight=is_weight), backward, x)


def widened(half: tf.Tensor) -> tf.Tensor:
    """In float32. A plain cast would pass a gather's gradient on unsummed, to be summed in the half type."""
    return private.with_gradient(
        lambda value: tf.cast(value, tf.float32), lambda gradient: tf.cast(dense(gradient), half.dtype), half
    )


def quickly_rounded(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`rounded` for a tensor with a dense gradient, by two plain casts where they are enough."""
    if x.dtype != tf.float32 or private.in_xla():
        return rounded(x, dtype)
    return tf.cast(tf.cast(x, dtype), tf.float32)
