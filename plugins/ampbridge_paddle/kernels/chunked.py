"""The update of large parameters in dygraph on a CPU, with no temporary larger than a chunk.

Under `native`, Adam uses Paddle's in-place kernel. Everything else applies the core's own formula chunk by
chunk, with the bits that it gives on whole tensors.
"""

import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from ampbridge import optim
from ampbridge.backend import Arithmetic, Array, KernelOffer, KernelUpdate, Ops, Tensor, Weight
from ampbridge_paddle.kernels import fused, numpy_kernels
from ampbridge_paddle.private import eager
from ampbridge_paddle.private import primitives as p

_ADAM_CHUNK_SIZE = 2**18
_TOO_LARGE_TO_FUSE = 2**16
"""From this size on, the temporaries of the kernels in `fused` cost more than going by chunks."""
_CHUNK_OPS: Any = types.SimpleNamespace(cast=np.asarray, round_half=numpy_kernels.round_chunk)
"""The operations that the rules for float32 and rounded storage are written in."""


class NumpyArithmetic(Arithmetic):
    """The `native` or `exact` arithmetic on NumPy arrays. It also accepts Paddle scalars as operands."""

    def __init__(self, ops: Ops, exact: bool) -> None:
        super().__init__(ops)
        self._exact = exact

    def _apply(self, function: np.ufunc, *operands: Any) -> Any:
        arrays = [x if isinstance(x, np.ndarray | np.generic) else np.float32(x.item()) for x in operands]
        result = function(*arrays)
        # These operations round alike directly and by way of float64, so only the flush can differ.
        if not self._exact or np.abs(result).min() > numpy_kernels.TINY:
            return result
        return numpy_kernels.narrow(function(*arrays, dtype=np.float64))

    def number(self, value: float) -> Any:
        return np.float32(value)

    def take(self, x: Any) -> Any:
        return self._apply(np.positive, x) if self._exact else x

    add: Any = functools.partialmethod(_apply, np.add)
    sub: Any = functools.partialmethod(_apply, np.subtract)
    mul: Any = functools.partialmethod(_apply, np.multiply)
    div: Any = functools.partialmethod(_apply, np.divide)
    sqrt: Any = functools.partialmethod(_apply, np.sqrt)


def offers(rule: optim.Optimizer, weights: Sequence[Weight], ops: Ops, exact: bool) -> list[KernelOffer]:
    """Return the kernels, best first. A formula of the user's own may need more than `NumpyArithmetic` has."""

    def from_size(least: int) -> list[Weight]:
        return [w for w in weights if w.trainable and math.prod(w.stored.shape) >= least]

    def by_formula(least: int, storage: Any) -> KernelOffer:
        kernel = functools.partial(_by_formula, rule, NumpyArithmetic(ops, exact), from_size(least))
        return KernelOffer(kernel, [storage], [optim.SGD, optim.Adam], exact=True)

    return [
        KernelOffer(functools.partial(_adam, rule, from_size(_TOO_LARGE_TO_FUSE)), ["float32"], [optim.Adam]),
        by_formula(numpy_kernels.MIN_SIZE if exact else _TOO_LARGE_TO_FUSE, "float32"),
        by_formula(numpy_kernels.MIN_SIZE, "rounded"),
    ]


def state_of(update: KernelUpdate, large: Sequence[Weight]) -> dict[Weight, list[Tensor]]:
    return fused.state_of(update, eager.CPU, [w for w in large if w in update.gradients.scaled])


@np.errstate(all="ignore")
def _by_formula(
    rule: optim.Optimizer, f: NumpyArithmetic, large: Sequence[Weight], update: KernelUpdate
) -> list[Weight]:
    if not (state := state_of(update, large)):
        return list(update.gradients)
    formula, storage = rule.formula(f, update.lr, update.weight_decay, update.count), update.storage
    multiplier = np.float32(update.gradients.multiplier.item())
    for weight, tensors in state.items():
        views = map(numpy_kernels.view, tensors)
        for g, w, *slots in numpy_kernels.chunks(gradient_of(update, weight), *views):
            new, new_slots = formula(storage.decode(_CHUNK_OPS, [w]), f.mul(f.take(g), multiplier), slots)
            (w[:],) = storage.encode(_CHUNK_OPS, new)
            for slot, value in zip(slots, new_slots, strict=True):
                slot[:] = value
    return [w for w in update.gradients if w not in state]


def gradient_of(update: KernelUpdate, weight: Weight) -> Array:
    return numpy_kernels.read(p.cast(update.gradients.scaled[weight], "float32"))


@np.errstate(all="ignore")
def _adam(rule: Any, large: Sequence[Weight], update: KernelUpdate) -> list[Weight]:
    if not fused.takes_betas(rule) or not (state := state_of(update, large)):
        return list(update.gradients)
    lr, decay = update.lr.item(), update.weight_decay
    size, epsilon = fused.adam_settings(rule, lr, update.count.item())
    values = size, 0, lr * decay if rule.decoupled else -decay
    step_size, zero, decay_factor = (p.full((1,), value, "float32", eager.CPU) for value in values)
    multiplier = np.float32(update.gradients.multiplier.item())
    scratch = p.empty([_ADAM_CHUNK_SIZE], "float32", eager.CPU)
    for weight, tensors in state.items():
        gradients = numpy_kernels.chunks(gradient_of(update, weight), length=_ADAM_CHUNK_SIZE)
        chunks = (eager.chunks_of(tensor, _ADAM_CHUNK_SIZE) for tensor in tensors)
        for (scaled,), w, m, v in zip(gradients, *chunks, strict=True):
            g = eager.slice_of(scratch, 0, len(scaled))
            np.multiply(scaled, multiplier, out=numpy_kernels.view(g))
            if decay:
                p.subtract_scaled_(w if rule.decoupled else g, decay_factor, w)
            p.adam_(w, g, m, v, step_size, zero, (*rule.betas, epsilon))
    return [w for w in update.gradients if w not in state]
