"""What torch knows of the processor."""

from collections.abc import Mapping
from typing import Any

import torch


def cpu_capabilities() -> Mapping[str, Any]:
    """The CPU's instruction sets by name. Those for half precision are there on every release."""
    if hasattr(torch.cpu, "get_capabilities"):
        return dict(torch.cpu.get_capabilities())
    cpu = torch._C._cpu

    def has(name: str) -> bool:
        return bool(getattr(cpu, f"_is_{name}_supported", bool)())

    has_float16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return {
        "avx512_bf16": has("avx512_bf16"),
        "avx512_fp16": has("avx512") and has_float16,
        "amx_bf16": has("amx_tile"),
        "amx_fp16": has("amx_fp16"),
    }
