"""Variables, state and gradients in Paddle's two kinds of static program, PIR and the legacy IR."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.autograd import ir_backward
from paddle.base import core, framework
from paddle.base.libpaddle import pir

from ampbridge.backend import Array, Shape, Tensor
from ampbridge_paddle.private.operators import LEGACY_DTYPES, Block, in_legacy_ir, place, raw, type_name
from ampbridge_paddle.scopes import Scope, overriding

_append_op = Block.append_op


class _Inserting(threading.local):
    index: int | None = None
    """It is set while new operators do not go to the end. In the legacy IR, it is their place in the block."""


_inserting = _Inserting()


def inserting_at(index: int) -> AbstractContextManager[None]:
    """Put new operators of the legacy IR at this place in their block, for the length of a `with` block."""
    return overriding(_inserting, index=index)


def _is_legacy(tensor: Tensor) -> bool:
    return framework.Variable in type(tensor).__mro__


def new_variable(dtype: str) -> Tensor:
    name = paddle.utils.unique_name.generate("ampbridge.tmp")
    return framework.default_main_program().current_block().create_var(name=name, dtype=LEGACY_DTYPES[dtype])


def append_op(kind: str, inputs: dict[str, Any], outputs: dict[str, Any], attrs: dict[str, Any]) -> Any:
    """Append an operator to a program of the legacy IR, bypassing autocast."""
    block = framework.default_main_program().current_block()
    if _inserting.index is not None:
        _inserting.index += 1
        slots = {"inputs": dict(inputs), "outputs": dict(outputs), "attrs": dict(attrs)}
        return block._insert_op_without_sync(_inserting.index - 1, type=kind, **slots)
    return _append_op(block, type=kind, inputs=dict(inputs), outputs=dict(outputs), attrs=dict(attrs))


def set_dtype(variable: Tensor, dtype: str) -> None:
    variable.desc.set_dtype(LEGACY_DTYPES[dtype])


def optimizer_role() -> AbstractContextManager[Any]:
    """Mark operators as the optimizer's, so that `Program.clone(for_test=True)` leaves them out."""
    if not in_legacy_ir():
        return contextlib.nullcontext()
    guard: AbstractContextManager[Any] = framework.default_main_program()._optimized_guard([])
    return guard


def create_state(name: str, shape: Shape, dtype: str, fill: float) -> Tensor:
    """Create a persistable variable in the default program, which the default startup program fills."""
    if in_legacy_ir():
        return paddle.static.create_global_var(list(shape), fill, dtype, persistable=True, name=name)
    initializer = paddle.nn.initializer.Constant(fill)
    return paddle.pir.core.create_persistable_value(dtype, list(shape), name, initializer=initializer)


def program_of(tensor: Tensor) -> Any:
    """Return the program that a tensor belongs to, or None for a loop's own variable."""
    if _is_legacy(tensor):
        return tensor.block.program
    operator = tensor.get_defining_op()
    return None if operator is None else operator.get_parent_block().program


def is_at_top_level(tensor: Tensor) -> bool:
    """Return whether a tensor was made outside the branches and loops of its program."""
    if issubclass(type(tensor), paddle.Tensor):
        return True
    if _is_legacy(tensor):
        return bool(tensor.block.idx == 0)
    return bool(tensor.get_defining_op().get_parent_block() == program_of(tensor).global_block())


