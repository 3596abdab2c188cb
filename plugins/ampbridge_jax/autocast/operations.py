"""The primitives by what autocast does with them, and one use of a primitive."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from jax import lax

from ampbridge.backend import Tensor, word_set
from ampbridge_jax.autocast.values import Parameter, Value
from ampbridge_jax.private import equations, sources

PRODUCTS = word_set("dot_general ragged_dot_general conv_general_dilated")
RESHAPES = word_set(
    "reshape transpose squeeze expand_dims copy convert_element_type sharding_constraint reshard name"
)
"""A bias may follow a projection through these."""
VIEWS = RESHAPES | word_set(
    "broadcast_in_dim slice dynamic_slice split unstack rev stop_gradient stage device_put pvary mesh_cast"
)
ARITHMETIC = word_set("add add_any sub mul div")
ACTIVATIONS = word_set("tanh logistic")
FOLLOWERS = (VIEWS | ARITHMETIC | ACTIVATIONS) | word_set(
    """abs neg sign max min clamp select_n erf erfc eq ne lt le gt ge is_finite argmax argmin reduce_max reduce_min
    reduce_window_max reduce_window_min concatenate stack tile pad gather dynamic_update_slice top_k all_gather
    all_to_all ppermute"""
)
"""What `native` runs in half precision when it is given half operands. All else runs as it was written."""

AS_WRITTEN = word_set(
    """bitcast_convert_type ffi_call pure_callback io_callback debug_callback debug_print get swap addupdate
    new_ref ref freeze nextafter"""
)
"""`exact` cannot widen these."""
SOLVERS = word_set("custom_linear_solve")
"""Linear algebra stays in float32, as under torch's autocast, although it is made of products."""

SCATTERS = {
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-mul": lax.scatter_mul,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}
"""Each holds a small jaxpr that is traced for one type, so it is made again through its function."""


@dataclass(eq=False)
class Operation:
    """`dtypes` are those of the operands as the program wrote them."""

    primitive: Any
    params: Mapping[str, Any]
    dtypes: Sequence[Any]
    callers: Callable[[], Sequence[CodeType]]

    @property
    def name(self) -> str:
        return str(self.primitive.name)

    @functools.cached_property
    def function_kind(self) -> str | None:
        """The kind of the library function that this is a part of."""
        return sources.kind_of(self.callers())

    def bind(self, operands: Sequence[Tensor], **changes: Any) -> list[Tensor]:
        if self.name in SCATTERS:
            settings = {key: value for key, value in self.params.items() if not key.startswith("update_")}
            return [SCATTERS[self.name](*operands, **settings)]
        return equations.bind(self.primitive, {**self.params, **changes}, operands)

    def product_kind(self, values: Sequence[Value]) -> str:
        if self.name == "conv_general_dilated":
            return "conv"
        return "linear" if any(isinstance(value.tag, Parameter) for value in values) else "matmul"

    def features(self, values: Sequence[Value], result: Tensor) -> int:
        """How many elements this projection's bias has."""
        numbers = self.params.get("dimension_numbers")
        if self.name != "dot_general":
            return int(result.shape[-1 if numbers is None else numbers.out_spec[1]])
        assert numbers is not None
        side = int(isinstance(values[1].tag, Parameter))
        return math.prod(n for axis, n in enumerate(values[side].array.shape) if axis not in numbers[0][side])


class Summary(NamedTuple):
    """What a jaxpr holds, at any depth."""

    names: frozenset[str]
    dtypes: frozenset[Any]
    size: int
    masks: int
    """How many seeded dropout masks it draws."""


_SUMMARIES: weakref.WeakKeyDictionary[Any, Summary] = weakref.WeakKeyDictionary()


def summary(jaxpr: Any) -> Summary:
    jaxpr = equations.opened(jaxpr)[0]
    if jaxpr not in _SUMMARIES:
        names, size, masks = {equation.primitive.name for equation in jaxpr.eqns}, len(jaxpr.eqns), 0
        variables = (v for equation in jaxpr.eqns for v in (*equation.invars, *equation.outvars))
        dtypes = {getattr(variable.aval, "dtype", None) for variable in variables}
        for equation in jaxpr.eqns:
            masks += masks_of(equation.primitive.name, equation.params)
            for inner in map(summary, equations.inner_jaxprs(equation.params)):
                names, dtypes, size = names | inner.names, dtypes | inner.dtypes, size + inner.size
        _SUMMARIES[jaxpr] = Summary(frozenset(names), frozenset(dtypes), size, masks)
    return _SUMMARIES[jaxpr]


def masks_of(name: str, params: Mapping[str, Any]) -> int:
    """A branch takes as many sites as the longest one does."""
    most = max((summary(inner).masks for inner in equations.inner_jaxprs(params)), default=0)
    return most * int(params["length"]) if name == "scan" else most + (name == "ampbridge_mask")
