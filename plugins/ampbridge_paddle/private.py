"""Every use of Paddle's private API. tests/paddle_plugin/test_private.py pins each behaviour."""

import contextlib
import importlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import _C_ops, _legacy_C_ops
from paddle.autograd import ir_backward
from paddle.base import core, framework
from paddle.base.dygraph.base import _convert_into_variable, in_to_static_mode
from paddle.base.layer_helper import LayerHelper
from paddle.base.libpaddle import pir
from paddle.jit.dy2static.convert_call_func import convert_call
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder
from paddle.jit.dy2static.program_translator import StaticFunction, convert_to_static

from ampbridge.backend import Array, Shape, Tensor

_recompute = importlib.import_module("paddle.distributed.fleet.recompute.recompute")

# Operators

OPERATOR_MODULES = (_C_ops, _legacy_C_ops)
"""In dygraph and PIR, Paddle's functions look their operators up in these on every call."""
raw: Any = types.SimpleNamespace(**vars(_C_ops))
"""The operators themselves, which no region sees."""
Block = framework.Block
"""In the older program, every operator goes through this class's `append_op`."""
_append_op = Block.append_op
STATIC_FUNCTION = StaticFunction
CONVOLUTION = paddle.nn.functional.conv._conv_nd
"""What the convolution layers call: the convolution and its bias."""
DIFFERENTIATE_PROGRAM = ir_backward.calc_gradient_helper
RECOMPUTE = _recompute.recompute
PARAMETER_TYPES = (framework.EagerParamBase, framework.Parameter)

_TYPES = {
    "bool": ("BOOL", "BOOL"),
    "uint8": ("UINT8", "UINT8"),
    "int8": ("INT8", "INT8"),
    "int16": ("INT16", "INT16"),
    "int32": ("INT32", "INT32"),
    "int64": ("INT64", "INT64"),
    "float16": ("FLOAT16", "FP16"),
    "bfloat16": ("BFLOAT16", "BF16"),
    "float32": ("FLOAT32", "FP32"),
    "float64": ("FLOAT64", "FP64"),
}
NEW_TYPES = {name: getattr(core.DataType, new) for name, (new, _) in _TYPES.items()}
OLD_TYPES = {name: getattr(core.VarDesc.VarType, old) for name, (_, old) in _TYPES.items()}
_NEW_NAMES = {int(dtype): name for name, dtype in NEW_TYPES.items()}
_OLD_NAMES = {int(dtype): name for name, dtype in OLD_TYPES.items()}


def type_name(dtype: Any) -> str:
    """Paddle has two enumerations of types, and `paddle.float32` changes between them with the mode."""
    if not isinstance(dtype, core.DataType | core.VarDesc.VarType | int):
        dtype = framework.convert_np_dtype_to_dtype_(dtype)
    return (_NEW_NAMES if isinstance(dtype, core.DataType) else _OLD_NAMES).get(int(dtype)) or str(dtype)


def in_old_program() -> bool:
    return not framework.in_dynamic_or_pir_mode()


def program_mode(old: bool) -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = paddle.pir_utils.OldIrGuard() if old else paddle.pir_utils.IrGuard()
    return guard


def place() -> Any:
    return framework._current_expected_place_() if paddle.in_dynamic_mode() else core.Place()


# The older program


def _is_old(tensor: Tensor) -> bool:
    return framework.Variable in type(tensor).__mro__


def new_variable(dtype: str) -> Tensor:
    block = framework.default_main_program().current_block()
    return block.create_var(name=paddle.utils.unique_name.generate("ampbridge.tmp"), dtype=OLD_TYPES[dtype])


def append_op(
    kind: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any], attrs: Mapping[str, Any]
) -> Any:
    block = framework.default_main_program().current_block()
    return _append_op(block, type=kind, inputs=dict(inputs), outputs=dict(outputs), attrs=dict(attrs))


def retype(variable: Tensor, dtype: str) -> None:
    variable.desc.set_dtype(OLD_TYPES[dtype])


def updating() -> AbstractContextManager[Any]:
    """Mark operators as the optimizer's, so that `Program.clone(for_test=True)` leaves them out."""
    return (
        framework.default_main_program()._optimized_guard([])
        if in_old_program()
        else contextlib.nullcontext()
    )


