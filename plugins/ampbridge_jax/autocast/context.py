"""An autocast block: a trace that hands each primitive to the interpreter.

The program goes on seeing ordinary arrays of the types that it wrote, so its loops and branches still type-check, and
what it keeps after the block is an ordinary array. Beside each the block keeps the value that it really computes with,
which may be half. Under `jit` the arrays that nothing but the program looked at are dead code.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from ampbridge.backend import Tensor, Verdict
from ampbridge_jax.autocast import control, derivatives, layers
from ampbridge_jax.autocast.interpreter import Handler, Interpreter
from ampbridge_jax.autocast.operations import Operation
from ampbridge_jax.autocast.rules import Rules
from ampbridge_jax.autocast.values import Value, cast, dtype_of, literal
from ampbridge_jax.private import equations, tracing
from ampbridge_jax.undo import surely

_HANDLERS: dict[str, Handler] = {
    "jit": control.jit,
    "remat2": control.checkpoint,
    "scan": control.scan,
    "while": control.while_loop,
    "cond": control.cond,
    "shard_map": control.shard_map,
    "closed_call": control.call,
    "eval_jaxpr": control.call,
    "custom_jvp_call": derivatives.custom_jvp,
    "custom_vjp_call": derivatives.custom_vjp,
}


class _Behind:
    """The value behind each array that the program holds, for as long as it does."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def put(self, shown: Tensor, value: Value) -> None:
        if isinstance(shown, jax.Array) and (shown is not value.array or value.tag is not None):
            key, values = id(shown), self._values
            # Python would swallow a Ctrl-C that struck in a callback written in Python.
            watcher = weakref.ref(shown, functools.partial(values.pop, key))
            values[key] = watcher, value._replace(array=None) if shown is value.array else value

    def get(self, shown: Any) -> Value:
        if id(shown) not in self._values:
            return literal(shown)
        value = self._values[id(shown)][1]
        return value._replace(array=shown) if value.array is None else value

    def clear(self) -> None:
        self._values.clear()


class Block(tracing.Relay):
    """With `shows_float64`, the program sees `exact`'s own arrays, so that its constants keep all their digits."""

    def __init__(self, rules: Rules, verdicts: Mapping[str, Verdict], *, shows_float64: bool = False) -> None:
        super().__init__()
        self.behind, self.shows_float64 = _Behind(), shows_float64
        self.interpreter = Interpreter(rules, _HANDLERS, verdicts, self.behind.get)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        try:
            with (
                surely(jax.enable_x64(True)) if self.shows_float64 else contextlib.nullcontext(),
                tracing.using(self),
            ):
                yield
        finally:
            self.behind.clear()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """A context in which operations are not cast."""
        with tracing.using(self.parent), self._types():
            yield

    def _types(self) -> contextlib.AbstractContextManager[Any]:
        is_hidden = self.interpreter.rules.casting.exact and not jax.config.jax_enable_x64
        return jax.enable_x64(True) if is_hidden else contextlib.nullcontext()

    def show(self, value: Value, dtype: Any) -> Tensor:
        """The array that the program gets for `value`, where it expects this `dtype`."""
        shown = value.array if self.shows_float64 or dtype is None else cast(value.array, dtype)
        self.behind.put(shown, value)
        return shown

    def on_primitive(self, primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
        operation = Operation(primitive, params, [dtype_of(x) for x in operands], equations.callers(None))
        types = None if self.shows_float64 else equations.result_types(primitive, params, operands)
        with self._types(), surely(layers.CACHE_KEY(None)):
            values = [self.behind.get(operand) for operand in operands]
            shown = self._shown(self.interpreter.apply(operation, values), types, values, operands)
        return shown if primitive.multiple_results else shown[0]

    def on_jaxpr(self, jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
        with self._types(), surely(layers.CACHE_KEY(None)):
            values = [self.behind.get(operand) for operand in operands]
            kind = Operation(None, {}, (), equations.callers(None)).function_kind
            return self._shown(
                self.interpreter.within(kind, jaxpr, values), jaxpr.out_avals, values, operands
            )

    def on_staged(self, value: Any, staged: Any) -> Any:
        if staged is not value:
            self.behind.put(staged, literal(value)._replace(array=staged))
        return staged

    def _shown(
        self,
        results: Sequence[Value],
        types: Sequence[Any] | None,
        values: Sequence[Value],
        operands: Sequence[Any],
    ) -> list[Any]:
        given = {id(value): x for value, x in zip(values, operands, strict=True) if isinstance(x, jax.Array)}
        dtypes = [getattr(kind, "dtype", None) for kind in types or [None] * len(results)]
        return [
            given[id(result)] if id(result) in given else self.show(result, dtype)
            for result, dtype in zip(results, dtypes, strict=True)
        ]
