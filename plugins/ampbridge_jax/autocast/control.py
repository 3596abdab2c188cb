"""Entering `jit`, loops, branches, `checkpoint` and `shard_map`. Each is built again around its cast body."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampbridge import AmpError
from ampbridge.backend import Tensor
from ampbridge_jax.autocast import layers
from ampbridge_jax.autocast.interpreter import Interpreter
from ampbridge_jax.autocast.operations import PRODUCTS, Operation, masks_of, summary
from ampbridge_jax.autocast.repeats import for_every_turn
from ampbridge_jax.autocast.values import Inside, Parameter, Tag, Value, cast
from ampbridge_jax.private import equations

_ALWAYS_ENTERED = PRODUCTS | {"ampbridge_mark", "ampbridge_mask"}
_LEAST_COMPILED, _MOST_KEPT = 24, 64
"""An eager pass compiles a `jit` of this many equations again with its casts, and a run keeps this many."""


class Body:
    """A jaxpr as a function of arrays, which have the `tags`. After a call, `results` has those of what it returned."""

    def __init__(
        self, interpreter: Interpreter, jaxpr: Any, tags: Sequence[Tag], kind: str | None = None
    ) -> None:
        self._start, self._jaxpr, self._tags = interpreter.fork(kind), jaxpr, tags
        self.results: list[Tag] = []

    def values(self, arrays: Sequence[Tensor], sites_passed: Any = 0) -> list[Value]:
        inner = self._start.fork()
        inner.sites_passed = inner.sites_passed + sites_passed
        return inner.evaluate(self._jaxpr, [Value(*pair) for pair in zip(arrays, self._tags, strict=True)])

    def __call__(self, *arrays: Tensor) -> list[Tensor]:
        results = self.values(arrays)
        self.results = [result.tag for result in results]
        return [result.array for result in results]

    def carrying(self, dtypes: Sequence[Any], *arrays: Tensor) -> list[Tensor]:
        results = map(self._start.rules.settled, self.values(arrays))
        return [cast(result.array, dtype) for result, dtype in zip(results, dtypes, strict=True)]


def parts(interpreter: Interpreter, values: Sequence[Value]) -> tuple[list[Tensor], list[Tag]]:
    values = [interpreter.rules.entering(value, interpreter.scope) for value in values]
    return [value.array for value in values], [value.tag for value in values]


def _carried(interpreter: Interpreter, variables: Sequence[Any]) -> list[Any]:
    return [interpreter.rules.carried(getattr(variable.aval, "dtype", None)) for variable in variables]


def _handed_on(jaxpr: Any) -> dict[int, int]:
    """For each result that is one of the operands, that one's place. NNX returns a model's parameters so."""
    jaxpr = equations.opened(jaxpr)[0]
    places = {id(variable): place for place, variable in enumerate(jaxpr.invars)}
    return {
        place: places[id(variable)] for place, variable in enumerate(jaxpr.outvars) if id(variable) in places
    }


def _returned(
    jaxpr: Any, values: Sequence[Value], arrays: Sequence[Tensor], tags: Sequence[Tag]
) -> list[Value]:
    same = _handed_on(jaxpr)
    pairs = enumerate(zip(arrays, tags, strict=True))
    return [values[same[place]] if place in same else Value(*pair) for place, pair in pairs]


def jit(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    params, rules, scope = operation.params, interpreter.rules, interpreter.scope
    jaxpr, inside = params["jaxpr"], summary(params["jaxpr"])
    # Under hooks each run has jaxprs of its own, which would be compiled again. Their primitives would not.
    is_entered = inside.names & _ALWAYS_ENTERED or (layers.THREAD.hooks and inside.size < _LEAST_COMPILED)
    if not is_entered and rules.leaves_alone(operation, inside, values, scope):
        results = operation.bind(
            [cast(v.array, dtype) for v, dtype in zip(values, operation.dtypes, strict=True)]
        )
        return _returned(jaxpr, values, results, [None] * len(results))
    values = _constrained(values, params["in_shardings"])
    is_compiled = (
        interpreter.compiled is not None and inside.size >= _LEAST_COMPILED and not rules.casting.exact
    )
    # Constants would be baked in, and they may be weights that have changed.
    if is_compiled and not inside.masks and not equations.opened(jaxpr)[2]:
        return _constrained(_compiled(interpreter, operation, values), params["out_shardings"])
    return _constrained(interpreter.within(operation.function_kind, jaxpr, values), params["out_shardings"])


def _constrained(values: Sequence[Value], shardings: Sequence[Any]) -> list[Value]:
    return [
        Value(lax.with_sharding_constraint(value.array, sharding), value.tag)
        if isinstance(sharding, jax.sharding.NamedSharding)
        else value
        for value, sharding in zip(values, shardings, strict=True)
    ]


def _compiled(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    jaxpr, kept, (arrays, tags) = operation.params["jaxpr"], interpreter.compiled, parts(interpreter, values)
    assert kept is not None
    scope, kind = interpreter.scope, operation.function_kind
    key = jaxpr, interpreter.rules.casting, scope.verdict, scope.kind, kind, *tags, *(v.dtype for v in values)
    if key not in kept:
        if len(kept) >= _MOST_KEPT:
            del kept[next(iter(kept))]
        body, same = Body(interpreter, jaxpr, tags, kind), _handed_on(jaxpr)
        kept[key] = body, jax.jit(lambda *xs: [None if p in same else y for p, y in enumerate(body(*xs))])
    body, function = kept[key]
    return _returned(jaxpr, values, function(*arrays), body.results)


def checkpoint(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    params = operation.params
    if interpreter.observer is not None:
        return interpreter.evaluate(params["jaxpr"], values)
    arrays, tags = parts(interpreter, values)
    body, keeps_apart = Body(interpreter, params["jaxpr"], tags), params["prevent_cse"]
    keeps_apart = keeps_apart if isinstance(keeps_apart, bool) else any(keeps_apart)
    results = jax.checkpoint(lambda *xs: body(*xs), prevent_cse=keeps_apart, policy=params["policy"])(*arrays)
    interpreter.pass_sites(operation)
    return _returned(params["jaxpr"], values, results, body.results)


def shard_map(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    params, (arrays, tags) = operation.params, parts(interpreter, values)
    if masks_of(operation.name, params):
        raise _no_seeded_dropout("shard_map, where every shard would get the same mask")
    body = Body(interpreter, params["jaxpr"], tags)
    mapped = jax.shard_map(
        lambda *xs: tuple(body(*xs)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=equations.manual_axes(params),
        check_vma=params["check_vma"],
    )
    results = mapped(*arrays)
    return [
        Value(x, tag if isinstance(tag, Inside) else None)
        for x, tag in zip(results, body.results, strict=True)
    ]


def cond(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    branches, ((index, *arrays), (_, *tags)) = operation.params["branches"], parts(interpreter, values)
    dtypes = _carried(interpreter, equations.opened(branches[0])[0].outvars)
    functions = [functools.partial(Body(interpreter, branch, tags).carrying, dtypes) for branch in branches]
    results = _switch(operation, index, functions, arrays)
    interpreter.pass_sites(operation)
    same = [_handed_on(branch) for branch in branches]
    shared = {place: own for place, own in same[0].items() if all(other.get(place) == own for other in same)}
    return [values[1 + shared[place]] if place in shared else Value(x) for place, x in enumerate(results)]


def _switch(
    operation: Operation, index: Tensor, functions: Sequence[Callable[..., Any]], arrays: Sequence[Tensor]
) -> Any:
    platforms = operation.params.get("branches_platforms")
    if platforms is None:
        return lax.switch(index, functions, *arrays)
    pairs = zip(platforms, functions, strict=True)
    return lax.platform_dependent(*arrays, **{name: f for names, f in pairs for name in names or ["default"]})


def while_loop(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    params, (arrays, tags) = operation.params, parts(interpreter, values)
    if masks_of(operation.name, params):
        raise _no_seeded_dropout("while_loop, whose number of turns is not known")
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    same = {p for p, own in _handed_on(params["body_jaxpr"]).items() if own == second - first + p}
    kept = [tag if place in same else None for place, tag in enumerate(tags[second:])]
    test = Body(interpreter, params["cond_jaxpr"], [*tags[:first], *kept])
    turn = Body(interpreter, params["body_jaxpr"], [*tags[first:second], *kept])
    dtypes = _carried(interpreter, equations.opened(params["body_jaxpr"])[0].outvars)
    start = [
        cast(interpreter.rules.settled(v).array, t) for v, t in zip(values[second:], dtypes, strict=True)
    ]

    def advanced(state: list[Tensor]) -> list[Tensor]:
        new = turn.carrying(dtypes, *arrays[first:second], *state)
        if not equations.opened(params["cond_jaxpr"])[0].outvars[0].aval.shape:
            return new
        goes_on = test(*arrays[:first], *state)[0]  # Under `vmap`, each sample stops by itself.
        return [
            lax.select(lax.broadcast_in_dim(goes_on, x.shape, range(goes_on.ndim)), x, old)
            for x, old in zip(new, state, strict=True)
        ]

    results = lax.while_loop(lambda state: jnp.any(test(*arrays[:first], *state)[0]), advanced, start)
    return [values[second + place] if place in same else Value(x) for place, x in enumerate(results)]


def _no_seeded_dropout(place: str) -> AmpError:
    return AmpError(
        f"Policy(seed=...) cannot serve dropout inside {place}. Move the dropout, or leave out the seed."
    )


def scan(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    params, rules, (arrays, tags) = operation.params, interpreter.rules, parts(interpreter, values)
    jaxpr, length, (first, count) = params["jaxpr"], params["length"], equations.scan_counts(params)
    second, each = first + count, summary(jaxpr).masks
    same = {
        place: own
        for place, own in _handed_on(jaxpr).items()
        if (own == first + place if place < count else own >= second)
    }
    for place, tag in enumerate(tags[second:], second):
        if isinstance(tag, Parameter):
            tags[place] = tag._replace(size=min(tag.size, arrays[place].size // max(length, 1)))
    if interpreter.observer is not None and length:
        return _unrolled(interpreter, operation, [Value(*pair) for pair in zip(arrays, tags, strict=True)])
    for place in (first + place for place in range(count) if place not in same):
        arrays[place], tags[place] = rules.settled(Value(arrays[place], tags[place])).array, None
    body, full = (
        Body(interpreter, jaxpr, tags),
        _carried(interpreter, equations.opened(jaxpr)[0].outvars[:count]),
    )
    fixed = [*range(first), *(first + place for place in same if place < count)]
    shared = {place: for_every_turn(Value(arrays[place], tags[place])) for place in fixed}

    def turn(carry: list[Tensor], inputs: tuple[list[Tensor], Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        given = enumerate([*arrays[:first], *carry, *inputs[0]])
        operands = [shared[place]() if place in shared else array for place, array in given]
        found = body.values(operands, inputs[1] * each if each else 0)
        results: list[Tensor] = [
            None if place in same and place >= count else rules.settled(value).array
            for place, value in enumerate(found)
        ]
        # A carry stays half only if every turn leaves it so. Otherwise the scan is traced again with a wider one.
        wider = [p for p in range(count) if carry[p].dtype not in (results[p].dtype, full[p])]
        if wider:
            raise _Widen(wider)
        return [cast(new, old.dtype) for new, old in zip(results, carry, strict=False)], results[count:]

    turns = jnp.arange(length, dtype=jnp.int32)[:: -1 if params["reverse"] else 1] if each else None
    start, settings = arrays[first:second], (length, params["reverse"], params["unroll"])
    while True:
        try:
            carry, stacked = lax.scan(functools.partial(turn), start, (arrays[second:], turns), *settings)
            break
        except _Widen as widen:
            start = [cast(x, full[place]) if place in widen.args[0] else x for place, x in enumerate(start)]
    interpreter.pass_sites(operation)
    return [values[same[place]] if place in same else Value(x) for place, x in enumerate([*carry, *stacked])]


class _Widen(Exception):
    """It has the places of the carries that need their full type."""


def _unrolled(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    """An observer needs the values of each turn."""
    params, (first, count) = operation.params, equations.scan_counts(operation.params)
    carry, rows, order = values[first : first + count], [], -1 if params["reverse"] else 1
    for turn in range(params["length"])[::order]:
        slices = [Value(value.array[turn], value.tag) for value in values[first + count :]]
        results = interpreter.evaluate(params["jaxpr"], [*values[:first], *carry, *slices])
        carry = results[:count]
        rows.append([interpreter.rules.settled(result) for result in results[count:]])
    same = {place: own for place, own in _handed_on(params["jaxpr"]).items() if own >= first + count}
    stacks = [
        values[same[place]] if place in same else Value(jnp.stack([value.array for value in column]))
        for place, column in enumerate(zip(*rows[::order], strict=True), count)
    ]
    return [*carry, *stacks]


def call(interpreter: Interpreter, operation: Operation, values: Sequence[Value]) -> list[Value]:
    return interpreter.evaluate(next(equations.inner_jaxprs(operation.params)), values)
