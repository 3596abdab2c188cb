"""The specification's operations on NumPy arrays, for the tools and for a plugin's kernels on a CPU."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ampbridge.spec.ops import Array, Ops, Shape, round_array


class HostOps(Ops):
    """`Ops` and `Fp8Ops` for NumPy arrays."""

    where: Any = staticmethod(np.where)
    both: Any = staticmethod(np.logical_and)
    either: Any = staticmethod(np.logical_or)
    negate: Any = staticmethod(np.logical_not)
    isfinite: Any = staticmethod(np.isfinite)
    abs: Any = staticmethod(np.abs)
    sqrt: Any = staticmethod(np.sqrt)
    exp: Any = staticmethod(np.exp)
    log: Any = staticmethod(np.log)
    cos: Any = staticmethod(np.cos)
    sum: Any = staticmethod(np.sum)
    max: Any = staticmethod(np.max)
    transpose: Any = staticmethod(np.transpose)
    at_least: Any = staticmethod(np.maximum)
    at_most: Any = staticmethod(np.minimum)

    def constant(self, value: float | Sequence[float], dtype: str) -> Array:
        return np.array(value, dtype)

    def cast(self, x: Array, dtype: str) -> Array:
        return np.asarray(x, dtype)

    def round_half(self, x: Array, dtype: str) -> Array:
        return round_array(np.asarray(x), dtype)

    def pack(self, tensors: Sequence[Array]) -> Array:
        return np.concatenate([np.ravel(tensor) for tensor in tensors])

    def unpack(self, vector: Array, shapes: Sequence[Shape]) -> list[Array]:
        parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def largest(self, x: Array, axis: int | None, block: int | None) -> Array:
        """As in `Fp8Ops`, for `x`, `axis` and `block`."""
        if axis is None or block is None or not x.size:
            return np.asarray(x.max(axis, keepdims=axis is not None, initial=0))
        return np.maximum.reduceat(x, np.arange(0, x.shape[axis], block), axis)

    def spread(self, scales: Array, like: Array, axis: int, block: int) -> Array:
        """As in `Fp8Ops`, for `scales`, `like`, `axis` and `block`."""
        return scales.take(np.arange(like.shape[axis]) // block, axis)

    def power_below(self, x: Array) -> Array:
        """As in `Fp8Ops`, for `x`."""
        return (np.asarray(x, np.float32).view(np.int32) & np.int32(0x7F800000)).view(np.float32)

    def round_fp8(self, x: Array, dtype: str) -> Array:
        """As in `Fp8Ops`, for `x` and `dtype`."""
        return x.astype(getattr(ml_dtypes, dtype)).astype(np.float32)
