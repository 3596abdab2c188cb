"""Lining up the tensors that a kernel walks together, which must have one device, shape and layout."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ampbridge.backend import KernelUpdate, Weight
from ampbridge_torch.kernels.chunks import Column, columns, same_layout
from ampbridge_torch.private.layouts import Layouts
from ampbridge_torch.state.cells import in_place

_MOST_REMEMBERED = 64


class Table(NamedTuple):
    """One row for each weight. A column's tensors have one type, and all are on one device."""

    weights: Sequence[Weight]
    columns: list[Column]

    @property
    def device(self) -> torch.device:
        return self.columns[0][0].device

    @property
    def is_float32(self) -> bool:
        return all(column[0].dtype == torch.float32 for column in self.columns)

    def rows(self) -> list[tuple[torch.Tensor, ...]]:
        return list(zip(*self.columns, strict=True))


def left_over(weights: Sequence[Weight], done: Sequence[Table]) -> list[Weight]:
    if sum(len(table.weights) for table in done) == len(weights):
        return []
    served = {weight for table in done for weight in table.weights}
    return [weight for weight in weights if weight not in served]


class Tables:
    """Sorts rows into tables. Every row is checked on every call, since a kernel would overrun a misfit."""

    def __init__(self) -> None:
        self._known: dict[tuple[Weight, int, int], tuple[Layouts, list[list[int]]]] = {}

    def of_update(self, job: KernelUpdate) -> list[Table]:
        """The columns are the tensors that store the weights, then their gradients, then their slots."""
        weights = list(job.gradients.scaled)
        held = [in_place(cells) for cells in zip(*map(job.storage.cells, weights), strict=True)]
        slots = [in_place(map(slot.__getitem__, weights)) for slot in job.slots]
        return self.of(weights, [*held, list(job.gradients.scaled.values()), *slots])

    def of(self, weights: Sequence[Weight], given: list[Column]) -> list[Table]:
        """A row whose tensors are not laid out alike is in none of the tables."""
        if not weights:
            return []
        key, tensors = (weights[0], len(weights), len(given)), list(itertools.chain.from_iterable(given))
        if key not in self._known or not self._known[key][0].match(tensors):
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = Layouts(tensors), _sorted(given)
        groups = self._known[key][1]
        if groups and len(groups[0]) == len(weights):
            return [Table(weights, given)]
        rows = list(zip(*given, strict=True))
        return [Table([weights[i] for i in group], columns(rows[i] for i in group)) for group in groups]


def _sorted(given: list[Column]) -> list[list[int]]:
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, row in enumerate(zip(*given, strict=True)):
        if same_layout(*row):
            groups.setdefault((row[0].device, *[tensor.dtype for tensor in row]), []).append(index)
    return list(groups.values())
