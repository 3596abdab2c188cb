"""The private API of transformers' Trainer and of accelerate. It imports neither."""

from collections.abc import Callable
from typing import Any

import torch

TRAINER_METHODS = (
    "_prepare_for_training",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_save_optimizer_and_scheduler",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
)
"""What `TrainerHooks` overrides."""

_PREPARED = "_is_accelerate_prepared"


class TrainerHooks:
    """Goes before a Trainer among a class's bases, and calls the four methods that a subclass supplies."""

    _begin_run: Callable[[str | None], None]
    """Called once the wrapped model, the optimizer and the scheduler exist, with the checkpoint to resume."""
    _end_window: Callable[[], torch.Tensor]
    """Called after a window's last micro-batch. It returns the norm, which the Trainer reads after the update."""
    _save_run: Callable[[str], None]
    """Called in every process with a checkpoint's folder, in place of writing the optimizer and scheduler."""
    _inspect_checkpoint: Callable[[str], None]
    """Called with the checkpoint to resume, in place of loading the model's weights."""

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        stock: Any = super()
        prepared = stock._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._begin_run(resume_from_checkpoint)
        return prepared

    def _clip_grad_norm(self, model: Any) -> None:
        """The run clips."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> torch.Tensor:
        return self._end_window()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._save_run(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._inspect_checkpoint(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """`_begin_run` loads them."""


def is_prepared(module: torch.nn.Module) -> bool:
    """Whether an Accelerator has prepared this module."""
    return bool(vars(module).get(_PREPARED))


def forget_prepared(model: torch.nn.Module) -> None:
    """Let the model be prepared again. accelerate returns a marked model as it is, without DDP or autocast."""
    vars(model).pop(_PREPARED, None)


def has_accelerates_autocast(module: torch.nn.Module) -> bool:
    """Whether accelerate has put this module's `forward` under `torch.autocast`."""
    return "_original_forward" in vars(module)


def accelerates_precision(state: Any) -> str:
    """The `mixed_precision` of the process, given the class AcceleratorState, which may have no state yet."""
    return str(state._shared_state.get("_mixed_precision", "no"))


def accelerates_accumulation(state: Any) -> int:
    """The process's `gradient_accumulation_steps`, given the class GradientState. An instance would set it up."""
    return int(state._shared_state.get("plugin_kwargs", {}).get("num_steps", 1))


def mark_stepped(wrapper: Any) -> None:
    """A scheduler that was made from an optimizer's wrapper warns unless that wrapper seems to have stepped."""
    wrapper._opt_called = True


def set_skipped(wrapper: Any, skipped: bool) -> None:
    """Set an AcceleratedOptimizer's `step_was_skipped`, by which the Trainer holds its scheduler back."""
    wrapper._is_overflow = skipped
