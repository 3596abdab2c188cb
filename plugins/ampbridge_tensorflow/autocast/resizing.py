"""Resizing images in float64, for `exact`. TensorFlow's kernels compute in float32 whatever they are given.

Each is a weighted sum along one axis and then along the other, with the weights that its kernel defines.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.private import Function


def _triangle(distance: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(1 - distance)


def _keys_cubic(distance: tf.Tensor) -> tf.Tensor:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return tf.where(distance < 1, near, tf.where(distance < 2, far, tf.zeros_like(far)))


def _lanczos(radius: int, distance: tf.Tensor) -> tf.Tensor:
    angle = math.pi * distance
    wave = tf.math.divide_no_nan(radius * tf.sin(angle) * tf.sin(angle / radius), angle * angle)
    return tf.where(
        distance <= 1e-3, tf.ones_like(wave), tf.where(distance > radius, tf.zeros_like(wave), wave)
    )


_FILTERS: dict[str, Function] = {
    "triangle": _triangle,
    "keyscubic": _keys_cubic,
    **{f"lanczos{radius}": functools.partial(_lanczos, radius) for radius in (1, 3, 5)},
}


def _resized(images: Any, size: Any, weights: Callable[..., tf.Tensor]) -> tf.Tensor:
    """`weights(axis, new places as a column, old places as a row, new size, old size)` gives an axis's matrix."""
    images, size = tf.cast(images, tf.float64), tf.convert_to_tensor(size, tf.int32)
    known, matrices = tf.get_static_value(size), []
    for axis in (0, 1):
        counts = size[axis], tf.shape(images)[axis + 1]
        new, old = (tf.cast(tf.range(count), tf.float64) for count in counts)
        matrix = weights(axis, new[:, None], old[None], *(tf.cast(count, tf.float64) for count in counts))
        matrices.append(tf.stop_gradient(matrix))
    result = tf.einsum("xw,nywc->nyxc", matrices[1], tf.einsum("yh,nhwc->nywc", matrices[0], images))
    result.set_shape([images.shape[0], *((None, None) if known is None else known), images.shape[3]])
    return result


def _stride(new_size: tf.Tensor, old_size: tf.Tensor, attributes: dict[str, Any]) -> tf.Tensor:
    if not attributes.get("align_corners"):
        return old_size / new_size
    return tf.where(new_size > 1, (old_size - 1) / tf.maximum(new_size - 1, 1), old_size)


def _bilinear(run: Function, inputs: list[Any], attributes: dict[str, Any]) -> tf.Tensor:
    centre = 0.5 if attributes.get("half_pixel_centers") else 0.0

    def weights(axis: int, new: Any, old: Any, new_size: Any, old_size: Any) -> tf.Tensor:
        place = (new + centre) * _stride(new_size, old_size, attributes) - centre
        return _triangle(tf.abs(tf.minimum(tf.nn.relu(place), old_size - 1) - old))

    return _resized(inputs[0], inputs[1], weights)


def _area(run: Function, inputs: list[Any], attributes: dict[str, Any]) -> tf.Tensor:
    def weights(axis: int, new: Any, old: Any, new_size: Any, old_size: Any) -> tf.Tensor:
        stride = _stride(new_size, old_size, attributes)
        start, end = new * stride, (new + 1) * stride
        reach = tf.where(
            old < old_size - 1, tf.minimum(end, old + 1), end
        )  # The last pixel goes on for ever.
        return tf.math.divide_no_nan(tf.nn.relu(reach - tf.maximum(start, old)), stride)

    return _resized(inputs[0], inputs[1], weights)


def _in_float32(run: Function, inputs: list[Any], attributes: dict[str, Any]) -> tf.Tensor:
    """Run a kernel that no other framework shares. Its gradient takes nothing but float32."""
    narrow = [tf.cast(x, tf.float32) if is_floating(x) else x for x in inputs]
    return tf.cast(run(narrow, attributes), tf.float64)


def _filtered(run: Function, inputs: list[Any], attributes: dict[str, Any]) -> tf.Tensor:
    kernel = _FILTERS.get(tf.compat.as_str(attributes.get("kernel_type") or "lanczos3").lower())
    if kernel is None:
        return _in_float32(run, inputs, attributes)
    scale, shift = (tf.cast(value, tf.float64) for value in inputs[2:])

    def weights(axis: int, new: Any, old: Any, new_size: Any, old_size: Any) -> tf.Tensor:
        place = (new + 0.5 - shift[axis]) / scale[axis]
        width = 1 if attributes.get("antialias") is False else tf.maximum(1 / scale[axis], 1)
        inside = tf.cast((place >= 0) & (place <= old_size), tf.float64)
        shares = kernel(tf.abs(old + 0.5 - place) / width) * inside
        return tf.math.divide_no_nan(shares, tf.reduce_sum(shares, 1, keepdims=True))

    return _resized(inputs[0], inputs[1], weights)


REPLACEMENTS: dict[str, Function] = {
    "ResizeBilinear": _bilinear,
    "ResizeBicubic": _in_float32,
    "ResizeArea": _area,
    "ScaleAndTranslate": _filtered,
}
"""What stands in for each operation, as a function of (run, inputs, attributes)."""
