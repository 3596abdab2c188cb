"""A linear layer's product in emulated FP8, whose two backward products quantize their own operands."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import tensorflow as tf

from ampbridge_tensorflow.autocast import halves
from ampbridge_tensorflow.autocast.matrices import Product
from ampbridge_tensorflow.autocast.quantizing import quantized
from ampbridge_tensorflow.autocast.rounding import dense
from ampbridge_tensorflow.private import Function, tapes

Role = Literal["input", "weight", "gradient"]
_SPARSE = "SparseTensorDenseMatMul"


def operands_of(name: str, inputs: list[Any]) -> list[Any]:
    """Return the two operands of a matrix product. A sparse one is given by its values."""
    return list(inputs[0] if name == "Einsum" else inputs[1::2] if name == _SPARSE else inputs)


def _as_matrices(name: str, inputs: list[Any]) -> list[tf.Tensor]:
    operands = operands_of(name, inputs)
    if name == _SPARSE:
        indices, shape = (tf.cast(x, tf.int64) for x in inputs[:3:2])
        operands[0] = tf.scatter_nd(indices, operands[0], shape)
    return operands


def runner(
    name: str, inputs: list[Any], attributes: dict[str, Any], weight: int, recipe: str
) -> Function | None:
    """Return what runs a product in FP8, or None if it is not a linear layer's.

    Args:
        name: The operation.
        inputs: Its inputs.
        attributes: Its attributes.
        weight: Which of its two operands is the weight.
        recipe: The policy's `fp8`.

    Returns:
        A function of the rounded inputs and the attributes. Its result is not rounded: it is float32 for half
        operands, and float64 for float64 ones.
    """
    operands = operands_of(name, inputs)
    product = Product.of(name, operands, attributes, weight)
    if not product.sums_over_a_matrix:
        return None
    if not product.is_one_matrix:
        warnings.warn(
            f"A product takes a weight of shape {operands[weight].shape} as a stack of matrices or by its "
            "diagonal, so it stays out of FP8 and runs in half precision. Name its layer in half_layers to say so.",
            stacklevel=2,
        )
        return None
    roles: Sequence[Role] = ("input", "weight") if weight else ("weight", "input")
    multiply = functools.partial(_product, roles=roles, recipe=recipe)
    return lambda inputs, _: product.compute(_as_matrices(name, inputs), multiply)


def _multiply(
    operands: Sequence[tf.Tensor], axes: Sequence[int], roles: Sequence[Role], recipe: str
) -> tf.Tensor:
    a, b = (
        quantized(x, axis, recipe, is_gradient=role == "gradient", is_weight=role == "weight")
        for x, axis, role in zip(operands, axes, roles, strict=True)
    )
    if operands[0].dtype is tf.float64:
        a, b = tf.cast(a, tf.float64), tf.cast(b, tf.float64)
    return tf.raw_ops.MatMul(a=a, b=b, transpose_a=axes[0] == 0, transpose_b=axes[1] == 1)


def _product(
    a: tf.Tensor, b: tf.Tensor, axes: Sequence[int], roles: Sequence[Role], recipe: str
) -> tf.Tensor:
    """Multiply two matrices, summing over one axis of each. Its gradients are such products, to any order."""
    operands, is_eager = (a, b), tf.executing_eagerly()
    needed = [not is_eager or tapes.is_differentiated(x) for x in operands]
    types = [x.dtype for x in operands]
    others = [other if is_needed else None for other, is_needed in zip((b, a), needed, strict=True)]

    def gradient_of(place: int, gradient: tf.Tensor) -> tf.Tensor | None:
        if (other := others[place]) is None:
            return None
        # The result's rows go with the first operand, and its columns with the second.
        terms = [(gradient, 1 - place, "gradient"), (other, 1 - axes[1 - place], roles[1 - place])]
        pair, summed, kinds = zip(*(terms if axes[place] else terms[::-1]), strict=True)
        found = _product(pair[0], pair[1], summed, kinds, recipe)
        return found if found.dtype is types[place] else halves.narrowed(found, types[place])

    def backward(gradient: tf.Tensor) -> list[tf.Tensor | None]:
        whole = dense(gradient)
        return [gradient_of(place, whole) for place in range(2)]

    def forward(*values: tf.Tensor) -> tuple[tf.Tensor, Function]:
        return tapes.unrecorded(_multiply, values, axes, roles, recipe), backward

    if not is_eager:
        return tf.custom_gradient(forward)(a, b)
    result, _ = forward(a, b)
    tapes.record([result], operands, backward)
    return result
