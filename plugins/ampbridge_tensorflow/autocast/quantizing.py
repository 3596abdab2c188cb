"""Quantizing a matrix to FP8 and scaling it back, by the core's `Quantizer`."""

import ml_dtypes
import numpy as np
import tensorflow as tf

from ampbridge.backend import Arithmetic, ExactArithmetic, Quantizer, Tensor
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast.products import sizes_of
from ampbridge_tensorflow.ops import TensorFlowOps
from ampbridge_tensorflow.private import compilers

_BLOCK = 32


class QuantizingOps(TensorFlowOps):
    """`Ops` and `Fp8Ops` for tensors whose blocks have an axis of their own, over which their scales broadcast."""

    # The quantizer puts each NaN back itself.
    at_least = staticmethod(tf.maximum)
    at_most = staticmethod(tf.minimum)

    def largest(self, x: Tensor, axis: int | None, block: int | None) -> Tensor:
        """As in `Fp8Ops`, for `x` and `axis`, which is as long as the `block`."""
        if compilers.in_xla():  # There a maximum ignores NaN.
            x = tf.where(tf.math.is_nan(x), np.float32("inf"), x)
        return tf.reduce_max(x, axis, keepdims=axis is not None)

    def spread(self, scales: Tensor, like: Tensor, axis: int, block: int) -> Tensor:
        """Return the `scales`, which broadcast along the `axis` of `like` that holds each `block`."""
        return scales

    def power_below(self, x: Tensor) -> Tensor:
        """As in `Fp8Ops`, for the magnitude of `x`. It is 0 for 0."""
        return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), 0x7F800000), tf.float32)

    def round_fp8(self, x: Tensor, dtype: str) -> Tensor:
        """As in `Fp8Ops`, for `x` and `dtype`. A compiler would drop a cast to FP8 and back."""
        info = ml_dtypes.finfo(getattr(ml_dtypes, dtype))
        unit = tf.maximum(self.power_below(x), float(info.smallest_normal)) * float(info.eps)
        return tf.math.rint(x / unit) * unit


def _quantized(x: tf.Tensor, axis: int, recipe: str, is_gradient: bool) -> tf.Tensor:
    exact = x.dtype is tf.float64
    ops = QuantizingOps(exact=exact)
    quantizer = Quantizer(recipe, (ExactArithmetic if exact else Arithmetic)(ops), ops)
    x = tf.cast(x, tf.float32)
    if recipe != "mx":
        return quantizer.emulated(x, axis, is_gradient=is_gradient)
    sizes = sizes_of(x)
    lacking = -sizes[axis] % _BLOCK
    is_whole = isinstance(lacking, int) and not lacking
    padded = x if is_whole else tf.pad(x, [(0, lacking if own == axis else 0) for own in range(2)])
    before, count, after = sizes[:axis], (sizes[axis] + lacking) // _BLOCK, sizes[axis + 1 :]
    blocks = tf.reshape(padded, [*before, count, _BLOCK, *after])
    result = quantizer.emulated(blocks, axis + 1, is_gradient=is_gradient)
    result = tf.reshape(result, [*before, count * _BLOCK, *after])
    return result if is_whole else tf.slice(result, [0, 0], sizes)


_fused = compilers.xla_function(_quantized)


def quantized(x: tf.Tensor, axis: int, recipe: str, *, is_gradient: bool, is_weight: bool) -> tf.Tensor:
    """Return a matrix of half values as an FP8 product sees it, in float32. It is not meant to be differentiated.

    XLA compiles this for a large matrix whose shape cannot change from call to call.

    Args:
        x: The matrix, which is float64 under `exact`.
        axis: The axis that the product sums over.
        recipe: The policy's `fp8`.
        is_gradient: Whether it is the gradient of the layer's output.
        is_weight: Whether it is the layer's weight.
    """
    is_fixed = is_weight or not tf.executing_eagerly()
    fuses = is_fixed and x.dtype is not tf.float64 and devices.is_worth_fusing(x.shape)
    result = (_fused if fuses and not compilers.in_xla() else _quantized)(x, axis, recipe, is_gradient)
    result.set_shape(x.shape)
    return result
