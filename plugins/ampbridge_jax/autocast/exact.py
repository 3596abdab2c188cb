"""`exact` arithmetic: float64 throughout, rounded at the places that docs/spec.md names."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Side, Tensor, float32_setting
from ampbridge_jax.autocast.fp8 import fp8_product, is_quantized
from ampbridge_jax.autocast.operations import AS_WRITTEN, RESHAPES, SCATTERS, VIEWS, Operation, Summary
from ampbridge_jax.autocast.rounding import rounded
from ampbridge_jax.autocast.rules import Rules, Scope, bias_place, verdict_on
from ampbridge_jax.autocast.values import (
    FLOAT64,
    FLOATS,
    HALVES,
    Constant,
    Parameter,
    Projection,
    Value,
    cast,
    dtype_of,
)
from ampbridge_jax.private import equations

_WIDER = dict.fromkeys(FLOATS - {FLOAT64}, FLOAT64) | {np.dtype("complex64"): np.dtype("complex128")}
_NARROWER = {FLOAT64: np.dtype("float32"), np.dtype("complex128"): np.dtype("complex64")}
_SETTINGS = {("norm", "add"), ("sloped", "mul")}
"""Where a constant is a norm's epsilon or an activation's slope, by the function's kind and the primitive."""


def widened(array: Tensor) -> Tensor:
    dtype = dtype_of(array)
    return cast(array, _WIDER[dtype]) if dtype in _WIDER else array


class ExactRules(Rules):
    def parameter(self, array: Tensor, tag: Parameter) -> Value:
        dtype = self.casting.dtype if tag.is_rounded else "float32"
        return Value(rounded(widened(array), dtype, gradient=True), tag)

    def carried(self, dtype: Any) -> Any:
        return _WIDER.get(dtype, dtype)

    def _round(self, array: Tensor, *, gradient: bool = True) -> Tensor:
        return rounded(widened(array), self.casting.dtype, gradient=gradient)

    def _weight(self, value: Value) -> Tensor:
        """The parameter is rounded before it is viewed, so that a broadcast's gradient is summed first."""
        return value.other() if value.other and isinstance(value.tag, Parameter) else self._round(value.array)

    def _rounds_cells(self, scope: Scope) -> bool:
        return scope.cells > 0 and self.casting.precision("linear", scope.verdict) == "half"

    def entering(self, value: Value, scope: Scope) -> Value:
        is_cells = isinstance(value.tag, Parameter) and self._rounds_cells(scope)
        return Value(self._weight(value)) if is_cells else value

    def crossing(self, value: Value, side: Side, scope: Scope) -> Value:
        if scope.is_outer_cell and self._rounds_cells(scope) and value.dtype in FLOATS:
            return Value(self._round(value.array, gradient=side == "output"))
        return value

    def leaves_alone(
        self, operation: Operation, inside: Summary, values: Sequence[Value], scope: Scope
    ) -> bool:
        if inside.dtypes.isdisjoint(FLOATS):
            return True
        is_plain = all(value.tag is None for value in values) and inside.size == 1
        return is_plain and inside.dtypes.isdisjoint(_WIDER)

    def product(self, operation: Operation, values: Sequence[Value], scope: Scope) -> Value:
        values = [self.entering(value, scope) for value in values]
        settings = {"precision": None, "preferred_element_type": None}
        kind = operation.product_kind(values)
        if scope.cells or self.casting.precision(kind, verdict_on(values, scope)) != "half":
            return Value(*operation.bind([widened(value.array) for value in values], **settings))
        operands = [value.array for value in values]
        for place, value in enumerate(values[:2]):
            is_weight = isinstance(value.tag, Parameter) or (kind == "conv" and place == 1)
            operands[place] = self._weight(value) if is_weight else self._round(value.array, gradient=False)
        is_fp8 = is_quantized(self.casting, operation, values, scope)
        result = (
            fp8_product(operation, operands, self.casting)
            if is_fp8
            else operation.bind(operands, **settings)[0]
        )
        return Value(self._round(result), Projection(operation.features(values, result)), lambda: result)

    def other(self, operation: Operation, values: Sequence[Value], scope: Scope) -> list[Value]:
        name = operation.name
        if name in ("pure_callback", "io_callback"):
            # JAX may call it on a thread of its own, which has no 64-bit types.
            operands = [
                cast(v.array, _NARROWER[v.dtype]) if v.dtype in _NARROWER else v.array for v in values
            ]
            results = operation.bind(operands, **equations.narrowed_callback(operation.params, _NARROWER))
            return [Value(widened(result)) for result in results]
        if name in AS_WRITTEN or (name not in SCATTERS and any(equations.inner_jaxprs(operation.params))):
            operands = [cast(v.array, dtype) for v, dtype in zip(values, operation.dtypes, strict=True)]
            return [Value(result) for result in operation.bind(operands)]
        if name in VIEWS and values[0].tag is not None:
            return self._views(operation, values)
        place = bias_place(operation, values)
        if place is not None and (unrounded := values[1 - place].other):
            return [Value(self._round(*operation.bind([unrounded(), self._weight(values[place])])))]
        operands = [self.entering(value, scope).array for value in values]
        for place, value in enumerate(values):
            number = value.tag.number if isinstance(value.tag, Constant) and value.dtype in FLOATS else None
            if number is not None and (scope.kind or operation.function_kind, name) in _SETTINGS:
                operands[place] = np.float64(float32_setting(number))
        return [Value(result) for result in self._bind(operation, operands)]

    def _bind(self, operation: Operation, operands: Sequence[Tensor]) -> list[Tensor]:
        types = {key: operation.params.get(key) for key in ("new_dtype", "dtype", "out_dtype")}
        wide = {key: _WIDER[t] for key, t in types.items() if isinstance(t, np.dtype) and t in _WIDER}
        results = operation.bind([widened(operand) for operand in operands], **wide)
        if (half := types["new_dtype"]) in HALVES:  # The model's own cast.
            return [rounded(results[0], half.name, gradient=True)]
        return results

    def _views(self, operation: Operation, values: Sequence[Value]) -> list[Value]:
        first, rest = values[0], [value.array for value in values[1:]]
        tag, results = first.tag, self._bind(operation, [first.array, *rest])
        if isinstance(tag, Constant):
            return [Value(result, tag) for result in results]
        if results[0].dtype == FLOAT64 and isinstance(tag, Parameter):

            def of_rounded(place: int) -> Tensor:
                return self._bind(operation, [self._weight(first), *rest])[place]

            return [
                Value(
                    result,
                    tag._replace(size=min(tag.size, result.size)),
                    functools.partial(of_rounded, place),
                )
                for place, result in enumerate(results)
            ]
        if results[0].dtype == FLOAT64 and operation.name in RESHAPES and (unrounded := first.other):
            return [Value(results[0], tag, lambda: self._bind(operation, [unrounded(), *rest])[0])]
        return [Value(result) for result in results]
