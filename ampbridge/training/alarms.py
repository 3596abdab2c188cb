"""Aborts and warnings. To avoid a device sync on every step, they are recorded there and raised later."""

import warnings
from collections.abc import Sequence

import numpy as np

from ampbridge.backend import Array, Tensor
from ampbridge.backend.report import Reader
from ampbridge.spec.errors import AmpWarning, TrainingAborted
from ampbridge.spec.formats import FORMATS
from ampbridge.training.alarm_counters import NAMES, AlarmCounters, Deferred
from ampbridge.training.state import RunState

_SAVED_WARNINGS = ("times_stuck", "low_scale")
_STEPS_UNREAD = 100
"""Where reading the alarms waits for the device, a loop that reads no report still does so this often."""
_GRAPH_RUNS_UNREAD = 5
"""Reading them before every run of a user's own graph would add a quarter to a tiny model's step on a CPU."""


class Alarms:
    """`counters` records problems. Reading a report, `poll` and `check` raise them on the host."""

    def __init__(self, state: RunState, earlier: "Alarms | None" = None) -> None:
        backend = self._backend = state.backend
        self._policy, self._format = state.policy, FORMATS[state.policy.dtype]
        self.names: Sequence[str] = tuple(w.name for w in state.trainable)
        self.is_first = backend.replicas is None or backend.replicas.is_first
        self.counters: AlarmCounters = AlarmCounters(state, earlier.counters if earlier else None)
        self._warned: dict[str, int] = (
            earlier._warned if earlier else dict.fromkeys((*_SAVED_WARNINGS, "had_bad_loss"), 0)
        )
        self._unread: Tensor | Deferred | None = None
        self._steps_unread = 0
        self._waits: bool | None = None

    def reader(self) -> Reader:
        """The run's side of the report of the step that has just ended."""
        return _DeferredReader(self, self.counters.latest) if self.counters.defers() else self

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return self._backend.to_numpy(tensor)

    def deliver(self, tensor: Tensor, alarms: Tensor | Deferred | None) -> Tensor:
        if self._backend.tracing():
            return tensor
        return self._backend.watch(tensor, lambda: self._announce(self._counts(alarms)))

    def _counts(self, alarms: Tensor | Deferred | None) -> Array | Sequence[int] | None:
        if isinstance(alarms, Deferred):
            if alarms.counts is None:
                self.counters.settle()
            return alarms.counts
        return None if alarms is None else self._backend.to_numpy(alarms)

    def remember(self, alarms: Tensor) -> None:
        self._unread = self.counters.latest if self.counters.defers() else alarms

    def poll(self) -> None:
        """Raise what the step before recorded, if that costs no wait, in case nobody reads the reports."""
        alarms, self._unread = self._unread, None
        if alarms is not None and self._is_due(1):
            self._announce(self._counts(alarms))

    def poll_cells(self) -> None:
        """`poll` for steps in a user's own graph, which hand the host nothing."""
        if self._is_due(_GRAPH_RUNS_UNREAD):
            self.check()

    def _is_due(self, every: int) -> bool:
        """Count a step. Reading is due after `every` of them, unless it would wait for the device."""
        if self._waits is None:
            self._waits = self._backend.peek(self._backend.ops.constant(True, "bool")) is None
        self._steps_unread += 1
        return self._steps_unread >= (_STEPS_UNREAD if self._waits else every)

    def check(self) -> None:
        self.counters.settle()
        self._announce(np.array([cell.numpy() for cell in self.counters.cells.values()]))

    def forget(self) -> None:
        """Start afresh after a checkpoint is loaded, whose warnings were given when it was saved."""
        self._unread = None
        self.counters.forget()
        self._warned |= {name: int(self.counters.cells[name].numpy()) for name in _SAVED_WARNINGS}

    def _announce(self, values: Array | Sequence[int] | None) -> None:
        if values is None:
            return
        self._steps_unread = 0
        state = dict(zip(NAMES, map(int, values), strict=True))
        if state["out_of_range"]:
            weight = self.counters.watched[state["out_of_range"] - 1]
            raise TrainingAborted(
                f"The weight {weight.name!r} has left {self._format.name}'s range "
                f"({self._format.largest:g}), so its working copy is infinite. Use bfloat16, name its layer in "
                "deny_layers, or lower the learning rate."
            )
        if state["gave_up"]:
            raise TrainingAborted(
                "The loss scaler gave up: gradients still overflow at its least scale (abort_scale), or have "
                "overflowed too often (abort_strikes). Lower the learning rate, clip the gradients or use "
                "bfloat16."
            )
        if state["times_stuck"] and self._policy.on_stuck == "raise":
            raise TrainingAborted(self._stuck(state))
        if state["had_bad_loss"] > self._warned["had_bad_loss"]:
            self._warned["had_bad_loss"] = state["had_bad_loss"]
            warnings.warn(
                "A step was skipped because its loss was not finite. amp.diagnose(loss_fn, *batch) names the "
                "cause, the layer and a cure. Later skips give no such warning.",
                AmpWarning,
                stacklevel=5,
            )
        if state["times_stuck"] > self._warned["times_stuck"]:
            self._warned["times_stuck"] = state["times_stuck"]
            warnings.warn(self._stuck(state), AmpWarning, stacklevel=5)
        if state["low_scale"] > self._warned["low_scale"]:
            self._warned["low_scale"] = state["low_scale"]
            warnings.warn(
                "An update was applied at a loss scale below 1, so small gradients are rounding to 0. "
                "amp.inspect_gradients shows which layers overflow; bfloat16 has the range for them.",
                AmpWarning,
                stacklevel=5,
            )

    def _stuck(self, state: dict[str, int]) -> str:
        message = f"Training is stuck: {self._policy.stuck_after} or more steps in a row were skipped."
        if 2 * state["bad_losses_in_a_row"] <= state["skips_in_a_row"]:
            return f"{message} report.overflowed names the gradients that are not finite."
        message += " The loss is not finite before scaling, which no scale cures"
        limit = self._format.overflow_threshold
        # Reading a sharded weight would need the other replicas, which may not be reading their reports.
        for weight in (w for w in self._backend.weights if self._backend.replicas is None):
            if not np.all(np.abs(weight.stored.numpy()) < np.float64(limit)):
                return f"{message}: the weight {weight.name!r} does not fit {self._policy.dtype}."
        return f"{message}: check the data and the forward pass, as amp.diagnose does."


class _DeferredReader:
    """Reads a report whose alarms follow from a deferred outcome, and not from a tensor of its own."""

    def __init__(self, alarms: Alarms, outcome: Deferred | None) -> None:
        self._alarms, self._outcome = alarms, outcome
        self.names, self.is_first = alarms.names, alarms.is_first

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return self._alarms.to_numpy(tensor)

    def deliver(self, tensor: Tensor, alarms: Tensor) -> Tensor:
        return self._alarms.deliver(tensor, self._outcome)
