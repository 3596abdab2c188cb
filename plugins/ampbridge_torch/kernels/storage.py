"""The tensors that a kernel updates, for each way in which a weight can be stored."""

from collections.abc import Iterator, Sequence

import torch

from ampbridge import Policy
from ampbridge.backend import KernelUpdate, Weight
from ampbridge_torch.kernels.chunks import Column, Scratch, chunks, same_layout
from ampbridge_torch.private import foreach

Rows = dict[Weight, tuple[torch.Tensor, ...]]
"""For each weight: its parameter, its gradient and its slots."""


def rows_of(job: KernelUpdate, policy: Policy) -> Rows:
    """Return the rows of the weights that a kernel can update."""
    rows, keeps_masters = {}, policy.master_weights
    for weight, gradient in job.gradients.scaled.items():
        row = (weight.stored.read(), gradient, *[slot[weight].read() for slot in job.slots])
        rounded_in_place = weight.half and not keeps_masters and row[0].dtype == torch.float32
        master = () if weight.master is None else (weight.master.read(),)
        if same_layout(*row[:3], *master) and not rounded_in_place:
            rows[weight] = row
    return rows


def float32_chunks(job: KernelUpdate, rows: Rows, size: int) -> Iterator[list[Column]]:
    """Chunks with float32 values in the parameters' place. Each is rounded back once it has been updated."""
    yield from chunks([row for row in rows.values() if row[0].dtype == torch.float32], size)
    halved, scratch = {w: row for w, row in rows.items() if row[0].dtype != torch.float32}, Scratch()
    for halves, *others in chunks([row for w, row in halved.items() if w.master is None], size):
        values = scratch.copy(halves)
        yield [values, *others]
        foreach.copy_all(halves, values)
    mastered = [(w.master.read(), *row) for w, row in halved.items() if w.master is not None]
    for masters, halves, *others in chunks(mastered, size):
        if not scratch.rounds_to(masters, halves):
            foreach.copy_all(masters, list(map(job.reconcile, masters, halves)))
        yield [masters, *others]
        foreach.copy_all(halves, masters)


def possibly_written(weights: Sequence[Weight]) -> Sequence[Weight]:
    """On a CPU. Writes are rare, so one look at all the masters is enough."""
    rows = {w: (w.master.read(), w.stored.read()) for w in weights if w.master is not None}
    rows = {weight: row for weight, row in rows.items() if same_layout(*row)}
    scratch = Scratch()
    if not all(scratch.rounds_to(*chunk) for chunk in chunks(rows.values())):
        return weights
    return [weight for weight in weights if weight not in rows]
