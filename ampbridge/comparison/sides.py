"""Two recordings side by side: their paired tensors at the step being judged, and a gap in them in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.curves import gaps, same
from ampbridge.comparison.fingerprints import common_factor, distances, sample_places
from ampbridge.comparison.recording import Entry, Recording
from ampbridge.comparison.result import Difference, TensorGap


@dataclass
class Side:
    """One run, with its pieces in the order of the pairs."""

    recording: Recording
    order: list[int]

    def __post_init__(self) -> None:
        self.pieces = [self.recording.pieces[index] for index in self.order]
        self.names = [piece.name for piece in self.pieces]
        self.sizes = np.array([max(1, math.prod(piece.shape)) for piece in self.pieces])
        self.statistics = np.array([piece.role in ("mean", "variance") for piece in self.pieces], bool)
        self.start = self.recording.start[self.order]
        self.step = 0
        self.entry: Entry
        self.gradients: str | None = None
        """Those of the last update."""
        self.weights: str | None = None
        self.earlier_weights: str | None = None

    def advance(self, entry: Entry) -> None:
        self.step += 1
        self.entry, self.earlier_weights = entry, self.weights
        self.weights = entry.weights or self.weights
        self.gradients = entry.gradients if entry.applied else self.gradients

    def unpack(self, text: str | None) -> Array:
        """Weights that were never updated are those of the start."""
        return self.start if text is None else self.recording.fingerprints(text)[self.order]

    def whole(self, what: str, name: str, call: int = 0) -> Array | None:
        place = self.entry.tensors.get((what, name, call))
        return None if place is None else self.recording.tensor(place)


def larger(a: Array, b: Array) -> Array:
    """Of two fingerprints' norms, pair by pair; 0 where it is not finite."""
    return np.asarray(np.nan_to_num(np.fmax(a["norm"], b["norm"]), posinf=0))


def furthest(a: Array, b: Array) -> tuple[list[int], float, float]:
    """The element where two arrays are furthest apart, and its values."""
    place = np.unravel_index(np.argmax(gaps(a.astype(float), b)), a.shape)
    return [int(i) for i in place], float(a[place]), float(b[place])


def ranking(a: Side, b: Side, noisy: Array) -> list[TensorGap]:
    """The tensors as they are now, the furthest apart first, and those of noise last."""

    def shares(ours: str | None, theirs: str | None) -> list[float]:
        x, y = a.unpack(ours), b.unpack(theirs)
        apart = distances(x, y)
        return [float(s) for s in np.where(np.isinf(apart), np.inf, apart / np.fmax(larger(x, y), 1e-300))]

    gradients: Sequence[float | None] = [None] * len(a.names)
    if a.step and a.entry.skipped != b.entry.skipped and a.entry.gradients and b.entry.gradients:
        gradients = shares(a.entry.gradients, b.entry.gradients)
    elif a.gradients and b.gradients:
        gradients = shares(a.gradients, b.gradients)
    gradients = [None if statistic else gap for statistic, gap in zip(a.statistics, gradients, strict=True)]
    rows = zip(a.names, b.names, gradients, shares(a.weights, b.weights), noisy.tolist(), strict=True)
    return sorted(
        (TensorGap(*row) for row in rows),
        key=lambda gap: (gap.noise, -max(gap.gradient or 0, gap.weight or 0)),
    )


def tensor_difference(
    sides: tuple[Side, Side], stage: str, a: Array, b: Array, allowed: Array, rounding: Array
) -> Difference | None:
    """The first tensor beyond `allowed`, or the last for gradients, which flow from the end.

    One that is also beyond `rounding` looks like a defect, and goes before the others.
    """
    ours, theirs = sides
    apart = distances(a, b)
    beyond = (apart > allowed) | np.isinf(apart)
    defects = beyond & ((apart > rounding) | np.isinf(apart))
    faulty = np.flatnonzero(defects if defects.any() else beyond)
    if not faulty.size:
        return None
    index = int(faulty[-1 if stage == "gradient" else 0])
    share = apart[index] / larger(a, b)[index]
    if not defects.any():
        why = f"the tensors are about {share:.2g} of their size apart, which is in float32's last bits"
    elif np.isinf(apart[index]):
        why = "it is not finite in one run"
    elif stage == "start" and theirs.recording.transposed.get(theirs.names[index]) == a["digest"][index]:
        why = "B's tensor is A's transposed"
    elif a["bag"][index] == b["bag"][index]:
        why = "the tensors hold the same values in other places"
    elif stage == "gradient" and (factor := common_factor(a["sketch"], b["sketch"])) is not None:
        why = f"all of B's gradients are {factor:.3g} times A's, as after a wrong clipping or loss scale"
    else:
        limit = max(allowed[index], rounding[index]) / larger(a, b)[index]
        why = f"the tensors are about {share:.2g} of their size apart, and precision explains {limit:.2g}"
    if len(faulty) > 1:
        why += f" ({len(faulty)} of {len(apart)} tensors differ)"
    what = "gradient" if stage == "gradient" else "weight"
    values = _clearest_values(ours, theirs, what, index, a[index], b[index])
    return Difference(
        ours.step, stage, *values, not defects.any(), why, ours.names[index], theirs.names[index]
    )


def sampled_element(side: Side, index: int, sample: int) -> list[int]:
    """Where one of the elements that a fingerprint keeps lies in its tensor."""
    place = np.unravel_index(sample_places(side.sizes[index])[sample], side.pieces[index].shape)
    return [int(i) for i in place]


def _clearest_values(
    ours: Side, theirs: Side, what: str, index: int, a: Array, b: Array
) -> tuple[str, float, float]:
    if ours.step:
        x, y = ours.whole(what, ours.names[index]), theirs.whole(what, theirs.names[index])
        if x is not None and y is not None and x.shape == y.shape:
            element, one, other = furthest(x, y)
            return f"element {element} of the {what}", one, other
    (sample,), one, other = furthest(a["samples"], b["samples"])
    if not same(one, other):
        return f"element {sampled_element(ours, index, sample)} of the {what}", one, other
    if f"{a['norm']:.9g}" != f"{b['norm']:.9g}":
        return f"the norm of the {what}", float(a["norm"]), float(b["norm"])
    _, one, other = furthest(a["sketch"], b["sketch"])
    return f"a weighted sum of the {what}", one, other
