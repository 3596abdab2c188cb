"""A torch optimizer in the step. Where a parameter is half, the optimizer updates a float32 tensor instead."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ampbridge import SettingError
from ampbridge.backend import Array, Gradients, NativeOptimizer, Tensor, Weight, refusals
from ampbridge_torch.autocast.arguments import is_floating
from ampbridge_torch.integrations import accelerate
from ampbridge_torch.model import Models
from ampbridge_torch.optimizers.saving import OptimizerState
from ampbridge_torch.optimizers.schedulers import cover_new_groups
from ampbridge_torch.optimizers.switches import follow_switches
from ampbridge_torch.placement import fuses_updates
from ampbridge_torch.private import foreach
from ampbridge_torch.state.cells import TensorCell
from ampbridge_torch.state.shards import as_gradient_of, shard_of


class TorchOptimizer(NativeOptimizer):
    """After a change it takes over from the `earlier` adapter. `taken` is all that the run's optimizers hold."""

    def __init__(
        self,
        optimizer: Any,
        scheduler: Any,
        models: Models,
        exact: bool,
        earlier: "TorchOptimizer | None" = None,
        taken: Collection[torch.Tensor] = (),
    ) -> None:
        self._given_scheduler = scheduler
        optimizer, scheduler = accelerate.plain_optimizer(optimizer), accelerate.plain_scheduler(scheduler)
        _check(optimizer, scheduler)
        self._exact, self._models = exact, models
        self._optimizer, self._scheduler, self._device = optimizer, scheduler, models.device
        self.kind = f"torch.{type(optimizer).__name__}"
        self._stands_for: dict[torch.Tensor, torch.Tensor] = {}
        self._heirs: dict[torch.Tensor, torch.Tensor | None] = {}
        """For each tensor in the optimizer, the parameter that it stands for. None if that has left the model."""
        self._stale: list[torch.Tensor] = []
        """The tensors whose state no longer fits, since their parameter was replaced or resized."""
        for tensor, parameter in zip(self._held(), (earlier or self).parameters(), strict=True):
            self._heirs[tensor] = self._heir(parameter, earlier, taken)
            if earlier is not None and (old := earlier._models.weight_of.get(parameter)):
                is_resized = earlier._models.shapes[old] != parameter.shape
                self._stale += [tensor] if is_resized or parameter not in models.weight_of else []
        weights = [models.weight_of[p] for p in self._heirs.values() if p is not None]
        self._parameters = {weight: models.parameters[weight] for weight in weights if weight.trainable}
        self.weights = list(self._parameters)
        self._targets = {weight: self._target(weight) for weight in self.weights}

    def _heir(
        self, parameter: torch.Tensor, earlier: "TorchOptimizer | None", taken: Collection[torch.Tensor]
    ) -> torch.Tensor | None:
        """The parameter itself or, if it has left the model, a new one of its name that no optimizer holds."""
        models = self._models
        if parameter in models.weight_of:
            return parameter
        old = None if earlier is None else earlier._models.weight_of.get(parameter)
        if old is None:
            raise refusals.foreign_parameter(parameter)
        new = (p for w, p in models.parameters.items() if w.name == old.name and w not in models.inherited)
        return next((heir for heir in new if heir not in taken), None)

    def _held(self) -> list[torch.Tensor]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def parameters(self) -> list[torch.Tensor]:
        """The parameters that the optimizer holds now, directly or through a float32 tensor."""
        return [self._stands_for.get(tensor, tensor) for tensor in self._held()]

    def _target(self, weight: Weight) -> torch.Tensor:
        """What the optimizer updates. Without a master, a float32 stand-in that is empty between updates."""
        if isinstance(weight.master, TensorCell):
            return weight.master.tensor
        return self._parameters[weight] if weight.stored.dtype == "float32" else self._nothing(weight)

    def _nothing(self, weight: Weight) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device=self._parameters[weight].device)

    def install(self) -> None:
        for tensor in self._stale:
            self._optimizer.state.pop(tensor, None)
        targets = {self._parameters[weight]: target for weight, target in self._targets.items()}
        self._repoint({tensor: targets.get(heir, heir) for tensor, heir in self._heirs.items()})
        self._stands_for = {target: parameter for parameter, target in targets.items()}
        self._heirs, self._stale, self._installed = {}, [], self._held()
        cover_new_groups(self._scheduler)
        follow_switches(self._optimizer, self._stands_for)

    def restore(self) -> None:
        self._repoint(self._stands_for)
        follow_switches(self._optimizer, {})

    def _repoint(self, new: Mapping[torch.Tensor, torch.Tensor | None]) -> None:
        state, seen = self._optimizer.state, {None}
        for group in self._optimizer.param_groups:
            places = []
            for place, tensor in enumerate(group["params"]):
                if (target := new.get(tensor, tensor)) not in seen:
                    seen.add(target)
                    places.append(place)
            group["params"][:] = [new.get(group["params"][place], group["params"][place]) for place in places]
            if len(group.get("param_names", ())) > len(places):
                group["param_names"] = [group["param_names"][place] for place in places]
        for old, target in new.items():
            if old in state and old is not target and target is not None:
                state[target] = {
                    key: value.to(target.dtype) if is_floating(value) and value.ndim else value
                    for key, value in state.pop(old).items()
                }

    def check(self) -> None:
        if list(map(id, self._held())) != list(map(id, self._installed)):
            raise refusals.optimizer_changed()

    def rate(self) -> Tensor:
        lr = self._optimizer.param_groups[0].get("lr")
        if isinstance(lr, torch.Tensor):
            return lr.detach().to(self._device, torch.float32).reshape(())
        return torch.full((), float("nan") if lr is None else lr, dtype=torch.float32, device=self._device)

    def apply(
        self, gradients: Gradients, factor: Tensor | None, gate: Tensor | None, used: Mapping[Weight, Tensor]
    ) -> None:
        optimizer = self._optimizer
        weights = list(gradients)
        if used:  # One read for all the flags.
            flags = dict(zip(used, torch.stack(list(used.values())).tolist(), strict=True))
            weights = [w for w in weights if flags.get(w, True)]
        # Fused SGD leaves its momentum uninitialised when the very first step is skipped.
        on_device = foreach.supports_found_inf(optimizer) and not isinstance(optimizer, torch.optim.SGD)
        # torch would send the flag on to the host without waiting for it to arrive.
        on_device = on_device and fuses_updates(self._device) and not self._models.is_spread
        if gate is not None and (not on_device or self._scheduler is not None):
            if not bool(gate):
                return
            gate = None
        stand_ins = [w for w in weights if w.master is None and w.stored.dtype != "float32"]
        for weight in stand_ins:
            self._targets[weight].data = self._parameters[weight].detach().float()
        self._models.claim_gradients()
        is_fused = any(group.get("fused") for group in optimizer.param_groups)
        # A fused kernel walks through memory, so it would miss a slice's gaps and run past an expanded tensor.
        gapped = {t: t.data for t in map(self._targets.__getitem__, weights) if is_fused and _has_gaps(t)}
        for target, data in gapped.items():
            target.data = data.contiguous()
        unscales = on_device and gradients.disposable and not self._exact and foreach.is_stock(optimizer)
        for weight, gradient in zip(weights, self._prepared(weights, gradients, unscales), strict=True):
            self._targets[weight].grad = self._fitted(self._targets[weight], gradient)
        if is_fused:
            self._fit_state(weights)
        lrs = [group.get("lr") for group in optimizer.param_groups]
        try:
            if factor is not None:
                self._set_lrs([lr * (factor if on_device else float(factor)) for lr in lrs])
            if gate is not None:
                optimizer.found_inf = torch.logical_not(gate).float()
            if unscales:
                optimizer.grad_scale = gradients.multiplier.reciprocal()
            optimizer.step()
            for weight in stand_ins:
                weight.stored.write(self._targets[weight])
            for target, data in gapped.items():
                data.copy_(target.detach())
        finally:
            for target, data in gapped.items():
                target.data = data
            vars(optimizer).pop("found_inf", None)
            vars(optimizer).pop("grad_scale", None)
            if factor is not None:
                self._set_lrs(lrs)
            for weight in weights:
                self._targets[weight].grad = None
            for weight in stand_ins:
                self._targets[weight].data = self._nothing(weight)
            self._models.gradients_thread = None
        if self._scheduler is not None:
            accelerate.advance(self._given_scheduler)

    def _fitted(self, target: torch.Tensor, gradient: Tensor) -> Tensor:
        if isinstance(self._optimizer, torch.optim.SparseAdam):
            return gradient.to(target.device).to_sparse(1)
        local = shard_of(target)
        # A fused kernel pairs elements by memory.
        if gradient.stride() != local.stride() or gradient.device != local.device:
            gradient = torch.empty_like(local).copy_(gradient)
        return gradient if local is target else as_gradient_of(target, gradient)

    def _fit_state(self, weights: list[Weight]) -> None:
        """A fused kernel pairs elements by memory, and checks no size. Loading or `model.to` may upset both."""
        for weight in weights:
            target = self._targets[weight]
            state = self._optimizer.state.get(target, {})
            for key, value in state.items():
                if not isinstance(value, torch.Tensor) or key == "step":
                    continue
                if value.shape != target.shape:
                    raise SettingError(
                        f"The optimizer's {key} for {weight.name!r} has the shape {tuple(value.shape)}, and the "
                        f"weight has {tuple(target.shape)}."
                    )
                if value.stride() != target.stride() or value.dtype != target.dtype:
                    state[key] = torch.empty_like(target).copy_(value)

    def _prepared(self, weights: list[Weight], gradients: Gradients, unscales: bool) -> list[Tensor]:
        """Return float32 gradients. They stay scaled if the optimizer's fused kernel `unscales` them."""
        if self._exact or not gradients.disposable or self._models.is_spread:
            return [gradients[w] for w in weights]
        tensors = [gradients.scaled[w] for w in weights]
        for tensor in tensors:
            if tensor.dtype != torch.float32:  # In place, so that each half gradient is freed at once.
                tensor.data = tensor.float()
        if tensors and not unscales:
            foreach.multiply_all(tensors, gradients.multiplier)
        return tensors

    def _set_lrs(self, lrs: list[Any]) -> None:
        for group, lr in zip(self._optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr

    def _saving(self) -> OptimizerState:
        weight_of, groups = self._models.weight_of, self._optimizer.param_groups
        held = [[self._heirs.get(t, self._stands_for.get(t, t)) for t in group["params"]] for group in groups]
        members = [[weight_of[p].name for p in group if p in weight_of] for group in held]
        targets = {weight.name: target for weight, target in self._targets.items()}
        return OptimizerState(self._optimizer, self._scheduler, targets, members)

    def state(self) -> tuple[dict[str, Array], Any]:
        return self._saving().save()

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        frozen = {weight.name for weight, p in self._models.parameters.items() if not p.requires_grad}
        return self._saving().loader(arrays, rest, self._device, frozen)


def _has_gaps(tensor: torch.Tensor) -> bool:
    """Whether its elements do not fill one block of memory. Only a dense tensor's strides survive `empty_like`."""
    return not tensor.is_contiguous() and torch.empty_like(tensor, device="meta").stride() != tensor.stride()


def _check(optimizer: Any, scheduler: Any) -> None:
    if refusals.requires_closure(optimizer):
        raise refusals.closure_optimizer(optimizer)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise refusals.metric_scheduler(scheduler)
    if not isinstance(scheduler, LRScheduler | None):
        raise refusals.not_a_scheduler("torch", scheduler)
    if scheduler is not None and accelerate.plain_optimizer(scheduler.optimizer) is not optimizer:
        name = type(optimizer).__name__
        raise SettingError(f"The scheduler drives another optimizer than this {name}. Make it from this one.")
