"""What accelerate's `prepare` returns, in a run. accelerate is never imported here."""

import sys
from collections.abc import Sequence
from typing import Any

from ampbridge import Policy, SettingError
from ampbridge_torch.private import huggingface as private


def _is_a(thing: object, name: str) -> bool:
    module, _, kind = f"accelerate.{name}".rpartition(".")
    return isinstance(thing, getattr(sys.modules.get(module), kind, ()))


def plain_optimizer(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrappers, if it has any."""
    while _is_a(optimizer, "optimizer.AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def plain_scheduler(scheduler: Any) -> Any:
    """The scheduler inside accelerate's wrapper, if it has one."""
    return scheduler.scheduler if _is_a(scheduler, "scheduler.AcceleratedScheduler") else scheduler


def advance(scheduler: Any) -> None:
    """Follow one applied update. A prepared scheduler takes a step for each process, as under accelerate."""
    plain, steps = plain_scheduler(scheduler), 1
    if plain is not scheduler and scheduler.step_with_optimizer and not scheduler.split_batches:
        steps = sys.modules["accelerate.state"].PartialState().num_processes
        steps = min(steps, getattr(plain, "total_steps", sys.maxsize) - plain.last_epoch)
    if plain_optimizer(plain.optimizer) is not plain.optimizer:
        private.mark_stepped(plain.optimizer)
    for _ in range(steps):
        plain.step()


def refuse_conflicts(models: Sequence[Any], optimizer: Any, policy: Policy) -> None:
    """Refuse prepared models, or a prepared optimizer, if accelerate would cast, scale or accumulate too."""
    states = sys.modules.get("accelerate.state")
    if states is None:
        return
    modules = [module for model in models for module in model.modules()]
    is_prepared = plain_optimizer(optimizer) is not optimizer or any(map(private.is_prepared, modules))
    precision = private.accelerates_precision(states.AcceleratorState) if is_prepared else "no"
    if precision != "no":
        raise SettingError(
            f"accelerate's own mixed precision is on (mixed_precision={precision!r}), and would be applied on "
            "top of the policy. Make the Accelerator with mixed_precision='no'."
        )
    if any(map(private.has_accelerates_autocast, modules)):
        raise SettingError(
            "An Accelerator with mixed_precision has put this model's forward under its own autocast. Take "
            "that off with accelerator.unwrap_model(model, keep_fp32_wrapper=False), or load the model anew."
        )
    length = private.accelerates_accumulation(states.GradientState) if is_prepared else 1
    if length not in (1, policy.accumulate):
        raise SettingError(
            f"The Accelerator has gradient_accumulation_steps={length} and the policy "
            f"accumulate={policy.accumulate}. The run accumulates, so set Policy(accumulate={length})."
        )
