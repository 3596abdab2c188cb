"""Judging one step of two recordings, in the order that it is computed:

start -> forward (layer outputs, loss) -> gradient (tensors, norm) -> scale (skip, scale) -> update

Each stage is reached only if all before it agreed, so the first difference is a cause and not an effect.
"""

import math

import numpy as np

from ampbridge.comparison import curves, settings
from ampbridge.comparison.bounds import Bounds, NativeBounds
from ampbridge.comparison.curves import LAST_BITS, same
from ampbridge.comparison.elements import Elements
from ampbridge.comparison.fingerprints import common_factor, distances
from ampbridge.comparison.result import Difference, Horizon
from ampbridge.comparison.sides import Side, furthest, larger, sampled_element, tensor_difference


class Judge:
    """Holds each stage to its bound. `tolerance` replaces that of the losses by a relative one."""

    def __init__(self, a: Side, b: Side, bounds: Bounds, tolerance: float | None) -> None:
        self.a, self.b, self._bounds, self._tolerance = a, b, bounds, tolerance
        self.allowed_loss_gap = 0.0

    def start(self) -> Difference | None:
        a, b = self.a.start, self.b.start
        rounding = LAST_BITS * larger(a, b)
        found = tensor_difference((self.a, self.b), "start", a, b, self._bounds.start(rounding), rounding)
        if found is not None and not found.is_rounding:
            found.why += "; ampbridge.copy_weights gives two models the same start"
        return found

    def judge(self) -> Difference | Horizon | None:
        """The step that the sides are at."""
        found = self._forward()
        if found is None or found.is_rounding:
            # A small defect can move the loss by its last bits alone, and still show in the gradients.
            later = self._gradient()
            if found is None:
                found = later
            elif later is not None and not later.is_rounding:
                found.is_rounding = False
                found.why = f"the gap is small, but in this step's gradients {later.why}"
        a, b = self.a, self.b
        return found or window_difference(a, b) or scale_difference(a, b, self._bounds) or self._update()

    def _forward(self) -> Difference | None:
        a, b = self.a.entry.loss, self.b.entry.loss
        tolerance = self._tolerance
        self.allowed_loss_gap = self._bounds.loss() if tolerance is None else tolerance * max(abs(a), abs(b))
        if same(a, b):
            return None
        found = None
        if not (math.isfinite(a - b) and abs(a - b) <= self.allowed_loss_gap):
            found = curves.loss_difference(self.a.step, a, b, self.allowed_loss_gap)
        if tolerance is None or found is not None:
            found = self._outputs(found)
        if found is not None:
            self._blame_a_setting(found)
        return found

    def _outputs(self, in_loss: Difference | None) -> Difference | None:
        """The first layer whose output differs, or else the loss's difference."""
        partners = {x.layer: y.layer for x, y in zip(self.a.pieces, self.b.pieces, strict=True)}
        outputs = [key for key in self.a.entry.tensors if key[0] == "output" and key[1] in partners]
        step, agreed = self.a.step, None
        for _, layer, call in outputs:
            x, y = self.a.whole("output", layer, call), self.b.whole("output", partners[layer], call)
            if x is None or y is None or x.shape != y.shape:
                continue
            gap = float(np.linalg.norm(curves.gaps(x.astype(float), y)))
            size = float(np.linalg.norm(np.nan_to_num(x.astype(float), posinf=0, neginf=0)))
            if gap <= self._bounds.output(size):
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
            element, ours, theirs = furthest(x, y)
            what = f"element {element} of the output"
            return Difference(step, "forward", what, ours, theirs, rounding, why, layer, partners[layer])
        if in_loss is not None and agreed is not None:
            in_loss.why += f"; the layers' outputs agree up to {agreed}, so look at the loss and its targets"
        elif in_loss is not None and not in_loss.is_rounding:
            in_loss.why += f"; to find the layer, record both runs with outputs=[{step}]"
        return in_loss

    def _blame_a_setting(self, found: Difference) -> None:
        for x, y in zip(self.a.pieces, self.b.pieces, strict=True):
            text = settings.in_words(x.settings, y.settings)
            if text and found.tensor in (None, x.layer):
                found.why += f"; {x.layer} has {text}"
                return

    def _gradient(self) -> Difference | None:
        ours, theirs = self.a.entry, self.b.entry
        if ours.skipped != theirs.skipped and ours.ends_window == theirs.ends_window:
            return self._lone_skip()
        if not (ours.applied and theirs.applied):
            return None  # Where both overflowed, frameworks spread infinities and NaNs differently.
        found = None
        if ours.gradients and theirs.gradients and not self._alike(ours.gradients, theirs.gradients):
            a, b = self.a.unpack(ours.gradients), self.b.unpack(theirs.gradients)
            allowed, rounding = self._bounds.gradients(a, b), LAST_BITS * larger(a, b)
            found = tensor_difference((self.a, self.b), "gradient", a, b, allowed, rounding)
        gap, size = abs(ours.norm - theirs.norm), max(ours.norm, theirs.norm)
        if (
            found is None
            and not gap <= self._bounds.norm(ours.norm, theirs.norm)
            and not same(ours.norm, theirs.norm)
        ):
            why = f"the norms are {gap / size:.2g} of their size apart"
            is_rounding = gap <= LAST_BITS * size
            return Difference(self.a.step, "gradient", "the norm", ours.norm, theirs.norm, is_rounding, why)
        return found

    def _lone_skip(self) -> Difference:
        return lone_skip(self.a, self.b)[0]

    def _alike(self, ours: str | None, theirs: str | None) -> bool:
        """Without unpacking, which keeps long equal runs fast."""
        return ours == theirs and self.a.order == self.b.order

    def _update(self) -> Difference | None:
        ours, theirs = self.a, self.b
        if not ours.entry.applied or self._alike(ours.weights, theirs.weights):
            return None
        a, b = ours.unpack(ours.weights), theirs.unpack(theirs.weights)
        old_a, old_b = ours.unpack(ours.earlier_weights), theirs.unpack(theirs.earlier_weights)
        moves = np.maximum(distances(a, old_a), distances(b, old_b))
        rounding = 2.0**-22 * larger(a, b) + 3e-5 * moves
        allowed = self._bounds.weights(a, b, moves, rounding)
        found = tensor_difference((ours, theirs), "update", a, b, allowed, rounding)
        if found is None or found.is_rounding:
            return found
        index = ours.names.index(found.tensor or "")
        if ours.statistics[index]:
            found.why += "; it is a running statistic, so check the momentum and the training mode"
        else:
            share = distances(a, b)[index] / moves[index]
            found.why += (
                f"; the gradients agreed, and the gap is {share:.2g} of the step; {self._update_hint()}"
            )
        return found

    def _update_hint(self) -> str:
        a, b = self.a.entry.lr, self.b.entry.lr
        if abs(a - b) > LAST_BITS * a:
            return f"the rate is {a:.9g} in A and {b:.9g} in B"
        steps = [
            (side.unpack(side.weights)["sketch"] - side.unpack(side.earlier_weights)["sketch"])[
                ~side.statistics
            ]
            for side in (self.a, self.b)
        ]
        if (factor := common_factor(*steps)) is not None:
            return f"B's whole step is {factor:.3g} times A's, so check the clipping"
        return "check the optimizer's formula, its decay and the clipping"


