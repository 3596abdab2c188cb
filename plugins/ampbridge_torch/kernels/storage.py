"""Weights that are not stored as float32. The core's storage rules say how they are read and written back."""

from collections.abc import Iterator, Sequence

import torch

from ampbridge.backend import KernelUpdate, Weight
from ampbridge_torch.kernels.chunks import Column, Scratch, chunks, columns
from ampbridge_torch.kernels.tables import Table, Tables, left_over
from ampbridge_torch.ops import TorchOps
from ampbridge_torch.private import foreach
from ampbridge_torch.state.cells import in_place


def float32_chunks(job: KernelUpdate, table: Table, size: int, *, may_read: bool) -> Iterator[list[Column]]:
    """Yield chunks of float32 values, gradients and slots. Each is written back once it has been updated.

    `may_read` says that the host may look at the values, to spare some passes over them.
    """
    storage, scratch, end = job.storage, Scratch(table.device), -1 - len(job.slots)
    if storage.kind == "float32":  # The parameter is the value, so it is updated where it is.
        yield from chunks(table.rows(), size)
        return
    ops = TorchOps(table.device)
    for chunk in chunks(table.rows(), size):
        held, values = chunk[:end], chunk[0]
        # Decoding takes several passes over the chunk, and would nearly always return the master as it is.
        if storage.kind != "half_with_master" or not may_read or not scratch.rounds_to(*held):
            values = scratch.copy(values)
            scratch.vector.copy_(storage.decode(ops, [scratch.vector, *map(foreach.flatten_all, held[1:])]))
        yield [values, *chunk[end:]]
        for column, new in zip(held, columns(storage.encode(ops, value) for value in values), strict=True):
            if column is not values:
                foreach.copy_all(column, new)


def possibly_written(weights: Sequence[Weight], tables: Tables) -> Sequence[Weight]:
    """Leave out the weights whose CPU parameter is its master's rounding. Writes are rare, so one look serves all."""
    pair = [in_place(w.master or w.stored for w in weights), in_place(w.stored for w in weights)]
    found, scratch = tables.of(weights, pair), Scratch(torch.device("cpu"))
    if not all(scratch.rounds_to(*chunk) for table in found for chunk in chunks(table.rows())):
        return weights
    return left_over(weights, found)
