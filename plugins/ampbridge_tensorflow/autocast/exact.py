"""Workarounds for operations that TensorFlow lacks in float64, in which `exact` arithmetic computes."""

import functools
from typing import Any

import tensorflow as tf

from ampbridge import AmpError
from ampbridge.backend import float32_setting
from ampbridge_tensorflow.autocast import resizing
from ampbridge_tensorflow.autocast.products import sizes_of
from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.private import Function
from ampbridge_tensorflow.private.dispatch import Signature

_WIDENED = "_ampbridge_widened"


def mark_widened(results: Any) -> None:
    """Note that these results are float64 only because of `exact` arithmetic."""
    for result in results if isinstance(results, list | tuple) else (results,):
        if isinstance(result, tf.Tensor) and result.dtype in (tf.float64, tf.complex128):
            setattr(result, _WIDENED, True)


def is_widened(value: object) -> bool:
    """Whether it is a float64 tensor that stands for a float32 one."""
    return hasattr(value, _WIDENED)


def narrowed(value: Any) -> Any:
    """Give such a tensor the type that it stands for. Any other value is returned as it is."""
    if not is_widened(value):
        return value
    return tf.cast(value, tf.complex64 if value.dtype.is_complex else tf.float32)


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


def _pool_3d(
    pool: Function, x: tf.Tensor, ksize: list[int], strides: list[int], padding: str, data_format: str | None
) -> tf.Tensor:
    """Pool in three dimensions by pooling within each plane, and then across the planes."""
    if tf.compat.as_str(data_format or "") == "NCDHW":  # In a graph it comes as bytes.
        last = [0, 2, 3, 4, 1]
        sizes, steps = [ksize[i] for i in last], [strides[i] for i in last]
        pooled = _pool_3d(pool, tf.transpose(x, last), sizes, steps, padding, None)
        return tf.transpose(pooled, [0, 4, 1, 2, 3])
    batch, depth, height, width, channels = sizes_of(x)
    x = pool(tf.reshape(x, [-1, height, width, channels]), ksize[2:4], strides[2:4], padding)
    _, height, width, _ = sizes_of(x)
    x = pool(tf.reshape(x, [batch, depth, height * width, channels]), [ksize[1], 1], [strides[1], 1], padding)
    return tf.reshape(x, [batch, sizes_of(x)[1], height, width, channels])


def _pooling(pool: Function, run: Function, inputs: list[Any], attributes: dict[str, Any]) -> tf.Tensor:
    return _pool_3d(pool, inputs[0], **attributes)


def _setting(attributes: dict[str, Any], name: str, default: Any) -> Any:
    """Return an attribute. In a graph, one that the caller left out is None."""
    return default if attributes.get(name) is None else attributes[name]


def _batch_norm(results: int, run: Function, inputs: list[Any], attributes: dict[str, Any]) -> list[Any]:
    x, scale, offset, mean, variance = (tf.convert_to_tensor(value, tf.float64) for value in inputs)
    order = tf.compat.as_str(_setting(attributes, "data_format", "NHWC"))
    axes, shape = [i for i, c in enumerate(order) if c != "C"], [-1 if c == "C" else 1 for c in order]
    running = [mean, variance]
    if _setting(attributes, "is_training", True):
        mean, variance = tf.nn.moments(x, axes)
        count = tf.cast(tf.size(x) // tf.size(scale), tf.float64)
        batch = [mean, variance * count / tf.maximum(count - 1, 1)]
        share = float32_setting(_setting(attributes, "exponential_avg_factor", 1.0))
        mixed = (old * (1 - share) + new * share for old, new in zip(running, batch, strict=True))
        running = batch if share == 1 else list(mixed)
    terms = (tf.reshape(term, shape) for term in (mean, variance, offset, scale))
    y = tf.nn.batch_normalization(x, *terms, float32_setting(_setting(attributes, "epsilon", 1e-4)))
    return [y, *map(tf.stop_gradient, [*running, mean, variance, variance])][:results]


def _local_response_norm(run: Function, inputs: list[Any], attributes: dict[str, Any]) -> tf.Tensor:
    x, radius = inputs[0], _setting(attributes, "depth_radius", 5)
    squares = tf.pad(x * x, [(0, 0)] * 3 + [(radius, radius)])
    total = tf.add_n([squares[..., i : i + sizes_of(x)[3]] for i in range(2 * radius + 1)])
    base = _setting(attributes, "bias", 1.0) + _setting(attributes, "alpha", 1.0) * total
    return x / base ** _setting(attributes, "beta", 0.5)


def _call_python(run: Function, inputs: list[Any], attributes: dict[str, Any]) -> Any:
    """A Python function runs without autocast, so it gets float32 unless it has promised float64."""
    keeps_width = tf.float64 in map(tf.as_dtype, attributes["Tout"])
    return run(inputs if keeps_width else [[narrowed(x) for x in inputs[0]]], attributes)


REPLACEMENTS: dict[str, Function] = {
    "MaxPool3D": functools.partial(_pooling, tf.nn.max_pool2d),
    "AvgPool3D": functools.partial(_pooling, tf.nn.avg_pool2d),
    "FusedBatchNorm": functools.partial(_batch_norm, 5),
    "FusedBatchNormV2": functools.partial(_batch_norm, 5),
    "FusedBatchNormV3": functools.partial(_batch_norm, 6),
    "LRN": _local_response_norm,
    **resizing.REPLACEMENTS,
    **dict.fromkeys(("EagerPyFunc", "PyFunc", "PyFuncStateless"), _call_python),
}
"""What stands in for each operation that fails in float64, as a function of (run, inputs, attributes)."""
