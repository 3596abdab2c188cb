"""Defining primitives.

Private: the rule tables of `jax.interpreters`, which JAX exports without a promise to keep them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def linear(name: str, function: Callable[..., Any], transposed: Callable[..., dict[str, Any]]) -> Any:
    """An elementwise `function` of float64 whose tangent is the same function.

    Its gradient is that function too, with the parameters that `transposed` gives.
    """
    primitive = core.Primitive(name)
    compiled = functools.cache(lambda **params: jax.jit(functools.partial(function, **params)))
    primitive.def_impl(lambda x, **params: compiled(**params)(x))
    primitive.def_abstract_eval(lambda x, **_: x)
    ad.deflinear2(primitive, lambda given, _, **params: [primitive.bind(given, **transposed(**params))])
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive


def matrix_product(name: str, function: Callable[..., Any]) -> Any:
    """A product of two matrices that sums over their `axes`. Its transposes name the operand that is a `gradient`."""
    primitive = core.Primitive(name)
    compiled = functools.cache(lambda **params: jax.jit(functools.partial(function, **params)))
    primitive.def_impl(lambda a, b, **params: compiled(**params)(a, b))
    primitive.def_abstract_eval(
        lambda a, b, axes, **_: jax.make_jaxpr(functools.partial(jax.numpy.tensordot, axes=axes))(
            a, b
        ).out_avals[0]
    )

    def to_first(given: Any, _: Any, b: Any, *, axes: tuple[int, int], **params: Any) -> Any:
        found = primitive.bind(given, b, **{**params, "axes": (1, 1 - axes[1]), "gradient": 0})
        return found if axes[0] else found.T

    def to_second(given: Any, a: Any, _: Any, *, axes: tuple[int, int], **params: Any) -> Any:
        found = primitive.bind(a, given, **{**params, "axes": (1 - axes[0], 0), "gradient": 1})
        return found.T if axes[1] else found

    def batched(
        _: Any, operands: Sequence[Any], axes: Sequence[int | None], /, **params: Any
    ) -> tuple[Any, Any]:
        rows = {
            place: jax.numpy.moveaxis(operands[place], axis, 0)
            for place, axis in enumerate(axes)
            if axis is not None
        }

        def one(row: dict[int, Any]) -> Any:
            return primitive.bind(*(row.get(place, x) for place, x in enumerate(operands)), **params)

        return (jax.lax.map(one, rows), 0) if rows else (one({}), None)

    ad.defbilinear(primitive, to_first, to_second)
    batching.fancy_primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive


def marker(name: str) -> Any:
    """A primitive that returns its operands, with any batch axis first, and carries a `note`."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *operands, note: list(operands))
    primitive.def_abstract_eval(lambda *operands, note: list(operands))
    ad.primitive_jvps[primitive] = lambda primals, tangents, note: (
        primitive.bind(*primals, note=note),
        tangents,
    )

    def batched(_: Any, operands: Sequence[Any], axes: Sequence[int | None], note: Any) -> tuple[Any, Any]:
        if not note.shows_values:
            return primitive.bind(*operands, note=note), axes
        moved = [
            jax.numpy.moveaxis(x, axis, 0) if axis else x for x, axis in zip(operands, axes, strict=True)
        ]
        return primitive.bind(*moved, note=note), [axis and 0 for axis in axes]

    batching.fancy_primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, lambda _, *operands, note: operands)
    return primitive


def mask(name: str) -> Any:
    """A primitive that stands for a bool array of a `shape`, which gains an axis for each batch of its operand."""
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda _, shape, **params: jax.core.ShapedArray(shape, bool))
    ad.defjvp(primitive, None)

    def batched(
        _: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
    ) -> tuple[Any, Any]:
        (operand,), (axis,) = operands, axes
        if axis is None:
            return primitive.bind(operand, **params), None
        return primitive.bind(operand, **{**params, "shape": (operand.shape[axis], *params["shape"])}), 0

    batching.fancy_primitive_batchers[primitive] = batched
    return primitive


def _evaluate(*operands: Any, jaxpr: Any) -> list[Any]:
    with jax.enable_x64(True):
        return list(jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *operands))


def _lowered(context: Any, *operands: Any, jaxpr: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_evaluate)(context, *operands, jaxpr=jaxpr)


def _batched(_: Any, operands: Sequence[Any], axes: Sequence[int | None], jaxpr: Any) -> tuple[Any, Any]:
    if all(axis is None for axis in axes):
        return _WIDE.bind(*operands, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    results = with_x64(jax.vmap(functools.partial(_evaluate, jaxpr=jaxpr), tuple(axes)), *operands)
    return results, [0] * len(results)


_WIDE = core.Primitive("ampbridge_x64")
_WIDE.multiple_results = True
_WIDE.def_impl(_evaluate)
_WIDE.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
batching.fancy_primitive_batchers[_WIDE] = _batched
mlir.register_lowering(_WIDE, _lowered)


def with_x64(function: Callable[..., Any], *arguments: Any) -> Any:
    """Trace `function` with 64-bit types on, as one equation that turns them on again when it is compiled.

    JAX traces some primitives anew as it lowers them, which in a user's `jit` is after any context of ours has
    ended. The arguments and the results must have no 64-bit type.
    """
    leaves, structure = jax.tree.flatten(arguments)
    types = [jax.typeof(leaf) for leaf in leaves]
    with jax.enable_x64(True):
        flat = jax.make_jaxpr(lambda *flat: function(*structure.unflatten(flat)), return_shape=True)
        closed, shapes = flat(*types)
        # What the function closes over may be the tracers of that `jit`, which must become operands.
        opened = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        jaxpr = jax.make_jaxpr(lambda constants, flat: opened(constants, *flat))(closed.consts, types)
        results = _WIDE.bind(*closed.consts, *leaves, jaxpr=jaxpr)
    return jax.tree.structure(shapes).unflatten(results)
