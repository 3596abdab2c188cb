"""Which operations of the user's code follow their operands into half precision under `native`.

Any operation that is not in `OPERATIONS` runs in float32. That takes in sums, powers, exponentials, logarithms and
anything with a float32 operand, so a loss or a mask of -1e9 keeps float32's range.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ampbridge.backend import FORMATS
from ampbridge_tensorflow.autocast import halves, lineage, native, operations
from ampbridge_tensorflow.autocast.rounding import is_floating, map_floating
from ampbridge_tensorflow.private import Function, callers

OPERATIONS = operations.MOVES | operations.RECTIFIERS | operations.ARITHMETIC

_NUMBER = "_ampbridge_number"
_SMALLEST_FACTOR, _LARGEST_FACTOR = 2**-8, 2
"""A factor between these, such as attention's or dropout's, is not there to change a value's range."""
_OF_NUMBERS: dict[str, Callable[[float], float]] = {
    "Cast": float,
    "Sqrt": lambda x: math.sqrt(abs(x)),
    "Rsqrt": lambda x: abs(x) ** -0.5 if x else math.inf,
}


def number_in(value: object) -> float | None:
    """Return a Python number, or the one that a scalar tensor was made from."""
    return float(value) if isinstance(value, int | float | np.floating) else getattr(value, _NUMBER, None)


def note_number(tensor: tf.Tensor, value: object) -> None:
    """If a tensor was converted from a number, remember that."""
    if tensor is not value and (number := number_in(value)) is not None:
        setattr(tensor, _NUMBER, number)


def follow_number(name: str, inputs: list[Any], result: Any) -> None:
    """Keep knowing a number such as `sqrt(cast(depth))`."""
    if name not in _OF_NUMBERS or not is_floating(result) or result.shape.rank != 0:
        return
    value = inputs[0]
    if isinstance(value, tf.Tensor) and value.dtype is tf.int32:  # TensorFlow keeps these on the host.
        known = tf.get_static_value(value)
        value = None if known is None else int(known)
    if (number := number_in(value)) is not None:
        setattr(result, _NUMBER, _OF_NUMBERS[name](number))


def _is_moderate(name: str, position: int, value: object, half: tf.DType) -> bool:
    """Whether it is a number that may be rounded to the half type in this place."""
    number = number_in(value)
    if number is None:
        return False
    if name == "Mul":
        return _SMALLEST_FACTOR <= abs(number) <= _LARGEST_FACTOR
    if name == "RealDiv":
        return position == 1 and _SMALLEST_FACTOR * abs(number) <= 1 <= _LARGEST_FACTOR * abs(number)
    return name in ("SelectV2", "Maximum", "Minimum") and _holds(half, number)


def _holds(half: tf.DType, number: float) -> bool:
    return abs(number) <= FORMATS[half.name].largest and float(half.as_numpy_dtype(number)) == number


def _shrinks_what_may_overflow(name: str, operands: list[Any], half: tf.DType) -> bool:
    """Whether a number may bring a value back into range whose half form is already infinite."""
    factors = (abs(number) for x in operands if (number := number_in(x)) is not None)
    shrinks = any(factor < 1 if name == "Mul" else factor > 1 for factor in factors)
    return shrinks and any(halves.is_in_both_types(x, half) for x in operands)


def _needs_both_types(name: str, inputs: list[Any], half: tf.DType) -> bool:
    """Whether the half result may lack a range or a precision that an operation in float32 relies on."""
    if name in operations.SATURATING or (name == "Mul" and all(number_in(x) is None for x in inputs)):
        return True
    passes_on = name in operations.BROADCASTING or name in operations.RESHAPES
    return passes_on and any(halves.is_in_both_types(x, half) for x in inputs)


def _as_tensors(name: str, inputs: list[Any]) -> list[tf.Tensor]:
    if name in operations.RESHAPES:
        return [inputs[0], *(tf.convert_to_tensor(x, dtype_hint=tf.int32) for x in inputs[1:])]
    types = (tf.bool, tf.float32, tf.float32) if name == "SelectV2" else itertools.repeat(tf.float32)
    return list(map(tf.convert_to_tensor, inputs, types))


