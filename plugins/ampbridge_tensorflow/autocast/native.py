"""Which operations on half tensors go to the device's own kernels under `native`. The others are emulated."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast import operations, products
from ampbridge_tensorflow.autocast.emulation import Rounded, emulate
from ampbridge_tensorflow.private import Function, compilers, dispatch

_SMALL = 2**12


def multiply(
    name: str,
    inputs: list[Any],
    attributes: dict[str, Any],
    run: Function,
    half: tf.DType,
    *,
    jit: bool = False,
) -> Rounded:
    """Compute a product of half tensors, with sums in float32 or wider. `jit` says that `run` uses XLA."""
    if products.shares_a_matrix(name, inputs, attributes):
        flat, settings, restore = products.as_matrices(inputs, attributes)
        matmul = functools.partial(dispatch.run_named, "MatMul")
        output, unrounded = multiply("MatMul", flat, settings, matmul, half)
        return Rounded(restore(output), unrounded and (lambda: restore(unrounded())))
    if _has_product(name, inputs, attributes, half, in_xla=jit or compilers.in_xla()):
        return Rounded(run(inputs, attributes | {"Tout": half} if "Tout" in attributes else attributes))
    if name == "Einsum" and _is_too_small_for_onednn(inputs[0], half):
        double = run([[tf.cast(x, tf.float64) for x in inputs[0]]], attributes)
        return Rounded(tf.cast(double, half), lambda: tf.cast(double, tf.float32))
    return emulate(None if jit else name, inputs, attributes, run, half)


def _is_too_small_for_onednn(operands: list[tf.Tensor], half: tf.DType) -> bool:
    """In a graph, oneDNN takes longer to start a float32 einsum than Eigen takes for a small float64 one."""
    if tf.executing_eagerly() or not compilers.uses_onednn() or compilers.in_xla() or devices.has_gpu():
        return False
    return all(x.dtype is half and (x.shape.num_elements() or _SMALL) < _SMALL for x in operands)


def compute(
    name: str,
    inputs: list[Any],
    attributes: dict[str, Any],
    run: Function,
    half: tf.DType,
    unrounded: Callable[[], tf.Tensor] | None = None,
) -> Any:
    """Run any other operation on half tensors. `unrounded` gives a product that it adds a bias to."""
    if unrounded is None and (_rounds_once(name, inputs, attributes) or devices.has_tensor_cores(half.name)):
        return run(inputs, attributes)
    return emulate(name, inputs, attributes, run, half, unrounded).output


def _rounds_once(name: str, inputs: list[Any], attributes: dict[str, Any]) -> bool:
    """Whether a CPU has a half kernel for it that forms no sum, forward or backward. Such sums stop growing."""
    if name in operations.BROADCASTING:
        shapes = [x.shape for x in inputs if isinstance(x, tf.Tensor) and x.dtype.is_floating]
        shapes = [shape for shape in shapes if shape.rank != 0]
        if name == "SelectV2" and shapes and not isinstance(inputs[0], tf.Tensor):
            return False
        if name == "SelectV2" and shapes:
            shapes.append(tf.broadcast_static_shape(shapes[0], inputs[0].shape))
        return all(_match(shape, shapes[0]) for shape in shapes)
    if name == "MaxPool":
        return bool(tf.compat.as_str(attributes.get("data_format") or "NHWC") == "NHWC")
    return name in operations.WITHOUT_SUMS


def _has_product(
    name: str, inputs: list[Any], attributes: dict[str, Any], half: tf.DType, *, in_xla: bool
) -> bool:
    """Return whether the device has half kernels for this product and its gradients.

    On a CPU those kernels are oneDNN's. Any other half product runs in Eigen, which is slower than float32,
    truncates instead of rounding, and sums in the half type. XLA uses neither library.
    """
    if not devices.has_half_kernels(half.name):
        return False
    if devices.has_gpu():
        return not name.startswith("Sparse") and dispatch.accepts(name, half)
    if in_xla:
        return False
    if name == "MatMul":
        return True
    if name in operations.BATCHED_PRODUCTS:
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
