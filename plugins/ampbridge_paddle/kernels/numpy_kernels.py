"""Passes over eager tensors on a CPU, made by NumPy on the tensors' own memory.

Paddle asks the system for every result's memory, and the page faults cost many times the arithmetic. So a
chain of operations goes over a large tensor in runs that stay in the cache, and allocates at most once.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ampbridge.backend import Array, Tensor
from ampbridge_paddle.private import operators
from ampbridge_paddle.private import primitives as p

RUN = 2**15
SMALL = 2**12
"""Below this many elements, Paddle's operators are the faster."""
TINY = 2.0**-126
# The CPU's cast to float16 returns garbage for 2^-89 <= |x| < 2^-77. No sum with this number lies in that
# range, and adding it changes no value that float16 can tell from 0.
NUDGE = 2.0**-50
_PROBE = np.random.default_rng(0).uniform(1, 2, RUN).astype(np.float32) / RUN


def holds(tensor: Tensor) -> bool:
    """Whether `view` takes it."""
    return (
        p.is_eager(tensor)
        and tensor.place.is_cpu_place()
        and tensor.is_dense()
        and tensor.is_contiguous()
        and p.dtype_of(tensor) in ("float32", "float64")
        and 0 not in tensor.shape
    )


def is_large(tensor: Tensor) -> bool:
    return math.prod(tensor.shape) >= SMALL and holds(tensor)


class _Memory:
    def __init__(self, tensor: Tensor) -> None:
        self.keeps_alive = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": (math.prod(tensor.shape),),
            "typestr": np.dtype(p.dtype_of(tensor)).str,
            "data": (tensor.data_ptr(), False),
        }


def view(tensor: Tensor) -> Array:
    """A tensor's memory as a vector. Keep it no longer than the tensor keeps that memory."""
    return np.asarray(_Memory(tensor))


def read(tensor: Tensor) -> Array:
    """Like `view`, of any float32 or float64 tensor: a copy where it has to be."""
    return view(tensor) if holds(tensor) else np.ravel(tensor.numpy())


def runs(*vectors: Array, length: int = RUN) -> Iterator[list[Array]]:
    for start in range(0, len(vectors[0]), length):
        yield [vector[start : start + length] for vector in vectors]


def narrow(x: Array) -> Array:
    """float64 `x` as float32, with subnormals flushed."""
    return np.asarray(x.astype(np.float32) * (np.abs(x) >= TINY))


def round_run(x: Array, dtype: str) -> Array:
    """`rounding.round_value`, bit for bit."""
    if dtype == "float16":
        return _round_float16(np.add(x, NUDGE, dtype=np.float32))
    if x.dtype == np.float64:
        single = x.astype(np.float32)
        x = single if np.abs(single).min() > TINY else narrow(x)
    return x if dtype == "float32" else x.astype(ml_dtypes.bfloat16).astype(np.float32)


def _round_float16(x: Array) -> Array:
    """In place. Adding 1.5 * 2^13 times a number's power of two leaves just the bits that float16 has."""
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


def rounded(x: Tensor, dtype: str, carrier: str) -> Tensor:
    result = operators.raw.empty(x.shape, operators.NEW_TYPES[carrier], x.place)
    with np.errstate(all="ignore"):
        for source, target in runs(view(x), view(result)):
            target[:] = round_run(source, dtype)
    return result


def sum_of_squares(tensor: Tensor, exact: bool) -> float:
    x = read(tensor)
    with np.errstate(all="ignore"):
        if not exact and len(x) >= SMALL:
            total = sum(float(np.dot(run, run)) for (run,) in runs(x))
            if 1e-20 < total < math.inf:  # Else squares may have left float32's range.
                return total
        # OpenBLAS would wake its threads for a longer run.
        wide = (run.astype(np.float64) for (run,) in runs(x, length=2**13))
        return sum((float(np.dot(run, run)) for run in wide), 0.0)


def peak(tensor: Tensor) -> Any:
    return np.max([(run.max(), -run.min()) for (run,) in runs(read(tensor), length=4 * RUN)], initial=0)


def fingerprint(tensor: Tensor) -> bytes:
    """It changes when the values do by more than rounding, and costs one read and no copy."""
    with np.errstate(all="ignore"):
        return np.array([np.dot(run, _PROBE[: len(run)]) for (run,) in runs(read(tensor))]).tobytes()


def are_apart(tensors: Sequence[Tensor]) -> bool:
    """Whether each can be overwritten. A backward pass may hand two weights the same memory."""
    if not all(map(holds, tensors)):
        return False
    spans = sorted((t.data_ptr(), math.prod(t.shape) * t.element_size()) for t in tensors)
    return all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))
