"""Data parallelism with DistributedDataParallel."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ampbridge import Policy, SettingError
from ampbridge.backend import Tensor
from ampbridge_torch.autocast.context import suspended
from ampbridge_torch.model import Models
from ampbridge_torch.private.modules import expect_every_gradient, reduced_parameters
from ampbridge_torch.replicas.base import TorchReplicas


class DdpReplicas(TorchReplicas):
    def __init__(self, wrappers: list[Any], models: Models, policy: Policy) -> None:
        super().__init__(wrappers, models, policy, wrappers[0].process_group)
        self._require_all({p for ddp in wrappers for p in ddp.parameters()}, "DistributedDataParallel")
        if any(ddp.static_graph for ddp in wrappers):
            raise SettingError(
                "DDP's static_graph=True delays and replays reductions on its own. Leave it out."
            )
        if any(weight.stored.dtype != "float32" for weight in self._parameters):
            raise SettingError(
                "DDP would sum a half model's gradients in half. Wrap it in float32, and use O2."
            )
        reduced = {parameter for ddp in wrappers for parameter in reduced_parameters(ddp)}
        wanted = set(self._parameters.values())
        self._fits = wanted == reduced and all(len(ddp.parameters_to_ignore) == 0 for ddp in wrappers)

    @property
    def overlaps(self) -> bool:  # type: ignore[override]
        """DDP reduces the weights that it was made with, and waits for each. For any others the core reduces."""
        return self._fits and all(parameter.requires_grad for parameter in self._parameters.values())

    def install(self, earlier: TorchReplicas | None) -> None:
        if self._policy.reduce_in_half and earlier is None:
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as hooks

            hook = hooks.fp16_compress_hook if self._policy.dtype == "float16" else hooks.bf16_compress_hook
            for ddp in self._wrappers:
                ddp.register_comm_hook(self._group, hook)
        for weight, parameter in self._parameters.items():
            self._watch(weight, parameter)
        if earlier is not None:
            self._share_new_weights(earlier._models)

    def _share_new_weights(self, earlier: Models) -> None:
        """Each process has drawn its own values for a new layer. All take the first's, as when DDP is made."""
        for weight, parameter in self._models.parameters.items():
            old = self._models.inherited.get(weight)
            if old is None or earlier.shapes[old] != parameter.shape:
                torch.distributed.broadcast(parameter.detach(), group=self._group, group_src=0)

    @contextlib.contextmanager
    def forward(self, reducing: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for ddp in () if reducing else self._wrappers:
                stack.enter_context(ddp.no_sync())
            yield

    def differentiate(self, scaled: Tensor, retain: bool) -> None:
        self._unused = set()
        for ddp in self._wrappers if self._fold is not None else ():
            searched = [p for p in ddp.parameters() if p.requires_grad and ddp.find_unused_parameters]
            with suspended(scaled.device.type):
                expect_every_gradient(ddp, _touching(searched))
        if scaled.requires_grad:
            scaled.backward(retain_graph=retain)
        if self._fold is not None:
            # DDP waits for every weight. One that this replica did not use joins with its accumulated gradient.
            self._unused = {w for w in self._parameters if w not in (self._seen or ())}
            if self._unused:
                with suspended(scaled.device.type):
                    _touching([p for w, p in self._parameters.items() if w in self._unused]).backward()

    def gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._parameters.values()]


def _touching(parameters: Sequence[torch.Tensor]) -> Tensor:
    """A scalar that gives each of these a gradient of zeros."""
    with torch.enable_grad():
        return sum((parameter.sum() * 0 for parameter in parameters), torch.zeros(()))