# State in programs


def create_state(name: str, shape: Shape, dtype: str, fill: float) -> Tensor:
    """A persistable variable of the default program, which the default startup program fills."""
    if in_old_program():
        return paddle.static.create_global_var(list(shape), fill, dtype, persistable=True, name=name)
    initializer = paddle.nn.initializer.Constant(fill)
    return paddle.pir.core.create_persistable_value(dtype, list(shape), name, initializer=initializer)


def program_of(tensor: Tensor) -> Any:
    """None for a loop's own variable."""
    if _is_old(tensor):
        return tensor.block.program
    operator = tensor.get_defining_op()
    return None if operator is None else operator.get_parent_block().program


def is_at_top_level(tensor: Tensor) -> bool:
    """Whether a tensor was made outside the branches and loops of its program."""
    if issubclass(type(tensor), paddle.Tensor):
        return True
    if _is_old(tensor):
        return bool(tensor.block.idx == 0)
    return bool(tensor.get_defining_op().get_parent_block() == program_of(tensor).global_block())


def state_name(tensor: Tensor) -> str | None:
    """The name under which a scope holds a program's tensor; None if it is not state."""
    if _is_old(tensor):
        return tensor.name if tensor.persistable else None
    operator = tensor.get_defining_op()
    if operator is None:
        return None
    kind = operator.name()
    return (
        tensor.name if kind == "builtin.parameter" or (kind == "pd_op.data" and tensor.persistable) else None
    )


def declare(state: Tensor, name: str) -> Tensor:
    """Another program's state as a variable of the default program. The scope joins the two by name."""
    program = paddle.static.default_main_program()
    block = program.global_block()
    if _is_old(state):
        if not block.has_var(name):
            settings = {"name": name, "shape": state.shape, "dtype": state.dtype}
            if type(state) is framework.Parameter:
                extras = {key: getattr(state, key) for key in ("trainable", "optimize_attr", "regularizer")}
                block.create_parameter(**settings, **extras)
            else:
                block.create_var(**settings, persistable=True)
            block.var(name).stop_gradient = state.stop_gradient
        return block.var(name)
    known = vars(program).get("_ampbridge_state")
    if known is None:
        results = (op.result(0) for op in block.ops if op.name() in ("builtin.parameter", "pd_op.data"))
        known = program._ampbridge_state = {state_name(value): value for value in results}
    if name not in known:
        with paddle.static.program_guard(program):
            pir.reset_insertion_point_to_start()
            if state.get_defining_op().name() == "builtin.parameter":
                program.set_parameters_from(program_of(state))
                known[name] = raw.parameter(name)
            else:
                known[name] = raw.data(name, state.shape, state.dtype, core.Place())
        known[name].persistable, known[name].stop_gradient = True, state.stop_gradient
    return known[name]


def gradients(loss: Tensor, parameters: list[Tensor]) -> list[Tensor | None]:
    """None for a parameter that the loss does not depend on."""
    if in_old_program():
        block, roles = loss.block, core.op_proto_and_checker_maker.OpRole
        first = len(block.ops)
        found = list(paddle.static.gradients([loss], parameters))
        if len(block.ops) > first:  # `clone(for_test=True)` prunes only a program with this mark.
            block.ops[first]._set_attr("op_role", int(roles.Backward) | int(roles.Loss))
        return found
    if loss.stop_gradient:
        return [None] * len(parameters)
    return list(ir_backward.grad(loss, parameters, raw.full([], 1.0, loss.dtype, place()), allow_unused=True))


def scope_array(name: str) -> Any:
    """What the current scope holds under a name, or None."""
    variable = paddle.static.global_scope().find_var(name)
    return variable.get_tensor() if variable is not None and variable.get_tensor()._is_initialized() else None


def set_scope_array(name: str, value: Array) -> None:
    where = paddle.static.Executor().place if paddle.get_device() != "cpu" else paddle.CPUPlace()
    paddle.static.global_scope().var(name).get_tensor().set(value, where)


