"""Which products a device's half kernels get, and in what form."""

import math
from typing import Any

import tensorflow as tf

from ampbridge_tensorflow import devices

_BATCHED = ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")


def shares_a_matrix(name: str, inputs: list[Any], attributes: dict[str, Any]) -> bool:
    """Whether it is a batch of matrices times a single one, as in Keras's attention."""
    if name not in _BATCHED or attributes.get("adj_x") or inputs[0].dtype != inputs[1].dtype:
        return False
    return bool((inputs[0].shape.rank or 0) > 2 and inputs[1].shape.rank == 2)


def as_one_product(inputs: list[tf.Tensor], attributes: dict[str, Any]) -> tf.Tensor:
    """Left batched, the matrix would get one gradient for each in the batch, and their sum in its own type."""
    batch, matrix = inputs
    *rows, inner = sizes_of(batch)
    stacked = tf.reshape(batch, [math.prod(rows), inner])
    product = tf.matmul(stacked, matrix, transpose_b=bool(attributes.get("adj_y")))
    return tf.reshape(product, [*rows, sizes_of(product)[1]])


def sizes_of(tensor: tf.Tensor) -> list[Any]:
    """Numbers where they are known, and else tensors."""
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def has_kernel(name: str, inputs: list[Any], attributes: dict[str, Any], *, in_xla: bool) -> bool:
    """On a device with half kernels, whether this product and its gradients have them.

    A CPU has oneDNN's. What falls outside those runs in Eigen, which is slower than float32, truncates, and
    sums in the half type. XLA uses neither.
    """
    if devices.has_gpu():
        return True
    if in_xla:
        return False
    if name == "MatMul" or shares_a_matrix(name, inputs, attributes):
        return True
    if name in _BATCHED:
        return _match(inputs[0].shape[:-2], inputs[1].shape[:-2])
    if name == "Einsum":
        return _only_contracts(tf.compat.as_str(attributes["equation"]), inputs[0])
    if name == "Conv2D":
        padding, order = (tf.compat.as_str(attributes.get(key) or "") for key in ("padding", "data_format"))
        plain = padding != "EXPLICIT" and order != "NCHW"
        dense = set(attributes.get("dilations") or ()) <= {1} and _match(
            inputs[0].shape[3:], inputs[1].shape[2:3]
        )
        return plain and dense
    return False


def _match(a: tf.TensorShape, b: tf.TensorShape) -> bool:
    """Nothing is known to be broadcast. Sizes that both leave open are taken for one batch's."""
    return a.rank is not None and b.rank is not None and a.as_list() == b.as_list()


def _only_contracts(equation: str, operands: list[tf.Tensor]) -> bool:
    """No index is summed or broadcast outside the product itself."""
    left, _, output = equation.partition("->")
    terms = [*left.split(","), output]
    if len(operands) != 2 or "." in equation or any(len(set(term)) < len(term) for term in terms):
        return False
    return all(sum(index in term for term in terms) >= 2 for index in "".join(terms))
