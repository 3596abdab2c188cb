"""Rewriting products and their operands into a form that TensorFlow computes and differentiates well."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ampbridge_tensorflow.autocast.operations import BATCHED_PRODUCTS
from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.private import Function, compilers, dispatch
from ampbridge_tensorflow.private.dispatch import Signature

_run_in_xla = compilers.xla_function(dispatch.run_named)


def as_tensors(signature: Signature, inputs: list[Any], wide: tf.DType) -> list[Any]:
    """Convert the operands that came as arrays or as Python numbers, to the type of the other operands.

    An integer is an operand too where the operation takes the operands' type, as cuDNN's unused `input_c=0`.
    """
    if signature.name == "Einsum":  # Its one input is the list of operands.
        return [_converted(inputs[0], [True] * len(inputs[0]), wide)]
    return _converted(inputs, signature.floating, wide)


def _converted(values: list[Any], are_operands: Sequence[bool], wide: tf.DType) -> list[Any]:
    if all(isinstance(x, tf.Tensor) for x in values):
        return list(values)
    dtype = next((x.dtype for x in values if is_floating(x)), None)

    def convert(value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        is_real = is_floating(tensor) or (dtype is not None and not hasattr(value, "dtype"))
        return tf.cast(tensor, dtype or wide) if is_real else tensor

    pairs = zip(values, are_operands, strict=True)
    return [convert(x) if is_operand and not isinstance(x, tf.Tensor) else x for x, is_operand in pairs]


def shares_a_matrix(name: str, inputs: list[Any], attributes: dict[str, Any]) -> bool:
    """Whether it multiplies a batch of matrices by a single matrix, as Keras's attention does."""
    if name not in BATCHED_PRODUCTS or attributes.get("adj_x") or inputs[0].dtype != inputs[1].dtype:
        return False
    return bool((inputs[0].shape.rank or 0) > 2 and inputs[1].shape.rank == 2)


def as_matrices(
    inputs: list[tf.Tensor], attributes: dict[str, Any]
) -> tuple[list[tf.Tensor], dict[str, Any], Function]:
    """Return such a product as one MatMul: its operands, its attributes, and what reshapes its result.

    A batched product would give the matrix one gradient for each item, and sum those in the half type.
    """
    batch, matrix = inputs
    *rows, inner = sizes_of(batch)
    settings = {"transpose_a": False, "transpose_b": bool(attributes.get("adj_y"))}
    stacked = tf.reshape(batch, [math.prod(rows), inner])
    return [stacked, matrix], settings, lambda product: tf.reshape(product, [*rows, sizes_of(product)[1]])


def as_one_product(inputs: list[tf.Tensor], attributes: dict[str, Any]) -> tf.Tensor:
    """Multiply a batch by a single matrix as one two-dimensional product."""
    operands, settings, restore = as_matrices(inputs, attributes)
    return restore(tf.matmul(*operands, **settings))


def sizes_of(tensor: tf.Tensor) -> list[Any]:
    """Return each dimension as a number if it is known while tracing, and otherwise as a tensor."""
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def convolve_in_xla(name: str, inputs: list[tf.Tensor], attributes: dict[str, Any]) -> tf.Tensor:
    """Run one convolution under XLA. A CPU has no other kernel for some, such as a grouped one's gradient."""
    # A dilated convolution's strides are NumPy integers, which `tf.function` would turn into tensors.
    plain = tf.nest.map_structure(lambda v: v.tolist() if isinstance(v, np.generic) else v, attributes)
    return _run_in_xla(name, inputs, plain)
