"""Timing the Trainer's callbacks, so that they see the gradients that they would see without ampbridge."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import TrainerCallback

_GRADIENT_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")
_STOPS = ("should_training_stop", "should_epoch_stop")


def _held(optimizer: Any) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


class Events:
    """Stands in for some methods of a Trainer's callback handler. Make it before the run takes the optimizer.

    A window's gradients are unscaled and clipped only inside the update, so `on_pre_optimizer_step` is put off
    until the run calls the optimizer. A stop is put off until its window ends, so that none is left open.
    A checkpoint at an epoch's last step is put off until that epoch's evaluation, which resuming would miss.
    """

    def __init__(self, trainer: Any, optimizer: Any) -> None:
        self._trainer, self._handler, self._optimizer = trainer, trainer.callback_handler, optimizer
        self._parameters = _held(optimizer)
        """A half parameter's place in the optimizer is then taken by a float32 tensor."""
        self._stops: set[str] = set()
        self._owes_checkpoint = False

    def replacements(self) -> dict[str, Callable[..., Any]]:
        return {
            "on_substep_end": functools.partial(self._putting_off_stops, self._handler.on_substep_end),
            "on_pre_optimizer_step": self._restore_stops,
            "on_step_end": functools.partial(self._putting_off_checkpoint, self._handler.on_step_end),
            "on_epoch_end": functools.partial(self._restoring_checkpoint, self._handler.on_epoch_end),
        }

    def _putting_off_stops(self, event: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        control = event(args, state, control)
        for flag in _STOPS:
            if getattr(control, flag):
                self._stops.add(flag)
                setattr(control, flag, False)
        return control

    def _restore_stops(self, args: Any, state: Any, control: Any) -> Any:
        while self._stops:
            setattr(control, self._stops.pop(), True)
        return control

    def _putting_off_checkpoint(self, event: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        control = event(args, state, control)
        if args.eval_strategy == "epoch" and args.save_strategy == "steps" and state.epoch % 1 == 0:
            self._owes_checkpoint, control.should_save = control.should_save, False
        return control

    def _restoring_checkpoint(self, event: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        control = event(args, state, control)
        control.should_save |= self._owes_checkpoint
        self._owes_checkpoint = False
        return control

    def _announce(self) -> None:
        trainer = self._trainer
        event = type(self._handler).on_pre_optimizer_step
        amp = trainer.amp
        try:
            amp.is_before_update = True
            trainer.control = event(self._handler, trainer.args, trainer.state, trainer.control)
        finally:
            amp.is_before_update = False

    def _are_gradients_watched(self) -> bool:
        return any(
            getattr(getattr(callback, event), "__func__", None) is not getattr(TrainerCallback, event)
            for callback in self._handler.callbacks
            for event in _GRADIENT_EVENTS
        )

    @contextlib.contextmanager
    def around_update(self) -> Iterator[None]:
        """Call `on_pre_optimizer_step` once, and leave the gradients there until the Trainer clears them."""
        if not self._are_gradients_watched():
            self._announce()
            yield
            return
        kept: dict[torch.Tensor, torch.Tensor] = {}
        with self._optimizer.register_step_pre_hook(lambda *_: kept.update(self._show())):
            yield
        for parameter, gradient in kept.items():
            parameter.grad = gradient
        if not kept:  # The update was skipped.
            for parameter in self._parameters:
                parameter.grad = torch.full_like(parameter, torch.nan) if parameter.requires_grad else None
            self._announce()

    def _show(self) -> dict[torch.Tensor, torch.Tensor]:
        """Let the callbacks read and edit the gradients that the optimizer is about to use, and copy them."""
        own, targets = set(self._trainer.model.parameters()), _held(self._optimizer)
        pairs = zip(self._parameters, targets, strict=False)
        halves = {p: target for p, target in pairs if target not in own and target.grad is not None}
        try:
            for parameter, target in halves.items():
                parameter.grad = target.grad.to(parameter.dtype)
            self._announce()
            for parameter, target in halves.items():
                shown, edited = target.grad.to(parameter.dtype), parameter.grad
                target.grad = None if edited is None else torch.where(edited == shown, target.grad, edited)
            return {p: p.grad.clone() for p in own if p.grad is not None}
        finally:
            for parameter in halves:
                parameter.grad = None