def _moved(name: str, inputs: list[Any]) -> Sequence[Any]:
    """Return the inputs whose values one of `operations.MOVES` passes on."""
    data = inputs[1 if name == "Split" else 0]
    return data if type(data) in (list, tuple) else (data,)


def _follows(name: str, inputs: list[Any], half: tf.DType, *, may_round: bool) -> bool:
    if name in operations.RESHAPES and halves.is_in_both_types(inputs[0], half):
        return True
    if name in operations.MOVES or name in operations.RECTIFIERS:
        twins = [halves.twin_of(x, half) for x in _moved(name, inputs)]
        may_round = may_round and name in operations.RECTIFIERS
        return all(twin is not None and (twin.is_equal or may_round) for twin in twins)
    operands = inputs[1:] if name == "SelectV2" else inputs
    are_half = [halves.twin_of(x, half) is not None and x.shape.rank != 0 for x in operands]
    if not (may_round and any(are_half)) or (name == "RealDiv" and are_half[1]):
        return False
    if name == "Mul" and operands[0] is operands[1]:  # A square leaves float16's range at 256.
        return False
    if not all(are_half[i] or _is_moderate(name, i, x, half) for i, x in enumerate(operands)):
        return False
    if name in ("Mul", "RealDiv") and _shrinks_what_may_overflow(name, operands, half):
        return False
    # Arithmetic on weights alone, such as an adapter's sum, makes no activation.
    origins = (lineage.origin_of(x) for x in itertools.compress(operands, are_half))
    return any(o is None or o.has_data for o in origins) and not callers.is_numerical_routine()


def _in_half(name: str, inputs: list[Any], half: tf.DType, take: Function) -> list[Any]:
    def convert(position: int, value: Any) -> Any:
        if type(value) in (list, tuple):
            return [take(x) if is_floating(x) else x for x in value]
        is_operand = name in operations.ARITHMETIC and (name, position) != ("SelectV2", 0)
        if is_operand and (number := number_in(value)) is not None:
            return tf.constant(number, half)
        return take(value) if is_floating(value) else value

    return [convert(position, value) for position, value in enumerate(inputs)]


def compute(
    name: str,
    inputs: list[Any],
    attributes: dict[str, Any],
    run: Function,
    half: tf.DType,
    take: Callable[[tf.Tensor], tf.Tensor],
    *,
    may_round: bool,
) -> Any:
    """Run one of `OPERATIONS`, in half precision if its operands are half. The result is float32.

    Args:
        name: The operation.
        inputs: Its inputs, in float32.
        attributes: Its attributes.
        run: Runs it.
        half: The half type.
        take: Gives an input in that type.
        may_round: If false, it follows its operands only where the result is the same as in float32.
    """
    twin = halves.twin_of(inputs[0], half)
    if twin is not None and name == "AddV2" and not tf.executing_eagerly() and callers.is_delaying_an_input():
        if not twin.is_equal:
            return halves.offered(run(inputs, attributes), half)
        return halves.standing_for(run([take(inputs[0]), tf.cast(inputs[1], half)], attributes))
    if not _follows(name, inputs, half, may_round=may_round):
        result = run(inputs, attributes)
        if name in operations.MOVES and all(halves.twin_of(x, half) for x in _moved(name, inputs)):
            return map_floating(lambda x: halves.offered(x, half), result)
        return result
    operands = _in_half(name, inputs, half, take)
    result = native.compute(name, operands, attributes, run, half)
    if _needs_both_types(name, inputs, half):
        wide = _as_tensors(name, inputs)
        return halves.in_both_types(name, wide, operands, result, lambda values: run(values, attributes))
    keeps_zeros = name not in operations.ARITHMETIC and all(map(halves.is_rectified, _moved(name, inputs)))
    if keeps_zeros or name in ("Relu", "Relu6"):
        result = map_floating(halves.mark_rectified, result)
    return map_floating(halves.standing_for, result)
