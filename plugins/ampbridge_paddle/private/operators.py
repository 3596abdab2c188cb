"""Paddle's operators, the entry points that lead to them, and the dtypes and modes that they work in."""

import importlib
import types
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import _C_ops, _legacy_C_ops, pir_utils
from paddle.autograd import ir_backward
from paddle.base import core, data_feeder, framework
from paddle.jit.dy2static.program_translator import StaticFunction

OPERATOR_MODULES = (_C_ops, _legacy_C_ops)
"""In dygraph and PIR, Paddle's functions look their operators up in these on every call."""
raw: Any = types.SimpleNamespace(**vars(_C_ops))
"""The original operators, which autocast never intercepts."""
Block = framework.Block
"""In the legacy IR, every operator goes through this class's `append_op`."""
STATIC_FUNCTION = StaticFunction
CONVOLUTION = paddle.nn.functional.conv._conv_nd
"""The function that the convolution layers call. It applies the convolution and adds the bias."""
ATTENTION = (
    paddle.nn.functional.scaled_dot_product_attention,
    importlib.import_module("paddle.nn.functional.flash_attention").flash_attention,
)
"""The functions that choose among the kernels for attention."""
CELL_LOOP, CELL_UNROLLED = paddle.nn.layer.rnn._rnn_static_graph, paddle.nn.layer.rnn._rnn_dynamic_graph
"""How `RNN` runs its cell in a program, and how in dygraph. They take the same arguments."""
DIFFERENTIATE_PROGRAM = ir_backward.calc_gradient_helper
RECOMPUTE = importlib.import_module("paddle.distributed.fleet.recompute.recompute").recompute
CHECK_DTYPE = data_feeder.check_dtype
"""In a program, Paddle's functions give this an operand's dtype, its name and the dtypes that they accept."""
CONVERSION = paddle.nn.Layer, "_transform"
"""The method that a layer's `to`, `float` and `bfloat16` call on each tensor, with a device and a dtype."""
COPIES = "numpy", "_copy_to"
"""The methods that copy a tensor with no operator. `paddle.to_tensor` and `cpu` call the second."""
PARAMETER_TYPES = (framework.EagerParamBase, framework.Parameter)

_LEGACY_SPELLINGS = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}
_OTHER_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128")
_LEGACY_SPELLINGS |= {name: name.upper() for name in _OTHER_TYPES}
DTYPES = {name: getattr(core.DataType, name.upper()) for name in _LEGACY_SPELLINGS}
LEGACY_DTYPES = {name: getattr(core.VarDesc.VarType, word) for name, word in _LEGACY_SPELLINGS.items()}
_NAMES = {int(dtype): name for name, dtype in DTYPES.items()}
_LEGACY_NAMES = {int(dtype): name for name, dtype in LEGACY_DTYPES.items()}
_BY_IDENTITY = {id(dtype): name for table in (DTYPES, LEGACY_DTYPES) for name, dtype in table.items()}
"""A tensor gives these very objects, and comparing or hashing them takes far longer than `id`."""
DTYPE_CLASS = core.DataType
_ENUMERATIONS = (core.DataType, core.VarDesc.VarType, int)


def type_name(dtype: Any) -> str:
    """Return a dtype's name, such as "float32".

    Paddle has two enumerations of dtypes, and `paddle.float32` changes between them with the mode.
    """
    if name := _BY_IDENTITY.get(id(dtype)):
        return name
    if not isinstance(dtype, _ENUMERATIONS):
        dtype = framework.convert_np_dtype_to_dtype_(dtype)
    return (_NAMES if isinstance(dtype, core.DataType) else _LEGACY_NAMES).get(int(dtype)) or str(dtype)


def in_legacy_ir() -> bool:
    """Return whether operators are being appended to a program of the legacy IR (the mode `static`)."""
    return not framework.in_dynamic_or_pir_mode()


def program_mode(legacy: bool) -> AbstractContextManager[Any]:
    """Return a guard that enters static graph mode, with the legacy IR or with PIR."""
    guard: AbstractContextManager[Any] = pir_utils.OldIrGuard() if legacy else pir_utils.IrGuard()
    return guard


def place(given: Any = None) -> Any:
    """Return the place for a new tensor, which by default is Paddle's own. In a program the executor chooses."""
    if not paddle.in_dynamic_mode():
        return core.Place()
    return framework._current_expected_place_() if given is None else given


def _truncates_float16() -> bool:
    with paddle.base.dygraph.guard(core.CPUPlace()):
        nearly_next = raw.full([], 1 + 7 / 8 * 2**-10, DTYPES["float32"], core.CPUPlace())
        return bool(raw.cast(nearly_next, DTYPES["float16"]).numpy() == 1)


TRUNCATES_FLOAT16 = _truncates_float16()
"""Whether the CPU's cast to float16 rounds towards zero, as in Paddle 3.0."""
