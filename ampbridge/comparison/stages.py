"""Judging one step of two recordings, in the order that it is computed:

start -> forward (layer outputs, loss) -> gradient (tensors, norm) -> scale (skip, scale) -> update

Each stage is reached only if all before it agreed. Under `exact` its inputs were therefore the same bits,
and any gap was made here. Under `native` the runs drift, and each stage has a bound that follows the drift.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison import curves
from ampbridge.comparison.curves import LAST_BITS, UNIT_ROUNDOFF, same
from ampbridge.comparison.fingerprints import common_factor, distances, sample_places
from ampbridge.comparison.recording import Entry, Recording
from ampbridge.comparison.result import Difference, TensorGap

_WIDE_NOISE = 1e-12
"""A gradient that is 0 in theory, such as a key's bias has, is float64 noise below this share of the norm."""
_FLOAT16_MAX = 65504.0


@dataclass
class Side:
    """One run, with its pieces in the order of the pairs."""

    recording: Recording
    order: list[int]

    def __post_init__(self) -> None:
        self.pieces = [self.recording.pieces[index] for index in self.order]
        self.names = [piece.name for piece in self.pieces]
        self.start = self.recording.start[self.order]
        self.entry: Entry
        self.gradients: str | None = None
        self.weights: str | None = None
        self.earlier_weights: str | None = None

    def advance(self, entry: Entry) -> None:
        self.entry, self.earlier_weights = entry, self.weights
        self.weights = entry.weights or self.weights
        self.gradients = entry.gradients if entry.applied else self.gradients

    def unpack(self, text: str | None) -> Array:
        """Weights that were never updated are those of the start."""
        return self.start if text is None else self.recording.fingerprints(text)[self.order]

    def whole(self, what: str, name: str, call: int = 0) -> Array | None:
        place = self.entry.tensors.get((what, name, call))
        return None if place is None else self.recording.tensor(place)