class NativeJudge(Judge):
    """Also finds what hides in the rounding, and gives a `Horizon` for a gap that drift explains."""

    def __init__(self, a: Side, b: Side, bounds: NativeBounds, tolerance: float | None) -> None:
        super().__init__(a, b, bounds, tolerance)
        self._native, self._elements = bounds, Elements(a, b)
        self._drifted: str | None = None
        """Set by a stage whose difference is only drift."""

    def judge(self) -> Difference | Horizon | None:
        found = super().judge()
        if self._drifted is not None:
            return Horizon(self.a.step - 1, self._drifted)
        self._native.end_step()
        return found

    def _forward(self) -> Difference | None:
        found = super()._forward()
        if found is None and self.a.step == 1 and not self._tolerance:
            return settings.layer_difference(self.a, self.b, "epsilon", "forward")
        if found is not None and self._tolerance is None and self._native.crept("forward"):
            self._drifted = "the forward passes had drifted too far apart"
        return found

    def _gradient(self) -> Difference | None:
        found = super()._gradient()
        both_updated = self.a.entry.applied and self.b.entry.applied
        if found is not None and both_updated and self._native.crept("gradient"):
            self._drifted = "the gradients had drifted too far apart"
        return found

    def _lone_skip(self) -> Difference:
        found, peak = lone_skip(self.a, self.b)
        if self._native.overflow_is_chance(peak):
            self._drifted = (
                f"only {'A' if self.a.entry.skipped else 'B'} overflowed, which their drift can explain"
            )
        elif self._native.near_overflow(peak):
            found.is_rounding = True
            found.why += "; in the other run it was at the edge of float16"
        return found

    def _update(self) -> Difference | None:
        found = super()._update()
        if found is not None and self._native.crept("update"):
            self._drifted = "the weights had drifted too far apart"
        if found is not None or not self.a.entry.applied or self._tolerance:
            return found
        a, b = self.a, self.b
        if (stray := self._elements.stray()) is not None:
            what = f"element {sampled_element(a, *stray)} of the weight"
            ours, theirs = (float(side.unpack(side.weights)["samples"][stray]) for side in (a, b))
            why = f"this element's gradients agreed far better than its steps do; {self._update_hint()}"
            return Difference(
                a.step, "update", what, ours, theirs, False, why, a.names[stray[0]], b.names[stray[0]]
            )
        if not self._native.updates:
            return settings.optimizer_difference(a, b) or settings.layer_difference(
                a, b, "momentum", "update"
            )
        return None


