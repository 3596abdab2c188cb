"""Updates with Kahan or stochastic rounding, or with bfloat16 moments, under `native`.

A chunk of the state is joined into float32 vectors, updated, rounded and written back. So the temporaries are a
small part of the model, and the number of launches follows the number of chunks and not that of the tensors.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

from ampbridge.backend import Arithmetic, KernelOffer, KernelUpdate, LowPrecision, Weight, change_of
from ampbridge.optim import Adam, Optimizer
from ampbridge_torch import placement
from ampbridge_torch.kernels import host_adam, roundings
from ampbridge_torch.kernels.chunks import Column, flat
from ampbridge_torch.kernels.draws import QuickDraws, Span
from ampbridge_torch.kernels.scalars import Scalars
from ampbridge_torch.kernels.tables import Table, Tables, left_over
from ampbridge_torch.ops import TorchOps
from ampbridge_torch.private import foreach
from ampbridge_torch.state.cells import in_place

_HOST_CHUNK = 2**17
"""A chunk's vectors stay in a CPU's cache."""
_LEAST_CHUNK, _MOST_CHUNK, _CHUNKS = 2**18, 2**24, 32
"""An accelerator takes a table in so many chunks, within these sizes. Together their temporaries are about a byte
for each of the table's elements."""


class RoundingKernel:
    """Serves one neutral optimizer. `draws` is None if the run rounds nothing stochastically."""

    def __init__(self, optimizer: Optimizer, scalars: Scalars, draws: QuickDraws | None) -> None:
        self._optimizer, self._scalars, self._draws = optimizer, scalars, draws
        self._tables, self._arithmetic = Tables(), dict[torch.device, Arithmetic]()

    def offer(self) -> KernelOffer:
        return KernelOffer(
            self._update, ["half", "rounded", "float32", "half_with_master"], low_precision=True
        )

    def _update(self, job: KernelUpdate) -> Sequence[Weight]:
        weights, low = list(job.gradients.scaled), cast(LowPrecision, job.low_precision)
        if torch.compiler.is_compiling():  # Inductor fuses the core's own rules, which take the same draws.
            return weights
        kept = [*job.slots, low.compensations] if low.rounding == "kahan" else job.slots
        cells = [
            *zip(*map(job.storage.cells, weights), strict=True),
            *([own[w] for w in weights] for own in kept),
        ]
        tables = self._tables.of(weights, [list(job.gradients.scaled.values()), *map(in_place, cells)])
        with torch.no_grad():
            for table in tables:
                rest = host_adam.update(self._optimizer, job, low, table, cast(QuickDraws, self._draws))
                if rest.weights:
                    self._update_table(job, low, rest)
        return left_over(weights, tables)

    def _update_table(self, job: KernelUpdate, low: LowPrecision, table: Table) -> None:
        device, storage, draws = table.device, job.storage, cast(QuickDraws, self._draws)
        if device not in self._arithmetic:
            self._arithmetic[device] = Arithmetic(TorchOps(device))
        f, is_kahan = self._arithmetic[device], low.rounding == "kahan"
        kind = _FusedAdam if _FusedAdam.serves(self._optimizer, job, device) else _Formula
        rule = kind(self._optimizer, job, f, self._scalars, device)
        is_drawn = low.small_moments or low.rounding == "stochastic"
        offsets = draws.offsets(low.key, low.sites, device) if is_drawn else None
        gate = None if job.gate is None else job.gate.to(device)
        stored = len(storage.cells(table.weights[0]))
        for spans, (gradients, *state) in _chunks(table):
            held = [_joined(column) for column in state[:stored]]
            slots = [_joined(column, torch.float32) for column in state[stored:]]
            gradient = _joined(gradients, torch.float32)
            value = storage.decode(f.ops, held)
            if is_kahan:
                *slots, compensation = slots
                owed, slots = rule.subtracted(compensation, value, gradient, slots)
                half = getattr(torch, storage.dtype)
                weight = held[0].to(half)
                value, compensation = roundings.kahan(weight, owed)
                if gate is not None:
                    value = torch.where(gate, value, weight)
                    compensation = torch.where(gate, compensation, owed.to(half))
                slots = [*slots, compensation]
            else:
                value, slots = rule.updated(value, gradient, slots)
            # Where the gate is shut these get half values, which every draw leaves as they are.
            if offsets is not None and low.rounding == "stochastic":
                noise = draws.noise(offsets, spans, of_moment=False)
                value = roundings.stochastic_(f, value, noise, storage.dtype)
            if offsets is not None and low.small_moments:
                noise = draws.noise(offsets, spans, of_moment=True)
                slots[1] = roundings.stochastic_(f, slots[1], noise, "bfloat16")
            encoded = [value] if is_kahan else storage.encode(f.ops, value)
            for column, vector in zip(state, [*encoded, *slots], strict=True):
                foreach.copy_all(column, _parts(vector, column))


