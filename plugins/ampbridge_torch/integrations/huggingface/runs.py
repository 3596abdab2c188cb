"""Starting and ending the runs of Trainers, of which a model has one at a time."""

import contextlib
import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ampbridge import AmpError, Diagnosis, MixedPrecision, Policy, optim
from ampbridge_torch.private.huggingface import forget_prepared

_OF_TRAINERS: "weakref.WeakSet[MixedPrecision]" = weakref.WeakSet()


class TrainerRun(MixedPrecision):
    """A run whose model may hold gradients that were left there for a Trainer's callbacks to read."""

    is_before_update = False
    """Whether `on_pre_optimizer_step` is being called, which is inside the update unless that was skipped."""

    @functools.wraps(MixedPrecision.diagnose)
    def diagnose(self, loss_fn: Callable[..., Any], *batch: Any, **keywords: Any) -> Diagnosis:
        with self._gradients_aside("diagnose"):
            return super().diagnose(loss_fn, *batch, **keywords)

    @functools.wraps(MixedPrecision.inspect_gradients)
    def inspect_gradients(self, loss_fn: Callable[..., Any], *batch: Any, **keywords: Any) -> Any:
        with self._gradients_aside("inspect_gradients"):
            return super().inspect_gradients(loss_fn, *batch, **keywords)

    @contextlib.contextmanager
    def _gradients_aside(self, action: str) -> Iterator[None]:
        if self.is_before_update:
            raise AmpError(
                f"amp.{action} cannot run in on_pre_optimizer_step, which is part of the update. "
                "Call it in on_optimizer_step or on_step_end."
            )
        kept = {p: p.grad for p in self.models[0].parameters() if p.grad is not None}
        try:
            for parameter in kept:
                parameter.grad = None
            yield
        finally:
            for parameter, gradient in kept.items():
                parameter.grad = gradient


class _Dropped(Exception):
    pass


def drop_micro_batch(amp: MixedPrecision) -> None:
    """Undo a backward pass that no update will follow. An error in an autocast block does that."""
    if amp.awaits_update:
        with contextlib.suppress(_Dropped), amp.autocast():
            raise _Dropped


def release(model: torch.nn.Module) -> None:
    """End every Trainer's run on this model, and let accelerate prepare it anew."""
    parameters = set(model.parameters())
    for amp in list(_OF_TRAINERS):
        if not parameters.isdisjoint(amp.models[0].parameters()):
            amp.export()
            _OF_TRAINERS.discard(amp)
    forget_prepared(model)


def start(model: torch.nn.Module, optimizer: Any, policy: Policy, scheduler: Any = None) -> TrainerRun:
    """A run on a model that was released. The Trainer's Accelerator neither casts nor accumulates."""
    for module in model.modules():
        forget_prepared(module)
    amp = TrainerRun(model, optimizer, policy, scheduler=scheduler)
    _OF_TRAINERS.add(amp)
    return amp


def start_idle(model: torch.nn.Module, policy: Policy) -> MixedPrecision:
    """A run to evaluate or diagnose with. It rounds no parameter, and takes a model that is wholly frozen."""
    release(model)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        gc.collect()  # All processes must agree on whether an earlier Trainer's DDP is still there.
    floats = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    thawed = []
    if not any(parameter.requires_grad for parameter in floats):
        thawed = sorted(floats, key=lambda p: (p.dtype != torch.float32, p.numel()))[:1]
    try:
        for parameter in thawed:
            parameter.requires_grad_(True)
        return start(model, optim.SGD(0.0), dataclasses.replace(policy, master_weights=True))
    finally:
        for parameter in thawed:
            parameter.requires_grad_(False)
