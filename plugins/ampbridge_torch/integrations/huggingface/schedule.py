"""The scheduler that a Trainer's run is given. The Trainer steps the real one, as it always does."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ampbridge_torch.integrations.accelerate import plain_scheduler


class Progress(LRScheduler):
    """Learns from the run that an update was applied, and puts the real scheduler into the run's checkpoint.

    A run steps its scheduler on the host after each applied update, so this costs no wait of its own.
    """

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        self.optimizer, self._scheduler = optimizer, scheduler
        self.was_applied = False
        self.skipped_steps = 0

    @classmethod
    def named_after(cls, optimizer: Any, scheduler: Any) -> "Progress":
        """A run refuses the checkpoint of another scheduler by its class's name, so this takes the real one's."""
        kind: type[Progress] = type(type(plain_scheduler(scheduler)).__name__, (cls,), {})
        return kind(optimizer, scheduler)

    def step(self, epoch: int | None = None) -> None:
        self.was_applied = True

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self._scheduler.state_dict(), "skipped_steps": self.skipped_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(state_dict["scheduler"])
        self.skipped_steps = state_dict["skipped_steps"]
