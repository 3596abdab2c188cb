"""The patches through which autocast sees TensorFlow's operations, variables, tapes and functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from ampbridge import AmpError
from ampbridge.backend import word_set
from ampbridge_tensorflow.autocast import halves, lineage, operations, scope
from ampbridge_tensorflow.autocast.builtin import map_tensors
from ampbridge_tensorflow.autocast.context import AutocastContext
from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.autocast.scope import call_in, under_autocast
from ampbridge_tensorflow.dropout import seeding, sites
from ampbridge_tensorflow.private import Function, Target, dispatch, functions, swapped, tapes, targets
from ampbridge_tensorflow.private.variables import (
    DistributedVariable,
    KerasVariable,
    PlainVariable,
    ResourceVariable,
)
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import unwrap

PATCHES: dict[Target, Callable[[Any], Any]] = {targets.RECORD_OPERATION: dispatch.record_once}
"""What every autocast block replaces. The functions of this module add themselves to it."""

_VARIABLES = (ResourceVariable, PlainVariable, KerasVariable, DistributedVariable)
_ASSIGNMENTS = [(cls, name) for cls in _VARIABLES for name in ("assign", "assign_add", "assign_sub")]
_SCATTERS = word_set(
    """scatter_add scatter_sub scatter_mul scatter_div scatter_min scatter_max scatter_update
    batch_scatter_update scatter_nd_add scatter_nd_sub scatter_nd_update"""
)


def _replaces(*attributes: Target) -> Callable[[Function], None]:
    """Make `action(context, original, *arguments)` stand in for these attributes under autocast."""
    return lambda action: PATCHES.update(dict.fromkeys(attributes, under_autocast(action)))


# Operations


PATCHES[targets.RUN_EAGER_OPERATION] = scope.on_operations(dispatch.handle_eagerly)
PATCHES[targets.ADD_GRAPH_OPERATION] = scope.on_operations(dispatch.handle_in_graph)


@_replaces(targets.CONVERT)
def _convert(
    context: AutocastContext,
    original: Function,
    value: Any,
    dtype: Any = None,
    name: str | None = None,
    as_ref: bool = False,
    preferred_dtype: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def convert(value: Any, dtype: Any, preferred: Any) -> Any:
        return original(value, dtype, name, as_ref, preferred, *args, **kwargs)

    if as_ref and isinstance(value, tf.Variable):
        return convert(value, dtype, preferred_dtype)
    return context.convert(convert, value, dtype, preferred_dtype)


@_replaces(
    (ResourceVariable, "numpy"),
    # A backward pass rounds where its forward pass did, and nowhere else.
    *((tf.GradientTape, name) for name in ("gradient", "jacobian", "batch_jacobian")),
    targets.TRACE_FUNCTION,
    targets.VECTORIZE,
)
def _untouched(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


@_replaces((tf.TensorArray, "__init__"))
def _new_array(
    context: AutocastContext, original: Function, array: Any, dtype: Any, *args: Any, **kwargs: Any
) -> None:
    original(array, context.wide if tf.as_dtype(dtype) in context.narrow_types else dtype, *args, **kwargs)


@_replaces(targets.KERAS_MATMUL, (keras.ops, "matmul"))
def _keras_matmul(context: AutocastContext, original: Function, x1: Any, x2: Any) -> Any:
    """Use a real product for a sparse matrix. Keras uses a look-up and a sum, which would not be cast."""
    if isinstance(x1, tf.SparseTensor) and x1.shape.rank == 2 and x1.dtype.is_floating:
        dense = context.widen(x2 if tf.is_tensor(x2) else tf.constant(x2))
        if is_floating(dense) and dense.shape.rank == 2:
            return call_in(context, tf.sparse.sparse_dense_matmul, x1, dense)
    return call_in(context, original, x1, x2)


# Variables


@_replaces(targets.READ_VARIABLE)
def _read(context: AutocastContext, original: Function, variable: tf.Variable, no_copy: bool = False) -> Any:
    return context.working_copy(variable)


@_replaces((ResourceVariable, "sparse_read"), (ResourceVariable, "gather_nd"))
def _gather(context: AutocastContext, original: Function, source: Any, indices: Any, name: Any = None) -> Any:
    gather = tf.gather_nd if original.__name__ == "gather_nd" else tf.gather
    return gather(context.working_copy(source), indices, name=name)


@_replaces(*_ASSIGNMENTS, *((ResourceVariable, name) for name in _SCATTERS), targets.ASSIGN_SLICE)
def _write(context: AutocastContext, original: Function, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    stored = unwrap(variable)
    narrow = functools.partial(context.to_write, stored)
    if isinstance(stored, tf.Variable):
        scope.drop_copies(strategies.local(stored))
    return original(variable, *map(narrow, args), **{key: narrow(value) for key, value in kwargs.items()})


@_replaces(targets.NEW_VARIABLE, targets.NEW_VARIABLE_IN_FUNCTION)
def _new_variable(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Give state that is created on first use, such as a metric's, the dtype it would have without autocast."""
    start = kwargs.get("initial_value")
    if context.casting.exact and is_floating(start) and kwargs.get("dtype") != tf.float64:
        kwargs["initial_value"] = tf.cast(start, kwargs.get("dtype") or tf.float32)
    return original(*args, **kwargs)


