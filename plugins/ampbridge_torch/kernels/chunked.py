"""The core's formulas on a CPU, applied one cache-sized chunk at a time."""

from collections.abc import Sequence

import torch

from ampbridge.backend import Arithmetic, ExactArithmetic, KernelOffer, KernelUpdate, Ops, Tensor, Weight
from ampbridge.optim import Optimizer
from ampbridge_torch.autocast.rounding import flushed
from ampbridge_torch.kernels.chunks import CHUNK_SIZE, columns
from ampbridge_torch.kernels.storage import float32_chunks
from ampbridge_torch.kernels.tables import Table, Tables, left_over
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


def offer(optimizer: Optimizer, ops: Ops, tables: Tables, exact: bool) -> KernelOffer:
    """Offer to apply any neutral optimizer's formula to large tensors. The small ones are left to the core."""
    f = (_Flushing if exact else Arithmetic)(ops)
    size = CHUNK_SIZE // 4  # A formula has several temporaries alive at once.

    def update(job: KernelUpdate) -> Sequence[Weight]:
        if torch.compiler.is_compiling() or job.gate is not None:
            return list(job.gradients)
        large = [part for table in tables.of_update(job) if (part := _at_least(table, size)).weights]
        if large:
            formula = optimizer.formula(f, job.lr, job.weight_decay, job.count)
        with torch.no_grad():
            for chunk in (c for table in large for c in float32_chunks(job, table, size, may_read=True)):
                for value, gradient, *slots in zip(*chunk, strict=True):
                    new, new_slots = formula(value, f.mul(f.take(gradient), job.gradients.multiplier), slots)
                    foreach.copy_all([value, *slots], [new, *new_slots])
        return left_over(list(job.gradients), large)

    return KernelOffer(update, ["float32", "half", "half_with_master"], exact=True)


def _at_least(table: Table, size: int) -> Table:
    rows = {w: row for w, row in zip(table.weights, table.rows(), strict=True) if row[0].numel() >= size}
    return Table(list(rows), columns(rows.values()))
