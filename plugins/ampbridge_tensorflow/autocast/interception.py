"""The patches through which autocast sees TensorFlow's operations, variables, tapes and functions."""

import functools
from typing import Any

import keras
import tensorflow as tf

from ampbridge import AmpError
from ampbridge_tensorflow.autocast import operations, scope
from ampbridge_tensorflow.autocast.context import AutocastContext
from ampbridge_tensorflow.autocast.patching import Patches
from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.autocast.scope import call_in, under_autocast
from ampbridge_tensorflow.private import Function, dispatch, functions, targets
from ampbridge_tensorflow.private.variables import DistributedVariable, ResourceVariable
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import unwrap

# Operations


@under_autocast
def _run_eagerly(context: AutocastContext, original: Function, /, *args: Any) -> Any:
    return dispatch.handle_eagerly(context.handle, original, *args)


@under_autocast
def _add_to_graph(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch.handle_in_graph(context.handle, original, *args, **kwargs)


@under_autocast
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


@under_autocast
def _untouched(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


@under_autocast
def _new_array(
    context: AutocastContext, original: Function, array: Any, dtype: Any, *args: Any, **kwargs: Any
) -> None:
    original(array, context.wide if tf.as_dtype(dtype) in context.narrow_types else dtype, *args, **kwargs)


@under_autocast
def _keras_matmul(context: AutocastContext, original: Function, x1: Any, x2: Any) -> Any:
    """Use a real product for a sparse matrix. Keras uses a look-up and a sum, which would not be cast."""
    if isinstance(x1, tf.SparseTensor) and x1.shape.rank == 2 and x1.dtype.is_floating:
        dense = context.widen(x2 if tf.is_tensor(x2) else tf.constant(x2))
        if is_floating(dense) and dense.shape.rank == 2:
            return call_in(context, tf.sparse.sparse_dense_matmul, x1, dense)
    return call_in(context, original, x1, x2)


# Variables


@under_autocast
def _read(context: AutocastContext, original: Function, variable: tf.Variable, no_copy: bool = False) -> Any:
    return context.working_copy(variable)


def _read_part(gather: Function) -> Function:
    return under_autocast(
        lambda context, _, variable, indices, name=None: gather(
            context.working_copy(variable), indices, name=name
        )
    )


@under_autocast
def _write(context: AutocastContext, original: Function, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    stored = unwrap(variable)
    narrow = functools.partial(context.for_variable, stored)
    if isinstance(stored, tf.Variable):
        scope.drop_copies(strategies.local(stored))
    return original(variable, *map(narrow, args), **{key: narrow(value) for key, value in kwargs.items()})


@under_autocast
def _new_variable(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Give state that is created on first use, such as a metric's, the dtype it would have without autocast."""
    start = kwargs.get("initial_value")
    if context.casting.exact and is_floating(start) and kwargs.get("dtype") != tf.float64:
        kwargs["initial_value"] = tf.cast(start, kwargs.get("dtype") or tf.float32)
    return original(*args, **kwargs)


# Gradients


@under_autocast
def _push_tape(context: AutocastContext, original: Function, tape: tf.GradientTape) -> None:
    original(tape)
    context.cache.tape_started(tape)


def _pop_tape(original: Function) -> Function:
    def pop(tape: tf.GradientTape) -> None:
        original(tape)
        for context, _ in scope.thread.open:  # `amp.backward` stops a tape with autocast suspended.
            context.cache.tape_stopped(tape)

    return pop


@under_autocast
def _custom_gradient(
    context: AutocastContext, original: Function, function: Function, args: Any, kwargs: Any
) -> Any:
    """Run the gradient function in the context of its forward pass. This also covers `tf.recompute_grad`."""
    # TensorFlow finds the variables between the function's inputs and outputs, so no cached copy is shared.
    afresh = scope.reopener(context)

    @functools.wraps(function)
    def forward(*args: Any, **kwargs: Any) -> tuple[Any, Function]:
        result, backward = afresh(function, *args, **kwargs)

        def differentiate(*upstream: Any, **variables: Any) -> Any:
            gradients = afresh(backward, *upstream, **variables)
            if not variables:
                return _widened(context, gradients)
            pairs = zip(variables["variables"], gradients[1], strict=True)
            return _widened(context, gradients[0]), [context.for_variable(*pair) for pair in pairs]

        return _widened(context, result), functions.with_signature_of(backward, differentiate)

    return original(forward, _widened(context, args), _widened(context, kwargs))


def _widened(context: AutocastContext, structure: Any) -> Any:
    return tf.nest.map_structure(context.widen, structure)


# Functions and control flow


@under_autocast
def _call_function(
    context: AutocastContext, original: Function, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run a `tf.function` from its Python source.

    A trace made outside autocast would stay float32, and a trace made here would be reused outside.
    """
    if functions.needs_graph(function) and tf.executing_eagerly():
        once = tf.function(
            lambda: call_in(context, function.python_function, *args, **kwargs), autograph=False
        )
        return once()
    specs = function.input_signature or ()
    typed = [
        tf.convert_to_tensor(x, spec.dtype) if isinstance(spec, tf.TensorSpec) and not tf.is_tensor(x) else x
        for x, spec in zip(args, specs, strict=False)
    ]
    args, kwargs = tf.nest.map_structure(_array_as_tensor, ((*typed, *args[len(typed) :]), kwargs))
    before, context.jit = context.jit, context.jit or functions.is_jit_compiled(function)
    try:
        return call_in(context, functions.source_of(function), *args, **kwargs)
    finally:
        context.jit = before


def _array_as_tensor(value: Any) -> Any:
    return tf.constant(value) if hasattr(value, "__array_interface__") and not tf.is_tensor(value) else value


@under_autocast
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
    return lambda *args: tf.nest.map_structure(
        functools.partial(_carried, context), call_in(context, function, *args)
    )


def _carried(context: AutocastContext, value: Any) -> Any:
    """Widen a value that enters or leaves a branch or a loop, so that it has one dtype on every path."""
    return tf.constant(value, context.wide) if isinstance(value, float) else context.widen(value)


@under_autocast
def _cond(
    context: AutocastContext, original: Function, pred: Any, yes: Function, no: Function, *rest: Any
) -> Any:
    return original(pred, _branch(context, yes), _branch(context, no), *rest)


@under_autocast
def _case(
    context: AutocastContext, original: Function, index: Any, branches: Any, *rest: Any, **kwargs: Any
) -> Any:
    return original(index, [_branch(context, branch) for branch in branches], *rest, **kwargs)


@under_autocast
def _while(
    context: AutocastContext,
    original: Function,
    cond: Function,
    body: Function,
    loop_vars: Any,
    **kwargs: Any,
) -> Any:
    start = tf.nest.map_structure(functools.partial(_carried, context), loop_vars)
    return original(_branch(context, cond), _branch(context, body), start, **kwargs)


@under_autocast
def _check_branches(context: AutocastContext, original: Function, name: str, *values: Any) -> None:
    """Let floating dtypes differ, because AutoGraph compares them before `_branch` has widened them."""
    if not all(is_floating(x) and x.dtype in (context.wide, *context.narrow_types) for x in values):
        original(name, *values)


@under_autocast
def _check_loop(context: AutocastContext, original: Function, /, *args: Any) -> None:
    name, check_shape, start, entry, exit_, invariant = args
    original(name, check_shape, start, entry, _carried(context, exit_), invariant)


# Strategies


@under_autocast
def _run_replicas(
    context: AutocastContext, original: Function, extended: Any, fn: Function, *args: Any, **kwargs: Any
) -> Any:
    """Open the context in each replica, because replicas run on threads of their own."""
    afresh = scope.reopener(context)

    def inside(*args: Any, **kwargs: Any) -> Any:
        return afresh(fn, *args, **kwargs)

    functions.hide_from_autograph(inside)
    return original(extended, inside, *args, **kwargs)


@under_autocast
def _whole_loss(context: AutocastContext, original: Function, value: Any) -> Any:
    """Stop Keras from dividing a loss by the number of replicas, because the step averages the gradients."""
    return value


@under_autocast
def _whole_average(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Undo the same division in TensorFlow's loss helpers."""
    count = tf.distribute.get_strategy().num_replicas_in_sync
    share = call_in(context, original, *args, **kwargs)
    return share if count == 1 else share * count


_WRITES = """assign assign_add assign_sub scatter_add scatter_sub scatter_mul scatter_div
    scatter_min scatter_max scatter_update batch_scatter_update scatter_nd_add scatter_nd_sub
    scatter_nd_update"""

PATCHES: Patches = {
    targets.RUN_EAGER_OPERATION: _run_eagerly,
    targets.ADD_GRAPH_OPERATION: _add_to_graph,
    targets.RECORD_OPERATION: dispatch.record_once,
    targets.CONVERT: _convert,
    (tf.TensorArray, "__init__"): _new_array,
    **dict.fromkeys([targets.KERAS_MATMUL, (keras.ops, "matmul")], _keras_matmul),
    targets.NEW_VARIABLE: _new_variable,
    targets.NEW_VARIABLE_IN_FUNCTION: _new_variable,
    targets.READ_VARIABLE: _read,
    (ResourceVariable, "sparse_read"): _read_part(tf.gather),
    (ResourceVariable, "gather_nd"): _read_part(tf.gather_nd),
    (ResourceVariable, "numpy"): _untouched,
    **{(ResourceVariable, name): _write for name in _WRITES.split()},
    **{(keras.Variable, name): _write for name in ("assign", "assign_add", "assign_sub")},
    **{(DistributedVariable, name): _write for name in ("assign", "assign_add", "assign_sub")},
    targets.ASSIGN_SLICE: _write,
    targets.PUSH_TAPE: _push_tape,
    targets.POP_TAPE: _pop_tape,
    # A backward pass rounds where its forward pass did, and nowhere else.
    **{(tf.GradientTape, name): _untouched for name in ("gradient", "jacobian", "batch_jacobian")},
    targets.SYMBOLIC_GRADIENTS: _untouched,
    **dict.fromkeys(targets.CUSTOM_GRADIENTS, _custom_gradient),
    targets.CALL_FUNCTION: _call_function,
    targets.TRACE_FUNCTION: _untouched,
    targets.CALL_TRACE: _call_trace,
    targets.COND: _cond,
    targets.CASE: _case,
    targets.WHILE: _while,
    targets.CHECK_BRANCHES: _check_branches,
    targets.CHECK_LOOP: _check_loop,
    targets.VECTORIZE: _untouched,
    targets.RUN_REPLICAS: _run_replicas,
    **dict.fromkeys(targets.KERAS_LOSS_SCALING, _whole_loss),
    **{(tf.nn, name): _whole_average for name in ("compute_average_loss", "scale_regularization_loss")},
}
