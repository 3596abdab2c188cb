"""The patches through which a region sees TensorFlow's operations, variables, tapes and functions."""

import dataclasses
import functools
from typing import Any

import keras
import tensorflow as tf

from ampbridge import AmpError
from ampbridge_tensorflow import operations, private, scope, strategies
from ampbridge_tensorflow.copies import Copies
from ampbridge_tensorflow.patching import Patches
from ampbridge_tensorflow.private import Function
from ampbridge_tensorflow.region import Region, is_floating
from ampbridge_tensorflow.scope import call_in, in_region

# Operations


@in_region
def _run_eagerly(region: Region, original: Function, /, *args: Any) -> Any:
    return private.handle_eagerly(region.handle, original, *args)


@in_region
def _add_to_graph(region: Region, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return private.handle_in_graph(region.handle, original, *args, **kwargs)


@in_region
def _convert(
    region: Region,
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
    return region.convert(convert, value, dtype, preferred_dtype)


@in_region
def _untouched(region: Region, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


@in_region
def _new_array(region: Region, original: Function, array: Any, dtype: Any, *args: Any, **kwargs: Any) -> None:
    original(array, region.wide if tf.as_dtype(dtype) in region.narrow_types else dtype, *args, **kwargs)


@in_region
def _keras_matmul(region: Region, original: Function, x1: Any, x2: Any) -> Any:
    """Keras multiplies a sparse matrix as a look-up and a sum, in which no product would be seen."""
    if isinstance(x1, tf.SparseTensor) and x1.shape.rank == 2 and x1.dtype.is_floating:
        dense = region.widen(x2 if tf.is_tensor(x2) else tf.constant(x2))
        if is_floating(dense) and dense.shape.rank == 2:
            return call_in(region, tf.sparse.sparse_dense_matmul, x1, dense)
    return call_in(region, original, x1, x2)


# Variables


@in_region
def _read(region: Region, original: Function, variable: tf.Variable, no_copy: bool = False) -> Any:
    return region.working(variable)


@in_region
def _read_rows(
    region: Region, original: Function, variable: tf.Variable, indices: Any, name: Any = None
) -> Any:
    return tf.gather(region.working(variable), indices, name=name)


@in_region
def _read_items(
    region: Region, original: Function, variable: tf.Variable, indices: Any, name: Any = None
) -> Any:
    return tf.gather_nd(region.working(variable), indices, name=name)


@in_region
def _write(region: Region, original: Function, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    stored = variable.value if isinstance(variable, keras.Variable) else variable
    narrow = functools.partial(region.for_variable, stored)
    if isinstance(stored, tf.Variable):
        scope.drop_copies(strategies.local(stored))
    return original(variable, *map(narrow, args), **{key: narrow(value) for key, value in kwargs.items()})


@in_region
def _new_variable(region: Region, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """State that is made on first use, such as a metric's, has the type that it would have had outside."""
    start = kwargs.get("initial_value")
    if region.casting.exact and is_floating(start) and kwargs.get("dtype") != tf.float64:
        kwargs["initial_value"] = tf.cast(start, kwargs.get("dtype") or tf.float32)
    return original(*args, **kwargs)


# Gradients


@in_region
def _push_tape(region: Region, original: Function, tape: tf.GradientTape) -> None:
    original(tape)
    region.copies.tape_started(tape)


def _pop_tape(original: Function) -> Function:
    def pop(tape: tf.GradientTape) -> None:
        original(tape)
        for region, _ in scope.thread.open:  # `amp.backward` stops a tape with the regions suspended.
            region.copies.tape_stopped(tape)

    return pop


@in_region
def _custom_gradient(region: Region, original: Function, function: Function, args: Any, kwargs: Any) -> Any:
    """The gradient function runs in the region of its forward pass. That covers `tf.recompute_grad`."""
    patches = scope.thread.open[-1][1]

    def afresh(part: Function, /, *args: Any, **kwargs: Any) -> Any:
        # TensorFlow finds the variables between the function's inputs and outputs, so no copy is shared.
        with scope.opened(dataclasses.replace(region, copies=Copies()), patches):
            return part(*args, **kwargs)

    @functools.wraps(function)
    def forward(*args: Any, **kwargs: Any) -> tuple[Any, Function]:
        result, backward = afresh(function, *args, **kwargs)

        def differentiate(*upstream: Any, **variables: Any) -> Any:
            gradients = afresh(backward, *upstream, **variables)
            if not variables:
                return _widened(region, gradients)
            pairs = zip(variables["variables"], gradients[1], strict=True)
            return _widened(region, gradients[0]), [region.for_variable(*pair) for pair in pairs]

        return _widened(region, result), private.like(backward, differentiate)

    return original(forward, _widened(region, args), _widened(region, kwargs))


def _widened(region: Region, structure: Any) -> Any:
    return tf.nest.map_structure(region.widen, structure)


# Functions and control flow


@in_region
def _call_function(region: Region, original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run its source. A trace from outside would stay float32, and one made here would leak out."""
    if private.needs_graph(function) and tf.executing_eagerly():
        once = tf.function(
            lambda: call_in(region, function.python_function, *args, **kwargs), autograph=False
        )
        return once()
    specs = function.input_signature or ()
    typed = [
        tf.convert_to_tensor(x, spec.dtype) if isinstance(spec, tf.TensorSpec) and not tf.is_tensor(x) else x
        for x, spec in zip(args, specs, strict=False)
    ]
    args, kwargs = tf.nest.map_structure(_array_as_tensor, ((*typed, *args[len(typed) :]), kwargs))
    before, region.jit = region.jit, region.jit or private.is_jit_compiled(function)
    try:
        return call_in(region, private.source_of(function), *args, **kwargs)
    finally:
        region.jit = before


def _array_as_tensor(value: Any) -> Any:
    return tf.constant(value) if hasattr(value, "__array_interface__") and not tf.is_tensor(value) else value


@in_region
def _call_trace(region: Region, original: Function, trace: Any, /, *args: Any, **kwargs: Any) -> Any:
    definition = trace.graph.as_graph_def()
    nodes = [*definition.node, *(node for inner in definition.library.function for node in inner.node_def)]
    casts = region.casting.exact or region.casting.dtype != "float32"
    if casts and any(node.op in operations.PRODUCTS for node in nodes):
        raise AmpError(
            f"{trace.graph.name!r} is a finished graph (a concrete function or a SavedModel), whose products "
            "cannot be cast. Call the Python function or the Keras model, or run it outside the region."
        )
    return original(trace, *args, **kwargs)


def _branch(region: Region, function: Function) -> Function:
    """TensorFlow's own plumbing runs outside the region, and the user's function inside."""
    return lambda *args: tf.nest.map_structure(
        functools.partial(_carried, region), call_in(region, function, *args)
    )


def _carried(region: Region, value: Any) -> Any:
    """A value that crosses a branch or a loop, in the type that it has on every path."""
    return tf.constant(value, region.wide) if isinstance(value, float) else region.widen(value)


@in_region
def _cond(region: Region, original: Function, pred: Any, yes: Function, no: Function, *rest: Any) -> Any:
    return original(pred, _branch(region, yes), _branch(region, no), *rest)


@in_region
def _case(region: Region, original: Function, index: Any, branches: Any, *rest: Any, **kwargs: Any) -> Any:
    return original(index, [_branch(region, branch) for branch in branches], *rest, **kwargs)


@in_region
def _while(
    region: Region, original: Function, cond: Function, body: Function, loop_vars: Any, **kwargs: Any
) -> Any:
    start = tf.nest.map_structure(functools.partial(_carried, region), loop_vars)
    return original(_branch(region, cond), _branch(region, body), start, **kwargs)


@in_region
def _check_branches(region: Region, original: Function, name: str, *values: Any) -> None:
    """AutoGraph compares the branches' types before `_branch` has widened them."""
    if not all(is_floating(x) and x.dtype in (region.wide, *region.narrow_types) for x in values):
        original(name, *values)


@in_region
def _check_loop(region: Region, original: Function, /, *args: Any) -> None:
    name, check_shape, start, entry, exit_, invariant = args
    original(name, check_shape, start, entry, _carried(region, exit_), invariant)


# Strategies


@in_region
def _run_replicas(
    region: Region, original: Function, extended: Any, fn: Function, *args: Any, **kwargs: Any
) -> Any:
    """Each replica has a thread of its own, which would not be in the region."""
    patches = scope.thread.open[-1][1]

    def inside(*args: Any, **kwargs: Any) -> Any:
        with scope.opened(dataclasses.replace(region, copies=Copies()), patches):
            return fn(*args, **kwargs)

    private.hide_from_autograph(inside)
    return original(extended, inside, *args, **kwargs)


@in_region
def _whole_loss(region: Region, original: Function, value: Any) -> Any:
    """Keras divides a loss among the replicas, for gradients that are summed. The step takes their mean."""
    return value


@in_region
def _whole_average(region: Region, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """So do TensorFlow's helpers."""
    count = tf.distribute.get_strategy().num_replicas_in_sync
    share = call_in(region, original, *args, **kwargs)
    return share if count == 1 else share * count


_WRITES = """assign assign_add assign_sub scatter_add scatter_sub scatter_mul scatter_div
    scatter_min scatter_max scatter_update batch_scatter_update scatter_nd_add scatter_nd_sub
    scatter_nd_update"""

PATCHES: Patches = {
    private.RUN_EAGER_OPERATION: _run_eagerly,
    private.ADD_GRAPH_OPERATION: _add_to_graph,
    private.RECORD_OPERATION: private.record_once,
    private.CONVERT: _convert,
    (tf.TensorArray, "__init__"): _new_array,
    **dict.fromkeys([private.KERAS_MATMUL, (keras.ops, "matmul")], _keras_matmul),
    private.NEW_VARIABLE: _new_variable,
    private.NEW_VARIABLE_IN_FUNCTION: _new_variable,
    private.READ_VARIABLE: _read,
    (private.Variable, "sparse_read"): _read_rows,
    (private.Variable, "gather_nd"): _read_items,
    (private.Variable, "numpy"): _untouched,
    **{(private.Variable, name): _write for name in _WRITES.split()},
    **{(keras.Variable, name): _write for name in ("assign", "assign_add", "assign_sub")},
    **{(private.DistributedVariable, name): _write for name in ("assign", "assign_add", "assign_sub")},
    private.ASSIGN_SLICE: _write,
    private.PUSH_TAPE: _push_tape,
    private.POP_TAPE: _pop_tape,
    # A backward pass rounds where its forward pass did, and nowhere else.
    **{(tf.GradientTape, name): _untouched for name in ("gradient", "jacobian", "batch_jacobian")},
    private.SYMBOLIC_GRADIENTS: _untouched,
    **dict.fromkeys(private.CUSTOM_GRADIENTS, _custom_gradient),
    private.CALL_FUNCTION: _call_function,
    private.TRACE_FUNCTION: _untouched,
    private.CALL_TRACE: _call_trace,
    private.COND: _cond,
    private.CASE: _case,
    private.WHILE: _while,
    private.CHECK_BRANCHES: _check_branches,
    private.CHECK_LOOP: _check_loop,
    private.VECTORIZE: _untouched,
    private.RUN_REPLICAS: _run_replicas,
    **dict.fromkeys(private.KERAS_LOSS_SHARES, _whole_loss),
    **{(tf.nn, name): _whole_average for name in ("compute_average_loss", "scale_regularization_loss")},
}
