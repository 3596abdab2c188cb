"""The core's formulas on a CPU, applied one cache-sized chunk at a time."""

from collections.abc import Mapping, Sequence

import torch

from ampbridge.backend import (
    Arithmetic,
    Cell,
    ExactArithmetic,
    KernelOffer,
    KernelUpdate,
    Ops,
    Tensor,
    Weight,
)
from ampbridge.optim import Optimizer
from ampbridge_torch.autocast.rounding import flushed
from ampbridge_torch.kernels.chunks import CHUNK_SIZE, Scratch, chunks, columns, same_layout
from ampbridge_torch.kernels.storage import float32_chunks, rows_of
from ampbridge_torch.private import foreach


class _Flushing(ExactArithmetic):
    """`exact` arithmetic in eager mode, where torch rounds all float32 operations correctly but `sqrt`."""

    def take(self, x: Tensor) -> Tensor:
        return flushed(x.float())

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return flushed(a + b)

    def sub(self, a: Tensor, b: Tensor) -> Tensor:
        return flushed(a - b)

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        return flushed(a * b)

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        return flushed(a / b)

    def sqrt(self, x: Tensor) -> Tensor:
        return x.double().sqrt_().float()


def offer(optimizer: Optimizer, ops: Ops, exact: bool) -> KernelOffer:
    """Offer to apply any neutral optimizer's formula to large tensors. The small ones are left to the core."""
    f = (_Flushing if exact else Arithmetic)(ops)
    size = CHUNK_SIZE // 4  # A formula has several temporaries alive at once.

    def update(job: KernelUpdate) -> Sequence[Weight]:
        if torch.compiler.is_compiling() or job.gate is not None:
            return list(job.gradients)
        if rows := {weight: row for weight, row in rows_of(job).items() if row[0].numel() >= size}:
            formula = optimizer.formula(f, job.lr, job.weight_decay, job.count)
            for chunk in float32_chunks(job, rows, size, ops):
                for value, gradient, *slots in zip(*chunk, strict=True):
                    new, new_slots = formula(value, f.mul(f.take(gradient), job.gradients.multiplier), slots)
                    foreach.copy_all([value, *slots], [new, *new_slots])
        return [weight for weight in job.gradients if weight not in rows]

    return KernelOffer(update, ["float32", "half", "half_with_master"], exact=True)


def add_scaled(
    sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: float
) -> list[Weight]:
    """Add `gradient * factor` to each sum, and return the weights that are left to the core."""
    rows = {weight: (sums[weight].read(), gradient) for weight, gradient in gradients.items()}
    rows = {weight: row for weight, row in rows.items() if same_layout(*row)}
    if wide := [row for row in rows.values() if row[1].dtype == torch.float32]:
        foreach.add_all(*columns(wide), alpha=factor)
    scratch = Scratch()
    for totals, halves in chunks(row for row in rows.values() if row[1].dtype != torch.float32):
        foreach.add_all(totals, scratch.copy(halves), alpha=factor)
    return [weight for weight in gradients if weight not in rows]
