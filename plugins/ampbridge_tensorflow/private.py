"""Every use of TensorFlow's and Keras's private API. tests/plugins/tensorflow/test_private.py covers each.

TensorFlow has no public way to see an operation before it runs: its dispatch API needs a tensor type of
one's own, and op callbacks come afterwards. So the two functions through which every generated operation
passes, one eagerly and one in a graph, are adapted here to a single `Handler`.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias, cast

import tensorflow as tf
from keras.src import ops as keras_ops
from keras.src.backend.common import masking
from keras.src.losses import loss as keras_loss
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.autograph.operators import control_flow as autograph_control_flow
from tensorflow.python.distribute import distribute_lib, values, values_util
from tensorflow.python.eager import core, execute, record
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.framework import op_def_library, op_def_registry, tensor_conversion_registry
from tensorflow.python.ops import (
    cond_v2,
    control_flow_util,
    custom_gradient,
    gradients_util,
    resource_variable_ops,
    while_v2,
)
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.util import _pywrap_util_port

Function: TypeAlias = Callable[..., Any]
Target: TypeAlias = tuple[Any, str]
"""An attribute of a module or a class."""

Variable: Any = resource_variable_ops.BaseResourceVariable
DistributedVariable: Any = values.DistributedVariable

RUN_EAGER_OPERATION: Target = (pywrap_tfe, "TFE_Py_FastPathExecute")
ADD_GRAPH_OPERATION: Target = (op_def_library, "_apply_op_helper")
RECORD_OPERATION: Target = (execute, "record_gradient")
CONVERT: Target = (tensor_conversion_registry, "convert")
NEW_VARIABLE: Target = (resource_variable_ops.ResourceVariable, "__init__")
NEW_VARIABLE_IN_FUNCTION: Target = (polymorphic_function.UnliftedInitializerVariable, "__init__")
READ_VARIABLE: Target = (Variable, "_read_variable_op")
ASSIGN_SLICE: Target = (Variable, "_strided_slice_assign")
PUSH_TAPE: Target = (tf.GradientTape, "_push_tape")
POP_TAPE: Target = (tf.GradientTape, "_pop_tape")
SYMBOLIC_GRADIENTS: Target = (gradients_util, "_GradientsHelper")
CUSTOM_GRADIENTS = [(custom_gradient, "_eager_mode_decorator"), (custom_gradient, "_graph_mode_decorator")]
CALL_FUNCTION: Target = (polymorphic_function.Function, "__call__")
TRACE_FUNCTION: Target = (polymorphic_function.Function, "_get_concrete_function_garbage_collected")
CALL_TRACE: Target = (concrete_function.ConcreteFunction, "_call_flat")
COND: Target = (cond_v2, "cond_v2")
CASE: Target = (cond_v2, "indexed_case")
WHILE: Target = (while_v2, "while_loop")
CHECK_BRANCHES: Target = (autograph_control_flow, "verify_single_cond_var")
CHECK_LOOP: Target = (autograph_control_flow, "_verify_single_loop_var")
VECTORIZE: Target = (pfor.PFor, "convert")
RUN_REPLICAS: Target = (distribute_lib.StrategyExtendedV1, "call_for_each_replica")
KERAS_MATMUL: Target = (keras_ops, "matmul")
KERAS_LOSS_SHARES = [(keras_loss, f"{verb}_loss_for_distribution") for verb in ("scale", "unscale")]


# Operations


class Signature(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    """The names of its inputs in the graph's definition."""
    parameters: tuple[str, ...]
    """The same inputs as `tf.raw_ops` names them."""
    generic: tuple[bool, ...]
    """For each input, whether a type attribute sets its type."""
    single: tuple[bool, ...]
    """For each input, whether it can be float32 but not float64."""


Handler: TypeAlias = Callable[[Signature, list[Any], dict[str, Any], Function], Any]
"""(signature, inputs, attributes, run) to the result. `run(inputs, attributes)` is the operation itself."""


@functools.cache
def signature_of(name: str) -> Signature | None:
    """None for an operation without results, or from outside TensorFlow's own library."""
    definition = op_def_registry.get(name)
    if definition is None or not definition.output_arg or not hasattr(tf.raw_ops, name):
        return None
    allowed = {attribute.name: attribute.allowed_values.list.type for attribute in definition.attr}
    kinds = [allowed[a.type_attr] if a.type_attr else [a.type] for a in definition.input_arg]
    return Signature(
        name,
        tuple(a.name for a in definition.input_arg),
        tuple(inspect.signature(getattr(tf.raw_ops, name)).parameters)[: len(kinds)],
        tuple(bool(a.type_attr) for a in definition.input_arg),
        tuple(tf.float32.as_datatype_enum in k and tf.float64.as_datatype_enum not in k for k in kinds),
    )


