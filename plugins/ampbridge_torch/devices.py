"""What the machine and its devices can do."""

import os
import shutil

import torch

from ampbridge_torch.private.hardware import cpu_capabilities

# Without these instructions oneDNN or a plain loop stands in, up to 150 times slower than float32.
_CPU_INSTRUCTIONS = {"bfloat16": ("avx512_bf16", "amx_bf16"), "float16": ("amx_fp16", "avx512_fp16")}

LEAST_HALF_QUERIES = 0 if cpu_capabilities().get("amx_bf16") else 192
"""With fewer queries, attention on a CPU works in blocks so small that its float32 kernel is faster."""


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_half_kernels(device: torch.device, dtype: str) -> bool:
    if device.type == "cpu":
        found = map(cpu_capabilities().get, _CPU_INSTRUCTIONS.get(dtype, ()))
        return torch.backends.mkldnn.is_available() and any(found)
    if device.type == "cuda" and dtype == "bfloat16":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return True


def has_cpp_compiler() -> bool:
    """Whether inductor can build its CPU kernels."""
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(shutil.which(name) for name in names)
