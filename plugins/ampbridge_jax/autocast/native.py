"""`native` arithmetic: products in the half type, and between them whatever is safe in it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ampbridge.backend import FORMATS, Casting, Tensor
from ampbridge_jax.autocast.biases import with_bias
from ampbridge_jax.autocast.fp8 import fp8_product, is_quantized
from ampbridge_jax.autocast.operations import (
    ACTIVATIONS,
    ARITHMETIC,
    FOLLOWERS,
    RESHAPES,
    VIEWS,
    Operation,
    Summary,
)
from ampbridge_jax.autocast.products import half_product
from ampbridge_jax.autocast.repeats import bind_summing_in_float32
from ampbridge_jax.autocast.rules import Rules, Scope, bias_place, verdict_on
from ampbridge_jax.autocast.values import (
    FLOAT32,
    FLOATS,
    HALVES,
    Constant,
    Inside,
    Parameter,
    Projection,
    Statistic,
    Value,
    cast,
)


class NativeRules(Rules):
    def __init__(self, casting: Casting, *, reduces_in_float32: bool = False) -> None:
        super().__init__(casting)
        self._reduces_in_float32 = reduces_in_float32

    def parameter(self, array: Tensor, tag: Parameter) -> Value:
        """It is cast where it is used, so a scan over stacked layers holds one layer's copy at a time."""
        return Value(array, tag)

    def carried(self, dtype: Any) -> Any:
        return dtype

    def for_tangents(self) -> Rules:
        return NativeRules(self.casting)

    def settled(self, value: Value) -> Value:
        return Value(cast(value.array, self.half)) if isinstance(value.tag, Inside) else value

    def leaves_alone(
        self, operation: Operation, inside: Summary, values: Sequence[Value], scope: Scope
    ) -> bool:
        pairs = zip(values, operation.dtypes, strict=True)
        is_plain = all(v.dtype == dtype and not isinstance(v.tag, Parameter | Inside) for v, dtype in pairs)
        return inside.dtypes.isdisjoint(FLOATS) or (is_plain and not self.casting.has_lists)

    # Products

    def product(self, operation: Operation, values: Sequence[Value], scope: Scope) -> Value:
        values, kind = [self.settled(value) for value in values], operation.product_kind(values)
        rest = [value.array for value in values[2:]]
        is_half = self.casting.precision(kind, verdict_on(values, scope)) == "half"
        if not is_half or (kind == "matmul" and _needs_float32(operation)):
            wide = FLOAT32 if operation.dtypes[0] in HALVES else operation.dtypes[0]
            operands = [cast(self._working_copy(value), wide) for value in values[:2]]
            precision = _plain_precision(operation)
            return Value(
                *operation.bind([*operands, *rest], preferred_element_type=wide, precision=precision)
            )
        if is_quantized(self.casting, operation, values, scope):
            result = fp8_product(operation, [cast(value.array, self.half) for value in values], self.casting)
            return Value(result, Projection(operation.features(values, result)))
        asks_for_float32 = (
            operation.dtypes[0] in HALVES and operation.params["preferred_element_type"] == FLOAT32
        )
        is_wide = [self._reduces_in_float32 and isinstance(value.tag, Parameter) for value in values[:2]]
        result = half_product(operation, [v.array for v in values], self.half, asks_for_float32, is_wide)
        return Value(result, None if kind == "matmul" else Projection(operation.features(values, result)))

    def _working_copy(self, value: Value) -> Tensor:
        is_rounded = isinstance(value.tag, Parameter) and value.tag.is_rounded
        return cast(value.array, self.half) if is_rounded else value.array

    # All else

    def other(self, operation: Operation, values: Sequence[Value], scope: Scope) -> list[Value]:
        name, first = operation.name, values[0].tag if values else None
        if name in VIEWS and isinstance(first, Parameter | Constant | Statistic):
            return self._views(operation, values)
        if name == "gather" and isinstance(first, Parameter) and first.is_rounded:
            return [Value(cast(result, self.half)) for result in _as_written(operation, values)]
        kind = scope.kind or operation.function_kind or _own_kind(operation, values)
        values = [value if value.tag == Inside(kind) else self.settled(value) for value in values]
        precision = self.casting.precision(kind, scope.verdict)
        if precision == "full":
            return [Value(result) for result in _as_written(operation, values)]
        if precision == "half" and kind != "other":
            values = [self._lowered(value) for value in values]
        if kind in ("norm", "softmax"):
            is_half = any(value.dtype in HALVES or isinstance(value.tag, Inside) for value in values)
            tag = Inside(kind) if is_half and (precision == "half" or kind == "norm") else None
            return [Value(x, tag if x.dtype == FLOAT32 else None) for x in _as_written(operation, values)]
        return self._following(operation, values, kind, is_asked=precision == "half")

    def _lowered(self, value: Value) -> Value:
        return Value(cast(value.array, self.half)) if value.tag is None and value.dtype == FLOAT32 else value

    def _views(self, operation: Operation, values: Sequence[Value]) -> list[Value]:
        tag, results = values[0].tag, bind_summing_in_float32(operation, values)
        if isinstance(tag, Parameter):
            tags = [tag._replace(size=min(tag.size, x.size)) if x.dtype in FLOATS else None for x in results]
            return [Value(*pair) for pair in zip(results, tags, strict=True)]
        return [Value(result, tag) for result in results]

    def _following(
        self, operation: Operation, values: Sequence[Value], kind: str, is_asked: bool
    ) -> list[Value]:
        """The result is half if the operands are, apart from biases, working copies and constants in its range."""
        name, bias = operation.name, bias_place(operation, values)
        floats = {place: value for place, value in enumerate(values) if operation.dtypes[place] in FLOATS}
        joining = {
            place for place, value in floats.items() if place == bias or self._joins(name, value, is_asked)
        }
        is_half = {value.dtype for place, value in floats.items() if place not in joining} == {self.half}
        is_safe = name in FOLLOWERS and (is_asked or not _is_hazard(name, values))
        if not is_half or not (is_safe or kind == "activation"):
            return [Value(result) for result in _as_written(operation, values)]
        if name == "convert_element_type" and operation.params["new_dtype"] == operation.dtypes[0] == FLOAT32:
            return list(values)
        if is_safe and not (joining and name in ARITHMETIC):
            types = [self.half if place in floats else value.dtype for place, value in enumerate(values)]
            tag = values[0].tag if name in RESHAPES else None
            return [Value(x, tag) for x in _in_types(operation, values, types)]
        if bias is not None and (y := with_bias(values[1 - bias].array, values[bias].array)) is not None:
            return [Value(y)]
        # A constant keeps its digits in this way, and a bias's gradient is summed in float32. XLA fuses the casts.
        values = [Value(cast(v.array, self.half)) if isinstance(v.tag, Parameter) else v for v in values]
        return [
            Value(cast(x, self.half) if x.dtype == FLOAT32 else x) for x in _as_written(operation, values)
        ]

    def _joins(self, name: str, value: Value, is_asked: bool) -> bool:
        if isinstance(value.tag, Constant):
            if name in ARITHMETIC and np.size(value.array) > 1 and not is_asked:  # It may be an accumulator.
                return False
            size, limits = abs(value.tag.number), FORMATS[self.casting.dtype]
            return not 0 < size < math.inf or limits.smallest_normal <= size <= limits.largest
        return isinstance(value.tag, Parameter) and (value.tag.is_rounded or is_asked)


