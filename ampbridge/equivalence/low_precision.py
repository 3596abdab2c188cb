"""Kahan and stochastic rounding and the FP8 recipes in plain NumPy, written from docs/spec.md.

Like `reference`, it uses none of the core's code. It works on the numbers' bits, where the core may not.
"""

import math
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
F32 = np.float32


def kahan(w: Array, owed: Array, change: Array, half: Any) -> tuple[Array, Array]:
    def nearest(x: Array) -> Array:
        return x.astype(half).astype(F32)

    owed = nearest(owed - change)
    new = nearest(w + owed)
    return new, nearest(owed + nearest(w - new))


def stochastic(x: Array, draws: Array, half: Any) -> Array:
    with np.errstate(all="ignore"):
        size = np.abs(x).astype(np.float64)
        nearest = np.abs(x).astype(half)
        codes = nearest.view(np.uint16) - (nearest.astype(np.float64) > size).astype(np.uint16)
        low, high = (code.view(half).astype(np.float64) for code in (codes, codes + np.uint16(1)))
        chosen = np.where(draws / 65536 < (size - low) / (high - low), high, low)
        is_ordinary = (size >= 2.0**-100) & (size < float(ml_dtypes.finfo(half).max))
        chosen = np.where(is_ordinary, chosen, nearest.astype(np.float64))
        return np.where(x < 0, 0 - chosen, chosen).astype(F32)


def sites(weights: Mapping[str, Array]) -> dict[str, int]:
    """For tensors in the common layout and the model's order, none of which belongs to a norm."""
    seen, found = Counter[str](), {}
    for name, array in weights.items():
        seen[shape := "x".join(map(str, array.shape))] += 1
        found[name] = zlib.crc32(f"{shape} {seen[shape]}".encode())
    return found


def words(shape: tuple[int, ...], seed: int, step: int, site: int) -> Array:
    """Philox4x32-10 for the first optimizer, in unsigned arithmetic."""
    count, mask = math.prod(shape), np.uint64(2**32 - 1)
    blocks: Array = np.arange(-(-count // 4), dtype=np.uint64)
    a, b, c, d = blocks, *(np.full_like(blocks, word) for word in (2**31, step, site))
    for turn in range(10):
        first = np.uint64((seed + turn * 0x9E3779B9) % 2**32)
        second = np.uint64(((seed >> 32) + turn * 0xBB67AE85) % 2**32)
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (right >> 32) ^ b ^ first, right & mask, (left >> 32) ^ d ^ second, left & mask
    return np.stack([a, b, c, d], axis=1).ravel()[:count].reshape(shape).astype(np.int64)


def quantized(matrix: Array, axis: int, recipe: str, *, is_gradient: bool = False) -> Array:
    """A matrix as a product that sums over `axis` sees it, in float64."""
    x = np.moveaxis(matrix, axis, -1).astype(F32)
    fp8: Any = ml_dtypes.float8_e5m2 if is_gradient and recipe == "tensorwise" else ml_dtypes.float8_e4m3fn
    limit, result = float(ml_dtypes.finfo(fp8).max), np.empty_like(x)
    width = 32 if recipe == "mx" else x.shape[-1]
    for start in range(0, x.shape[-1], width):
        block = x[:, start : start + width]
        amax = np.abs(block).max(None if recipe == "tensorwise" else -1, keepdims=True).astype(np.float64)
        amax = np.fmin(amax, float(np.finfo(F32).max))
        if recipe == "mx":
            scale = (2.0 ** -np.ceil(np.log2(np.maximum(amax, 2.0**-118) / limit))).astype(F32)
        else:
            scale = (limit / np.maximum(amax, F32(1e-12))).astype(F32)
            scale = scale if recipe == "tensorwise" else (scale.view(np.uint32) & 0xFF800000).view(F32)
        codes = np.clip(block * scale, -limit, limit).astype(fp8).astype(F32)
        result[:, start : start + width] = np.where(np.isfinite(block), codes / scale, block)
    return np.moveaxis(np.where(np.abs(result) < 2.0**-126, 0, result), -1, axis).astype(np.float64)