class _Formula:
    """Any optimizer's arithmetic on float32 vectors, which it may overwrite. A shut gate changes none of them."""

    def __init__(
        self, optimizer: Any, job: KernelUpdate, f: Arithmetic, scalars: Scalars, device: torch.device
    ) -> None:
        self._gate = None if job.gate is None else job.gate.to(device)
        self._multiplier = job.gradients.multiplier.to(device)
        settings = f, job.lr.to(device), job.weight_decay, job.count.to(device)
        is_kahan = cast(LowPrecision, job.low_precision).rounding == "kahan"
        self._formula = change_of(optimizer, *settings) if is_kahan else optimizer.formula(*settings)

    def _gated(self, new: Column, old: Column) -> tuple[torch.Tensor, Column]:
        if self._gate is not None:
            new = [torch.where(self._gate, a, b) for a, b in zip(new, old, strict=True)]
        # A formula may return one tensor twice, and the roundings write into theirs.
        return new[0], [x.clone() if any(x is y for y in new[:place]) else x for place, x in enumerate(new)][
            1:
        ]

    def updated(
        self, value: torch.Tensor, gradient: torch.Tensor, slots: Column
    ) -> tuple[torch.Tensor, Column]:
        new, new_slots = self._formula(value, gradient.mul_(self._multiplier), slots)
        return self._gated([new, *new_slots], [value, *slots])

    def subtracted(
        self, start: torch.Tensor, value: torch.Tensor, gradient: torch.Tensor, slots: Column
    ) -> tuple[torch.Tensor, Column]:
        """Return `start` less the change to the weight `value`, and the new slots."""
        change, new_slots = self._formula(value, gradient.mul_(self._multiplier), slots)
        return self._gated([start - change, *new_slots], [start, *slots])


class _FusedAdam(_Formula):
    """The same in one pass of torch's fused kernel."""

    @staticmethod
    def serves(optimizer: Any, job: KernelUpdate, device: torch.device) -> bool:
        if type(optimizer).formula is not Adam.formula or optimizer.variant not in ("torch", "paddle"):
            return False
        # Under Kahan the kernel is given the compensation, and so cannot add the weight to the gradient.
        is_kahan = cast(LowPrecision, job.low_precision).rounding == "kahan"
        return placement.fuses_updates(device) and (
            optimizer.decoupled or not (is_kahan and job.weight_decay)
        )

    def __init__(
        self, optimizer: Any, job: KernelUpdate, f: Arithmetic, scalars: Scalars, device: torch.device
    ) -> None:
        lr, self._decay = job.lr.to(device), job.weight_decay
        open_lr = lr if job.gate is None else torch.where(job.gate.to(device), lr, f.number(0))
        self._decay_per_step = open_lr * self._decay
        self._settings = {
            "lr": float(lr) if placement.on_host(device) else lr,
            "count": scalars.as_float(job.count, device),
            "grad_scale": scalars.reciprocal(job.gradients.multiplier, device),
            "found_inf": scalars.found_inf(job.gate, device),
            "decoupled": optimizer.decoupled,
            "beta1": optimizer.betas[0],
            "beta2": optimizer.betas[1],
            "eps": optimizer.eps,
        }

    def updated(
        self, value: torch.Tensor, gradient: torch.Tensor, slots: Column
    ) -> tuple[torch.Tensor, Column]:
        foreach.fused_adam(
            [value], [gradient], slots[:1], slots[1:], weight_decay=self._decay, **self._settings
        )
        return value, slots

    def subtracted(
        self, start: torch.Tensor, value: torch.Tensor, gradient: torch.Tensor, slots: Column
    ) -> tuple[torch.Tensor, Column]:
        if self._decay:
            start.addcmul_(value, self._decay_per_step, value=-1)
        foreach.fused_adam([start], [gradient], slots[:1], slots[1:], weight_decay=0.0, **self._settings)
        return start, slots


def _chunks(table: Table) -> Iterator[tuple[list[Span], list[Column]]]:
    """Yield columns of vectors that are views of the table's tensors. Every chunk but the last is full."""
    size = _HOST_CHUNK
    if not placement.on_host(table.device):
        total = sum(map(torch.Tensor.numel, table.columns[0]))
        size = min(max(-(-total // _CHUNKS), _LEAST_CHUNK), _MOST_CHUNK)
    spans, rows, room = list[Span](), list[Column](), size
    for weight, row in zip(table.weights, table.rows(), strict=True):
        vectors, start, count = [x if x.ndim == 1 else flat(x) for x in row], 0, row[0].numel()
        while start < count:
            taken = min(room, count - start)
            spans.append(Span(weight, start, taken))
            rows.append(vectors if taken == count else [vector[start : start + taken] for vector in vectors])
            start, room = start + taken, room - taken
            if not room:
                yield spans, [list(column) for column in zip(*rows, strict=True)]
                spans, rows, room = [], [], size
    if rows:
        yield spans, [list(column) for column in zip(*rows, strict=True)]


def _parts(vector: torch.Tensor, column: Column) -> Any:
    return [vector] if len(column) == 1 else vector.split_with_sizes(list(map(torch.Tensor.numel, column)))


def _joined(column: Column, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A new vector with the column's elements."""
    vector = column[0].new_empty(sum(map(torch.Tensor.numel, column)), dtype=dtype)
    foreach.copy_all(_parts(vector, column), column)
    return vector