# Gradients


@_replaces(targets.PUSH_TAPE)
def _push_tape(context: AutocastContext, original: Function, tape: tf.GradientTape) -> None:
    original(tape)
    context.cache.tape_started(tape)


@_replaces((tf.GradientTape, "watch"), targets.WATCH_TANGENTS)
def _watch(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> None:
    call_in(context, original, *args, **kwargs)
    context.cache.tapes_changed()


@_replaces(targets.SYMBOLIC_GRADIENTS)
def _symbolic_gradients(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Add what reaches each tensor through the half tensors that were taken from it, as a tape does."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    sources, stops = tf.nest.flatten(given["xs"]), tf.nest.flatten(given.get("stop_gradients") or [])
    taken = [(index, half) for index, x in enumerate(sources) for half in halves.shortcuts_around(x)]
    given["xs"] = [*sources, *(half for _, half in taken)]
    given["stop_gradients"] = [*stops, *(half for x in stops for half in halves.shortcuts_around(x))]
    found = original(**given)
    for (index, _), gradient in zip(taken, found[len(sources) :], strict=True):
        if gradient is not None:
            wide = halves.widened(gradient)
            found[index] = wide if found[index] is None else wide + found[index]
    return found[: len(sources)]


def _pop_tape(original: Function) -> Function:
    def pop(tape: tf.GradientTape) -> None:
        original(tape)
        for context, _ in scope.thread.open:  # `amp.backward` stops a tape with autocast suspended.
            context.cache.tape_stopped(tape)

    return pop


PATCHES[targets.POP_TAPE] = _pop_tape


@_replaces(*targets.CUSTOM_GRADIENTS)
def _custom_gradient(
    context: AutocastContext, original: Function, function: Function, args: Any, kwargs: Any
) -> Any:
    """Run the gradient function in the context of its forward pass. This also covers `tf.recompute_grad`."""
    # TensorFlow finds the variables between the function's inputs and outputs, so no cached copy is shared.
    call_reopened, replaying, results = scope.reopener(context), seeding.replayer(), []

    @functools.wraps(function)
    def forward(*args: Any, **kwargs: Any) -> tuple[Any, Function]:
        own = functools.partial(halves.without_shortcut, dtype=context.half)
        args, kwargs = map_tensors(own, (args, kwargs))
        result, backward = call_reopened(function, *args, **kwargs)

        def differentiate(*upstream: Any, **variables: Any) -> Any:
            with replaying():
                gradients = call_reopened(backward, *upstream, **variables)
            if not variables:
                return _widened(context, gradients)
            pairs = zip(variables["variables"], gradients[1], strict=True)
            return _widened(context, gradients[0]), [context.for_variable(*pair) for pair in pairs]

        results.append(_widened(context, result))
        return results[-1], functions.with_signature_of(backward, differentiate)

    copies = original(forward, _widened(context, args), _widened(context, kwargs))
    for result, copy in zip(tf.nest.flatten(results.pop()), tf.nest.flatten(copies), strict=True):
        halves.with_twin_like(result, copy)
    return copies


def _widened(context: AutocastContext, structure: Any) -> Any:
    return tf.nest.map_structure(context.widen, structure)


# Functions and control flow


@_replaces(targets.CALL_FUNCTION)
def _call_function(
    context: AutocastContext, original: Function, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run a `tf.function` from its Python source.

    A trace made outside autocast would stay float32, and a trace made here would be reused outside.
    """
    if functions.needs_graph(function) and tf.executing_eagerly():
        source = function.python_function
        return tf.function(lambda: call_in(context, source, *args, **kwargs), autograph=False)()
    specs = function.input_signature or ()
    typed = [
        tf.convert_to_tensor(x, spec.dtype) if isinstance(spec, tf.TensorSpec) and not tf.is_tensor(x) else x
        for x, spec in zip(args, specs, strict=False)
    ]
    args, kwargs = tf.nest.map_structure(_array_as_tensor, ((*typed, *args[len(typed) :]), kwargs))
    with swapped(context, "jit", context.jit or functions.is_jit_compiled(function)):
        return call_in(context, functions.source_of(function), *args, **kwargs)


def _array_as_tensor(value: Any) -> Any:
    return tf.constant(value) if hasattr(value, "__array_interface__") and not tf.is_tensor(value) else value


@_replaces(targets.CALL_TRACE)
def _call_trace(
    context: AutocastContext, original: Function, trace: Any, /, *args: Any, **kwargs: Any
) -> Any:
    definition = trace.graph.as_graph_def()
    nodes = [*definition.node, *(node for inner in definition.library.function for node in inner.node_def)]
    casts = context.casting.exact or context.casting.dtype != "float32"
    if casts and any(node.op in operations.PRODUCTS for node in nodes):
        raise AmpError(
            f"{trace.graph.name!r} is a finished graph (a concrete function or a SavedModel), whose products "
            "cannot be cast. Call the Python function or the Keras model, or run it outside autocast."
        )
    return original(trace, *args, **kwargs)


def _branch(context: AutocastContext, function: Function) -> Function:
    """Wrap the user's branch or loop body to run under autocast, while TensorFlow's plumbing runs without."""
    return lambda *args: _carried(context, call_in(context, function, *args))


def _carried(context: AutocastContext, values: Any) -> Any:
    """Widen the values that enter or leave a branch or a loop, so that each has one dtype on every path."""
    return tf.nest.map_structure(
        lambda value: tf.constant(value, context.wide) if isinstance(value, float) else context.widen(value),
        values,
    )


def _choose(context: AutocastContext, choose: Function, branches: Sequence[Function]) -> Any:
    """Build a conditional whose results keep their lineage.

    A lineage cannot leave a branch's graph, so each branch also returns its results unrounded. Those that no
    assignment uses are pruned from the graph.
    """
    origins = []

    def twice(function: Function) -> tuple[Any, Any]:
        results = _branch(context, function)()
        origins.append([lineage.origin_of(result) for result in tf.nest.flatten(results)])
        return results, [_unrounded(result) for result in tf.nest.flatten(results)]

    results, unrounded = sites.choose(choose, [functools.partial(twice, function) for function in branches])
    for result, again, *found in zip(tf.nest.flatten(results), unrounded, *origins, strict=True):
        if is_floating(result) and any(found):
            lineage.start(result, again, has_data=any(origin and origin.has_data for origin in found))
    return results


def _unrounded(value: Any) -> Any:
    with tapes.not_recording():
        return tf.stop_gradient(lineage.unrounded(value)) if is_floating(value) else value


@_replaces(targets.COND)
def _cond(
    context: AutocastContext, original: Function, pred: Any, yes: Function, no: Function, *rest: Any
) -> Any:
    return _choose(context, lambda both: original(pred, *both, *rest), (yes, no))


@_replaces(targets.CASE)
def _case(
    context: AutocastContext, original: Function, index: Any, branches: Any, *rest: Any, **kwargs: Any
) -> Any:
    return _choose(context, lambda each: original(index, each, *rest, **kwargs), branches)


@_replaces(targets.WHILE)
def _while(
    context: AutocastContext, original: Function, cond: Any, body: Any, loop_vars: Any, **kwargs: Any
) -> Any:
    values = _carried(context, loop_vars)
    return sites.loop(original, _branch(context, cond), _branch(context, body), values, **kwargs)


@_replaces(targets.CHECK_BRANCHES)
def _check_branches(context: AutocastContext, original: Function, name: str, *values: Any) -> None:
    """Let floating dtypes differ, because AutoGraph compares them before `_branch` has widened them."""
    if not all(is_floating(x) and x.dtype in (context.wide, *context.narrow_types) for x in values):
        original(name, *values)


@_replaces(targets.CHECK_LOOP)
def _check_loop(context: AutocastContext, original: Function, /, *args: Any) -> None:
    name, check_shape, start, entry, exit_, invariant = args
    original(name, check_shape, start, entry, _carried(context, exit_), invariant)


# Strategies


@_replaces(targets.RUN_REPLICAS)
def _run_replicas(
    context: AutocastContext, original: Function, extended: Any, fn: Function, *args: Any, **kwargs: Any
) -> Any:
    """Open the context in each replica, because replicas run on threads of their own."""
    call_reopened = scope.reopener(context)

    def inside(*args: Any, **kwargs: Any) -> Any:
        return call_reopened(fn, *args, **kwargs)

    functions.hide_from_autograph(inside)
    return seeding.in_replicas(lambda function: original(extended, function, *args, **kwargs), inside)


@_replaces(*targets.KERAS_LOSS_SCALING)
def _whole_loss(context: AutocastContext, original: Function, value: Any) -> Any:
    """Stop Keras from dividing a loss by the number of replicas, because the step averages the gradients."""
    return value


@_replaces((tf.nn, "compute_average_loss"), (tf.nn, "scale_regularization_loss"))
def _whole_average(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Undo the same division in TensorFlow's loss helpers."""
    count = tf.distribute.get_strategy().num_replicas_in_sync
    share = call_in(context, original, *args, **kwargs)
    return share if count == 1 else share * count
