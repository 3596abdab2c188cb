"""The optimizer update and gradient accumulation in dygraph on a CPU, with no temporary larger than a chunk.

Under `native`, Adam uses Paddle's in-place kernel. Everything else applies the core's own formula chunk by
chunk, with the bits that it gives on whole tensors. Small parameters, and all those of a static program, are
left to the core.
"""

import functools
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ampbridge import optim
from ampbridge.backend import Arithmetic, Array, Cell, KernelOffer, KernelUpdate, Ops, Tensor, Weight
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.private import eager, operators
from ampbridge_paddle.private import primitives as p

_ADAM_CHUNK_SIZE = 2**18
_CHUNK_OPS: Any = types.SimpleNamespace(cast=np.asarray, round_half=numpy_kernels.round_chunk)
"""The operations that the rules for float32 and rounded storage are written in."""


class _NumpyArithmetic(Arithmetic):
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


def offers(rule: optim.Optimizer, ops: Ops, exact: bool) -> list[KernelOffer]:
    """Return the kernels, best first. A formula of the user's own may need more than `_NumpyArithmetic` has."""
    by_formula = functools.partial(_by_formula, rule, _NumpyArithmetic(ops, exact))
    return [
        KernelOffer(functools.partial(_adam, rule), ["float32"], [optim.Adam]),
        KernelOffer(by_formula, ["float32", "rounded"], [optim.SGD, optim.Adam], exact=True),
    ]


def _large_state(update: KernelUpdate) -> dict[Weight, list[Tensor]]:
    """Return the weights that a kernel can update, each with its storage's tensors and then its slots."""
    if not paddle.in_dynamic_mode() or update.gate is not None:
        return {}
    state = {
        w: [cell.read() for cell in (*update.storage.cells(w), *(slot[w] for slot in update.slots))]
        for w in update.gradients
        if math.prod(w.stored.shape) >= numpy_kernels.MIN_SIZE
    }
    return {w: tensors for w, tensors in state.items() if _fit(update.gradients.scaled[w], tensors)}


def _fit(gradient: Tensor, targets: Sequence[Tensor]) -> bool:
    """Return whether a kernel may write to `targets`. It goes by their memory, and checks no size itself."""
    return all(
        numpy_kernels.is_viewable(t) and p.dtype_of(t) == "float32" and t.shape == gradient.shape
        for t in targets
    )


@np.errstate(all="ignore")
def _by_formula(rule: optim.Optimizer, f: _NumpyArithmetic, update: KernelUpdate) -> list[Weight]:
    if not (state := _large_state(update)):
        return list(update.gradients)
    formula, storage = rule.formula(f, update.lr, update.weight_decay, update.count), update.storage
    multiplier = np.float32(update.gradients.multiplier.item())
    for weight, tensors in state.items():
        views = map(numpy_kernels.view, tensors)
        for g, w, *slots in numpy_kernels.chunks(_gradient(update, weight), *views):
            new, new_slots = formula(storage.decode(_CHUNK_OPS, [w]), f.mul(f.take(g), multiplier), slots)
            (w[:],) = storage.encode(_CHUNK_OPS, new)
            for slot, value in zip(slots, new_slots, strict=True):
                slot[:] = value
    return [w for w in update.gradients if w not in state]


def add_scaled(
    sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
) -> list[Weight]:
    """Compute `sum += gradient * factor` in place for large gradients, and return the other weights."""
    large = {w: g for w, g in gradients.items() if numpy_kernels.is_large(g) and p.dtype_of(g) == "float32"}
    large = {w: g for w, g in large.items() if _fit(g, [sums[w].read()])}
    negated = p.full((1,), -factor.item(), "float32")
    for weight, gradient in large.items():
        p.subtract_scaled_(sums[weight].read(), negated, gradient)
    return [weight for weight in gradients if weight not in large]


def _gradient(update: KernelUpdate, weight: Weight) -> Array:
    return numpy_kernels.read(p.cast(update.gradients.scaled[weight], "float32"))


def _step_size_and_epsilon(rule: optim.Adam, lr: float, count: int) -> tuple[float, float]:
    """Return the values with which `w -= step_size * m / (sqrt(v) + epsilon)` is the rule's update."""
    c1, c2 = (1.0 if rule.variant == "bert" else 1 - beta**count for beta in rule.betas)
    # The kernel takes 1 - beta from a float32 beta, which leaves its moments short by these factors.
    k1, k2 = ((1 - beta) / (1 - float(np.float32(beta))) for beta in rule.betas)
    epsilon = rule.eps * math.sqrt((c2 if rule.variant in ("torch", "paddle") else 1) / k2)
    return lr * k1 / c1 * math.sqrt(c2 / k2), max(epsilon, numpy_kernels.TINY)


@np.errstate(all="ignore")
def _adam(rule: Any, update: KernelUpdate) -> list[Weight]:
    # The kernel holds the betas in float32, which is too coarse for values nearer to 1.
    if max(rule.betas) > 0.9999 or not (state := _large_state(update)):
        return list(update.gradients)
    lr, decay = update.lr.item(), update.weight_decay
    size, epsilon = _step_size_and_epsilon(rule, lr, update.count.item())
    step_size, zero = p.full((1,), size, "float32"), p.full((1,), 0, "float32")
    decay_factor = p.full((1,), lr * decay if rule.decoupled else -decay, "float32")
    multiplier = np.float32(update.gradients.multiplier.item())
    scratch = p.empty([_ADAM_CHUNK_SIZE], "float32", operators.place())
    for weight, tensors in state.items():
        gradients = numpy_kernels.chunks(_gradient(update, weight), length=_ADAM_CHUNK_SIZE)
        chunks = (eager.chunks_of(tensor, _ADAM_CHUNK_SIZE) for tensor in tensors)
        for (scaled,), w, m, v in zip(gradients, *chunks, strict=True):
            g = eager.slice_of(scratch, 0, len(scaled))
            np.multiply(scaled, multiplier, out=numpy_kernels.view(g))
            if decay:
                p.subtract_scaled_(w if rule.decoupled else g, decay_factor, w)
            p.adam_(w, g, m, v, step_size, zero, (*rule.betas, epsilon))
    return [w for w in update.gradients if w not in state]
