"""NumPy kernels that work directly on the memory of eager CPU tensors.

Paddle asks the operating system for the memory of every result, and the page faults cost many times the
arithmetic. These kernels go over a large tensor in chunks that stay in the cache, and allocate at most once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import FORMATS, Array, Tensor
from ampbridge_paddle.private import eager, operators
from ampbridge_paddle.private import primitives as p

CHUNK_SIZE = 2**15
MIN_SIZE = 2**12
"""Below this many elements, Paddle's own operators are faster."""
TINY = FORMATS["float32"].smallest_normal
_TYPE_CODES = {name: np.dtype(name).str for name in ("float32", "float64")}
_EXPONENT = np.uint32(0x7F800000)
_GRIDS = {
    dtype: (np.float32(FORMATS[dtype].smallest_normal), np.float32(1.5 * 2**dropped), np.float32(highest))
    for dtype, dropped, highest in (("float16", 13, 2**14), ("bfloat16", 16, 2.0**100))
}
"""For `_round_quickly`: each dtype's lowest power of two, the factor that drops its bits, and a safe power."""
_PROBE = np.random.default_rng(0).uniform(1, 2, CHUNK_SIZE).astype(np.float32) / CHUNK_SIZE


def is_viewable(tensor: Tensor) -> bool:
    """Return whether this is a float32 or float64 tensor that `view` accepts."""
    return (
        p.is_eager(tensor)
        and eager.is_built(tensor)
        and tensor.place.is_cpu_place()
        and tensor.is_dense()
        and tensor.is_contiguous()
        and p.dtype_of(tensor) in ("float32", "float64")
        and 0 not in tensor.shape
    )


def is_large(tensor: Tensor) -> bool:
    return math.prod(tensor.shape) >= MIN_SIZE and is_viewable(tensor)


class _Memory:
    def __init__(self, tensor: Tensor, dtype: str) -> None:
        self.keeps_alive = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": (math.prod(tensor.shape),),
            "typestr": _TYPE_CODES.get(dtype, "<u2"),
            "data": (tensor.data_ptr(), False),
        }


def view(tensor: Tensor) -> Array:
    """Return a tensor's memory as a vector. It is valid only while the tensor keeps that memory."""
    memory = np.asarray(_Memory(tensor, dtype := p.dtype_of(tensor)))
    return memory if dtype in _TYPE_CODES else memory.view(FORMATS[dtype].dtype)


def read(tensor: Tensor) -> Array:
    """Return any float32 or float64 tensor as a vector: a view where possible, and otherwise a copy."""
    return view(tensor) if is_viewable(tensor) else np.ravel(tensor.numpy())


def chunks(*vectors: Array, length: int = CHUNK_SIZE) -> Iterator[list[Array]]:
    for start in range(0, len(vectors[0]), length):
        yield [vector[start : start + length] for vector in vectors]


def narrow(x: Array) -> Array:
    """Cast float64 `x` to float32, and flush subnormals to zero."""
    return np.asarray(x.astype(np.float32) * (np.abs(x) >= TINY))


def round_chunk(x: Array, dtype: str) -> Array:
    """Round as `autocast.rounding.round_value` does, bit for bit."""
    if dtype == "float16":
        return _round_float16(np.add(x, p.NUDGE, dtype=np.float32))
    if x.dtype == np.float64:
        single = x.astype(np.float32)
        x = single if np.abs(single).min() > TINY else narrow(x)
    return x if dtype == "float32" else x.astype(FORMATS[dtype].dtype).astype(np.float32)


def _round_float16(x: Array) -> Array:
    """Round in place. Adding 1.5 * 2^13 times a number's power of two leaves just float16's bits."""
    bits = x.view(np.uint32)
    sign, power = bits & np.uint32(0x80000000), (bits & np.uint32(0x7F800000)).view(np.float32)
    power.clip(np.float32(2**-14), np.float32(2**15), out=power)
    power *= np.float32(1.5 * 2**13)
    x += power
    x -= power
    x *= np.float32(2.0**112)  # From 65536 on, it overflows.
    x *= np.float32(2.0**-112)
    bits |= sign
    return x


def _round_quickly(x: Array, dtype: str, out: Array) -> bool:
    """Round float32 values as `_round_float16` does, unless some are near overflow. Zeros lose their sign."""
    lowest, factor, highest = _GRIDS[dtype]
    power = (x.view(np.uint32) & _EXPONENT).view(np.float32)
    if np.maximum.reduce(power) > highest:
        return False
    np.maximum(power, lowest, out=power)
    power *= factor
    np.add(x, power, out=out)
    out -= power
    return True


def is_worth_rounding(tensor: Tensor, dtype: str) -> bool:
    """Return whether `rounded` takes an eager tensor of this dtype, and is faster than Paddle's casts."""
    is_large = dtype in _TYPE_CODES and math.prod(tensor.shape) >= (
        1 if operators.TRUNCATES_FLOAT16 else MIN_SIZE // 2
    )
    return is_large and eager.is_built(tensor) and tensor.place.is_cpu_place() and tensor.is_dense()


def rounded(x: Tensor, source: str, dtype: str, compute_dtype: str, signed_zeros: bool = True) -> Tensor:
    result = p.empty(x.shape, compute_dtype, eager.CPU)
    vectors = np.asarray(_Memory(p.contiguous(x), source)), np.asarray(_Memory(result, compute_dtype))
    for chunk, target in chunks(*vectors):
        if signed_zeros or not _round_quickly(chunk, dtype, target):
            with np.errstate(all="ignore"):
                target[:] = round_chunk(chunk, dtype)
    return result


def sum_of_squares(tensor: Tensor, exact: bool) -> float:
    x = read(tensor)
    with np.errstate(all="ignore"):
        if not exact and len(x) >= MIN_SIZE:
            total = sum(float(np.dot(chunk, chunk)) for (chunk,) in chunks(x))
            if 1e-20 < total < math.inf:  # Otherwise squares may have left float32's range.
                return total
        # OpenBLAS would wake its threads for a longer chunk.
        wide = (chunk.astype(np.float64) for (chunk,) in chunks(x, length=2**13))
        return sum((float(np.dot(chunk, chunk)) for chunk in wide), 0.0)


def sums_of_squares(tensors: Sequence[Tensor]) -> Array:
    """Return `sum_of_squares` under `native` for each float32 tensor. A small one is quicker to copy than to view."""
    sums = []
    with np.errstate(all="ignore"):
        for tensor in tensors:
            if math.prod(tensor.shape) >= CHUNK_SIZE:
                sums.append(sum_of_squares(tensor, exact=False))
                continue
            values = tensor.numpy()
            total = float(np.vdot(values, values))
            sums.append(
                total if 1e-20 < total < math.inf else float(np.square(values, dtype=np.float64).sum())
            )
    return np.array(sums, np.float64)


def max_abs(tensor: Tensor) -> Any:
    parts = chunks(read(tensor), length=4 * CHUNK_SIZE)
    return np.max([(chunk.max(), -chunk.min()) for (chunk,) in parts], initial=0)


def fingerprint(tensor: Tensor) -> bytes:
    """Return a checksum that changes when the values change by more than rounding. It makes no copy."""
    with np.errstate(all="ignore"):
        return np.array([np.dot(chunk, _PROBE[: len(chunk)]) for (chunk,) in chunks(read(tensor))]).tobytes()
