"""Aborts and warnings. To avoid a device sync on every step, they are recorded there and raised later."""

import warnings
from collections.abc import Sequence

import numpy as np

from ampbridge.backend import Array, Cell, Tensor
from ampbridge.spec.errors import AmpWarning, TrainingAborted
from ampbridge.spec.formats import FORMATS
from ampbridge.training.state import RunState

_NAMES = ("gave_up", "times_stuck", "low_scale", "out_of_range", "skips_in_a_row", "bad_losses_in_a_row")
_PROBLEMS = 4  # The first four record a problem, and the others only count.
_STEPS_UNREAD = 100
"""Where reading the alarms waits for the device, a loop that reads no report still does so this often."""
_GRAPH_RUNS_UNREAD = 5
"""The same for a user's own graph. Reading them before every run would add a quarter to a tiny model's step."""


class Alarms:
    """`advance` records problems on the device. Reading a report, `poll` and `check` raise them on the host."""

    def __init__(self, state: RunState, earlier: "Alarms | None" = None) -> None:
        backend = self._backend = state.backend
        self._policy, self._format = state.policy, FORMATS[state.policy.dtype]
        self.names: Sequence[str] = tuple(w.name for w in state.trainable)
        self.is_first = backend.replicas is None or backend.replicas.is_first
        self.cells: dict[str, Cell] = {}
        for name in _NAMES:
            # A position among the weights means nothing in another model, and each step sets it anew.
            transfer = "reset" if name == "out_of_range" else "as_is"
            self.cells[name] = state.add(
                f"counter/{name}", (), "int32", label=f"alarm/{name}", transfer=transfer
            )
        # In a format with float32's range, the check of the gradients is enough.
        self._watched = [w for w in state.trainable if w.half and self._format.has_narrow_range]
        self._warned: dict[str, int] = earlier._warned if earlier else {"times_stuck": 0, "low_scale": 0}
        self._unread: Tensor | None = None
        self._steps_unread = 0

    def advance(
        self,
        *,
        applied: Tensor,
        skipped: Tensor,
        bad_loss: Tensor,
        gave_up: Tensor,
        scale: Tensor,
        streak: Cell | None,
    ) -> None:
        """`streak` counts the skips of an optimizer that updates alone, which another's updates must not hide."""
        ops = self._backend.ops
        zero, one = ops.constant(0, "int32"), ops.constant(1, "int32")
        old = {name: cell.read() for name, cell in self.cells.items()}
        if streak is not None:
            old["skips_in_a_row"] = streak.read()
        skips = ops.where(applied, zero, old["skips_in_a_row"] + ops.cast(skipped, "int32"))
        limit = ops.constant(self._policy.stuck_after, "int32")
        newly_stuck = ops.both(skips >= limit, old["skips_in_a_row"] < limit)
        bad_losses = old["bad_losses_in_a_row"]
        new = {
            "gave_up": ops.where(gave_up, one, old["gave_up"]),
            "times_stuck": old["times_stuck"] + ops.cast(newly_stuck, "int32"),
            "low_scale": ops.where(
                ops.both(applied, scale < ops.constant(1, "float32")), one, old["low_scale"]
            ),
            "skips_in_a_row": skips,
            "bad_losses_in_a_row": ops.where(applied, zero, bad_losses + ops.cast(bad_loss, "int32")),
        }
        if self._watched:
            new["out_of_range"] = self._out_of_range()
        for name, value in new.items():
            self.cells[name].write(value)
        if streak is not None:
            streak.write(skips)

    def _out_of_range(self) -> Tensor:
        """The position, from 1, of a weight whose working copy is infinite; 0 if there is none."""
        ops = self._backend.ops
        peaks = self._backend.peaks([w.stored.read() for w in self._watched])
        beyond = ops.cast(peaks >= ops.constant(self._format.overflow_threshold, "float32"), "float32")
        if self._backend.replicas is not None:
            beyond = ops.at_most(self._backend.replicas.across_shards(beyond), ops.constant(1, "float32"))
        positions = ops.constant([float(i + 1) for i in range(len(self._watched))], "float32")
        return ops.cast(ops.max(beyond * positions), "int32")

    def vector(self) -> Tensor:
        ops = self._backend.ops
        return ops.cast(ops.pack([cell.read() for cell in self.cells.values()]), "float32")

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return self._backend.to_numpy(tensor)

    def deliver(self, tensor: Tensor, alarms: Tensor) -> Tensor:
        if self._backend.tracing():
            return tensor
        return self._backend.watch(tensor, lambda: self._announce(self._backend.to_numpy(alarms)))

    def remember(self, alarms: Tensor) -> None:
        self._unread = alarms

    def poll(self) -> None:
        """Raise what the step before recorded, if that costs no wait, in case nobody reads the reports."""
        ops, alarms, self._unread = self._backend.ops, self._unread, None
        if alarms is not None:
            problems = ops.unpack(alarms, [(_PROBLEMS,), (len(_NAMES) - _PROBLEMS,)])[0]
            found = self._backend.peek(ops.max(problems) > ops.constant(0, "float32"))
            self._steps_unread = 0 if found is not None else self._steps_unread + 1
            if found or self._steps_unread >= _STEPS_UNREAD:
                self._announce(self._backend.to_numpy(alarms))

    def poll_cells(self) -> None:
        """`poll` for steps in a user's own graph, which hand the host nothing."""
        self._steps_unread += 1
        if self._steps_unread >= _GRAPH_RUNS_UNREAD:
            self.check()

    def check(self) -> None:
        self._announce(np.array([cell.numpy() for cell in self.cells.values()]))

    def forget(self) -> None:
        """Start afresh after a checkpoint is loaded, whose warnings were given when it was saved."""
        self._unread = None
        self._warned = {name: int(self.cells[name].numpy()) for name in self._warned}

    def _announce(self, values: Array | None) -> None:
        if values is None:
            return
        self._steps_unread = 0
        state = dict(zip(_NAMES, map(int, values), strict=True))
        if state["out_of_range"]:
            raise TrainingAborted(
                f"The weight {self._watched[state['out_of_range'] - 1].name!r} has left {self._format.name}'s range "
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
        return f"{message}: check the data and the forward pass."