def _run_raw(signature: Signature, name: str | None, inputs: list[Any], attributes: dict[str, Any]) -> Any:
    keywords = {"axis" if key == "squeeze_dims" else key: value for key, value in attributes.items()}
    keywords.update(zip(signature.parameters, inputs, strict=True))
    return getattr(tf.raw_ops, signature.name)(**keywords, name=name)


def handle_eagerly(
    handler: Handler, original: Function, context: Any, kind: str, name: Any, *rest: Any
) -> Any:
    """A call of RUN_EAGER_OPERATION, whose `rest` is the inputs and then the attributes' names and values."""
    signature = signature_of(kind)
    if signature is None:
        return original(context, kind, name, *rest)

    def run(inputs: list[Any], attributes: dict[str, Any]) -> Any:
        try:
            return original(context, kind, name, *inputs, *(x for pair in attributes.items() for x in pair))
        except core._FallbackException:  # The caller's own fallback would use the inputs as they came.
            pass
        return _run_raw(signature, name, inputs, attributes)

    count = len(signature.inputs)
    attributes = dict(zip(rest[count::2], rest[count + 1 :: 2], strict=True))
    return handler(signature, list(rest[:count]), attributes, run)


class _Recorded:
    """Stands for a graph operation that is on the tapes already, so that its caller does not record it."""

    inputs = object()

    def get_attr(self, name: str) -> None:
        return None

    _get_attr_type = _get_attr_bool = _get_attr_int = get_attr


def handle_in_graph(
    handler: Handler, original: Function, op_type_name: str, /, name: Any = None, **keywords: Any
) -> Any:
    """A call of ADD_GRAPH_OPERATION."""
    signature = signature_of(op_type_name)
    if signature is None:
        return original(op_type_name, name, **keywords)
    inputs = [keywords.pop(key) for key in signature.inputs]
    names = iter([name])  # A handler may run it twice, and a full name can be used only once.

    def run(inputs: list[Any], attributes: dict[str, Any]) -> Any:
        return _run_raw(signature, next(names, None), inputs, attributes)

    return None, None, _Recorded(), tf.nest.flatten(handler(signature, inputs, keywords, run))


