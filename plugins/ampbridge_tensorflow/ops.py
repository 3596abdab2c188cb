"""The primitives that the core's step computes with, in TensorFlow."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ampbridge.backend import Ops, Shape, Tensor
from ampbridge_tensorflow.autocast import rounding
from ampbridge_tensorflow.state import strategies


class TensorFlowOps(Ops):
    """Most of the primitives are TensorFlow's own functions under another name.

    Args:
        exact: Whether the run's arithmetic is `exact`. Under `native`, XLA may keep more precision than float32's.
    """

    zeros = staticmethod(tf.zeros)
    where = staticmethod(tf.where)
    both = staticmethod(tf.logical_and)
    either = staticmethod(tf.logical_or)
    negate = staticmethod(tf.logical_not)
    isfinite = staticmethod(tf.math.is_finite)
    abs = staticmethod(tf.abs)
    sqrt = staticmethod(tf.sqrt)
    exp = staticmethod(tf.exp)
    log = staticmethod(tf.math.log)
    cos = staticmethod(tf.cos)
    sum = staticmethod(tf.reduce_sum)
    max = staticmethod(tf.reduce_max)
    transpose = staticmethod(tf.transpose)

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact

    def narrow(self, x: Tensor) -> Tensor:
        return rounding.narrow(x) if self._exact else super().narrow(x)

    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        return tf.constant(np.asarray(value, dtype))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        # A micro-batch's `weight=` that is given for each replica is cast later, inside the replicas.
        return x if strategies.is_per_replica(x) else tf.cast(x, dtype)

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        return rounding.round_values(x, tf.as_dtype(dtype))

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)

    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = tf.split(vector, [math.prod(shape) for shape in shapes])
        return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
