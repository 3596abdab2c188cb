"""Operations that use an element at many places, whose gradient is therefore a sum.

JAX takes that sum in the operand's type, where torch, TensorFlow and Paddle take it in float32. In bfloat16 on a CPU,
half of the gradient of a value that is broadcast over a 32 x 32 image would be lost.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from ampbridge.backend import Tensor
from ampbridge_jax.autocast.operations import ARITHMETIC, Operation
from ampbridge_jax.autocast.values import FLOAT32, HALVES, Constant, Value, cast

_BROADCASTING = ARITHMETIC | {"max", "min"}


def bind_summing_in_float32(operation: Operation, values: Sequence[Value]) -> list[Tensor]:
    """The results have the bits of the half operation, since float32 has more than twice the digits."""
    halves = [value for value in values if value.dtype in HALVES]
    if not any(_is_repeated(operation, value, values) for value in halves):
        return operation.bind([value.array for value in values])
    wide = [cast(value.array, FLOAT32) if value.dtype in HALVES else value.array for value in values]
    return [cast(result, halves[0].dtype) for result in operation.bind(wide)]


def for_every_turn(value: Value) -> Callable[[], Tensor]:
    """Call this outside a scan, and its result in the body. The turns' gradients are then added up in float32."""
    if value.dtype not in HALVES or isinstance(value.tag, Constant):
        return lambda: value.array
    wide = cast(value.array, FLOAT32)
    return lambda: cast(wide, value.dtype)


def _is_repeated(operation: Operation, value: Value, values: Sequence[Value]) -> bool:
    """Sizes may be symbolic, as under `jax.export`, and can then only be compared for equality."""
    name, params, shape = operation.name, operation.params, np.shape(value.array)
    if isinstance(value.tag, Constant):
        return False
    if name in _BROADCASTING:
        return bool(shape != lax.broadcast_shapes(*(np.shape(other.array) for other in values)))
    if name == "broadcast_in_dim":
        return bool(math.prod(params["shape"]) != math.prod(shape))
    if name == "pad":
        return value is values[1]
    return name == "tile" or (name == "gather" and not params["unique_indices"])
