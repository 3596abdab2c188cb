"""A run's current step. When the models change, a new step takes over the state of the one before."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from ampbridge.backend import Array, Weight, refusals
from ampbridge.spec import checks
from ampbridge.spec.errors import AmpWarning, SettingError
from ampbridge.training.pending import PendingBackward
from ampbridge.training.setup import Setup
from ampbridge.training.step import Step

T = TypeVar("T")


class Run:
    def __init__(self, setup: Setup, models: Sequence[Any]) -> None:
        self.setup = setup
        self.step = setup.step(setup.framework.backend(models, setup.policy))
        self.guard = self.step.guard
        self.pending: PendingBackward | None = None
        self.generation = 0
        """How many times a new step has taken over."""
        self.is_in_users_graph = False
        """Whether a step has been traced into a graph that the run cannot have traced again."""
        self.guard.run(self.step.backend, self.step.backend.install, "held")

    def writing(self, work: Callable[[], T]) -> T:
        """Run or trace `work`, which changes the state."""
        if self.step.backend.tracing():
            return work()
        before, self.guard.phase = self.guard.phase, "writing"
        result = work()
        self.guard.phase = "writing" if before == "writing" else "held"
        return result

    def follow_models(self) -> None:
        """Take in what has changed in the models and their optimizers, or raise an AmpError."""
        backend = self.step.backend
        try:
            backend.check_models()
        except refusals.ModelChanged as change:
            refusal: Exception | None = change
        else:
            refusal = None
        if refusal is not None:
            with backend.on_host():
                self._change(refusal)
        self.step.counts.note_frozen(self.step.backend.frozen_now())

    def _change(self, refusal: Exception) -> None:
        step = self.successor(())
        if step is None:
            raise refusal
        lost = self.setup.unmatched_groups(step.state) - self.setup.unmatched_groups(self.step.state)
        self.adopt(step)
        if lost:
            warnings.warn(
                f"The optimizer's Group for {checks.shown(sorted(lost))} no longer has a weight. A weight that "
                "has replaced one under another name is not in that group, unless a pattern covers both names.",
                AmpWarning,
                stacklevel=2,
            )
        updated = {weight for updater in step.updaters for weight in updater.weights}
        if idle := [w.name for w in step.weights if w not in step.state.inherited and w not in updated]:
            warnings.warn(
                f"No optimizer holds {checks.shown(idle)}, which joined the run and will not change. Add "
                "them to an optimizer, as a parameter group, or freeze them.",
                AmpWarning,
                stacklevel=2,
            )

    def successor(self, trained: Collection[str]) -> Step | None:
        """A step for the models as they are now, if the backend can make one. It changes nothing yet."""
        backend = self.step.backend.successor(trained)
        return None if backend is None else self.setup.step(backend, self.step)

    def adopt(self, step: Step) -> None:
        def take_over() -> None:
            step.state.take_over()
            step.counts.join({w for w in step.weights if w not in step.state.inherited})
            step.backend.install()
            self.step, self.generation = step, self.generation + 1
            if self.pending is not None:
                self.pending.move_to(step)

        if self.pending is not None:
            self.take_gradients()
        self.guard.run(self.step.backend, take_over, "held")

    def take_gradients(self) -> None:
        """Move the pending gradients off the weights. If they were tampered with, the micro-batch is dropped."""
        pending, self.pending = self.pending, None
        assert pending is not None
        pending.gradients()
        self.step.backend.clear_gradients()
        self.pending = pending

    def averages(self) -> dict[Weight, Array]:
        """Host. The moving average of each weight that has one."""
        if self.step.average is None:
            raise SettingError("This run keeps no moving average. Set Policy(ema_decay=...), such as 0.999.")
        started = int(self.step.updates.numpy()) > 0
        return {w: cell.numpy() for w, cell in self.step.average.cells.items() if started}
