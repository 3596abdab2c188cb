"""The counters behind the alarms, which follow each window's outcome.

No later step needs them. So where the host sees every step, the device only keeps each outcome, and the host
advances the counters when someone asks. That spares an update a dozen operations.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ampbridge.backend import Cell, Tensor, Weight, shared_lock
from ampbridge.spec.formats import FORMATS
from ampbridge.training.state import RunState

NAMES = (
    "gave_up",
    "times_stuck",
    "low_scale",
    "out_of_range",
    "skips_in_a_row",
    "bad_losses_in_a_row",
    "had_bad_loss",
)
_TURNS, _LEAST_TURN = 8, 2**22
"""A deferred step checks the range of an eighth of the weights, or of this many elements if that is more."""
_SETTLING = shared_lock()
"""A report may be read in another thread than the one that trains."""


class Outcome(NamedTuple):
    """How a window ended, as bool scalars."""

    applied: Tensor
    skipped: Tensor
    bad_loss: Tensor
    gave_up: Tensor
    low_scale: Tensor


@dataclass(eq=False)
class Deferred:
    """An outcome that the counters have yet to follow."""

    flags: Tensor
    """The fields of `Outcome`, and then whether each of the `checked` weights is out of range."""
    checked: range
    streak: Cell | None
    counts: Sequence[int] | None = None
    """The counters after it, once the host has worked them out."""


class _HostOps:
    """The operations of `_advanced`, on Python's numbers."""

    def constant(self, value: int, dtype: str) -> int:
        return value

    def where(self, condition: bool, yes: int, no: int) -> int:
        return yes if condition else no

    def both(self, a: bool, b: bool) -> bool:
        return a and b

    def tally(self, count: int, flag: bool) -> int:
        return count + flag


def _advanced(ops: Any, old: Mapping[str, Tensor], outcome: Outcome, stuck_after: int) -> dict[str, Tensor]:
    zero, one, limit = ops.constant(0, "int32"), ops.constant(1, "int32"), ops.constant(stuck_after, "int32")
    skips = ops.where(outcome.applied, zero, ops.tally(old["skips_in_a_row"], outcome.skipped))
    bad_losses = ops.tally(old["bad_losses_in_a_row"], outcome.bad_loss)
    newly_stuck = ops.both(skips >= limit, old["skips_in_a_row"] < limit)
    return {
        "gave_up": ops.where(outcome.gave_up, one, old["gave_up"]),
        "times_stuck": ops.tally(old["times_stuck"], newly_stuck),
        "low_scale": ops.where(ops.both(outcome.applied, outcome.low_scale), one, old["low_scale"]),
        "had_bad_loss": ops.where(outcome.bad_loss, one, old["had_bad_loss"]),
        "skips_in_a_row": skips,
        "bad_losses_in_a_row": ops.where(outcome.applied, zero, bad_losses),
    }


