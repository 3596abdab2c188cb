"""Starting and ending the runs of Trainers, of which a model has one at a time."""

import contextlib
import dataclasses
import gc
import weakref
from typing import Any

import torch

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch.private.huggingface import forget_prepared

_OF_TRAINERS: "weakref.WeakSet[MixedPrecision]" = weakref.WeakSet()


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


def start(model: torch.nn.Module, optimizer: Any, policy: Policy, scheduler: Any = None) -> MixedPrecision:
    """A run on a model that was released. The Trainer's Accelerator neither casts nor accumulates."""
    for module in model.modules():
        forget_prepared(module)
    amp = MixedPrecision(model, optimizer, policy, scheduler=scheduler)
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
