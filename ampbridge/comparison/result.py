"""What a comparison finds, as plain data and in words."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampbridge.backend import Array

VERSION = 1


@dataclass
class Curve:
    """A run's numbers, step by step. A log may lack the scales and the skips."""

    name: str
    steps: Array
    losses: Array
    scales: Array | None = None
    skipped: Array | None = None

    def at(self, rows: Array | slice) -> "Curve":
        scales, skipped = (None if column is None else column[rows] for column in (self.scales, self.skipped))
        return Curve(self.name, self.steps[rows], self.losses[rows], scales, skipped)


@dataclass
class Difference:
    step: int
    """The start is step 0."""
    stage: str
    """start, forward, gradient, scale or update; `length` where one run goes on after the other."""
    what: str
    """The quantity whose two values are given, such as `the loss`."""
    a: float | bool | str
    b: float | bool | str
    is_rounding: bool
    why: str
    tensor: str | None = None
    tensor_in_b: str | None = None

    @property
    def place(self) -> str:
        place = f"step {self.step}, stage {self.stage}"
        if self.tensor is None:
            return place
        other = "" if self.tensor_in_b in (None, self.tensor) else f" ({self.tensor_in_b} in B)"
        return f"{place}, tensor {self.tensor}{other}"


@dataclass
class Horizon:
    """Where two runs had drifted so far that a close comparison could tell nothing more."""

    step: int
    """The last that agreed closely."""
    why: str
    of: str = "tensors"
    """What was compared up to it: `tensors`, or the `losses` of logs."""
    lone_overflow: int | None = None
    """The step at which one run first overflowed alone. From there on the scales are not compared."""

    def lines(self) -> list[str]:
        later = "After it the loss curves had only to stay near each other"
        if self.of == "losses":
            later += "; scales and skips were not compared"
        elif self.lone_overflow is None:
            later += ", and the rates, skips and scales to agree"
        else:
            later += (
                f", and the rates to agree; once one run overflowed alone, at step {self.lone_overflow}, "
                "skips were only counted and scales not compared"
            )
        subject = "Tensors" if self.of == "tensors" else "Single losses"
        return [
            f"{subject} were compared up to step {self.step}. At the next, {self.why}.",
            f"{later}.",
            "Rounding grows like this in training, but so can a small mistake; arithmetic='exact' tells them apart.",
        ]


@dataclass
class TensorGap:
    """Distances, as shares of the larger of the two norms. None where nothing was recorded."""

    name: str
    name_in_b: str
    gradient: float | None
    weight: float | None
    noise: bool = False
    """Its gradient is mostly rounding, so its distances mean little."""


@dataclass
class Comparison:
    a: Curve
    b: Curve
    standard: str
    """What agreeing means here, such as `bit for bit`."""
    difference: Difference | None = None
    void: str | None = None
    """Why runs that do not differ still prove nothing."""
    notes: list[str] = field(default_factory=list)
    bounds: Array | None = None
    """The gap allowed between the losses, at each step that both runs have."""
    tensors: list[TensorGap] = field(default_factory=list)
    """The furthest apart first."""
    tensors_step: int = 0
    horizon: Horizon | None = None

    @property
    def matches(self) -> bool:
        return self.difference is None and self.void is None

    def verdict(self) -> list[str]:
        """A headline, and the lines that explain it."""
        return self._finding() + (self.horizon.lines() if self.horizon else [])

    def _finding(self) -> list[str]:
        found = self.difference
        if found is not None:
            return [
                f"First difference: {found.place}",
                f"{found.what[:1].upper()}{found.what[1:]} is {shown(found.a)} in A and {shown(found.b)} in B.",
                f"It looks like {'rounding' if found.is_rounding else 'a defect'}: {found.why}.",
            ]
        if self.void is not None:
            return [f"No match: {self.void}."]
        if self.horizon is not None:
            return [f"Match: {self.standard} up to step {self.horizon.step}, and loosely after it."]
        shared = np.count_nonzero(np.isin(self.a.steps, self.b.steps))
        return [f"Match: {shared} steps agree {self.standard}."]

    def as_json(self) -> dict[str, Any]:
        found = self.difference
        return {
            "version": VERSION,
            "match": self.matches,
            "summary": self.verdict(),
            "standard": self.standard,
            "runs": [{"name": curve.name, "steps": len(curve.steps)} for curve in (self.a, self.b)],
            "first_difference": found
            and {
                "step": found.step,
                "stage": found.stage,
                "tensor": found.tensor,
                "tensor_in_b": found.tensor_in_b,
                "what": found.what,
                "a": _plain(found.a),
                "b": _plain(found.b),
                "looks_like": "rounding" if found.is_rounding else "defect",
                "why": found.why,
            },
            "horizon": self.horizon and vars(self.horizon),
            "notes": self.notes,
            "tensors_step": self.tensors_step,
            "tensors": [{key: _plain(value) for key, value in vars(gap).items()} for gap in self.tensors],
        }


def shown(value: float | bool | str) -> str:
    """Nine digits tell any two float32 values apart."""
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def _plain(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
