"""Loss scale rules that behave like other libraries' loss scalers, for `Policy(loss_scale=...)`.

Each preset takes the original scaler's arguments and returns a `DynamicScale`. `from_state` resumes from a
state that the original saved.
"""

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
