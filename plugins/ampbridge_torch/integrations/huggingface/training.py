"""One call of `train`: the Trainer's backward passes and optimizer steps, as calls of a run."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ampbridge import Policy, Report, SettingError
from ampbridge_torch.integrations.accelerate import plain_optimizer
from ampbridge_torch.integrations.huggingface import runs
from ampbridge_torch.integrations.huggingface.callbacks import Events
from ampbridge_torch.integrations.huggingface.schedule import Progress
from ampbridge_torch.private.huggingface import mark_stepped, set_skipped


@contextlib.contextmanager
def replacing(owner: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Set attributes of one object for a block."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


def _refuse_clipping(*arguments: Any, **keywords: Any) -> None:
    raise SettingError("Clipping is part of ampbridge's step. Set max_grad_norm in place of this call.")


class Training:
    """Starts the run of a Trainer that has prepared its model, optimizer and scheduler."""

    def __init__(self, trainer: Any, policy: Policy) -> None:
        self._trainer, optimizer = trainer, plain_optimizer(trainer.optimizer)
        self._events = Events(trainer, optimizer)
        self._progress = Progress.named_after(optimizer, trainer.lr_scheduler)
        self.amp = runs.start(trainer.model_wrapped, optimizer, policy, self._progress)
        self._report: Report | None = None
        self._norm = torch.zeros(())

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Take the calls that the loop, or a subclass's `training_step`, makes on this Trainer's own objects."""
        trainer = self._trainer
        clipping = dict.fromkeys(("clip_grad_norm_", "clip_grad_value_"), _refuse_clipping)
        # A scheduler warns unless `step` keeps the mark that it has put there.
        step = functools.update_wrapper(functools.partial(self._update), trainer.optimizer.step)
        with (
            replacing(trainer.accelerator, {"backward": self._backward, **clipping}),
            replacing(trainer.optimizer, {"step": step}),
            replacing(trainer.callback_handler, self._events.replacements()),
        ):
            try:
                yield
            finally:
                runs.drop_micro_batch(self.amp)
                set_skipped(trainer.optimizer, False)

    def _backward(self, loss: torch.Tensor, retain_graph: bool = False) -> None:
        # The Trainer's losses add up over a window, and a run takes their mean.
        length = self._trainer.current_gradient_accumulation_steps
        self.amp.backward(loss if length == 1 else loss.float() * length, retain_graph=retain_graph)

    def end_micro_batch(self) -> None:
        """Accumulate. A window's last micro-batch waits for the Trainer to step its optimizer."""
        if self._trainer.args.gradient_accumulation_steps != self.amp.policy.accumulate:
            raise SettingError("gradient_accumulation_steps changed during training. It must stay fixed.")
        if not self.amp.awaits_update:
            raise SettingError(
                "training_step did not call self.accelerator.backward(loss), so the run has no gradients. "
                "loss.backward() would not scale the loss."
            )
        if not self._trainer.accelerator.sync_gradients:
            self.amp.update()

    def future_norm(self) -> torch.Tensor:
        """A tensor that will hold the gradients' norm once the window has been applied or skipped."""
        self._norm = torch.empty((), dtype=torch.float32, device=self._trainer.args.device)
        return self._norm

    def _update(self) -> None:
        self._progress.was_applied = False
        with self._events.around_update():
            report = self.amp.update()
            if self.amp.accumulated:  # An epoch's last window may be short.
                report = self.amp.flush()
        self._report = report
        self._norm.copy_(report.grad_norm)
        self._progress.skipped_steps += not self._progress.was_applied
        set_skipped(self._trainer.optimizer, not self._progress.was_applied)
        mark_stepped(self._trainer.optimizer)

    def logs(self) -> dict[str, float]:
        """What the Trainer's logs gain. It waits for the device, and raises the alarms so far."""
        self.amp.check()
        scale = {} if self._report is None else {"loss_scale": float(self._report.scale)}
        return {**scale, "skipped_steps": self._progress.skipped_steps}
