"""Operators, their entry points, and the types and modes that they work in."""

import importlib
import types
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import _C_ops, _legacy_C_ops
from paddle.autograd import ir_backward
from paddle.base import core, framework
from paddle.jit.dy2static.program_translator import StaticFunction

_recompute = importlib.import_module("paddle.distributed.fleet.recompute.recompute")


OPERATOR_MODULES = (_C_ops, _legacy_C_ops)
"""In dygraph and PIR, Paddle's functions look their operators up in these on every call."""
raw: Any = types.SimpleNamespace(**vars(_C_ops))
"""The operators themselves, which no region sees."""
Block = framework.Block
"""In the older program, every operator goes through this class's `append_op`."""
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