def lone_skip(a: Side, b: Side) -> tuple[Difference, float]:
    """The difference, and the peak in the other run of the gradients that overflowed; 0 if it is not known."""
    dropped, kept, letter = (a, b, "A") if a.entry.skipped else (b, a, "B")
    why = f"only {letter} dropped its update"
    found = Difference(a.step, "gradient", "skipped", a.entry.skipped, b.entry.skipped, False, why)
    causes = [i for i, piece in enumerate(dropped.pieces) if piece.source in dropped.entry.overflowed]
    if dropped.entry.gradients:  # Of a packed tensor, one piece may be the cause.
        norms = dropped.unpack(dropped.entry.gradients)["norm"]
        causes = [i for i in causes if not np.isfinite(norms[i])] or causes
    if causes:
        index = causes[-1]
        found.tensor, found.tensor_in_b = a.names[index], b.names[index]
        found.why += f", because the gradient of {dropped.names[index]} was not finite"
        found.why += f", nor were {len(causes) - 1} before it" if len(causes) > 1 else ""
    if not (causes and kept.entry.gradients):
        return found, 0.0
    return found, float(kept.unpack(kept.entry.gradients)["peak"][causes].min())


def window_difference(a: Side, b: Side) -> Difference | None:
    ends = a.entry.ends_window, b.entry.ends_window
    if ends[0] == ends[1]:
        return None
    why = "the runs end their windows at different steps; check accumulate"
    return Difference(a.step, "update", "the end of a window", *ends, False, why)


def scale_difference(a: Side, b: Side, bounds: Bounds) -> Difference | None:
    ours, theirs = a.entry.scale, b.entry.scale
    if same(ours, theirs) or abs(ours - theirs) <= bounds.scale(ours):
        return None
    return curves.scale_difference(a.step, ours, theirs)
