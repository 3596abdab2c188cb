"""The tensors that a kernel updates. The core's storage rules say how they are read and written back."""

from collections.abc import Iterator, Sequence

import torch

from ampbridge.backend import KernelUpdate, Ops, Weight
from ampbridge_torch.kernels.chunks import Column, Scratch, chunks, columns, same_layout
from ampbridge_torch.private import foreach

Rows = dict[Weight, list[torch.Tensor]]
"""For each weight: the tensors that store it, then its gradient, then its slots."""


def rows_of(job: KernelUpdate) -> Rows:
    """Return the rows of the weights whose tensors are laid out alike, which a kernel needs."""
    rows, cells = {}, job.storage.cells
    for weight, gradient in job.gradients.scaled.items():
        row = [*[cell.read() for cell in cells(weight)], gradient, *[s[weight].read() for s in job.slots]]
        if same_layout(*row):
            rows[weight] = row
    return rows


def float32_chunks(job: KernelUpdate, rows: Rows, size: int, ops: Ops) -> Iterator[list[Column]]:
    """Yield chunks of float32 values, gradients and slots. Each is written back once it has been updated."""
    storage, scratch, end = job.storage, Scratch(), -1 - len(job.slots)
    if storage.kind == "float32":  # The parameter is the value, so it is updated where it is.
        yield from chunks(rows.values(), size)
        return
    for chunk in chunks(rows.values(), size):
        held, values = chunk[:end], chunk[0]
        # Decoding takes several passes over the chunk, and would nearly always return the master as it is.
        if storage.kind != "half_with_master" or not scratch.rounds_to(*held):
            values = scratch.copy(values)
            scratch.vector.copy_(storage.decode(ops, [scratch.vector, *map(foreach.flatten_all, held[1:])]))
        yield [values, *chunk[end:]]
        for column, new in zip(held, columns(storage.encode(ops, value) for value in values), strict=True):
            foreach.copy_all(column, new)


def possibly_written(weights: Sequence[Weight]) -> Sequence[Weight]:
    """Leave out the weights whose CPU parameter is its master's rounding. Writes are rare, so one look serves all."""
    rows = {w: (w.master.read(), w.stored.read()) for w in weights if w.master is not None}
    rows = {weight: row for weight, row in rows.items() if same_layout(*row)}
    scratch = Scratch()
    if not all(scratch.rounds_to(*chunk) for chunk in chunks(rows.values())):
        return weights
    return [weight for weight in weights if weight not in rows]
