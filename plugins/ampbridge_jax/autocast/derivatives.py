"""Entering `custom_jvp` and `custom_vjp`. The function and its rule are each traced as written, and then cast."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ampbridge.backend import Tensor
from ampbridge_jax.autocast import layers
from ampbridge_jax.autocast.control import Body, parts
from ampbridge_jax.autocast.interpreter import Interpreter
from ampbridge_jax.autocast.operations import Operation
from ampbridge_jax.autocast.values import Inside, Parameter, Tag, Value, cast
from ampbridge_jax.private import equations
from ampbridge_jax.undo import surely


class _Custom:
    """One call of such a function. Whichever of it and its rule runs first decides the types of the results."""

    def __init__(self, interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> None:
        self._operation, self._start = operation, interpreter.fork(operation.function_kind)
        self._start.rules = interpreter.rules.for_tangents()
        self.arrays, self._tags = parts(interpreter, values)
        self._jaxpr = equations.opened(operation.params["call_jaxpr"])[0]
        self._written = [variable.aval for variable in self._jaxpr.invars]
        self._dtypes: list[Any] | None = None
        self._result_tags: list[Tag] = []
        interpreter.pass_sites(operation)

    def _settled(self, values: Sequence[Value]) -> list[Tensor]:
        if self._dtypes is None:
            self._dtypes = [value.dtype for value in values]
            self._result_tags = [value.tag if isinstance(value.tag, Inside) else None for value in values]
        return [cast(value.array, dtype) for value, dtype in zip(values, self._dtypes, strict=True)]

    def results(self, arrays: Sequence[Tensor]) -> list[Value]:
        return [Value(*pair) for pair in zip(arrays, self._result_tags, strict=True)]

    def function(self, *arrays: Tensor) -> list[Tensor]:
        return self._settled(
            Body(self._start, self._operation.params["call_jaxpr"], self._tags).values(arrays)
        )

    def _of(self, places: Sequence[int], operands: Sequence[Tensor]) -> Any:
        """The original as a function of only the operands at these `places`."""

        def partly(*moving: Tensor) -> list[Tensor]:
            given = dict(zip(places, moving, strict=True))
            with surely(layers.CACHE_KEY(layers.THREAD.cache_key)):
                return self._operation.bind([given.get(place, x) for place, x in enumerate(operands)])

        return partly

    def jvp(self, primals: Sequence[Tensor], tangents: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
        places = [place for place, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]

        def rule(operands: Sequence[Tensor], moving: Sequence[Tensor]) -> Any:
            results, found = jax.jvp(self._of(places, operands), [operands[p] for p in places], moving)
            return results, [x for x in found if x.dtype != jax.dtypes.float0]

        jaxpr = jax.make_jaxpr(rule)(self._written, [self._written[place] for place in places])
        tags = [
            self._tags[place] if isinstance(self._tags[place], Parameter | Inside) else None
            for place in places
        ]
        values = Body(self._start, jaxpr, [*self._tags, *tags]).values(
            [*primals, *(tangents[p] for p in places)]
        )
        count = len(self._jaxpr.outvars)
        results, found = self._settled(values[:count]), iter(values[count:])
        return results, [
            cast(next(found).array, x.dtype)
            if _is_inexact(x)
            else SymbolicZero(jax.typeof(x).to_tangent_aval())
            for x in results
        ]

    def forward(self, *operands: Any) -> tuple[list[Tensor], "_Residuals"]:
        places = [place for place, operand in enumerate(operands) if operand.perturbed]

        def rule(*arrays: Tensor) -> Any:
            return jax.vjp(self._of(places, arrays), *(arrays[place] for place in places))

        jaxpr, (shapes, pullback) = jax.make_jaxpr(rule, return_shape=True)(*self._written)
        values, count = Body(self._start, jaxpr, self._tags).values([x.value for x in operands]), len(shapes)
        facts = _Facts(jaxpr, pullback, places, [value.tag for value in values[count:]], operands)
        return self._settled(values[:count]), _Residuals([value.array for value in values[count:]], facts)

    def backward(self, residuals: "_Residuals", gradients: Sequence[Any]) -> tuple[Tensor | None, ...]:
        facts, count = residuals.facts, len(gradients)
        moving = [place for place, kind in enumerate(facts.types[:count]) if _is_inexact(kind)]

        def rule(saved: Sequence[Tensor], given: Sequence[Tensor]) -> Any:
            known = dict(zip(moving, given, strict=True))
            whole = [known.get(p, _no_gradient(kind)) for p, kind in enumerate(facts.types[:count])]
            return facts.structure.unflatten(saved)(whole)

        jaxpr = jax.make_jaxpr(rule)(facts.types[count:], [facts.types[place] for place in moving])
        given = [
            jnp.zeros_like(g.aval) if type(g) is SymbolicZero else g
            for g in map(gradients.__getitem__, moving)
        ]
        values = Body(self._start, jaxpr, [*facts.tags, *[None] * len(given)]).values(
            [*residuals.arrays, *given]
        )
        found = dict(zip(facts.places, values, strict=True))
        return tuple(
            cast(found[p].array, dtype) if p in found else None for p, dtype in enumerate(facts.dtypes)
        )


class _Facts:
    """What the backward rule needs to know of the forward one."""

    def __init__(
        self, jaxpr: Any, pullback: Any, places: Sequence[int], tags: Sequence[Tag], operands: Sequence[Any]
    ) -> None:
        self.types, self.structure = list(jaxpr.out_avals), jax.tree.structure(pullback)
        self.places, self.tags, self.dtypes = places, tags, [jax.typeof(x.value).dtype for x in operands]


@jax.tree_util.register_pytree_node_class
class _Residuals:
    def __init__(self, arrays: Sequence[Tensor], facts: _Facts) -> None:
        self.arrays, self.facts = arrays, facts

    def tree_flatten(self) -> tuple[Sequence[Tensor], _Facts]:
        return self.arrays, self.facts

    @classmethod
    def tree_unflatten(cls, facts: _Facts, arrays: Sequence[Tensor]) -> "_Residuals":
        return cls(arrays, facts)


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _no_gradient(kind: Any) -> Any:
    return None if _is_inexact(kind) else np.zeros(kind.shape, jax.dtypes.float0)


def custom_jvp(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    custom = _Custom(interpreter, operation, values)
    function = jax.custom_jvp(custom.function)
    function.defjvp(custom.jvp, symbolic_zeros=True)
    return custom.results(function(*custom.arrays))


def custom_vjp(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    custom = _Custom(interpreter, operation, values)
    function = jax.custom_vjp(custom.function)
    function.defvjp(custom.forward, custom.backward, symbolic_zeros=True)
    return custom.results(function(*custom.arrays))
