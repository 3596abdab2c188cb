"""The neutral Adam and AdamW on torch's fused kernel."""

from collections.abc import Sequence

import torch

from ampbridge import Policy
from ampbridge.backend import KernelUpdate, Weight
from ampbridge.optim import Adam
from ampbridge_torch.kernels.chunks import CHUNK_SIZE, Column, Scratch, columns
from ampbridge_torch.kernels.storage import Rows, float32_chunks, rows_of
from ampbridge_torch.private import foreach


class FusedAdam:
    """Unscales, clips and updates in one pass over the memory, or skips the update on the device."""

    def __init__(self, optimizer: Adam, policy: Policy, on_host: bool) -> None:
        self._optimizer, self._policy, self._on_host = optimizer, policy, on_host

    def __call__(self, job: KernelUpdate) -> Sequence[Weight]:
        if torch.compiler.is_compiling():  # Inductor fuses the core's own formula.
            return list(job.gradients)
        on_host, multiplier = self._on_host, job.gradients.multiplier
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
            foreach.fused_adam(self._optimizer.decoupled, *tensors, [count] * len(tensors[0]), **settings)

        direct: Rows = {}
        copied: Rows = {}
        may_take = job.gradients.disposable or not writes_back
        for weight, row in rows_of(job, self._policy).items():
            if may_take and row[0].dtype == row[1].dtype == torch.float32:
                direct[weight] = row
            elif on_host:
                copied[weight] = row
        if direct:
            run(*columns(direct.values()))
        scratch = Scratch()
        for values, gradients, *moments in float32_chunks(job, copied, CHUNK_SIZE):
            run(values, scratch.copy(gradients), *moments)
        return [weight for weight in job.gradients if weight not in direct and weight not in copied]
