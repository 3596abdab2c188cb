"""How far apart two correct `native` runs may be. docs/compare.md has the same rules as tables.

Training amplifies rounding error until no fixed tolerance holds. But rounding error grows gradually, while a bug
makes a gap jump. So the recent gaps are kept, and a gap beyond its tolerance is measured against them.
"""

import collections
import functools
import math

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.drift.losses import loss_tolerance, weight_tolerance
from ampbridge.comparison.exact.curves import FOUR_ULPS
from ampbridge.comparison.exact.tolerances import Tolerances
from ampbridge.comparison.recordings.cursor import RunCursor
from ampbridge.comparison.recordings.fingerprints import distances, larger_norms
from ampbridge.spec.formats import FORMATS

_RECENT_UPDATES = 20
_WIDEST_RTOL = 0.5
"""The gradients of unrelated batches are little more than twice as far apart as this."""
_JUMP = 8
"""A gap this many times the recent ones is a jump. A hard batch gave 4.3 times, and a shifted one over 90."""


class NativeTolerances(Tolerances):
    """Tolerances that widen as training goes on, and the rules that tell drift from a jump.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.
        dtype: The type whose rounding error is allowed.
        loss_rtol: A relative tolerance that replaces the default one for the losses.
    """

    def __init__(self, a: RunCursor, b: RunCursor, dtype: str, loss_rtol: float | None) -> None:
        super().__init__(a, b)
        self.dtype, self._format, self._loss_rtol = dtype, FORMATS[dtype], loss_rtol
        self.can_overflow_by_chance = self._format.has_narrow_range
        self.updates = 0
        self._norms = collections.deque[Array](maxlen=_RECENT_UPDATES)
        self._global_norms = collections.deque[float](maxlen=_RECENT_UPDATES)
        self._gaps = collections.deque[float](maxlen=_RECENT_UPDATES)
        """For each recent update, the largest relative gap in any gradient."""
        self._gap = self._first_gap = 0.0
        self._used = self._used_before = 0.0
        """The largest fraction of its tolerance that any weight's gap uses, after and before this step."""
        self._overflow_scale = math.inf
        """The lowest loss scale at which both runs have overflowed."""
        self._peak_lr = self._next_scale = 0.0
        # All the micro-batches of an update ask the same, and an answer costs time for each tensor.
        self._weight_effect = functools.lru_cache(maxsize=1)(self._measure_weight_effect)

    # The tolerances. `Tolerances` documents each method.

    def describe(self) -> str:
        return f"within the rounding of {self.dtype}"

    def _rtol(self) -> float:
        """Return the relative gap allowed in a tensor. It is wide, since one flipped ReLU moves a small one far."""
        rtol = weight_tolerance(self.dtype)
        if not (self._format.is_half or self.updates):
            return rtol
        return float(min(max(rtol, 0.2) * (self.updates + 1) ** 0.25, _WIDEST_RTOL))

    def initial_weights(self, rounding: Array) -> Array:
        return rounding

    def loss(self) -> float:
        """Return the tolerance of `verify`, plus what the gap in the weights explains to first order."""
        a, b = self._a, self._b
        if self._loss_rtol is not None:
            return self._loss_rtol * max(abs(a.current.loss), abs(b.current.loss))
        allowed = float(loss_tolerance(self.dtype, self.updates, a.current.loss))
        effect = self._weight_effect(
            a.previous_weights, b.previous_weights, a.last_gradients, b.last_gradients
        )
        if a.last_gradients is None or b.last_gradients is None:
            effect *= max(a.current.norm, b.current.norm)
        return allowed + effect if math.isfinite(effect) else allowed

    def _measure_weight_effect(
        self, weights_a: str | None, weights_b: str | None, gradients_a: str | None, gradients_b: str | None
    ) -> float:
        """Bound what the gap in the weights does to the loss. Without gradients, take one of norm 1."""
        if weights_a == weights_b:
            return 0.0
        apart = distances(self._a.unpack(weights_a), self._b.unpack(weights_b))
        if gradients_a is None or gradients_b is None:
            return float(np.linalg.norm(apart))
        return float(larger_norms(self._a.unpack(gradients_a), self._b.unpack(gradients_b)) @ apart)

    def output(self, norm: float) -> float:
        return norm * (self._rtol() if self.updates else 16 * max(self._format.unit_roundoff, 2.0**-17))

    def gradients(self, a: Array, b: Array) -> Array:
        self._norms.append(larger_norms(a, b))
        norms, apart = np.max(self._norms, axis=0), distances(a, b)
        floored = np.maximum(norms, 0.05 * np.linalg.norm(norms))
        self.noisy |= (apart > 0.3 * norms) & (norms < floored)
        self._gap = float(np.max(apart / floored, where=apart > 0, initial=0))
        if not (self._format.is_half or self.updates):
            # A flipped ReLU leaves the later layers alone, so a gap in every gradient comes from the forward pass.
            tight = 2.0**-16 * norms
            if norms.any() and (apart > tight)[norms > 0].all():
                return np.where(self.noisy, np.inf, tight)
        return np.asarray(self._rtol() * floored)

    def gradient_norm(self) -> float:
        a, b = self._a.current.norm, self._b.current.norm
        self._global_norms.append(max(a, b))
        norm = max(self._global_norms)
        self._gap = max(self._gap, abs(a - b) / norm if norm else 0)
        return self._rtol() * norm

    def scale(self) -> float:
        return FOUR_ULPS * self._a.current.scale

    def weights(self, a: Array, b: Array, update_norms: Array, rounding: Array) -> Array:
        run_a, run_b = self._a, self._b
        rtol, norms, is_statistic = self._rtol(), larger_norms(a, b), run_a.is_statistic
        if self.learning_rates_differ(run_a.current.lr, run_b.current.lr) or self._same_inputs():
            allowed = np.where(is_statistic, rtol * (update_norms + norms), 4 * rounding)
        else:
            moved = np.maximum(distances(a, run_a.initial_weights), distances(b, run_b.initial_weights))
            moved = moved + update_norms + np.where(is_statistic, norms, 0)
            # Adam moves an element by a whole step in either direction, however near to 0 its gradient is.
            allowed = rounding + (max(rtol, 0.1) + 3 / np.sqrt(run_a.sizes)) * moved / 2
            allowed = np.where(is_statistic, 2 * allowed, allowed)
        allowed = np.where(self.noisy, np.inf, allowed)
        self._used = float(np.max(distances(a, b) / allowed, where=allowed > 0, initial=0))
        return allowed

    def learning_rates_differ(self, a: float, b: float) -> bool:
        """Return whether two learning rates differ, allowing for the digits that a schedule loses near 0."""
        self._peak_lr = max(self._peak_lr, a)
        return abs(a - b) > 1e-4 * a + 1e-6 * self._peak_lr

    def _same_inputs(self) -> bool:
        """Return whether this update starts from the same bits, as in two `native` runs of one framework."""
        a, b = self._a, self._b
        if not (a.current.gradients and b.current.gradients) or self._previous_weight_gaps().any():
            return False
        return not distances(a.unpack(a.current.gradients), b.unpack(b.current.gradients)).any()

    def _previous_weight_gaps(self) -> Array:
        return distances(*(run.unpack(run.previous_weights) for run in (self._a, self._b)))

    # Gradual drift or a sudden jump

    def end_step(self) -> None:
        """Add the step that was just compared to the history."""
        step = self._a.current
        if step.applied:
            self._gaps.append(self._gap)
            self._first_gap = self._first_gap if self.updates else self._gap
            self.updates += 1
        elif step.skipped and math.isfinite(step.loss):
            self._overflow_scale = min(self._overflow_scale, self._current_scale())
        self._gap, self._used_before, self._next_scale = 0.0, self._used, step.scale

    def _drift(self) -> float:
        """Return the largest recent gap in the gradients if it has grown. A constant gap is not drift."""
        drift = max(self._gaps, default=0.0)
        return drift if drift > 2 * self._first_gap else 0.0

    def forward_drifted(self) -> bool:
        """Return whether drift explains a loss or a layer output that is beyond its tolerance."""
        is_finite = math.isfinite(self._a.current.loss - self._b.current.loss)
        return is_finite and _JUMP * self._drift() > 2 * _WIDEST_RTOL

    def gradients_drifted(self) -> bool:
        """Return whether drift explains a gradient that is beyond its tolerance."""
        return self._gap <= _JUMP * self._drift()

    def weights_drifted(self) -> bool:
        """Return whether drift explains a weight that is beyond its tolerance."""
        gradual = self.updates >= _RECENT_UPDATES and self._used <= 1.5 * self._used_before
        return gradual and not self.learning_rates_differ(self._a.current.lr, self._b.current.lr)

    def is_near_overflow(self, peak: float) -> bool:
        """Return whether an unscaled gradient with this peak is within the recent drift of overflowing."""
        least = 0.98 - min(2 * self._drift(), 0.5)
        return (
            self.can_overflow_by_chance and least < peak * self._current_scale() / self._format.largest <= 1
        )

    def drift_explains_overflow(self, peak: float) -> bool:
        """Return whether drift explains an overflow in only one run, given the gradient's peak in the other.

        An overflow may begin in the gradient of an activation, which is not recorded. So a loss scale near one
        at which both runs have overflowed is evidence too, and so is a wide drift.
        """
        if not (self.can_overflow_by_chance and self.updates and self._previous_weight_gaps().any()):
            return False
        if self._a.current.loss == self._b.current.loss:
            return False
        is_near_limit = self.is_near_overflow(peak) or 2 * self._current_scale() >= self._overflow_scale
        return is_near_limit or self.forward_drifted()

    def _current_scale(self) -> float:
        """Return the scale that this step used. Only the scale after a step is recorded, so step 1 takes that."""
        return self._next_scale or max(self._a.current.scale, self._b.current.scale)
