"""Workarounds for operations that TensorFlow lacks in float64, in which `exact` arithmetic computes."""

from typing import Any

import tensorflow as tf

from ampbridge import AmpError
from ampbridge_tensorflow.autocast.products import sizes_of
from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.private.dispatch import Signature

POOLS_3D = {"MaxPool3D": tf.nn.max_pool2d, "AvgPool3D": tf.nn.avg_pool2d}
"""These operations have no float64 kernel, but their two-dimensional forms do."""


def with_float32_settings(signature: Signature, inputs: list[Any]) -> list[Any]:
    """Cast the inputs that are always float32, which are settings such as a box to crop.

    An operation is refused if its data would have to be cast too, because that would lose precision.
    """
    for index, value in enumerate(inputs):
        if signature.lacks_float64[index] and is_floating(value):
            if signature.generic[index]:
                raise AmpError(
                    f"TensorFlow's {signature.name} has no float64 form, which exact arithmetic needs. "
                    "Use arithmetic='native', or run that operation outside the autocast block."
                )
            inputs[index] = tf.cast(value, tf.float32)
    return inputs


def pool_3d(
    name: str, x: tf.Tensor, ksize: list[int], strides: list[int], padding: str, data_format: str | None
) -> tf.Tensor:
    """Pool in three dimensions by pooling within each plane, and then across the planes."""
    if tf.compat.as_str(data_format or "") == "NCDHW":  # In a graph it comes as bytes.
        last = [0, 2, 3, 4, 1]
        sizes, steps = [ksize[i] for i in last], [strides[i] for i in last]
        pooled = pool_3d(name, tf.transpose(x, last), sizes, steps, padding, None)
        return tf.transpose(pooled, [0, 4, 1, 2, 3])
    pool = POOLS_3D[name]
    batch, depth, height, width, channels = sizes_of(x)
    x = pool(tf.reshape(x, [-1, height, width, channels]), ksize[2:4], strides[2:4], padding)
    _, height, width, _ = sizes_of(x)
    x = pool(tf.reshape(x, [batch, depth, height * width, channels]), [ksize[1], 1], [strides[1], 1], padding)
    return tf.reshape(x, [batch, sizes_of(x)[1], height, width, channels])