def create_rate(name: str, fill: float) -> Tensor:
    """State for `before_each_run`. In PIR the executor looks for it among the parameters."""
    if in_old_program():
        return create_state(name, (), "float32", fill)
    initializer = paddle.nn.initializer.Constant(fill)
    return paddle.pir.core.create_parameter("float32", [], name, initializer=initializer, trainable=False)


class _BeforeRun(paddle.optimizer.lr.LRScheduler):
    """Executor.run stores the value of a program's `lr_scheduler` first: its only call back into Python."""

    def __init__(self, name: str, first: Callable[[], float]) -> None:
        self._var_name, self.actions = name, [first]

    def __call__(self) -> float:
        first, *_ = [action() for action in self.actions]
        return first


def before_each_run(rate: Tensor, action: Callable[[], float]) -> None:
    """Have Executor.run call `action`, which returns the value of `rate`, before the default program."""
    program = paddle.static.default_main_program()
    hook = getattr(program, "lr_scheduler", None)
    if not isinstance(hook, _BeforeRun):
        name = rate.name if hook is None else hook._var_name
        program.lr_scheduler, program.lr_name = _BeforeRun(name, action if hook is None else hook), name
    if action not in program.lr_scheduler.actions:
        program.lr_scheduler.actions.append(action)


# to_static


def in_to_static() -> bool:
    return bool(in_to_static_mode())


def in_sot() -> bool:
    """Whether to_static's default tracer is simulating this thread's Python."""
    callback = core.set_eval_frame(None)
    core.set_eval_frame(callback)
    return callback is not None


def without_merging() -> AbstractContextManager[Any]:
    """to_static merges operators with equal inputs, even where one of those was written to in between."""
    guard: AbstractContextManager[Any] = framework.flag_guard("FLAGS_enable_cse_in_dy2st", False)
    return guard


def traced(tensor: Tensor) -> Tensor:
    """An eager tensor as state of the program that to_static is building."""
    return _convert_into_variable(tensor)


def is_parameter(state: Tensor) -> bool:
    """Whether state in a PIR program is a parameter. to_static declares every tensor that it meets as one."""
    if not in_to_static():
        return bool(state.get_defining_op().name() == "builtin.parameter")
    met = _global_parameter_recorder.params_dict.get(id(paddle.static.default_main_program()), ())
    return any(type(tensor) is framework.EagerParamBase and tensor.name == state.name for tensor in met)


def converted(function: Callable[..., Any]) -> Any:
    """A function or layer with its Python branches and loops on tensors turned into a program's."""
    if (
        inspect.isfunction(function)
        and "<locals>" in function.__qualname__
        and function.__name__ != "<lambda>"
    ):
        with contextlib.suppress(OSError):  # It has no source.
            return convert_to_static(function)  # convert_call takes global functions only.
    return convert_call(function)


