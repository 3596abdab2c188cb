"""Which products go to the device's half-precision kernels under `native`. The others are emulated."""

from typing import Any

import tensorflow as tf

from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast.operations import BATCHED_PRODUCTS
from ampbridge_tensorflow.autocast.products import shares_a_matrix


def has_kernel(name: str, inputs: list[Any], attributes: dict[str, Any], *, in_xla: bool) -> bool:
    """On a device that has half kernels, return whether this product and its gradients have one.

    On a CPU those kernels are oneDNN's. Any other half product runs in Eigen, which is slower than float32,
    truncates instead of rounding, and sums in the half type. XLA uses neither library.
    """
    if devices.has_gpu():
        return True
    if in_xla:
        return False
    if name == "MatMul" or shares_a_matrix(name, inputs, attributes):
        return True
    if name in BATCHED_PRODUCTS:
        return _match(inputs[0].shape[:-2], inputs[1].shape[:-2])
    if name == "Einsum":
        return _only_contracts(tf.compat.as_str(attributes["equation"]), inputs[0])
    if name == "Conv2D":
        padding, order = (tf.compat.as_str(attributes.get(key) or "") for key in ("padding", "data_format"))
        plain = padding != "EXPLICIT" and order != "NCHW"
        dilated = not set(attributes.get("dilations") or ()) <= {1}
        return plain and not dilated and _match(inputs[0].shape[3:], inputs[1].shape[2:3])
    return False


def _match(a: tf.TensorShape, b: tf.TensorShape) -> bool:
    """Whether neither shape is known to be broadcast. A size that both leave open is taken as equal."""
    return a.rank is not None and b.rank is not None and a.as_list() == b.as_list()


def _only_contracts(equation: str, operands: list[tf.Tensor]) -> bool:
    """Whether an einsum is a plain product, with no index that is summed or broadcast outside it."""
    left, _, output = equation.partition("->")
    terms = [*left.split(","), output]
    if len(operands) != 2 or "." in equation or any(len(set(term)) < len(term) for term in terms):
        return False
    return all(sum(index in term for term in terms) >= 2 for index in "".join(terms))