def _turns(weights: Sequence[Weight]) -> list[range]:
    ends = list(itertools.accumulate(math.prod(w.stored.full_shape) for w in weights))
    size = max(_LEAST_TURN, ends[-1] // _TURNS + 1) if ends else 1
    runs = [list(run) for _, run in itertools.groupby(range(len(ends)), lambda i: (ends[i] - 1) // size)]
    return [range(run[0], run[-1] + 1) for run in runs] or [range(0)]


class AlarmCounters:
    def __init__(self, state: RunState, earlier: "AlarmCounters | None") -> None:
        if earlier is not None:
            earlier.settle()
        self._backend, self._stuck_after = state.backend, state.policy.stuck_after
        self._format = FORMATS[state.policy.dtype]
        self.cells: dict[str, Cell] = {}
        for name in NAMES[:-1]:
            # A position among the weights means nothing in another model, and each step sets it anew.
            transfer = "reset" if name == "out_of_range" else "as_is"
            self.cells[name] = state.add(
                f"counter/{name}", (), "int32", label=f"alarm/{name}", transfer=transfer
            )
        # In a format with float32's range, the check of the gradients is enough.
        self.watched = [w for w in state.trainable if w.half and self._format.has_narrow_range]
        self._turns, self._turn = _turns(self.watched), 0
        self._may_defer: bool = earlier is None or earlier._may_defer
        self._deferred: list[Deferred] = []
        self._known: dict[Cell, int] = {}
        """What the cells hold, while only the host writes to them."""
        self.latest: Deferred | None = None

    def add_unsaved(self, state: RunState) -> None:
        """Make the last cell. No checkpoint holds it, so each run warns once of a loss that is not finite."""
        self.cells[NAMES[-1]] = state.add(
            f"counter/{NAMES[-1]}", (), "int32", label="alarm/loss", saved="never"
        )

    # In the step

    def defers(self) -> bool:
        return self._may_defer and self._backend.defers_alarms()

    def advance(self, outcome: Outcome, streak: Cell | None) -> None:
        """`streak` counts the skips of an optimizer that updates alone, which another's updates must not hide."""
        ops = self._backend.ops
        if self.defers():
            checked, self._turn = self._turns[self._turn], (self._turn + 1) % len(self._turns)
            beyond = [self._beyond(self.watched[checked.start : checked.stop])] if checked else []
            self.latest = Deferred(ops.pack([*outcome, *beyond]), checked, streak)
            self._deferred.append(self.latest)
            return
        if not self._backend.tracing():  # If this step is being captured, its replays will advance the cells.
            self._may_defer, self._known = False, {}
        old = {name: cell.read() for name, cell in self.cells.items()}
        if streak is not None:
            old["skips_in_a_row"] = streak.read()
        new = _advanced(ops, old, outcome, self._stuck_after)
        if self.watched:
            positions = ops.constant([float(i + 1) for i in range(len(self.watched))], "float32")
            flagged = ops.where(self._beyond(self.watched), positions, ops.constant(0, "float32"))
            new["out_of_range"] = ops.cast(ops.max(flagged), "int32")
        self._backend.write_all([self.cells[name] for name in new], list(new.values()))
        if streak is not None:
            streak.write(new["skips_in_a_row"])

    def _beyond(self, weights: Sequence[Weight]) -> Tensor:
        """For each weight, whether its working copy is infinite."""
        ops, replicas = self._backend.ops, self._backend.replicas
        beyond = self._backend.reaches([w.stored for w in weights], self._format.overflow_threshold)
        if replicas is None:
            return beyond
        return replicas.across_shards(ops.cast(beyond, "float32")) > ops.constant(0, "float32")

    def vector(self) -> Tensor:
        """What a report carries: the counters, or the last outcome if they are deferred."""
        ops = self._backend.ops
        if self.defers():
            return ops.constant(False, "bool") if self.latest is None else self.latest.flags
        return ops.cast(ops.pack([cell.read() for cell in self.cells.values()]), "float32")

    # On the host

    def settle(self) -> None:
        """Bring the cells up to date. If an outcome is deferred, this waits for the device once."""
        with _SETTLING:
            if not (entries := self._deferred[:]):
                return
            packed = self._backend.to_numpy(self._backend.ops.pack([entry.flags for entry in entries]))
            assert packed is not None
            for cell in (*self.cells.values(), *(entry.streak for entry in entries if entry.streak)):
                if cell not in self._known:
                    self._known[cell] = int(cell.numpy())
            values, flags = dict(self._known), iter(packed.tolist())
            for entry in entries:
                outcome = Outcome(*itertools.islice(flags, len(Outcome._fields)))
                self._follow(values, entry, outcome, [place + 1 for place in entry.checked if next(flags)])
            for cell, value in values.items():
                if value != self._known[cell]:
                    cell.load(np.asarray(value, np.int32))
            self._known, self._deferred[: len(entries)] = values, []

    def _follow(self, values: dict[Cell, int], entry: Deferred, outcome: Outcome, beyond: list[int]) -> None:
        old = {name: values[cell] for name, cell in self.cells.items()}
        if entry.streak is not None:
            old["skips_in_a_row"] = values[entry.streak]
        new = _advanced(_HostOps(), old, outcome, self._stuck_after)
        unchecked = 0 if old["out_of_range"] - 1 in entry.checked else old["out_of_range"]
        new["out_of_range"] = max(beyond, default=unchecked)
        values.update({self.cells[name]: value for name, value in new.items()})
        if entry.streak is not None:
            values[entry.streak] = new["skips_in_a_row"]
        entry.counts = [new[name] for name in NAMES]

    def keep_on_device(self) -> None:
        """Stop deferring, because a compiled step is about to advance the cells."""
        self.settle()
        self._may_defer, self.latest = False, None

    def forget(self) -> None:
        """The cells have been loaded."""
        self._deferred, self._known, self.latest = [], {}, None
