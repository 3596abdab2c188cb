"""Standing between a program and JAX's current trace.

Private: the methods of `jax.core.Trace`, and the stores by which `custom_vjp` learns what its function returned.
"""

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import core, linear_util

from ampbridge_jax.undo import surely

with jax.core.eval_context(), core.take_current_trace() as _EAGER:
    pass


class Relay(jax.core.Trace):
    """A trace with no tracers of its own. It is shown each primitive, and binds what it likes in the `parent`."""

    def __init__(self) -> None:
        super().__init__()
        self.parent = beneath_relays()
        self.requires_low = self.parent.requires_low

    @abstractmethod
    def on_primitive(self, primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
        """Return what `primitive.bind` should."""

    @abstractmethod
    def on_jaxpr(self, jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
        """Return the results of `jaxpr`. A primitive that carries Python functions comes in this way."""

    @abstractmethod
    def on_staged(self, value: Any, staged: Any) -> Any:
        """Return `staged`, which is a Python or NumPy `value` as an array."""

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: Mapping[str, Any], /) -> Any:
        with core.set_current_trace(self.parent):
            return self.on_primitive(primitive, operands, params)

    def stage_value(self, value: Any) -> Any:
        with core.set_current_trace(self.parent):
            return self.on_staged(value, self.parent.stage_value(value))

    def _traced(
        self, primitive: Any, functions: Sequence[Any], operands: Sequence[Any], params: Mapping[str, Any]
    ) -> tuple[list[Any], Any]:
        with core.set_current_trace(self.parent):
            bind = functools.partial(primitive.bind, subfuns=tuple(functions), **params)
            jaxpr, shapes = jax.make_jaxpr(bind, return_shape=True)(*operands)
            return self.on_jaxpr(jaxpr, operands), shapes

    def process_custom_jvp_call(
        self, primitive: Any, function: Any, rule: Any, operands: Sequence[Any], /, **params: Any
    ) -> list[Any]:
        return self._called(primitive, (function, rule), operands, params)

    def process_custom_vjp_call(
        self,
        primitive: Any,
        function: Any,
        forward: Any,
        backward: Any,
        operands: Sequence[Any],
        /,
        **params: Any,
    ) -> list[Any]:
        return self._called(primitive, (function, forward, backward), operands, params)

    def _called(
        self, primitive: Any, functions: Sequence[Any], operands: Sequence[Any], params: Mapping[str, Any]
    ) -> list[Any]:
        results, _ = self._traced(primitive, functions, operands, params)
        # The caller expects that either the function or its rule has run, and here both may have.
        if any(map(_is_filled, functions[1].stores)):
            for store in filter(_is_filled, functions[0].stores):
                store.reset()
        return results

    def process_shard_map(self, primitive: Any, function: Any, operands: Sequence[Any], **params: Any) -> Any:
        returned = []

        def bind(*arrays: Any) -> list[Any]:
            returned.append(primitive.bind(*arrays, subfuns=(function,), **params))
            return list(returned[0])

        with core.set_current_trace(self.parent):
            results = self.on_jaxpr(jax.make_jaxpr(bind)(*operands), operands)
        return returned[0].update(results)

    def cur_qdd(self, value: Any) -> Any:
        return self.parent.cur_qdd(value)


def _is_filled(store: Any) -> bool:
    try:
        return store is not None and hasattr(store, "val")
    except linear_util.StoreException:  # Reading an empty one raises this.
        return False


def current() -> Any:
    with core.take_current_trace() as trace:
        return trace


def beneath_relays() -> Any:
    trace = current()
    return trace.parent if isinstance(trace, Relay) else trace


def is_eager() -> bool:
    """Whether no transformation of JAX's is under way."""
    return beneath_relays() is _EAGER


def using(trace: Any = _EAGER) -> AbstractContextManager[None]:
    return surely(core.set_current_trace(trace))


def concrete(array: Any) -> Any:
    """The value that an array has, also under an eager `jax.vjp`, or None."""
    return array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array
