"""Fast paths for the neutral optimizers and for accumulating: one fused kernel for Adam, and else strips."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from ampbridge.backend import Arithmetic, Cell, ExactArithmetic, Kernel, KernelUpdate, Tensor, Weight
from ampbridge.optim import Adam, Optimizer
from ampbridge_torch import private
from ampbridge_torch.rounding import flushed
from ampbridge_torch.strips import STRIP, Column, Scratch, alike, columns, strips

if TYPE_CHECKING:
    from ampbridge_torch.backend import TorchBackend

Rows = dict[Weight, tuple[torch.Tensor, ...]]
"""For each weight: its parameter, its gradient and its slots."""


def for_optimizer(optimizer: Optimizer, backend: "TorchBackend") -> Kernel:
    exact = backend.policy.arithmetic == "exact"
    if isinstance(optimizer, Adam) and optimizer.variant in ("torch", "paddle") and not exact:
        return FusedAdam(optimizer, backend)
    return Piecewise(optimizer, backend, (_Flushing if exact else Arithmetic)(backend.ops))


class _Flushing(ExactArithmetic):
    """Eagerly, torch's float32 operations are already correctly rounded. Its square root may not be."""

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


class Piecewise:
    """The core's formula on a large tensor's strips, on a CPU."""

    _SIZE = STRIP // 4  # A formula has several temporaries alive at once.

    def __init__(self, optimizer: Optimizer, backend: "TorchBackend", f: Arithmetic) -> None:
        self._optimizer, self._backend, self._f = optimizer, backend, f

    def __call__(self, job: KernelUpdate) -> Sequence[Weight]:
        backend, f = self._backend, self._f
        if torch.compiler.is_compiling() or not backend.reads_freely or job.gate is not None:
            return list(job.gradients)
        rows = {w: row for w, row in _rows(job, backend).items() if row[0].numel() >= self._SIZE}
        if rows:
            formula = self._optimizer.formula(f, job.lr, job.weight_decay, job.count)
            for strip in _in_float32(job, rows, self._SIZE):
                for value, gradient, *slots in zip(*strip, strict=True):
                    new, new_slots = formula(value, f.mul(f.take(gradient), job.gradients.multiplier), slots)
                    private.copy_all([value, *slots], [new, *new_slots])
        return [weight for weight in job.gradients if weight not in rows]


class FusedAdam:
    """torch's fused kernel, which unscales, clips, skips and updates in one pass."""

    def __init__(self, optimizer: Adam, backend: "TorchBackend") -> None:
        self._optimizer, self._backend = optimizer, backend

    def __call__(self, job: KernelUpdate) -> Sequence[Weight]:
        if torch.compiler.is_compiling():  # Inductor fuses the core's own formula.
            return list(job.gradients)
        on_host, multiplier = self._backend.reads_freely, job.gradients.multiplier
        count = job.count.float()
        # Given a scale, the kernel also writes the unscaled gradient back.
        writes_back = not on_host or float(multiplier) != 1
        settings = {
            "lr": float(job.lr) if on_host else job.lr,
            "beta1": self._optimizer.betas[0],
            "beta2": self._optimizer.betas[1],
            "eps": self._optimizer.eps,
            "weight_decay": job.weight_decay,
            "grad_scale": multiplier.reciprocal() if writes_back else None,
            "found_inf": None if job.gate is None else torch.logical_not(job.gate).float(),
        }

        def run(*tensors: Column) -> None:
            private.fused_adam(self._optimizer.decoupled, *tensors, [count] * len(tensors[0]), **settings)

        direct: Rows = {}
        copied: Rows = {}
        may_take = job.gradients.disposable or not writes_back
        for weight, row in _rows(job, self._backend).items():
            if may_take and row[0].dtype == row[1].dtype == torch.float32:
                direct[weight] = row
            elif on_host:
                copied[weight] = row
        if direct:
            run(*columns(direct.values()))
        scratch = Scratch()
        for values, gradients, *moments in _in_float32(job, copied, STRIP):
            run(values, scratch.copy(gradients), *moments)
        return [weight for weight in job.gradients if weight not in direct and weight not in copied]


def _rows(job: KernelUpdate, backend: "TorchBackend") -> Rows:
    """Of the weights that a kernel can take."""
    rows, keeps_masters = {}, backend.policy.master_weights
    for weight, gradient in job.gradients.scaled.items():
        row = (weight.stored.read(), gradient, *[slot[weight].read() for slot in job.slots])
        rounded_in_place = weight.half and not keeps_masters and row[0].dtype == torch.float32
        master = () if weight.master is None else (weight.master.read(),)
        if alike(*row[:3], *master) and not rounded_in_place:
            rows[weight] = row
    return rows


def _in_float32(job: KernelUpdate, rows: Rows, size: int) -> Iterator[list[Column]]:
    """Strips with float32 values in the parameters' place. Each is rounded back once it has been updated."""
    yield from strips([row for row in rows.values() if row[0].dtype == torch.float32], size)
    halved, scratch = {w: row for w, row in rows.items() if row[0].dtype != torch.float32}, Scratch()
    for halves, *others in strips([row for w, row in halved.items() if w.master is None], size):
        values = scratch.copy(halves)
        yield [values, *others]
        private.copy_all(halves, values)
    mastered = [(w.master.read(), *row) for w, row in halved.items() if w.master is not None]
    for masters, halves, *others in strips(mastered, size):
        if not scratch.rounds_to(masters, halves):
            private.copy_all(masters, list(map(job.reconcile, masters, halves)))
        yield [masters, *others]
        private.copy_all(halves, masters)


def possibly_written(weights: Sequence[Weight]) -> Sequence[Weight]:
    """On a CPU. Writes are rare, so one look at all the masters is enough."""
    rows = {w: (w.master.read(), w.stored.read()) for w in weights if w.master is not None}
    rows = {weight: row for weight, row in rows.items() if alike(*row)}
    scratch = Scratch()
    if not all(scratch.rounds_to(*strip) for strip in strips(rows.values())):
        return weights
    return [weight for weight in weights if weight not in rows]


def add_scaled(
    sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: float
) -> list[Weight]:
    """On a CPU."""
    rows = {weight: (sums[weight].read(), gradient) for weight, gradient in gradients.items()}
    rows = {weight: row for weight, row in rows.items() if alike(*row)}
    if wide := [row for row in rows.values() if row[1].dtype == torch.float32]:
        private.add_all(*columns(wide), factor=factor)
    scratch = Scratch()
    for totals, halves in strips(row for row in rows.values() if row[1].dtype != torch.float32):
        private.add_all(totals, scratch.copy(halves), factor=factor)
    return [weight for weight in gradients if weight not in rows]