def call_undecorated(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the Python function behind a `paddle.jit.to_static` one."""
    return function._call_dygraph_function(*args, **kwargs)


# Eager tensors and layers


def from_array(array: Array) -> Tensor:
    """`paddle.to_tensor`, which leaks two Python objects on every call."""
    tensor = raw.full([], 0.0, NEW_TYPES[str(array.dtype)], place())
    tensor.get_tensor().set(array, place())
    return tensor


def _alias(tensor: Tensor) -> Tensor:
    """Another tensor on the same memory. Unlike a detached one, it outlives `clear_gradient`."""
    alias = raw.full([], 0.0, tensor.dtype, tensor.place)
    change_type(alias, tensor)
    return alias


def take_gradient(parameter: Tensor) -> Tensor | None:
    """Take the gradient off a parameter without copying it."""
    gradient = parameter.grad
    if gradient is None:
        return None
    if gradient.is_selected_rows():
        rows = paddle.to_tensor(gradient.rows()).reshape([-1, 1])
        values = gradient._get_tensor_from_selected_rows()
        kept = raw.scatter_nd_add(paddle.zeros_like(parameter), rows, values)
    else:
        kept = _alias(gradient)
    parameter.clear_gradient(False)
    return kept


def give_gradient(parameter: Tensor, gradient: Tensor) -> None:
    parameter._copy_gradient_from(_alias(gradient))


def change_type(parameter: Tensor, value: Tensor) -> None:
    """Give a parameter other storage, of any type, and keep its identity."""
    parameter.get_tensor()._share_data_with(value.get_tensor())


def is_built(parameter: Tensor) -> bool:
    return not issubclass(type(parameter), paddle.Tensor) or bool(parameter._is_initialized())


def own_parameters(layer: Any) -> dict[str, Tensor]:
    return {name: p for name, p in layer._parameters.items() if p is not None}


def argument(layer: Any, name: str) -> Any:
    """A layer's `_epsilon` or the like, or None. tests/equivalence/test_moving.py pins them."""
    return getattr(layer, f"_{name}", None)


def own_buffers(layer: Any) -> dict[str, Tensor]:
    """Those that a state dict holds."""
    unsaved = layer._non_persistable_buffer_names_set
    return {name: b for name, b in layer._buffers.items() if b is not None and name not in unsaved}


def rebind_buffer(layer: Any, name: str, value: Tensor) -> None:
    layer._buffers[name] = value


def children(layer: Any) -> dict[str, Any]:
    """Unlike `named_children`, with a shared layer under each of its names."""
    return {name: child for name, child in layer._sub_layers.items() if child is not None}


# Optimizers


def optimizer_groups(optimizer: Any) -> list[tuple[list[Tensor], dict[str, Any] | None]] | None:
    """Each group's parameters and settings; None if the optimizer takes all those of a program."""
    groups = optimizer._param_groups
    if not groups:
        return None
    if not isinstance(groups[0], dict):
        return [(list(groups), None)]
    return [(list(group["params"]), {k: v for k, v in group.items() if k != "params"}) for group in groups]


def optimizer_clips(optimizer: Any) -> bool:
    groups = optimizer_groups(optimizer) or []
    return optimizer._grad_clip is not None or any(s and s.get("grad_clip") is not None for _, s in groups)


def rate_source(optimizer: Any) -> Any:
    """A float or an LRScheduler."""
    return optimizer._learning_rate


def set_rate(optimizer: Any, rate: float) -> None:
    """`set_lr`, which Paddle offers in dygraph only."""
    if paddle.in_dynamic_mode():
        optimizer.set_lr(rate)
    else:
        optimizer._learning_rate = rate


def _grouped(value: Any, settings: Mapping[str, Any] | None) -> Any:
    return value if settings is None else {"params": value, **settings}


def create_accumulators(optimizer: Any, parameters: list[Tensor], settings: Mapping[str, Any] | None) -> None:
    optimizer.helper = LayerHelper(type(optimizer).__name__)
    block = paddle.static.default_main_program().global_block()
    optimizer._create_accumulators(block, _grouped(parameters, settings))


def accumulators(optimizer: Any) -> dict[str, dict[str, Tensor]]:
    """By kind, and then by the parameter's generated name."""
    return dict(optimizer._accumulators)


@contextlib.contextmanager
def _shadowing(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


def using_rate(optimizer: Any, rate: Tensor) -> AbstractContextManager[None]:
    return _shadowing(
        optimizer, _global_learning_rate=lambda program=None: rate, _create_global_learning_rate=lambda: None
    )


def for_update(parameter: Tensor, value: Tensor) -> Tensor:
    """A parameter's value in a program, with the rate and regulariser that to_static leaves off it."""
    value.optimize_attr, value.regularizer = parameter.optimize_attr, parameter.regularizer
    return value


def append_update(
    optimizer: Any,
    pairs: Sequence[tuple[Tensor, Tensor]],
    settings: Mapping[str, Any] | None,
    state: Mapping[str, Mapping[str, Tensor]],
) -> None:
    """One group's update in the default program, on these accumulators."""
    program = paddle.static.default_main_program()
    block = program.global_block()
    # A parameter's own rate asks for a guard that only the older program has.
    guards = {} if in_old_program() else {"_lr_schedule_guard": lambda **_: contextlib.nullcontext()}
    helper = LayerHelper(type(optimizer).__name__)
    with _shadowing(optimizer, _accumulators=state, helper=helper), _shadowing(program, **guards):
        pairs = optimizer.append_regularization_ops(pairs, optimizer.regularization)
        for pair in pairs:
            optimizer._append_optimize_op(block, _grouped(pair, settings))
        optimizer._finish_update(block, _grouped(pairs, settings))
