"""The mixed policy that one of Keras's built-in layers is given while it runs.

The layer is not changed: `compute_dtype` reads as the half type on this thread, and Keras does the casting. On a GPU
no operation inside it is intercepted. On any other device, those that lack a sound half kernel are emulated.
"""

from typing import Any

import tensorflow as tf

from ampbridge.backend import map_nested
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast import native, operations
from ampbridge_tensorflow.autocast.emulation import Rounded, is_half
from ampbridge_tensorflow.private import Function
from ampbridge_tensorflow.private.dispatch import Signature
from ampbridge_tensorflow.private.variables import KerasVariable


def _read(value: Any) -> Any:
    """Keras hands its variables to some operations as they are. Reading one casts it."""
    return tf.convert_to_tensor(value) if isinstance(value, KerasVariable | tf.Variable) else value


class KerasPolicy:
    """The policy of the built-in layer that is running, which computes in `dtype`."""

    def __init__(self, dtype: tf.DType) -> None:
        self.dtype = dtype
        self.intercepts = dtype is not tf.float32 and not devices.has_tensor_cores(dtype.name)
        self._latest: Rounded | None = None

    def handle(
        self, signature: Signature, inputs: list[Any], attributes: dict[str, Any], run: Function
    ) -> Any:
        """Run one of the layer's operations, on a device that is not a GPU. This is a `dispatch.Handler`."""
        name, half, latest = signature.name, self.dtype, self._latest
        inputs = [
            map_nested(_read, x) if generic else x
            for x, generic in zip(inputs, signature.generic, strict=True)
        ]
        if not any(
            is_half(x, half) for each in inputs for x in (each if type(each) in (list, tuple) else [each])
        ):
            return run(inputs, attributes)
        if operations.is_product(name, inputs):
            self._latest = native.multiply(name, inputs, attributes, run, half)
            return self._latest.output
        if latest is None or inputs[0] is not latest.output:
            return native.compute(name, inputs, attributes, run, half)
        if name in operations.ADDITIONS or name == "BiasAdd":
            self._latest = None
            return native.compute(name, inputs, attributes, run, half, latest.unrounded)
        result = native.compute(name, inputs, attributes, run, half)
        if name in operations.AFTER_PRODUCT:
            self._latest = latest.rearranged(result, run, inputs, attributes)
        return result
