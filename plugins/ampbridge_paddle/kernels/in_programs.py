"""Adam under `native` in PIR, as one operator for each weight. It does nothing if the update is not to be applied.

The formula would add fifteen, and an executor is slow to prepare a long program.
"""

import functools
import math
from typing import Any

from ampbridge import optim
from ampbridge.backend import KernelOffer, KernelUpdate, Ops, Tensor, Weight
from ampbridge_paddle.compiling import current_mode
from ampbridge_paddle.kernels import fused
from ampbridge_paddle.private import places
from ampbridge_paddle.private import primitives as p


def offers(rule: optim.Optimizer, ops: Ops, place: places.Place) -> list[KernelOffer]:
    offer = KernelOffer(functools.partial(_adam, rule, ops, place), ["float32"], [optim.Adam])
    return [offer] if fused.has_kernels(place, "adamw") else []


def _powers(rule: optim.Adam, ops: Ops, count: Tensor) -> list[Tensor]:
    """Return what to give the kernel as the powers of the betas, so that its bias correction is the rule's.

    It computes `w -= lr * sqrt(1 - p2) / (1 - p1) * m / (sqrt(v) + eps * sqrt(1 - p2))`.
    """

    def number(value: float) -> Tensor:
        return ops.constant(value, "float64")

    def correction(beta: float) -> Tensor:
        if rule.variant == "bert" or beta == 0:
            return number(1)
        return number(1) - ops.exp(ops.cast(count, "float64") * number(math.log(beta)))

    (c1, c2), (k1, k2) = map(correction, rule.betas), map(number, fused.shortfalls(rule))
    under_root = (c2 if rule.variant in ("torch", "paddle") else number(1)) / k2
    p2 = ops.cast(number(1) - under_root, "float32")
    # float32 holds few digits of a small 1 - p2. Then p1 makes up for them in the step size.
    p1 = number(1) - c1 / k1 * ops.sqrt((number(1) - ops.cast(p2, "float64")) * k2 / c2)
    # to_static refuses a view as an operand that the kernel may write to.
    return [p.copy(p.reshape(power, (1,))) for power in (ops.cast(p1, "float32"), p2)]


def _adam(rule: Any, ops: Ops, place: places.Place, update: KernelUpdate) -> list[Weight]:
    is_precise = fused.takes_betas(rule) and rule.betas[0] <= 0.99 and rule.eps > 1e-30
    if current_mode() != "pir" or not is_precise:
        return list(update.gradients)
    rows, decay = {}, update.weight_decay
    for weight, scaled in update.gradients.scaled.items():
        cells = weight.stored, *(slot[weight] for slot in update.slots)
        value, m, v = (p.local(fused.tensor_of(cell)) for cell in cells)
        # The kernel goes by memory, and checks no size itself.
        if 0 not in value.shape and value.shape == scaled.shape == m.shape and p.dtype_of(value) == "float32":
            gradient = update.gradients[weight]
            if decay and not rule.decoupled:
                gradient = p.add(gradient, p.affine(value, decay))
            rows[weight] = value, gradient, m, v
    if rows:
        skip = None if update.gate is None else p.reshape(p.logical_not(update.gate), (1,))
        if skip is not None and not places.is_cpu(place):
            skip = p.on_host(skip)  # Otherwise each operator would wait for it.
        lr, powers = p.reshape(update.lr, (1,)), _powers(rule, ops, update.count)
        p.append_adamw(rows.values(), lr, powers, (*rule.betas, rule.eps), decay * rule.decoupled, skip)
    return [weight for weight in update.gradients if weight not in rows]