def shared(key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """Return a constant that the default program holds only once.

    An executor's time to prepare a program grows with the square of its length.
    """
    constants = vars(paddle.static.default_main_program()).setdefault("_ampbridge_constants", {})
    if _inserting.index is not None:  # One that exists may come later in the program.
        return make()
    if key not in constants:
        if not is_at_top_level(constant := make()):
            return constant
        constants[key] = constant
    return constants[key]


def sharing_briefly() -> AbstractContextManager[None]:
    """Forget the constants that a block makes when it ends. Paddle deletes a backward pass's unused operators."""
    program = paddle.static.default_main_program()
    return overriding(program, _ampbridge_constants=dict(vars(program).get("_ampbridge_constants", {})))


def state_name(tensor: Tensor) -> str | None:
    """Return the name under which a scope holds a program's tensor, or None if it is not persistable."""
    if _is_legacy(tensor):
        return tensor.name if tensor.persistable else None
    operator = tensor.get_defining_op()
    if operator is None:
        return None
    kind = operator.name()
    is_state = kind == "builtin.parameter" or (kind == "pd_op.data" and tensor.persistable)
    return tensor.name if is_state else None


def declare(state: Tensor, name: str) -> Tensor:
    """Declare another program's state in the default program. The scope joins the two by name."""
    program = paddle.static.default_main_program()
    block = program.global_block()
    if _is_legacy(state):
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
    """Append the backward pass. A parameter that the loss does not depend on gets None."""
    if in_legacy_ir():
        block, roles = loss.block, core.op_proto_and_checker_maker.OpRole
        first = len(block.ops)
        found = list(paddle.static.gradients([loss], parameters))
        if len(block.ops) > first:  # `clone(for_test=True)` prunes only a program with this mark.
            block.ops[first]._set_attr("op_role", int(roles.Backward) | int(roles.Loss))
        return found
    if loss.stop_gradient:
        return [None] * len(parameters)
    return list(ir_backward.grad(loss, parameters, raw.full([], 1.0, loss.dtype, place()), allow_unused=True))


def before_float16_gradients(prepare: Callable[[Tensor], Tensor]) -> None:
    """Put `prepare` in front of each cast by which the default program rounds a gradient to float16.

    Those are the casts that follow a scale. A cast's own gradient is a cast, and no other can be chosen for it.
    """
    program = paddle.static.default_main_program()
    if not in_legacy_ir():
        with Scope(
            lambda: None, functools.partial(pir.set_insertion_point, pir.get_current_insertion_point())
        ):
            overriding(_inserting, index=0).__enter__()  # It ends with the scope around it.
            _prepare_in_pir(program.global_block(), prepare)
        return
    for block in program.blocks:
        scaled = {op.output("Out")[0] for op in block.ops if op.type == "scale"}
        for index, op in reversed(list(enumerate(block.ops))):
            if (
                op.type == "cast"
                and op.input("X")[0] in scaled
                and type_name(op.attr("out_dtype")) == "float16"
            ):
                name = op.input("X")[0]
                with overriding(program, current_block_idx=block.idx), inserting_at(index):
                    op._rename_input(name, prepare(block._var_recursive(name)).name)


def _prepare_in_pir(block: Any, prepare: Callable[[Tensor], Tensor]) -> None:
    for op in block.ops:
        for inner in op.blocks():
            _prepare_in_pir(inner, prepare)
        if op.name() == "pd_op.cast" and type_name(op.result(0).dtype) == "float16":
            maker = op.operand_source(0).get_defining_op()
            if maker is not None and maker.name() == "pd_op.scale":
                pir.set_insertion_point(op)
                op.operand(0).set_source(prepare(op.operand_source(0)))


def scope_array(name: str) -> Any:
    """Return what the current scope holds under a name, or None."""
    variable = paddle.static.global_scope().find_var(name)
    return variable.get_tensor() if variable is not None and variable.get_tensor()._is_initialized() else None


def set_scope_array(name: str, value: Array) -> None:
    where = paddle.static.Executor().place if paddle.get_device() != "cpu" else paddle.CPUPlace()
    paddle.static.global_scope().var(name).get_tensor().set(value, where)


def create_learning_rate(fill: float) -> Tensor:
    """Create the state for `before_each_run`. In PIR the executor looks for it among the parameters."""
    name = paddle.utils.unique_name.generate("ampbridge.rate")  # Saved programs hold this name.
    if in_legacy_ir():
        return create_state(name, (), "float32", fill)
    initializer = paddle.nn.initializer.Constant(fill)
    return paddle.pir.core.create_parameter("float32", [], name, initializer=initializer, trainable=False)


class _BeforeRun(paddle.optimizer.lr.LRScheduler):
    """A scheduler that runs callbacks.

    `Executor.run` first calls a program's `lr_scheduler` and stores the result. That is its only call back
    into Python.
    """

    def __init__(self, name: str, first: Callable[[], float]) -> None:
        self._var_name, self.actions = name, [first]

    def __call__(self) -> float:
        first, *_ = [action() for action in self.actions]
        return first


def before_each_run(lr: Tensor, action: Callable[[], float]) -> None:
    """Have `Executor.run` call `action`, which returns the value of `lr`, before the default program."""
    program = paddle.static.default_main_program()
    hook = getattr(program, "lr_scheduler", None)
    if not isinstance(hook, _BeforeRun):
        name = lr.name if hook is None else hook._var_name
        program.lr_scheduler, program.lr_name = _BeforeRun(name, action if hook is None else hook), name
    if action not in program.lr_scheduler.actions:
        program.lr_scheduler.actions.append(action)
