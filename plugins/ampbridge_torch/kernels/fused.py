"""The neutral SGD, Adam and AdamW on torch's fused kernels.

One pass over the memory unscales, clips and updates, or skips the update on the device.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ampbridge.backend import KernelOffer, KernelUpdate, Weight
from ampbridge.optim import SGD, Adam, Optimizer
from ampbridge_torch import placement
from ampbridge_torch.kernels import operators
from ampbridge_torch.kernels.chunks import Column, Scratch, chunk_size
from ampbridge_torch.kernels.scalars import Scalars
from ampbridge_torch.kernels.storage import float32_chunks
from ampbridge_torch.kernels.tables import Table, Tables, left_over
from ampbridge_torch.state.cells import in_place


def offers(optimizer: Optimizer, tables: Tables, scalars: Scalars) -> list[KernelOffer]:
    """Offer the kernel for the optimizer's formula, unless it is a `variant` of Adam that torch lacks."""
    if isinstance(optimizer, SGD):
        kernel: _Fused = _FusedSgd(optimizer, tables, scalars)
    elif isinstance(optimizer, Adam) and optimizer.variant in ("torch", "paddle"):
        kernel = _FusedAdam(optimizer, tables, scalars)
    else:
        return []
    return [KernelOffer(kernel.update, ["float32", "half", "half_with_master"], [SGD, Adam])]


class _Fused:
    def __init__(self, optimizer: Any, tables: Tables, scalars: Scalars) -> None:
        self._optimizer, self._tables, self._scalars = optimizer, tables, scalars

    def _launch(self, job: KernelUpdate, tensors: list[Column], settings: dict[str, Any]) -> None:
        raise NotImplementedError

    def update(self, job: KernelUpdate) -> Sequence[Weight]:
        if torch.compiler.is_compiling():
            with torch.no_grad():
                return self._trace(job)
        tables = [table for table in self._tables.of_update(job) if placement.fuses_updates(table.device)]
        with torch.no_grad():
            for table in tables:
                self._update(job, table)
        return left_over(list(job.gradients), tables)

    def _trace(self, job: KernelUpdate) -> Sequence[Weight]:
        """Inductor is left to fuse the core's own formula for weights that are not stored as float32."""
        scaled, multiplier, device = job.gradients.scaled, job.gradients.multiplier, job.lr.device
        weights = list(scaled)
        if job.storage.kind != "float32":
            return weights
        gradients = [g if job.gradients.disposable else g.clone() for g in scaled.values()]
        slots = [in_place([slot[w] for w in weights]) for slot in job.slots]
        values = in_place([w.stored for w in weights])
        tables = operators.traced_tables(weights, [values, gradients, *slots], device)
        for table in tables:
            scalars = {
                "grad_scale": multiplier.reciprocal(),
                "found_inf": self._scalars.found_inf(job.gate, device),
            }
            self._launch(job, table.columns, {"lr": job.lr, "weight_decay": job.weight_decay, **scalars})
        return left_over(weights, tables)

    def _update(self, job: KernelUpdate, table: Table) -> None:
        device, scalars, multiplier = table.device, self._scalars, job.gradients.multiplier
        on_host = placement.on_host(device)
        # Given a scale, the kernel also writes the unscaled gradient back.
        writes_back = not on_host or float(multiplier) != 1
        settings = {
            "lr": float(job.lr) if on_host else job.lr.to(device),
            "weight_decay": job.weight_decay,
            "grad_scale": scalars.reciprocal(multiplier, device) if writes_back else None,
            "found_inf": scalars.found_inf(job.gate, device),
        }
        if (
            job.storage.kind == "float32"
            and table.is_float32
            and (job.gradients.disposable or not writes_back)
        ):
            self._launch(job, table.columns, settings)
            return
        scratch = Scratch(device)
        for values, gradients, *slots in float32_chunks(job, table, chunk_size(device), may_read=on_host):
            self._launch(job, [values, scratch.copy(gradients), *slots], settings)


class _FusedAdam(_Fused):
    def _launch(self, job: KernelUpdate, tensors: list[Column], settings: dict[str, Any]) -> None:
        adam, count = self._optimizer, self._scalars.as_float(job.count, tensors[0][0].device)
        own = {"beta1": adam.betas[0], "beta2": adam.betas[1], "eps": adam.eps}
        operators.fused_adam(*tensors, count=count, decoupled=adam.decoupled, **own, **settings)


class _FusedSgd(_Fused):
    def _launch(self, job: KernelUpdate, tensors: list[Column], settings: dict[str, Any]) -> None:
        sgd = self._optimizer
        operators.fused_sgd(*tensors, momentum=sgd.momentum, nesterov=sgd.nesterov, **settings)
