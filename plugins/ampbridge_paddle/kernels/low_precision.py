"""Kahan and stochastic rounding and bfloat16 moments, for large parameters in dygraph on a CPU.

The core's formula and rules are applied chunk by chunk, with the bits that they give on whole tensors.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ampbridge import optim
from ampbridge.backend import (
    FORMATS,
    Arithmetic,
    Array,
    HostOps,
    KernelOffer,
    KernelUpdate,
    LowPrecision,
    Ops,
    Weight,
    change_of,
    kahan,
    stochastic,
)
from ampbridge_paddle import draws
from ampbridge_paddle.kernels import chunked, fused, numpy_kernels

_LEAST, _LARGEST = np.array([2.0**-100, FORMATS["bfloat16"].largest], np.float32).view(np.uint32)
"""The bits of the sizes between which a value is rounded stochastically."""


class _ChunkOps(HostOps):
    def round_half(self, x: Array, dtype: str) -> Array:
        return numpy_kernels.round_chunk(x, dtype)


def offers(rule: optim.Optimizer, weights: Sequence[Weight], ops: Ops, exact: bool) -> list[KernelOffer]:
    large = [w for w in weights if w.trainable and math.prod(w.stored.shape) >= numpy_kernels.MIN_SIZE]
    kernel = functools.partial(_update, rule, ops, exact, large)
    formulas: list[type[optim.Optimizer]] = [optim.SGD, optim.Adam]
    return [KernelOffer(kernel, ["float32", "rounded"], formulas, exact=True, low_precision=True)]


def round_stochastically(x: Array, drawn: Array, dtype: str) -> Array:
    """The core's `stochastic`, for uint32 draws. In bfloat16 it is a carry out of the bits that are dropped."""
    bits = x.view(np.uint32)
    sizes = bits & np.uint32(0x7FFFFFFF)
    # Less one, a zero wraps round to the largest word.
    if dtype != "bfloat16" or sizes.max() >= _LARGEST or (sizes - np.uint32(1)).min() < _LEAST - 1:
        rounded: Array = stochastic(Arithmetic(_ChunkOps()), x, drawn.astype(np.float32), dtype)
        return rounded
    carried = bits + (drawn ^ np.uint32(0xFFFF))
    carried &= np.uint32(0xFFFF0000)
    return np.add(carried.view(np.float32), np.float32(0))  # The rule never gives -0.


def _draws(job: LowPrecision, weight: Weight, exact: bool) -> Iterator[list[Array]]:
    """Yield each chunk's draws, for the weight and for its second moment."""
    count = math.prod(weight.stored.shape)
    if exact or count < draws.LEAST_TABULATED:
        for halves in numpy_kernels.chunks(*map(numpy_kernels.read, job.draws(weight))):
            yield [half.astype(np.uint32) for half in halves]
        return
    words = draws.words_on_host(job.key, job.sites[weight], draws.table_size(count)).astype(np.uint32)
    tables = words & np.uint32(0xFFFF), words >> np.uint32(16)
    for start in range(0, count, numpy_kernels.CHUNK_SIZE):
        first = draws.ROW + start // draws.ROW
        rows = slice(first, first + numpy_kernels.CHUNK_SIZE // draws.ROW)
        yield [(table[rows, None] ^ table[: draws.ROW]).ravel()[: count - start] for table in tables]


@np.errstate(all="ignore")
def _update(rule: Any, ops: Ops, exact: bool, large: Sequence[Weight], update: KernelUpdate) -> list[Weight]:
    job, dtype = update.low_precision, update.storage.dtype
    if job is None or not (state := chunked.state_of(update, large)):
        return list(update.gradients)
    f, on_chunks = chunked.NumpyArithmetic(ops, exact), chunked.NumpyArithmetic(_ChunkOps(), exact)
    is_kahan, is_drawn = job.rounding == "kahan", job.small_moments or job.rounding == "stochastic"
    build = functools.partial(change_of, rule) if is_kahan else rule.formula
    formula = build(f, update.lr, update.weight_decay, update.count)
    multiplier = np.float32(update.gradients.multiplier.item())
    for weight, tensors in state.items():
        tensors += [fused.tensor_of(job.compensations[weight])] if is_kahan else []
        views, source = map(numpy_kernels.view, tensors), _draws(job, weight, exact)
        for g, w, *held in numpy_kernels.chunks(chunked.gradient_of(update, weight), *views):
            old = update.storage.decode(on_chunks.ops, [w])
            slots = [np.asarray(slot, np.float32) for slot in held]
            new, results = formula(old, f.mul(f.take(g), multiplier), slots[: len(update.slots)])
            results, drawn = list(results), next(source) if is_drawn else []
            if job.small_moments:  # Storing the first rounds it.
                results[1] = round_stochastically(results[1], drawn[1], "bfloat16")
            if is_kahan:
                w[:], compensation = kahan(on_chunks, old, slots[-1], new, dtype)
                results.append(compensation)
            elif job.rounding == "stochastic":
                w[:] = round_stochastically(new, drawn[0], dtype)
            else:
                (w[:],) = update.storage.encode(on_chunks.ops, new)
            for slot, value in zip(held, results, strict=True):
                slot[:] = value
    return [w for w in update.gradients if w not in state]
