"""What `paddle.jit.to_static` knows while it builds a program."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.base import core
from paddle.base.dygraph.base import _convert_into_variable, in_to_static_mode
from paddle.jit.dy2static.convert_call_func import convert_call
from paddle.jit.dy2static.program_translator import convert_to_static

from ampbridge.backend import Tensor
from ampbridge_paddle.private import eager
from ampbridge_paddle.scopes import Scope

try:
    from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder
except ModuleNotFoundError:  # Before Paddle 3.3.
    from paddle.jit.pir_dy2static.parameter_recorder import _global_parameter_recorder


def in_to_static() -> bool:
    return bool(in_to_static_mode())


def in_sot() -> bool:
    """Return whether to_static's default tracer, SOT, is simulating this thread's Python."""
    callback = core.set_eval_frame(None)
    core.set_eval_frame(callback)
    return callback is not None


def without_passes() -> AbstractContextManager[Any]:
    """Switch off two of to_static's passes.

    Common subexpression elimination merges operators with equal inputs even where one of those inputs was
    written to in between. The pass that reuses memory in place takes a time that grows with the square of the
    program's length, and the executor frees each value after its last use anyway.
    """
    before = paddle.get_flags(["FLAGS_enable_cse_in_dy2st", "FLAGS_pir_apply_inplace_pass"])
    return Scope(lambda: paddle.set_flags(dict.fromkeys(before, False)), lambda: paddle.set_flags(before))


def traced(tensor: Tensor) -> Tensor:
    """Return an eager tensor as state of the program that to_static is building."""
    return _convert_into_variable(tensor)


def is_parameter(state: Tensor) -> bool:
    """Return whether PIR state is a real parameter. to_static declares every tensor that it meets as one."""
    if not in_to_static():
        return bool(state.get_defining_op().name() == "builtin.parameter")
    met = _global_parameter_recorder.params_dict.get(id(paddle.static.default_main_program()), ())
    return any(eager.is_parameter(tensor) and tensor.name == state.name for tensor in met)


def converted(function: Callable[..., Any]) -> Any:
    """Rewrite a function or layer, so that its branches and loops on tensors become a program's."""
    if inspect.isfunction(function) and function.__module__.startswith("ampbridge."):
        # The core has wrapped the user's function, to pass keywords. Paddle would leave a local one as it is.
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        cells = tuple(types.CellType(converted(value) if callable(value) else value) for value in held)
        return types.FunctionType(function.__code__, function.__globals__, closure=cells)
    is_local = inspect.isfunction(function) and "<locals>" in function.__qualname__
    if is_local and function.__name__ != "<lambda>":
        with contextlib.suppress(OSError):  # It has no source.
            return convert_to_static(function)  # convert_call takes global functions only.
    return convert_call(function)


def call_undecorated(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the Python function behind a `paddle.jit.to_static` one."""
    return function._call_dygraph_function(*args, **kwargs)


def leaving_alone(layers: Iterable[Any]) -> Scope:
    """Take the rewritten `forward` off these layers afterwards, where a release of Paddle has put one on them."""
    plain = [layer for layer in layers if "forward" not in vars(layer)]

    def undo() -> None:
        for layer in plain:
            if vars(layer).pop("forward", None) is not None:
                vars(layer).get("_original_funcs", {}).pop("forward", None)

    return Scope(lambda: None, undo)
