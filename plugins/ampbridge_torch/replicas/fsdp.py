"""Data parallelism with FSDP2, which shards the parameters and gathers them for each forward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ampbridge import Policy, SettingError
from ampbridge.backend import Tensor
from ampbridge_torch.autocast.context import AutocastContext, active_contexts
from ampbridge_torch.model import Models
from ampbridge_torch.private.distributed import allow_float32_gradient
from ampbridge_torch.replicas.base import TorchReplicas
from ampbridge_torch.state.shards import is_sharded, shard_of


class FsdpReplicas(TorchReplicas):
    _takes_local_gradients = True

    def __init__(self, wrappers: list[Any], models: Models, policy: Policy) -> None:
        sharded = [p for p in models.parameters.values() if is_sharded(p)]
        mesh = sharded[0].device_mesh
        if mesh.ndim > 1 and mesh.size() != dist.get_world_size():
            raise SettingError("A mesh of several dimensions must span every process.")
        super().__init__(wrappers, models, policy, mesh.get_group() if mesh.ndim == 1 else None)
        self._require_all(set(sharded), "fully_shard")
        if policy.reduce_in_half:
            raise SettingError(
                "FSDP2 chooses its own type to reduce in: MixedPrecisionPolicy(reduce_dtype=...)."
            )
        places = sharded[0].placements
        self._shard_groups = [mesh.get_group(i) for i, place in enumerate(places) if not place.is_replicate()]
        self._awaiting_backward = False
        self._paused: list[AutocastContext] = []
        self._gathered: set[torch.Tensor] = set()
        self._slots = {
            wrapper: [
                (module, name, models.weight_of[parameter])
                for module in wrapper.modules()
                for name, parameter in module.named_parameters(recurse=False)
                if parameter in models.weight_of
            ]
            for wrapper in wrappers
        }

    def may_change(self) -> bool:
        """Not between the two passes, when whole parameters stand in the shards' places."""
        for wrapper in () if self._awaiting_backward else self._wrappers:
            wrapper.reshard()
        return not self._awaiting_backward

    def install(self, earlier: TorchReplicas | None) -> None:
        for wrapper in self._wrappers:
            # Around FSDP2's own hooks, whose copies and views of parameters autocast must not touch.
            self._handles += [
                wrapper.register_forward_pre_hook(self._pause, prepend=True),
                wrapper.register_forward_pre_hook(self._on_gathered),
                wrapper.register_forward_pre_hook(self._resume),
                wrapper.register_forward_hook(self._pause, prepend=True),
                wrapper.register_forward_hook(self._resume, always_call=True),
            ]

    def _pause(self, *_: Any) -> None:
        self._paused = active_contexts()
        for context in self._paused:
            context.suspended = True

    def _resume(self, *_: Any) -> None:
        while self._paused:
            self._paused.pop().suspended = False

    def restore(self) -> None:
        super().restore()
        self._sync(True)
        for wrapper in self._wrappers:
            wrapper.reshard()

    @contextlib.contextmanager
    def forward(self, reducing: bool) -> Iterator[None]:
        """Drop whole parameters that an evaluation left gathered: they would miss a later load or flush."""
        if not self._awaiting_backward:
            for wrapper in self._wrappers:
                wrapper.reshard()
        self._awaiting_backward = self._awaiting_backward or torch.is_grad_enabled()
        yield

    def _on_gathered(self, wrapper: Any, _: Any) -> None:
        """FSDP2 has put whole parameters in the shards' places. It uses the same objects every time."""
        for module, name, weight in self._slots[wrapper]:
            parameter = getattr(module, name)
            if is_sharded(parameter) or parameter in self._gathered:
                continue
            self._gathered.add(parameter)
            if weight.half:
                self._models.rounded[parameter] = None
            if self._models.parameters[weight] in self._models.unquantized:
                self._models.unquantized[parameter] = None
            if weight.trainable:
                allow_float32_gradient(parameter)
                self._watch(weight, parameter)

    def _sync(self, reducing: bool) -> None:
        for wrapper in self._wrappers:
            wrapper.set_requires_gradient_sync(reducing, recurse=False)

    def differentiate(self, scaled: Tensor, retain: bool) -> None:
        self._awaiting_backward = False
        self._sync(self._fold is not None)
        if scaled.requires_grad:
            scaled.backward(retain_graph=retain)

    def gradients(self) -> list[Tensor | None]:
        seen, fold = self._seen or {}, self._fold
        if fold is None:
            return [seen.get(weight) for weight in self._parameters]
        rest = self.mean_gradients({w: fold(w, None) for w in self._parameters if w not in seen}, None)
        return [rest[w] if w in rest else shard_of(p.grad) for w, p in self._parameters.items()]

    def across_shards(self, vector: Tensor) -> Tensor:
        total = vector.to(self._device, copy=True)
        for group in self._shard_groups:
            dist.all_reduce(total, group=group)
        return total.to(vector.device)