class Judge:
    def __init__(self, a: Side, b: Side, dtype: str, *, exact: bool, tolerance: float | None) -> None:
        self.a, self.b, self.dtype, self.exact, self.tolerance = a, b, dtype, exact, tolerance
        self.step = self.updates = 0
        self.allowed_loss_gap = 0.0
        self.noisy = np.zeros(len(a.pieces), bool)
        """Tensors whose gradient is mostly rounding, which an optimizer like Adam turns into whole steps."""
        self._nearness = 0.0
        """The largest share of its bound that a tensor's gap has used in this step."""
        self._largest = np.zeros(len(a.pieces))
        self._sizes = np.array([max(1, math.prod(piece.shape)) for piece in a.pieces])
        self._statistics = np.array([piece.role in ("mean", "variance") for piece in a.pieces], bool)

    def start(self) -> Difference | None:
        a, b = self.a.start, self.b.start
        rounding = LAST_BITS * _larger(a, b)
        found = self._tensors("start", "weight", a, b, 0 * rounding if self.exact else rounding, rounding)
        if found is not None and not found.is_rounding:
            found.why += "; ampbridge.copy_weights gives two models the same start"
        return found

    def next_step(self, ours: Entry, theirs: Entry) -> Difference | None:
        self.step += 1
        self.a.advance(ours)
        self.b.advance(theirs)
        was_near, self._nearness = self._nearness > 0.7, 0.0
        found = self._forward()
        if found is None or found.is_rounding:
            # A small defect can move the loss by its last bits alone, and still show in the gradients.
            later = self._gradient()
            if found is None:
                found = later
            elif later is not None and not later.is_rounding:
                found.is_rounding = False
                found.why = f"the gap is small, but in this step's gradients {later.why}"
        found = found or self._scale() or self._update()
        if (
            found is not None
            and was_near
            and self.updates >= 20
            and self._nearness < 1.5
            and self._all_else_agrees()
        ):
            found.is_rounding = True
            found.why = (
                f"the gap crept up to its bound over {self.updates} updates, as when training amplifies rounding; "
                "a small mistake can do the same, and arithmetic='exact' tells them apart"
            )
        self.updates += ours.applied
        return found

    def _rates_differ(self) -> bool:
        return abs(self.a.entry.lr - self.b.entry.lr) > 1e-4 * self.a.entry.lr

    def _all_else_agrees(self) -> bool:
        """Whether a tensor beyond its bound is all that is wrong with this step."""
        return self._nearness > 1 and not self._rates_differ() and self.a.entry.scale == self.b.entry.scale

    def ranking(self) -> list[TensorGap]:
        """At the step last judged."""
        a, b = self.a, self.b

        def shares(x: Array, y: Array) -> list[float]:
            apart = distances(x, y)
            return [
                float(s) for s in np.where(np.isinf(apart), np.inf, apart / np.fmax(_larger(x, y), 1e-300))
            ]

        gradients: Sequence[float | None] = [None] * len(a.names)
        if self.step and a.entry.skipped != b.entry.skipped and a.entry.gradients and b.entry.gradients:
            gradients = shares(a.unpack(a.entry.gradients), b.unpack(b.entry.gradients))
        elif a.gradients and b.gradients:
            gradients = shares(a.unpack(a.gradients), b.unpack(b.gradients))
        weights = shares(a.unpack(a.weights), b.unpack(b.weights))
        gaps = [TensorGap(*row) for row in zip(a.names, b.names, gradients, weights, strict=True)]
        return sorted(gaps, key=lambda gap: -max(gap.gradient or 0, gap.weight or 0))

    def _share(self) -> float:
        """Under `native`: the relative gap allowed in a tensor. One ReLU that flips moves a small one far."""
        bound = curves.state_bound(self.dtype)
        if self.dtype == "float32" and not self.updates:
            return bound
        return float(max(bound, 0.2) * (self.updates + 1) ** 0.25)

    # Forward

    def _forward(self) -> Difference | None:
        a, b = self.a.entry.loss, self.b.entry.loss
        if self.tolerance is not None:
            self.allowed_loss_gap = self.tolerance * max(abs(a), abs(b))
        elif not self.exact:
            self.allowed_loss_gap = float(curves.loss_bound(self.dtype, self.updates, a)) + self._drift()
        if same(a, b):
            return None
        found = None
        if not (math.isfinite(a - b) and abs(a - b) <= self.allowed_loss_gap):
            found = curves.loss_difference(self.step, a, b, self.allowed_loss_gap)
        if self.tolerance is None or found is not None:
            found = self._outputs(found)
        if found is not None:
            self._blame_a_setting(found)
        return found

    def _drift(self) -> float:
        """To first order, how much of a gap in the loss the weights' drift explains. That has its own bound."""
        a, b = self.a, self.b
        if a.earlier_weights == b.earlier_weights:
            return 0.0
        apart = distances(a.unpack(a.earlier_weights), b.unpack(b.earlier_weights))
        if a.gradients is None:
            effect = a.entry.norm * float(np.linalg.norm(apart))
        else:
            effect = float(a.unpack(a.gradients)["norm"] @ apart)
        return effect if math.isfinite(effect) else 0.0

    def _outputs(self, in_loss: Difference | None) -> Difference | None:
        """The first layer whose output differs, or else the loss's difference."""
        partners = {x.layer: y.layer for x, y in zip(self.a.pieces, self.b.pieces, strict=True)}
        outputs = [key for key in self.a.entry.tensors if key[0] == "output" and key[1] in partners]
        share = self._share() if self.updates else 16 * max(UNIT_ROUNDOFF[self.dtype], 2.0**-17)
        agreed = None
        for _, layer, call in outputs:
            x, y = self.a.whole("output", layer, call), self.b.whole("output", partners[layer], call)
            if x is None or y is None or x.shape != y.shape:
                continue
            gap = float(np.linalg.norm(curves.gaps(x.astype(float), y)))
            size = float(np.linalg.norm(np.nan_to_num(x.astype(float), posinf=0, neginf=0)))
            if gap <= (0 if self.exact else share * size):
                agreed = layer
                continue
            rounding = gap <= LAST_BITS * size and (in_loss is None or in_loss.is_rounding)
            why = f"the outputs are {gap / max(size, 1e-300):.2g} of their size apart"
            if agreed is None:
                why += "; no recorded layer comes before this one, so check that both runs get the same batch"
            else:
                why += (
                    f"; the output of {agreed} still agrees, so the cause is in this layer or just before it"
                )
            element, ours, theirs = _furthest(x, y)
            what = f"element {element} of the output"
            return Difference(self.step, "forward", what, ours, theirs, rounding, why, layer, partners[layer])
        if in_loss is not None and agreed is not None:
            in_loss.why += f"; the layers' outputs agree up to {agreed}, so look at the loss and its targets"
        elif in_loss is not None and not in_loss.is_rounding:
            in_loss.why += f"; to find the layer, record both runs with outputs=[{self.step}]"
        return in_loss

    def _blame_a_setting(self, found: Difference) -> None:
        for x, y in zip(self.a.pieces, self.b.pieces, strict=True):
            text = setting_difference(dict(x.settings), dict(y.settings))
            if text and found.tensor in (None, x.layer):
                found.why += f"; {x.layer} has {text}"
                return

    # Gradient

    def _gradient(self) -> Difference | None:
        ours, theirs = self.a.entry, self.b.entry
        if ours.skipped != theirs.skipped and (ours.skipped or ours.applied) == (
            theirs.skipped or theirs.applied
        ):
            return self._lone_skip()
        if not (ours.applied and theirs.applied):
            return None  # Where both overflowed, frameworks spread infinities and NaNs differently.
        found = None
        if ours.gradients and theirs.gradients and not self._alike(ours.gradients, theirs.gradients):
            a, b = self.a.unpack(ours.gradients), self.b.unpack(theirs.gradients)
            sizes = _larger(a, b)
            self._largest = np.maximum(self._largest, sizes)
            if self.exact:
                noise = (distances(a, b) > 0) & (np.maximum(a["norm"], b["norm"]) < _WIDE_NOISE * ours.norm)
                allowed = np.where(noise, np.inf, 0)
            else:
                noise = distances(a, b) > 0.3 * self._largest
                allowed = self._share() * np.maximum(self._largest, 0.05 * np.linalg.norm(self._largest))
            self.noisy |= noise
            found = self._tensors("gradient", "gradient", a, b, allowed, LAST_BITS * sizes)
        if found is None and not same(ours.norm, theirs.norm):
            gap, size = abs(ours.norm - theirs.norm), max(ours.norm, theirs.norm)
            if self.exact or not gap <= self._share() * max(size, float(np.linalg.norm(self._largest))):
                why = f"the norms are {gap / size:.2g} of their size apart"
                rounding = gap <= LAST_BITS * size
                return Difference(self.step, "gradient", "the norm", ours.norm, theirs.norm, rounding, why)
        return found

    def _alike(self, ours: str | None, theirs: str | None) -> bool:
        """Without unpacking, which keeps long equal runs fast."""
        return ours == theirs and self.a.order == self.b.order

    def _lone_skip(self) -> Difference:
        a, b = self.a, self.b
        dropped, kept, letter = (a, b, "A") if a.entry.skipped else (b, a, "B")
        why = f"only {letter} dropped its update"
        found = Difference(self.step, "gradient", "skipped", a.entry.skipped, b.entry.skipped, False, why)
        causes = [i for i, piece in enumerate(dropped.pieces) if piece.source in dropped.entry.overflowed]
        if dropped.entry.gradients:  # Of a packed tensor, one piece may be the cause.
            norms = dropped.unpack(dropped.entry.gradients)["norm"]
            causes = [i for i in causes if not np.isfinite(norms[i])] or causes
        if causes:
            index = causes[-1]
            found.tensor, found.tensor_in_b = a.names[index], b.names[index]
            found.why += f", because the gradient of {dropped.names[index]} was not finite"
            found.why += f", nor were {len(causes) - 1} before it" if len(causes) > 1 else ""
        if causes and kept.entry.gradients and not self.exact and self.dtype == "float16":
            peak = float(kept.unpack(kept.entry.gradients)["peak"][causes].min()) * kept.entry.scale
            if 0.98 * _FLOAT16_MAX < peak <= _FLOAT16_MAX:
                found.is_rounding = True
                found.why += f"; in the other run it reached {peak:.0f}, at the edge of float16"
        return found

    # Scale and update

    def _scale(self) -> Difference | None:
        a, b = self.a.entry, self.b.entry
        if (a.applied or a.skipped) != (b.applied or b.skipped):
            why = "the runs end their windows at different steps; check accumulate"
            ends = a.applied or a.skipped, b.applied or b.skipped
            return Difference(self.step, "update", "the end of a window", *ends, False, why)
        if same(a.scale, b.scale) or (not self.exact and abs(a.scale - b.scale) <= LAST_BITS * a.scale):
            return None
        return curves.scale_difference(self.step, a.scale, b.scale)

    def _update(self) -> Difference | None:
        ours, theirs = self.a, self.b
        if not ours.entry.applied or self._alike(ours.weights, theirs.weights):
            return None
        a, b = ours.unpack(ours.weights), theirs.unpack(theirs.weights)
        old_a, old_b = ours.unpack(ours.earlier_weights), theirs.unpack(theirs.earlier_weights)
        sizes, moves = _larger(a, b), np.maximum(distances(a, old_a), distances(b, old_b))
        rounding = 2.0**-22 * sizes + 3e-5 * moves
        if self.exact:
            allowed = 0 * sizes
        elif self._rates_differ() or self._same_inputs(old_a, old_b):
            allowed = np.where(self._statistics, self._share() * (moves + sizes), 4 * rounding)
        else:
            # Adam moves an element by a whole step either way, however near to 0 its gradient is.
            way = np.maximum(distances(a, ours.start), distances(b, theirs.start)) + moves
            way = np.where(self._statistics, way + sizes, way)
            allowed = rounding + (max(self._share(), 0.1) + 3 / np.sqrt(self._sizes)) * way / 2
            allowed = np.where(self._statistics, 2 * allowed, allowed)
        found = self._tensors("update", "weight", a, b, np.where(self.noisy, np.inf, allowed), rounding)
        if found is None or found.is_rounding:
            return found
        index = ours.names.index(found.tensor or "")
        if self._statistics[index]:
            found.why += "; it is a running statistic, so check the momentum and the training mode"
            return found
        found.why += (
            f"; the gradients agreed, and the gap is {distances(a, b)[index] / moves[index]:.2g} of the step"
        )
        steps = [(new["sketch"] - old["sketch"])[~self._statistics] for new, old in ((a, old_a), (b, old_b))]
        if abs(ours.entry.lr - theirs.entry.lr) > LAST_BITS * ours.entry.lr:
            found.why += f"; the rate is {ours.entry.lr:.9g} in A and {theirs.entry.lr:.9g} in B"
        elif (factor := common_factor(*steps)) is not None:
            found.why += f"; B's whole step is {factor:.3g} times A's, so check the clipping"
        else:
            found.why += "; check the optimizer's formula, its decay and the clipping"
        return found

    def _same_inputs(self, old_a: Array, old_b: Array) -> bool:
        """Whether nothing has drifted yet, as in two `native` runs of one framework."""
        a, b = self.a, self.b
        if not (a.entry.gradients and b.entry.gradients) or distances(old_a, old_b).any():
            return False
        return not distances(a.unpack(a.entry.gradients), b.unpack(b.entry.gradients)).any()

    # Any stage's tensors

    def _tensors(
        self, stage: str, what: str, a: Array, b: Array, allowed: Array, rounding: Array
    ) -> Difference | None:
        """The first tensor beyond its bound, or the last for gradients, which flow from the end."""
        apart = distances(a, b)
        self._nearness = max(self._nearness, float(np.max(apart / allowed, where=allowed > 0, initial=0)))
        beyond = (apart > allowed) | np.isinf(apart)
        defects = beyond & ((apart > rounding) | np.isinf(apart))
        faulty = np.flatnonzero(defects if defects.any() else beyond)
        if not faulty.size:
            return None
        index = int(faulty[-1 if stage == "gradient" else 0])
        share = apart[index] / _larger(a, b)[index]
        if not defects.any():
            why = f"the tensors are about {share:.2g} of their size apart, which is in float32's last bits"
        elif np.isinf(apart[index]):
            why = "it is not finite in one run"
        elif stage == "start" and self.b.recording.transposed.get(self.b.names[index]) == a["digest"][index]:
            why = "B's tensor is A's transposed"
        elif a["bag"][index] == b["bag"][index]:
            why = "the tensors hold the same values in other places"
        elif what == "gradient" and (factor := common_factor(a["sketch"], b["sketch"])) is not None:
            why = f"all of B's gradients are {factor:.3g} times A's, as after a wrong clipping or loss scale"
        else:
            limit = max(allowed[index], rounding[index]) / _larger(a, b)[index]
            why = f"the tensors are about {share:.2g} of their size apart, and precision explains {limit:.2g}"
        if len(faulty) > 1:
            why += f" ({len(faulty)} of {len(apart)} tensors differ)"
        quantity, ours, theirs = self._values(what, index, a[index], b[index])
        names = self.a.names[index], self.b.names[index]
        return Difference(self.step, stage, quantity, ours, theirs, not defects.any(), why, *names)

    def _values(self, what: str, index: int, a: Array, b: Array) -> tuple[str, float, float]:
        """The clearest pair of numbers that was recorded."""
        if self.step:
            x, y = self.a.whole(what, self.a.names[index]), self.b.whole(what, self.b.names[index])
            if x is not None and y is not None and x.shape == y.shape:
                element, ours, theirs = _furthest(x, y)
                return f"element {element} of the {what}", ours, theirs
        (sample,), ours, theirs = _furthest(a["samples"], b["samples"])
        if not same(ours, theirs):
            place = np.unravel_index(sample_places(self._sizes[index])[sample], self.a.pieces[index].shape)
            return f"element {[int(i) for i in place]} of the {what}", ours, theirs
        if f"{a['norm']:.9g}" != f"{b['norm']:.9g}":
            return f"the norm of the {what}", float(a["norm"]), float(b["norm"])
        _, ours, theirs = _furthest(a["sketch"], b["sketch"])
        return f"a weighted sum of the {what}", ours, theirs


def setting_difference(a: dict[str, object], b: dict[str, object]) -> str | None:
    """The settings that both have, with other values. Numbers count as float32."""

    def differ(x: object, y: object) -> bool:
        return (
            not math.isclose(x, y, rel_tol=1e-6) if isinstance(x, float) and isinstance(y, float) else x != y
        )

    texts = [
        f"{name} {a[name]} in A and {b[name]} in B" for name in a if name in b and differ(a[name], b[name])
    ]
    return ", ".join(texts) or None


def _larger(a: Array, b: Array) -> Array:
    return np.asarray(np.nan_to_num(np.fmax(a["norm"], b["norm"]), posinf=0))


def _furthest(a: Array, b: Array) -> tuple[list[int], float, float]:
    place = np.unravel_index(np.argmax(curves.gaps(a.astype(float), b)), a.shape)
    return [int(i) for i in place], float(a[place]), float(b[place])
