"""What a comparison finds, as plain data. The `report` package puts it into words."""

from dataclasses import dataclass, field
from typing import Literal

from ampbridge.backend import Array

Stage = Literal["start", "forward", "gradient", "scale", "update", "length"]
_STAGE_CAUSES = {
    "start": "the runs start from different weights{}",
    "forward": "the models, their losses or their batches differ{}",
    "gradient": "the backward passes differ{}",
    "scale": "the loss scalers follow different rules{}",
    "update": "the optimizers differ in their formula, their decay or the clipping{}",
    "length": "the runs do not have the same steps{}",
}


@dataclass
class Curve:
    """The scalar results of a run, with one row for each step.

    Args:
        name: What to call the run, such as the path of its file.
        steps: The step numbers, in increasing order.
        losses: The loss of each step.
        scales: The loss scale after each step, or None if it was not logged.
        skipped: Whether each step skipped its update, or None if that was not logged.
    """

    name: str
    steps: Array
    losses: Array
    scales: Array | None = None
    skipped: Array | None = None

    def at(self, rows: Array) -> "Curve":
        """Return the curve at these rows only."""
        scales, skipped = (None if column is None else column[rows] for column in (self.scales, self.skipped))
        return Curve(self.name, self.steps[rows], self.losses[rows], scales, skipped)


@dataclass
class Difference:
    """A place where two runs differ.

    Args:
        step: The step, counted from 1. The initial weights are step 0.
        stage: The part of the step, or `length` if only one run has the step.
        what: The quantity whose two values are given, such as `the loss`.
        a: Its value in run A.
        b: Its value in run B.
        why: The evidence, as a clause.
        tensor: The tensor or layer at fault, by its name in A.
        tensor_in_b: The same, by its name in B.
        is_rounding: Whether the difference is small enough to be rounding error rather than a bug.
        cause: The likely cause, as a clause.
    """

    step: int
    stage: Stage
    what: str
    a: float | bool | str
    b: float | bool | str
    why: str
    tensor: str | None = None
    tensor_in_b: str | None = None
    is_rounding: bool = False
    cause: str = ""

    @property
    def likely_cause(self) -> str:
        """The `cause`, or else what the stage alone tells."""
        if self.cause or self.is_rounding:
            return self.cause or "rounding, since only the last bits differ"
        return _STAGE_CAUSES[self.stage].format(f" at {self.tensor}" if self.tensor else "")


@dataclass
class Horizon:
    """The point at which two runs had drifted so far apart that a close comparison could tell nothing more.

    Args:
        step: The last step that agreed closely.
        why: What exceeded its tolerance at the next step.
        of: What was compared up to it: the tensors of recordings, or the losses of logs.
        lone_overflow: The step at which only one run first overflowed. Later loss scales are not compared.
    """

    step: int
    why: str
    of: Literal["tensors", "losses"] = "tensors"
    lone_overflow: int | None = None


@dataclass
class TensorGap:
    """How far apart the two runs are in one tensor, relative to the larger of its two norms.

    Args:
        name: The tensor's name in A.
        name_in_b: Its name in B.
        gradient: The relative distance between its gradients, or None if they were not recorded.
        weight: The relative distance between its values.
        noise: Whether its gradient is mostly rounding noise, so that these distances mean little.
    """

    name: str
    name_in_b: str
    gradient: float | None
    weight: float | None
    noise: bool = False


@dataclass
class Comparison:
    """The result of comparing run A with run B.

    Args:
        a: The curve of A.
        b: The curve of B.
        standard: What agreement means in this comparison, such as `bit for bit`.
        difference: The first difference, if there is one.
        inconclusive: Why the runs prove nothing even if they agree, as when every step was skipped.
        notes: Sentences on how the files were read, and on settings that differ.
        allowed_gaps: The gap that was allowed between the losses at each step that was compared closely.
        tensors: The paired tensors, with the furthest apart first.
        tensors_step: The step at which `tensors` was measured.
        horizon: Where the close comparison ended because of drift, if it did.
    """

    a: Curve
    b: Curve
    standard: str
    difference: Difference | None = None
    inconclusive: str | None = None
    notes: list[str] = field(default_factory=list)
    allowed_gaps: Array | None = None
    tensors: list[TensorGap] = field(default_factory=list)
    tensors_step: int = 0
    horizon: Horizon | None = None

    @property
    def matches(self) -> bool:
        """Whether the runs agree, and their agreement means something."""
        return self.difference is None and self.inconclusive is None
