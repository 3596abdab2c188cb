"""Gradient accumulation and the moving average, in place and in one pass.

The `foreach` kernels take a factor only from the host, and cannot be skipped on the device. Fused SGD does
both, and each of these is one of its steps.
"""

from collections.abc import Mapping, Sequence

import torch

from ampbridge.backend import Cell, Tensor, Weight
from ampbridge_torch import placement
from ampbridge_torch.kernels.chunks import Scratch, chunk_size, chunks
from ampbridge_torch.kernels.scalars import Scalars
from ampbridge_torch.kernels.tables import Tables, left_over
from ampbridge_torch.private import foreach
from ampbridge_torch.state.cells import in_place


class Sums:
    """Each method returns the weights that it leaves to the core. Nothing changes if its `gate` is false."""

    def __init__(self, scalars: Scalars) -> None:
        self._scalars, self._of_sums, self._of_averages = scalars, Tables(), Tables()

    def add_scaled(
        self,
        sums: Mapping[Weight, Cell],
        gradients: Mapping[Weight, Tensor],
        factor: Tensor,
        gate: Tensor | None,
    ) -> Sequence[Weight]:
        weights = list(gradients)
        tables = self._of_sums.of(weights, [in_place(sums[w] for w in weights), list(gradients.values())])
        tables = [table for table in tables if placement.fuses_updates(table.device)]
        for table in tables:
            device, scratch = table.device, Scratch(table.device)
            lr = float(factor) if placement.on_host(device) else factor.to(device)
            found_inf = self._scalars.found_inf(gate, device)
            for totals, terms in (
                [table.columns] if table.is_float32 else chunks(table.rows(), chunk_size(device))
            ):
                terms = terms if table.is_float32 else scratch.copy(terms)
                foreach.fused_sgd(totals, terms, lr=lr, maximize=True, found_inf=found_inf)
        return left_over(weights, tables)

    def move_averages(
        self, averages: Mapping[Weight, Cell], share: float, gate: Tensor | None
    ) -> Sequence[Weight]:
        """With the weight as a gradient to climb, and a decay of 1, the step is `share * (weight - average)`."""
        weights = list(averages)
        tables = self._of_averages.of(
            weights, [in_place(averages.values()), in_place(w.stored for w in weights)]
        )
        tables = [table for table in tables if table.is_float32 and placement.fuses_updates(table.device)]
        for table in tables:
            found_inf = self._scalars.found_inf(gate, table.device)
            with torch.no_grad():
                foreach.fused_sgd(
                    *table.columns, lr=share, weight_decay=1, maximize=True, found_inf=found_inf
                )
        return left_over(weights, tables)
