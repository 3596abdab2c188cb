"""Rewriting products and their operands into a form that TensorFlow computes and differentiates well."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from ampbridge_tensorflow.autocast.operations import BATCHED_PRODUCTS
from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.private import compilers, dispatch

_run_in_xla = compilers.xla_function(dispatch.run_raw)


def as_tensors(inputs: list[Any], wide: tf.DType) -> list[Any]:
    """Convert the operands that came as arrays or lists of numbers, to the type of the other operands."""
    dtype = next((x.dtype for x in inputs if is_floating(x)), wide)

    def convert(value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        return tf.cast(tensor, dtype) if is_floating(tensor) else tensor

    return [x if isinstance(x, tf.Tensor) else convert(x) for x in inputs]


def shares_a_matrix(name: str, inputs: list[Any], attributes: dict[str, Any]) -> bool:
    """Whether it multiplies a batch of matrices by a single matrix, as Keras's attention does."""
    if name not in BATCHED_PRODUCTS or attributes.get("adj_x") or inputs[0].dtype != inputs[1].dtype:
        return False
    return bool((inputs[0].shape.rank or 0) > 2 and inputs[1].shape.rank == 2)


def as_one_product(inputs: list[tf.Tensor], attributes: dict[str, Any]) -> tf.Tensor:
    """Multiply a batch by a single matrix as one two-dimensional product.

    A batched product would give the matrix one gradient for each item, and sum those in the half type.
    """
    batch, matrix = inputs
    *rows, inner = sizes_of(batch)
    stacked = tf.reshape(batch, [math.prod(rows), inner])
    product = tf.matmul(stacked, matrix, transpose_b=bool(attributes.get("adj_y")))
    return tf.reshape(product, [*rows, sizes_of(product)[1]])


def sizes_of(tensor: tf.Tensor) -> list[Any]:
    """Return each dimension as a number if it is known while tracing, and otherwise as a tensor."""
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def convolve_in_xla(name: str, inputs: list[tf.Tensor], attributes: dict[str, Any]) -> tf.Tensor:
    """Run one convolution under XLA. A CPU has no other kernel for some, such as a grouped one's gradient."""
    # A dilated convolution's strides are NumPy integers, which `tf.function` would turn into tensors.
    plain = tf.nest.map_structure(lambda v: v.tolist() if isinstance(v, np.generic) else v, attributes)
    return _run_in_xla(dispatch.signature_of(name), inputs, plain)
