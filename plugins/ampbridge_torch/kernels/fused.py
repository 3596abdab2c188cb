"""The neutral Adam and AdamW on torch's fused kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ampbridge.backend import KernelOffer, KernelUpdate, Ops, Weight
from ampbridge.optim import Adam, Optimizer
from ampbridge_torch.kernels.chunks import CHUNK_SIZE, Column, Scratch, columns
from ampbridge_torch.kernels.storage import float32_chunks, rows_of
from ampbridge_torch.private import foreach


def offers(optimizer: Optimizer, ops: Ops, on_host: bool) -> list[KernelOffer]:
    """Offer the kernel for Adam's formula, unless a `variant` of it is asked for that torch lacks."""
    if getattr(optimizer, "variant", None) not in ("torch", "paddle"):
        return []
    kernel = functools.partial(_update, optimizer, ops, on_host)
    return [KernelOffer(kernel, ["float32", "half", "half_with_master"] if on_host else ["float32"], [Adam])]


def _update(optimizer: Any, ops: Ops, on_host: bool, job: KernelUpdate) -> Sequence[Weight]:
    """Unscale, clip and update in one pass over the memory, or skip the update on the device."""
    if torch.compiler.is_compiling():  # Inductor fuses the core's own formula.
        return list(job.gradients)
    multiplier, count = job.gradients.multiplier, job.count.float()
    # Given a scale, the kernel also writes the unscaled gradient back.
    writes_back = not on_host or float(multiplier) != 1
    settings = {
        "lr": float(job.lr) if on_host else job.lr,
        "beta1": optimizer.betas[0],
        "beta2": optimizer.betas[1],
        "eps": optimizer.eps,
        "weight_decay": job.weight_decay,
        "grad_scale": multiplier.reciprocal() if writes_back else None,
        "found_inf": None if job.gate is None else torch.logical_not(job.gate).float(),
    }

    def run(*tensors: Column) -> None:
        foreach.fused_adam(optimizer.decoupled, *tensors, [count] * len(tensors[0]), **settings)

    rows = rows_of(job)
    in_place = job.storage.kind == "float32" and (job.gradients.disposable or not writes_back)
    direct = {
        weight: row
        for weight, row in rows.items()
        if in_place and row[0].dtype == row[1].dtype == torch.float32
    }
    copied = {weight: row for weight, row in rows.items() if on_host and weight not in direct}
    if direct:
        run(*columns(direct.values()))
    scratch = Scratch()
    for values, gradients, *moments in float32_chunks(job, copied, CHUNK_SIZE, ops):
        run(values, scratch.copy(gradients), *moments)
    return [weight for weight in job.gradients if weight not in direct and weight not in copied]
