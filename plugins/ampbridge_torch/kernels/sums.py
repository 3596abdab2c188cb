"""Gradient accumulation and the moving average, in place and in one pass.

The `foreach` kernels take a factor only from the host, and cannot be skipped on the device. Fused SGD does
both, and each of these is one of its steps.
"""

from collections.abc import Mapping, Sequence

import torch

from ampbridge.backend import Cell, Ops, Tensor, Weight
from ampbridge_torch import placement
from ampbridge_torch.kernels import operators
from ampbridge_torch.kernels.chunks import Column, Scratch, chunk_size, chunks
from ampbridge_torch.kernels.scalars import Scalars
from ampbridge_torch.kernels.tables import Table, Tables, left_over
from ampbridge_torch.state.cells import in_place


class Sums:
    """Each method returns the weights that it leaves to the core. Nothing changes if its `gate` is false."""

    def __init__(self, scalars: Scalars, ops: Ops, device: torch.device) -> None:
        self._scalars, self._ops, self._device = scalars, ops, device
        self._of_sums, self._of_averages = Tables(), Tables()

    def _tables(self, known: Tables, weights: list[Weight], given: list[Column]) -> list[Table]:
        if torch.compiler.is_compiling():
            return operators.traced_tables(weights, given, self._device)
        return [table for table in known.of(weights, given) if placement.fuses_updates(table.device)]

    def add_scaled(
        self,
        sums: Mapping[Weight, Cell],
        gradients: Mapping[Weight, Tensor],
        factor: Tensor,
        gate: Tensor | None,
    ) -> Sequence[Weight]:
        weights = list(gradients)
        totals = in_place([sums[w] for w in weights])
        tables = self._tables(self._of_sums, weights, [totals, list(gradients.values())])
        for table in tables:
            device = table.device
            settings = {"lr": factor.to(device), "found_inf": self._scalars.found_inf(gate, device)}
            if table.is_float32:
                operators.fused_sgd(*table.columns, maximize=True, **settings)
                continue
            scratch = Scratch(device)
            for totals, halves in chunks(table.rows(), chunk_size(device)):
                operators.fused_sgd(totals, scratch.copy(halves), maximize=True, **settings)
        return left_over(weights, tables)

    def move_averages(
        self, averages: Mapping[Weight, Cell], share: float, gate: Tensor | None
    ) -> Sequence[Weight]:
        """With the weight as a gradient to climb, and a decay of 1, the step is `share * (weight - average)`."""
        weights = list(averages)
        given = [in_place(list(averages.values())), in_place([w.stored for w in weights])]
        with torch.no_grad():
            tables = [table for table in self._tables(self._of_averages, weights, given) if table.is_float32]
        for table in tables:
            lr = self._ops.constant(share, "float32").to(table.device)
            settings = {"lr": lr, "found_inf": self._scalars.found_inf(gate, table.device)}
            with torch.no_grad():
                operators.fused_sgd(*table.columns, weight_decay=1.0, maximize=True, **settings)
        return left_over(weights, tables)
