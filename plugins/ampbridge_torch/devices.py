"""What the machine and its devices can do."""

import contextlib
import os
import shutil

import torch

from ampbridge_torch.private import scaled_mm
from ampbridge_torch.private.hardware import cpu_capabilities

# Without these instructions oneDNN or a plain loop stands in, up to 150 times slower than float32.
_CPU_INSTRUCTIONS = {"bfloat16": ("avx512_bf16", "amx_bf16"), "float16": ("amx_fp16", "avx512_fp16")}

_LEAST_HALF_QUERIES = 0 if cpu_capabilities().get("amx_bf16") else 192
"""With fewer queries, attention on a CPU works in blocks so small that its float32 kernel is faster."""
_FEW_SCORES = 4096
"""For no more scores than this, converting the operands costs more than that kernel saves."""


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_half_kernels(device: torch.device, dtype: str) -> bool:
    if device.type == "cpu":
        found = map(cpu_capabilities().get, _CPU_INSTRUCTIONS.get(dtype, ()))
        return torch.backends.mkldnn.is_available() and any(found)
    if device.type == "cuda" and dtype == "bfloat16":
        is_current = device.index in (None, torch.cuda.current_device())
        with contextlib.nullcontext() if is_current else torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return True


def has_fp8_units(device: torch.device) -> bool:
    """torch's FP8 product runs on a CPU too, far slower than the emulation."""
    return bool(device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9))


def has_fp8_kernels(device: torch.device, recipe: str, dtype: torch.dtype) -> bool:
    """Whether the device multiplies FP8 matrices that are scaled by this recipe, with a result of this type."""
    is_offered = recipe != "mx" and has_fp8_units(device)
    return is_offered and scaled_mm.serves(device, dtype, by_rows=recipe == "rowwise")


def has_few_scores(query: torch.Tensor, key: torch.Tensor) -> bool:
    return not query.is_nested and bool(query.numel() * key.shape[-2] <= _FEW_SCORES * query.shape[-1])


def suits_half_attention(query: torch.Tensor, key: torch.Tensor) -> bool:
    """Whether a CPU that has half kernels should use the one for attention."""
    return bool(query.is_nested or query.shape[-2] >= _LEAST_HALF_QUERIES or has_few_scores(query, key))


def cpp_compiler() -> str | None:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return next(filter(None, map(shutil.which, names)), None)


def has_cpp_compiler() -> bool:
    """Whether inductor can build its CPU kernels."""
    return cpp_compiler() is not None
