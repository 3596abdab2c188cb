"""Reading and binding the equations of a jaxpr.

Private: the parameters of the primitives that hold jaxprs, which differ between releases, and an equation's traceback.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util


def bind(primitive: Any, params: Mapping[str, Any], operands: Sequence[Any]) -> list[Any]:
    results = primitive.bind(*operands, **primitive.get_bind_params(dict(params)))
    return list(results) if primitive.multiple_results else [results]


def result_types(primitive: Any, params: Mapping[str, Any], operands: Sequence[Any]) -> list[Any]:
    types, _ = primitive.abstract_eval(*map(jax.typeof, operands), **params)
    return list(types) if primitive.multiple_results else [types]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any], Sequence[Any]]:
    """A jaxpr that may be closed, as an open one, its variables for constants and their values."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, inner.constvars, getattr(jaxpr, "consts", ())


def inner_jaxprs(params: Mapping[str, Any]) -> Iterator[Any]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
                yield item


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def manual_axes(params: Mapping[str, Any]) -> Any:
    return params.get("newly_manual_axes", params.get("manual_axes"))


def location(equation: Any) -> AbstractContextManager[Any]:
    """A context in which what is bound keeps the equation's names and source line, for profiles and errors."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    context: AbstractContextManager[Any] = source_info_util.user_context(
        equation.source_info.traceback, name_stack=names
    )
    return context


def callers(equation: Any | None) -> Callable[[], Sequence[CodeType]]:
    """The functions that made an equation, or that are running now, innermost first."""

    def find() -> Sequence[CodeType]:
        traceback = (source_info_util.current() if equation is None else equation.source_info).traceback
        return () if traceback is None else list(traceback.raw_frames()[0])

    return find


def narrowed_callback(params: Mapping[str, Any], narrower: Mapping[Any, Any]) -> dict[str, Any]:
    """The parameters by which a `pure_callback` or an `io_callback` gives its results in `narrower` types."""
    callback = params["callback"]
    types = tuple(old.update(dtype=narrower.get(old.dtype, old.dtype)) for old in params["result_avals"])

    def narrowed(*operands: Any) -> list[Any]:
        return [np.asarray(result, own.dtype) for result, own in zip(callback(*operands), types, strict=True)]

    return {"callback": narrowed, "result_avals": types}
