"""Compares two recordings step by step, and each step in the order in which it is computed:

start -> forward (layer outputs, loss) -> gradient (skip, tensors, norm) -> scale -> update

A stage is compared only if all stages before it agreed, so the first difference is a cause and not an effect.
"""

import array
import math

import numpy as np

from ampbridge.comparison.exact import curves
from ampbridge.comparison.exact.curves import FOUR_ULPS, same
from ampbridge.comparison.exact.settings import describe_differences
from ampbridge.comparison.exact.tensors import furthest_element, tensor_difference, unpaired_difference
from ampbridge.comparison.exact.tolerances import Tolerances
from ampbridge.comparison.recordings.cursor import RunCursor, advance
from ampbridge.comparison.recordings.fingerprints import common_factor, distances, larger_norms
from ampbridge.comparison.result import Difference


class Comparator:
    """Finds the first difference between two recorded runs.

    Args:
        a: The cursor of run A, before its first step.
        b: The cursor of run B.
        tolerances: The gaps to allow. By default the runs must agree bit for bit.
    """

    def __init__(self, a: RunCursor, b: RunCursor, tolerances: Tolerances | None = None) -> None:
        self.a, self.b, self.tolerances = a, b, tolerances or Tolerances(a, b)
        self._partners = {x.layer: y.layer for x, y in zip(a.pieces, b.pieces, strict=True)}
        self.allowed_gaps = array.array("d")
        """The gap that was allowed between the losses at each step so far."""

    def first_difference(self) -> Difference | None:
        """Advance both cursors until the runs differ or one ends, and return the difference, if any."""
        found = unpaired_difference(self.a, self.b) or self.at_start()
        while found is None and advance(self.a, self.b):
            found = self.at_step()
        return found

    def at_start(self) -> Difference | None:
        """Compare the initial weights, and return the difference, if any."""
        x, y = self.a.initial_weights, self.b.initial_weights
        rounding = FOUR_ULPS * larger_norms(x, y)
        allowed = self.tolerances.initial_weights(rounding)
        found = tensor_difference((self.a, self.b), "start", x, y, allowed, rounding)
        if found is not None and not found.is_rounding:
            found.why += "; ampbridge.copy_weights gives two models the same start"
        return found

    def at_step(self) -> Difference | None:
        """Compare the step that the cursors are at, and return the difference, if any."""
        found = self._forward()
        # A small bug can move the loss by its last bits alone, and still show clearly in the gradients.
        if found is not None and found.is_rounding and (later := self._gradient()) and not later.is_rounding:
            found.is_rounding = False
            found.why = f"the gap is small, but in this step's gradients {later.why}"
        return found or self._gradient() or self._accumulation() or self._scale() or self._update()

    def _forward(self) -> Difference | None:
        a, b, allowed = self.a.current.loss, self.b.current.loss, self.tolerances.loss()
        self.allowed_gaps.append(allowed)
        if same(a, b):
            return None
        is_close = math.isfinite(a - b) and abs(a - b) <= allowed
        found = self._outputs(None if is_close else curves.loss_difference(self.a.step, a, b, allowed))
        if found is not None:
            self._name_differing_setting(found)
        return found

    def _outputs(self, in_loss: Difference | None) -> Difference | None:
        """Return the first layer whose output differs, or else the difference in the loss."""
        partners = self._partners
        outputs = [key for key in self.a.current.tensors if key[0] == "output" and key[1] in partners]
        step, agreed = self.a.step, None
        for kind, layer, call in outputs:
            x, y = self.a.whole_tensor(kind, layer, call), self.b.whole_tensor(kind, partners[layer], call)
            if x is None or y is None or x.shape != y.shape:
                continue
            gap = float(np.linalg.norm(curves.gaps(x.astype(float), y)))
            norm = float(np.linalg.norm(np.nan_to_num(x.astype(float), posinf=0, neginf=0)))
            if gap <= self.tolerances.output(norm):
                agreed = layer
                continue
            is_rounding = gap <= FOUR_ULPS * norm and (in_loss is None or in_loss.is_rounding)
            why = f"the outputs are {gap / max(norm, 1e-300):.2g} of their size apart; "
            cause = f"{layer} differs, or an operation without weights between {agreed} and it"
            if agreed is None:
                cause = f"the runs get different batches, or {layer}, their first layer, differs"
                why += "no recorded layer comes before this one, so check that both runs get the same batch"
            else:
                why += f"the output of {agreed} still agrees, so the cause is in this layer or just before it"
            element, in_a, in_b = furthest_element(x, y)
            what = f"element {element} of the output"
            place, cause = (layer, partners[layer]), "" if is_rounding else cause
            return Difference(step, "forward", what, in_a, in_b, why, *place, is_rounding, cause)
        if in_loss is not None and agreed is not None:
            in_loss.why += f"; the layers' outputs agree up to {agreed}, so look at the loss and its targets"
            if not in_loss.is_rounding:
                in_loss.cause = in_loss.cause or f"the loss or its targets differ, or what follows {agreed}"
        elif in_loss is not None and not in_loss.is_rounding:
            in_loss.why += f"; to find the layer, record both runs with outputs=[{step}]"
        return in_loss

    def _name_differing_setting(self, found: Difference) -> None:
        for x, y in zip(self.a.pieces, self.b.pieces, strict=True):
            text = describe_differences(x.behaviour, y.behaviour)
            if text and found.tensor in (None, x.layer):
                found.why += f"; {x.layer} has {text}"
                return

    def _gradient(self) -> Difference | None:
        a, b = self.a.current, self.b.current
        if a.skipped != b.skipped and a.ends_accumulation == b.ends_accumulation:
            return self._one_sided_skip()
        if not (a.applied and b.applied):
            return None  # Where both overflowed, frameworks spread infinities and NaNs differently.
        if a.gradients and b.gradients and not self._identical(a.gradients, b.gradients):
            x, y = self.a.unpack(a.gradients), self.b.unpack(b.gradients)
            allowed, rounding = self.tolerances.gradients(x, y), FOUR_ULPS * larger_norms(x, y)
            if found := tensor_difference((self.a, self.b), "gradient", x, y, allowed, rounding):
                return found
        gap, norm = abs(a.norm - b.norm), max(a.norm, b.norm)
        if gap <= self.tolerances.gradient_norm() or same(a.norm, b.norm):
            return None
        why, is_rounding = f"the norms are {gap / norm:.2g} of their size apart", gap <= FOUR_ULPS * norm
        return Difference(self.a.step, "gradient", "the norm", a.norm, b.norm, why, is_rounding=is_rounding)

    def _one_sided_skip(self) -> Difference:
        """Name the last tensor that overflowed in the run that skipped, which the backward pass reached first."""
        a, b = self.a, self.b
        skipper, letter = (a, "A") if a.current.skipped else (b, "B")
        why = f"only {letter} dropped its update"
        found = Difference(a.step, "gradient", "skipped", a.current.skipped, b.current.skipped, why)
        found.cause = f"the gradients overflow only in {letter}"
        if causes := skipper.overflowed_tensors():
            found.tensor, found.tensor_in_b = a.names[causes[-1]], b.names[causes[-1]]
            found.why += f", because the gradient of {skipper.names[causes[-1]]} was not finite"
            found.why += f", nor were {len(causes) - 1} before it" if len(causes) > 1 else ""
        return found

    def _identical(self, packed_a: str | None, packed_b: str | None) -> bool:
        """Compare fingerprints without unpacking them, which keeps long equal runs fast."""
        return packed_a == packed_b and self.a.order == self.b.order

    def _accumulation(self) -> Difference | None:
        ends = self.a.current.ends_accumulation, self.b.current.ends_accumulation
        if ends[0] == ends[1]:
            return None
        why = "the runs accumulate gradients over different steps; check accumulate"
        return Difference(self.a.step, "update", "the end of gradient accumulation", *ends, why)

    def _scale(self) -> Difference | None:
        a, b = self.a.current.scale, self.b.current.scale
        if same(a, b) or abs(a - b) <= self.tolerances.scale():
            return None
        return curves.scale_difference(self.a.step, a, b)

    def _update(self) -> Difference | None:
        a, b = self.a, self.b
        if not a.current.applied or self._identical(a.weights, b.weights):
            return None
        x, y = a.unpack(a.weights), b.unpack(b.weights)
        old_x, old_y = a.unpack(a.previous_weights), b.unpack(b.previous_weights)
        update_norms = np.maximum(distances(x, old_x), distances(y, old_y))
        rounding = FOUR_ULPS / 2 * larger_norms(x, y) + 3e-5 * update_norms
        allowed = self.tolerances.weights(x, y, update_norms, rounding)
        found = tensor_difference((a, b), "update", x, y, allowed, rounding)
        if found is None or found.is_rounding:
            return found
        index = a.names.index(found.tensor or "")
        if a.is_statistic[index]:
            found.cause = f"the running statistic {found.tensor} has another momentum or training mode"
            found.why += "; it is a running statistic, so check the momentum and the training mode"
        else:
            share = distances(x, y)[index] / update_norms[index]
            hint = self._update_hint()
            found.why += f"; the gradients agreed, and the gap is {share:.2g} of the step; {hint}"
        return found

    def _update_hint(self) -> str:
        a, b = self.a.current.lr, self.b.current.lr
        if abs(a - b) > FOUR_ULPS * a:
            return f"the learning rate is {a:.9g} in A and {b:.9g} in B"
        updates = []
        for run in (self.a, self.b):
            moved = run.unpack(run.weights)["sketch"] - run.unpack(run.previous_weights)["sketch"]
            updates.append(moved[~run.is_statistic])
        if (factor := common_factor(*updates)) is not None:
            return f"B's whole step is {factor:.3g} times A's, so check the clipping"
        return "check the optimizer's formula, its decay and the clipping"
