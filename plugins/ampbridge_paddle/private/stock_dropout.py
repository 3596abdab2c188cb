"""The places where Paddle drops elements other than by calling `F.dropout`, and those that need an order."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from ampbridge.backend import Tensor
from ampbridge_paddle.private import ir
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private.operators import in_legacy_ir, raw


def _present(module: str, *names: str) -> list[Any]:
    """Return those of a module's names that this release has."""
    return [found for name in names if (found := getattr(sys.modules.get(module), name, None)) is not None]


_FLASH, _FUSED = "paddle.nn.functional.flash_attention", "paddle.incubate.nn.functional"
importlib.import_module("paddle.incubate.nn.memory_efficient_attention")

KERNEL_CHOOSERS: list[Callable[..., str]] = [
    *_present(_FLASH, "_select_sdp", "_select_sdp_for_sdpa"),
    *_present("paddle.nn.functional.sdpa", "select_sdp_for_sdpa"),
]
"""They name the kernel for attention. The one named `PLAIN_KERNEL` calls `F.dropout` on the weights."""
PLAIN_KERNEL = "math"
FUSED: list[Callable[..., Any]] = [
    *_present(_FLASH, "flash_attn_qkvpacked", "flash_attn_unpadded", "flash_attn_varlen_qkvpacked"),
    *_present(_FLASH, "flashmask_attention"),
    *_present("paddle.incubate.nn.memory_efficient_attention", "memory_efficient_attention"),
    *_present(_FUSED, "fused_dot_product_attention", "fused_bias_dropout_residual_layer_norm"),
]
"""Functions whose kernel draws the mask, and that have no other form."""
FUSED_LAYER = importlib.import_module("paddle.incubate.nn.layer.fused_dropout_nd").FusedDropout
ATTENTION_LAYERS = [paddle.nn.MultiHeadAttention, *_present("paddle.compat.nn", "MultiheadAttention")]
STACK = paddle.nn.layer.rnn.RNNBase
STACK_KERNEL = "_cudnn_impl"
"""The method that runs a whole stack as one operator, on a CPU too. It takes the input, the states and the lengths."""


def stack_operands(layer: Any) -> tuple[list[Tensor], Tensor | None]:
    """Return a stack's weights, which are each cell's two matrices and then each cell's two biases, and its scratch."""
    return list(layer._all_weights), None if in_legacy_ir() else layer._dropout_state


def run_level(
    layer: Any, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], lengths: Any, scratch: Any
) -> tuple[Tensor, list[Tensor]]:
    """Run one level of a stack on a time-first input, and return its output and its final states."""
    settings = {
        "dropout_prob": 0.0,
        "is_bidirec": layer.num_directions == 2,
        "input_size": weights[0].shape[1],
        "hidden_size": layer.hidden_size,
        "num_layers": 1,
        "mode": layer.mode,
    }
    if not in_legacy_ir():
        out, _, last = raw.rnn(x, list(states), list(weights), lengths, scratch, *settings.values(), 0, False)
        return out, list(last)
    out, *last = (ir.new_variable(p.dtype_of(x)) for _ in range(1 + len(states)))
    inputs = {"Input": x, "PreState": list(states), "WeightList": list(weights), "SequenceLength": lengths}
    unused = {slot: ir.new_variable("uint8") for slot in ("Reserve", "DropoutState")}
    ir.append_op("rnn", inputs, {"Out": out, "State": last, **unused}, {**settings, "is_test": False})
    return out, last


def in_test_clone() -> Tensor:
    """Return a flag of the legacy IR that is true only in a `Program.clone(for_test=True)`.

    Such a clone switches each dropout operator off, and this one drops everything.
    """
    result, unused = ir.new_variable("float32"), ir.new_variable("uint8")
    attrs = {"dropout_prob": 1.0, "is_test": False, "dropout_implementation": "upscale_in_train"}
    ir.append_op("dropout", {"X": p.full((), 1, "float32")}, {"Out": result, "Mask": unused}, attrs)
    return p.detach(p.cast(result, "bool"))
