"""What DistributedDataParallel and FSDP2 share.

Both reduce gradients while the backward pass is still running. To keep that overlap, a hook replaces each
gradient, as soon as it is complete, with the tensor that the core wants reduced.
"""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import Array, Cell, Fold, Replicas, Shape, Tensor, Weight, gather_text
from ampbridge_torch.autocast.context import suspended
from ampbridge_torch.model import Models
from ampbridge_torch.state.cells import TensorCell, to_numpy
from ampbridge_torch.state.shards import shard_of, sharded_like


class TorchReplicas(Replicas):
    overlaps = True
    _takes_local_gradients = False
    """Whether a gradient that is not to be reduced must come off its parameter, or the engine would keep it."""

    def __init__(self, wrappers: list[Any], models: Models, policy: Policy, group: Any) -> None:
        self._wrappers, self._models, self._policy, self._group = wrappers, models, policy, group
        self._device = models.computing_device
        """Where the engine communicates. Under FSDP2's CPU offload the state is elsewhere."""
        self.count, self.rank = dist.get_world_size(group), dist.get_rank(group)
        self.is_first = self.rank == 0
        self._parameters = {w: p for w, p in models.parameters.items() if w.trainable}
        self._handles: list[Any] = []
        self._unused: set[Weight] = set()
        self._fold: Fold | None = None
        self._seen: dict[Weight, Tensor] | None = None
        """During our backward pass, the weights that have had a gradient, with it if it is not reduced."""

    def _require_all(self, covered: set[Any], wrapper: str) -> None:
        if outside := [w.name for w, parameter in self._parameters.items() if parameter not in covered]:
            raise SettingError(f"The weight {outside[0]!r} is outside {wrapper}. Wrap every model whole.")

    @abstractmethod
    def install(self, earlier: "TorchReplicas | None") -> None:
        """Register the hooks. After a change to the models, the `earlier` adapter has removed its own."""

    def may_change(self) -> bool:
        """Return whether the models can be inspected anew now."""
        return True

    def restore(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _watch(self, weight: Weight, parameter: torch.Tensor) -> None:
        hook = functools.partial(self._on_gradient, weight)
        trains = parameter.requires_grad  # A weight that is frozen for now takes no hook.
        self._handles.append(parameter.requires_grad_().register_post_accumulate_grad_hook(hook))
        parameter.requires_grad_(trains)

    def _on_gradient(self, weight: Weight, parameter: torch.Tensor) -> None:
        seen = self._seen
        if seen is None or parameter.grad is None:
            return
        with suspended(parameter.device.type), torch.no_grad():
            if self._fold is None:
                own = parameter.grad.to(self._models.device)
                seen[weight] = own if weight not in seen else seen[weight] + own
                if self._takes_local_gradients:
                    parameter.grad = None
            elif weight in seen:
                raise AmpError(
                    f"{weight.name!r} got two gradients in one pass. Checkpoint with use_reentrant=False."
                )
            else:
                seen[weight], own = None, None if weight in self._unused else parameter.grad
                if own is not None and self._policy.accumulate > 1:  # It meets the window's sums.
                    own = own.to(self._models.device)
                parameter.grad = self._fold(weight, own).to(parameter.grad)

    @contextlib.contextmanager
    def backward(self, fold: Fold | None) -> Iterator[None]:
        self._fold, self._seen = fold, {}
        try:
            yield
        finally:
            self._fold = self._seen = None

    @abstractmethod
    def differentiate(self, scaled: Tensor, retain: bool) -> None:
        """Run the backward pass of the scaled loss."""

    @abstractmethod
    def gradients(self) -> list[Tensor | None]:
        """Return the gradients that `differentiate` produced."""

    def mean(self, vector: Tensor, when: Tensor | None) -> Tensor:
        share = vector.to(self._device) / self.count  # first, as DDP does, so that a half sum cannot overflow
        dist.all_reduce(share, group=self._group)
        return share.to(vector.device)

    def mean_gradients(self, gradients: Mapping[Weight, Tensor], when: Tensor | None) -> dict[Weight, Tensor]:
        wire = getattr(torch, self._policy.dtype) if self._policy.reduce_in_half else torch.float32
        means = {w: self.mean(g.to(wire).contiguous(), when).float() for w, g in gradients.items()}
        return {w: shard_of(sharded_like(self._parameters[w], mean)) for w, mean in means.items()}

    def own_cell(self, name: str, shape: Shape, dtype: str) -> Cell:
        return TensorCell(torch.zeros(shape, dtype=getattr(torch, dtype), device=self._models.device))

    def collect(self, cell: Cell) -> list[Array]:
        own = cell.read().to(self._device)
        parts = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(parts, own, group=self._group)
        return [to_numpy(part) for part in parts]

    def distribute(self, cell: Cell, values: Sequence[Array]) -> None:
        cell.load(values[self.rank])

    def share_text(self, text: str) -> list[str]:
        def all_gather(vector: Array) -> list[Array]:
            return self.collect(TensorCell(torch.from_numpy(vector)))

        return gather_text(text, all_gather)
