"""Compares two recordings that are allowed to differ by rounding error."""

from ampbridge.comparison.drift import settings
from ampbridge.comparison.drift.elements import ElementTracker
from ampbridge.comparison.drift.horizon import LooseComparator
from ampbridge.comparison.drift.losses import curve_divergence
from ampbridge.comparison.drift.tolerances import NativeTolerances
from ampbridge.comparison.exact.comparator import Comparator
from ampbridge.comparison.exact.curves import at_shared_steps
from ampbridge.comparison.recordings.cursor import RunCursor
from ampbridge.comparison.result import Difference, Horizon


class NativeComparator(Comparator):
    """Adds two things to the stages of `Comparator`.

    It looks for bugs whose effect is smaller than the tolerances. And if a gap grew past its tolerance
    gradually, it takes the gap for accumulated rounding error and sets `horizon`. The difference that
    `first_difference` returned then does not count, and `first_difference_after` compares the rest.

    Args:
        a: The cursor of run A, before its first step.
        b: The cursor of run B.
        dtype: The type whose rounding error is allowed.
        loss_rtol: The user's relative tolerance for the losses, if any.
    """

    tolerances: NativeTolerances

    def __init__(self, a: RunCursor, b: RunCursor, dtype: str, loss_rtol: float | None) -> None:
        super().__init__(a, b, NativeTolerances(a, b, dtype, loss_rtol))
        self.horizon: Horizon | None = None
        self._loss_rtol, self._elements = loss_rtol, ElementTracker(a, b)

    def first_difference_after(self, horizon: Horizon) -> Difference | None:
        """Compare the steps after `horizon` loosely, and return the first difference, if any."""
        found = LooseComparator(self.a, self.b, self.tolerances, horizon).first_difference()
        curves = at_shared_steps(self.a.recording.read_to_end()[0], self.b.recording.read_to_end()[0])
        diverged = curve_divergence(*curves, horizon.step, self.tolerances.dtype, self._loss_rtol)
        return min(filter(None, (diverged, found)), key=lambda difference: difference.step, default=None)

    def _set_horizon(self, why: str) -> None:
        self.horizon = Horizon(self.a.step - 1, why)

    def at_step(self) -> Difference | None:
        """Compare the step that the cursors are at, and return the difference, if any."""
        found = super().at_step()
        self.tolerances.end_step()
        return found

    def _forward(self) -> Difference | None:
        found = super()._forward()
        if found is None and self.a.step == 1 and not self._loss_rtol:
            return settings.layer_difference(self.a, self.b, "epsilon", "forward")
        if found is not None and self._loss_rtol is None and self.tolerances.forward_drifted():
            self._set_horizon("the forward passes had drifted too far apart")
        return found

    def _outputs(self, in_loss: Difference | None) -> Difference | None:
        within_users_tolerance = self._loss_rtol is not None and in_loss is None
        return None if within_users_tolerance else super()._outputs(in_loss)

    def _gradient(self) -> Difference | None:
        found = super()._gradient()
        both_updated = self.a.current.applied and self.b.current.applied
        if found is not None and both_updated and self.tolerances.gradients_drifted():
            self._set_horizon("the gradients had drifted too far apart")
        return found

    def _one_sided_skip(self) -> Difference:
        found = super()._one_sided_skip()
        skipper, other, letter = (self.a, self.b, "A") if self.a.current.skipped else (self.b, self.a, "B")
        causes, gradients = skipper.overflowed_tensors(), other.current.gradients
        peak = float(other.unpack(gradients)["peak"][causes].min()) if causes and gradients else 0.0
        if self.tolerances.drift_explains_overflow(peak):
            self._set_horizon(f"only {letter} overflowed, which their drift can explain")
        elif self.tolerances.is_near_overflow(peak):
            found.is_rounding = True
            found.why += f"; in the other run it was at the edge of {self.tolerances.dtype}"
        return found

    def _update(self) -> Difference | None:
        a, b, found = self.a, self.b, super()._update()
        if found is not None and self.tolerances.weights_drifted():
            self._set_horizon("the weights had drifted too far apart")
        if found is not None or not a.current.applied or self._loss_rtol:
            return found
        if (outlier := self._elements.find_outlier()) is not None:
            index, sample = outlier
            what = f"element {a.sampled_element(index, sample)} of the weight"
            x, y = (float(run.unpack(run.weights)["samples"][outlier]) for run in (a, b))
            why = f"this element's gradients agreed far better than its steps do; {self._update_hint()}"
            return Difference(a.step, "update", what, x, y, why, a.names[index], b.names[index])
        if self.tolerances.updates:
            return None
        return settings.optimizer_difference(a, b) or settings.layer_difference(a, b, "momentum", "update")
