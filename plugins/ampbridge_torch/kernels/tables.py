"""Lining up the tensors that a kernel walks together, which must have one device, shape and layout."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch

from ampbridge.backend import Cell, KernelUpdate, Weight
from ampbridge_torch.kernels.chunks import Column, columns, same_layout
from ampbridge_torch.private.layouts import Layouts
from ampbridge_torch.state.cells import in_place

K = TypeVar("K")
V = TypeVar("V")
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
        self._cells: dict[tuple[Weight, ...], list[Sequence[Cell]]] = {}

    def of_update(self, job: KernelUpdate) -> list[Table]:
        """The columns are the tensors that store the weights, then their gradients, then their slots.

        One instance serves one optimizer.
        """
        weights = tuple(job.gradients.scaled)
        cells = self._cells.get(weights)
        if cells is None:
            held = zip(*map(job.storage.cells, weights), strict=True)
            cells = _remember(
                self._cells, weights, [*held, *([slot[w] for w in weights] for slot in job.slots)]
            )
        given = list(map(in_place, cells))
        given.insert(len(given) - len(job.slots), list(job.gradients.scaled.values()))
        return self.of(weights, given)

    def of(self, weights: Sequence[Weight], given: list[Column]) -> list[Table]:
        """A row whose tensors are not laid out alike is in none of the tables."""
        if not weights:
            return []
        key, tensors = (weights[0], len(weights), len(given)), list(itertools.chain.from_iterable(given))
        if key not in self._known or not self._known[key][0].match(tensors):
            _remember(self._known, key, (Layouts(tensors), _sorted(given)))
        groups = self._known[key][1]
        if groups and len(groups[0]) == len(weights):
            return [Table(weights, given)]
        rows = list(zip(*given, strict=True))
        return [Table([weights[i] for i in group], columns(rows[i] for i in group)) for group in groups]


def _remember(memory: dict[K, V], key: K, value: V) -> V:
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value
    return value


def _sorted(given: list[Column]) -> list[list[int]]:
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, row in enumerate(zip(*given, strict=True)):
        if same_layout(*row):
            groups.setdefault((row[0].device, *[tensor.dtype for tensor in row]), []).append(index)
    return list(groups.values())