def record_once(original: Function) -> Function:
    """RECORD_OPERATION for as long as `handle_in_graph` is in use."""

    def record_gradient(op_name: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        if inputs is not _Recorded.inputs:
            original(op_name, inputs, attrs, outputs)

    return record_gradient


def uses_onednn() -> bool:
    """Whether a CPU's products run in oneDNN. The default depends on the CPU and on TF_ENABLE_ONEDNN_OPTS."""
    return bool(_pywrap_util_port.IsMklEnabled())


# Graphs


def in_xla() -> bool:
    """Whether XLA may compile what is being traced."""
    return is_compiled_by_xla() or (not tf.executing_eagerly() and bool(tf.config.optimizer.get_jit()))


def is_compiled_by_xla() -> bool:
    """Whether XLA must compile it."""
    if tf.executing_eagerly():
        return False
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def barrier(x: tf.Tensor) -> tf.Tensor:
    """`x`, as a value that XLA must really compute. It has no gradient."""
    pinned = gen_xla_ops.xla_optimization_barrier([x])[0]
    pinned.set_shape(x.shape)
    return pinned


def is_within(graph: tf.Graph | None, outer: tf.Graph | None) -> bool:
    """Whether `graph` is `outer`, or a branch or a loop's body in it. None is eager execution."""
    while graph is not outer and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph  # type: ignore[union-attr]
    return graph is outer


def fused(function: Function) -> Function:
    """`function` under XLA, without TensorFlow's warning that it is traced for many shapes."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    compiled._omit_frequent_tracing_warning = True
    return cast(Function, compiled)


def is_jit_compiled(function: Any) -> bool:
    return bool(function._jit_compile)


def needs_graph(function: Any) -> bool:
    """Whether it is the `tf.function` in which `tf.vectorized_map` rewrites its body's graph."""
    return ".parallel_for." in str(getattr(function.python_function, "__module__", ""))


def source_of(function: Any) -> Function:
    """The Python function inside a `tf.function`, converted by AutoGraph if it would be."""
    source: Function = function.python_function
    return source if tf.executing_eagerly() or not function._autograph else with_autograph(source, True)


def with_autograph(function: Function, always: bool = False) -> Function:
    """`function` under AutoGraph: always, or only where the code that is being traced is."""
    context = autograph_api.ag_ctx
    status = context.ControlStatusCtx(context.Status.ENABLED) if always else context.control_status_ctx()
    converted: Function = autograph_api.tf_convert(function, status, convert_by_default=False)
    return converted


def like(original: Function, wrapper: Function) -> Function:
    """`wrapper`, showing the signature of `original` to TensorFlow, which ignores `functools.wraps`."""
    decorated: Function = tf.__internal__.decorator.make_decorator(original, wrapper)
    return decorated


def hide_from_autograph(function: Function) -> None:
    """Unlike `do_not_convert`, this leaves AutoGraph on for what it calls through `with_autograph`."""
    autograph_api.autograph_artifact(function)


# Tapes and variables


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def not_recording() -> AbstractContextManager[Any]:
    paused: AbstractContextManager[Any] = record.stop_recording()
    return paused


def with_gradient(forward: Function, backward: Function, x: tf.Tensor) -> tf.Tensor:
    """`tf.custom_gradient` for a function of one tensor, at a fraction of its cost when run eagerly."""

    def both(value: tf.Tensor) -> tuple[tf.Tensor, Function]:
        with not_recording():
            return forward(value), backward

    if not tf.executing_eagerly():
        return tf.custom_gradient(both)(x)
    result, _ = both(x)
    if result is not x:
        record.record_operation("Round", [result], [x], lambda gradient: [backward(gradient)])
    return result


def is_persistent(tape: tf.GradientTape) -> bool:
    return bool(tape._persistent)


def is_spent(tape: tf.GradientTape) -> bool:
    return tape._tape is None


def note_access(variable: tf.Variable) -> None:
    """Tell the tapes and `tf.custom_gradient` that a variable is used, as reading it does."""
    resource_variable_ops.variable_accessed(variable)


def read_directly(variable: tf.Variable) -> tf.Tensor:
    """`variable.value()` is a cached tensor in some v1 graphs."""
    return variable._read_variable_op()


# Strategies


def replica_index() -> int:
    """This replica's place among those of this process; 0 outside the replicas."""
    return int(values_util.get_current_replica_id_as_int() or 0)


@contextlib.contextmanager
def on_one_device(optimizer: Any, copies: Sequence[tuple[Any, tf.Variable]]) -> Iterator[None]:
    """Let a Keras optimizer see no strategy, and these Keras variables hold these plain ones.

    It would otherwise sum the gradients again. Replicas take turns, so no other sees the exchange.
    """
    strategy, mirrored = optimizer._distribution_strategy, [(v, v._value) for v, _ in copies]
    distribute_lib._push_per_thread_mode(distribute_lib._DefaultReplicaThreadMode())
    try:
        vars(optimizer)["_distribution_strategy"] = tf.distribute.get_strategy()
        for variable, copy in copies:
            variable._value = copy
        yield
    finally:
        for variable, value in mirrored:
            variable._value = value
        vars(optimizer)["_distribution_strategy"] = strategy
        distribute_lib._pop_per_thread_mode()


# The optimizers of v1


def v1_rate_attribute(optimizer: Any) -> str | None:
    return next((name for name in ("_lr", "_learning_rate") if name in vars(optimizer)), None)


def v1_create_slots(optimizer: Any, variables: list[tf.Variable]) -> None:
    """They would otherwise wait for the first update, which comes after the initialiser."""
    optimizer._create_slots(variables)


def v1_shared_state(optimizer: Any) -> dict[str, tf.Variable]:
    """The variables that belong to no one weight, such as Adam's powers."""
    return {name: variable for (name, _), variable in optimizer._non_slot_dict.items()}


# Keras


def is_tracking_list(attribute: str) -> bool:
    """Whether it is one of the lists in which a Keras layer keeps its variables and its parts."""
    return attribute in ("_trainable_variables", "_non_trainable_variables", "_layers", "_seed_generators")


def is_bookkeeping(attribute: str) -> bool:
    """Whether Keras or TensorFlow keeps there what other attributes hold too."""
    copies = ("_variables", "_tracked", "_functional", "_operations", "_operations_by_depth")
    return is_tracking_list(attribute) or attribute in copies or attribute.startswith("_self_")


def with_mask_of(source: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, carrying the Keras mask of `source`."""
    masking.set_keras_mask(tensor, masking.get_keras_mask(source))
    return tensor


def rate_setting(optimizer: Any) -> Any:
    """A Keras optimizer's variable, schedule or function. Its `learning_rate` is only the present value."""
    return optimizer._learning_rate


def set_rate_setting(optimizer: Any, setting: Any) -> None:
    vars(optimizer)["_learning_rate"] = setting


def built_for(optimizer: Any) -> list[Any]:
    """The variables that a Keras optimizer has state for, in the order of its slots."""
    return list(optimizer._trainable_variables)


def loss_tracker(model: Any) -> Any:
    """The metric behind `loss` in a compiled model's logs."""
    return model._loss_tracker


def call_for_training(model: Any, x: Any) -> Any:
    return model(x, training=True) if model._call_has_training_arg else model(x)


def training_loss(model: Any, x: Any, y: Any, predicted: Any, sample_weight: Any) -> Any:
    """`compute_loss`, whether or not the model's own takes `training`."""
    return model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=sample_weight, training=True)
