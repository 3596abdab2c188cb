"""The insides of `tf.function`, its graphs and AutoGraph."""

from collections.abc import Callable, Hashable
from typing import Any, cast

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.framework import ops

from ampbridge_tensorflow.private import Function

_MOST_SHAPES = 1000

with_signature_of: Function = tf.__internal__.decorator.make_decorator
"""Given (original, wrapper), make TensorFlow see the original's signature. It ignores `functools.wraps`."""

hide_from_autograph: Function = autograph_api.autograph_artifact
"""Like `do_not_convert`, but AutoGraph stays on for what the function calls through `with_autograph`."""


def is_within(graph: tf.Graph | None, outer: tf.Graph | None) -> bool:
    """Whether `graph` is `outer`, or a branch or a loop's body in it. None stands for eager execution."""
    while graph is not outer and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph  # type: ignore[union-attr]
    return graph is outer


def before_each_call(action: Callable[[], None]) -> None:
    """Have the `tf.function` that is being traced call `action` in Python whenever it is called.

    This is a deferred capture that holds no tensor. TensorFlow's own closure would pass it on to the branch or the
    loop that calls the function, and those cannot take one, so it is replaced.
    """

    def closure() -> list[tf.Tensor]:
        if tf.executing_eagerly():
            action()
        else:
            before_each_call(action)
        return []

    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    if graph.building_function:
        graph.capture_call_time_value(tuple, (), key=action)
        closure.output_spec = graph.function_captures.by_ref_external[action].output_spec  # type: ignore[attr-defined]
        graph.function_captures.by_ref_external[action] = closure


def with_quick_calls(function: Any) -> Function:
    """Return a `tf.function` of (a tuple of tensors, further tensors or None) that finds its trace quickly.

    On every call TensorFlow hashes the type of each variable that the function has captured, which for a small
    model takes a third as long as the step. Here the arguments' shapes and types choose the trace.
    """
    traces: dict[Hashable, Any] = {}

    def call(batch: tuple[Any, ...], *rest: Any) -> Any:
        tensors = [*batch, *(x for x in rest if x is not None)]
        is_plain = all(type(x) is ops.EagerTensor and x.dtype.is_numpy_compatible for x in tensors)
        if not (is_plain and tf.executing_eagerly()) or tf.config.functions_run_eagerly():
            return function(batch, *rest)
        key = *(x is None for x in rest), *((x.dtype, x._shape_tuple()) for x in tensors)
        if (trace := traces.get(key)) is not None:
            return trace._call_flat(tensors, trace.captured_inputs)
        result = function(batch, *rest)
        if len(traces) < _MOST_SHAPES:
            traces[key] = function.get_concrete_function(batch, *rest)
        return result

    return call


def is_jit_compiled(function: Any) -> bool:
    """Whether a `tf.function` was made with `jit_compile=True`."""
    return bool(function._jit_compile)


def needs_graph(function: Any) -> bool:
    """Whether it is the `tf.function` in which `tf.vectorized_map` rewrites its body's graph."""
    return ".parallel_for." in str(getattr(function.python_function, "__module__", ""))


def source_of(function: Any) -> Function:
    """Return the Python function inside a `tf.function`, converted by AutoGraph if it would have been."""
    source: Function = function.python_function
    return source if tf.executing_eagerly() or not function._autograph else with_autograph(source, True)


def with_autograph(function: Function, always: bool = False) -> Function:
    """Convert `function` with AutoGraph: always, or only if the code that is being traced is converted."""
    context = autograph_api.ag_ctx
    status = context.ControlStatusCtx(context.Status.ENABLED) if always else context.control_status_ctx()
    return cast(Function, autograph_api.tf_convert(function, status, convert_by_default=False))


def is_autograph_off() -> bool:
    """Whether the caller has turned AutoGraph off, as opposed to never having turned it on."""
    return bool(autograph_api.ag_ctx.control_status_ctx().status == autograph_api.ag_ctx.Status.DISABLED)