def _as_written(operation: Operation, values: Sequence[Value]) -> list[Tensor]:
    return _in_types(operation, values, operation.dtypes)


def _in_types(operation: Operation, values: Sequence[Value], dtypes: Sequence[Any]) -> list[Tensor]:
    operands = [Value(cast(v.array, dtype), v.tag) for v, dtype in zip(values, dtypes, strict=True)]
    return bind_summing_in_float32(operation, operands)


def _own_kind(operation: Operation, values: Sequence[Value]) -> str:
    if operation.name in ARITHMETIC and not any(isinstance(value.tag, Constant) for value in values):
        return "elementwise"
    return "activation" if operation.name in ACTIVATIONS else "other"


def _is_hazard(name: str, values: Sequence[Value]) -> bool:
    """A square overflows float16 at 256, and a quotient's gradient holds one."""
    if name == "div":
        return not isinstance(values[1].tag, Constant)
    return name == "mul" and values[0].array is values[1].array


def _needs_float32(operation: Operation) -> bool:
    """An outer product sums nothing, and `precision=HIGHEST` is how JAX code asks for all of float32's digits."""
    if operation.name == "dot_general" and not operation.params["dimension_numbers"][0][0]:
        return True
    is_highest = operation.params["precision"] == (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
    return is_highest and jax.config.jax_default_matmul_precision is None and operation.dtypes[0] == FLOAT32


def _plain_precision(operation: Operation) -> Any:
    """An algorithm that was chosen for half operands would round these again."""
    precision = operation.params["precision"]
    return precision if isinstance(precision, tuple) else None
