"""Other frameworks' loss scalers, and the import of their saved states."""

from ampbridge.spec.presets import (
    apex,
    deepspeed,
    deepspeed_0_16,
    fairseq,
    flax,
    jmp,
    keras,
    megatron,
    mindspore_amp,
    mindspore_cell,
    mindspore_manager,
    onnxruntime,
    paddle,
    paddle_op,
    tf_contrib,
    tf_v1,
    torch,
)
from ampbridge.spec.scaler_states import from_state

__all__ = [
    "apex",
    "deepspeed",
    "deepspeed_0_16",
    "fairseq",
    "flax",
    "from_state",
    "jmp",
    "keras",
    "megatron",
    "mindspore_amp",
    "mindspore_cell",
    "mindspore_manager",
    "onnxruntime",
    "paddle",
    "paddle_op",
    "tf_contrib",
    "tf_v1",
    "torch",
]
