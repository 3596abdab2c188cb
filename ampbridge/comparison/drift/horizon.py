"""Compares two recordings after their horizon, when their tensors have drifted too far apart to compare.

Whatever does not depend on the weights must still agree. `losses.curve_divergence` compares the losses.
"""

import array

from ampbridge.comparison.drift import settings
from ampbridge.comparison.drift.tolerances import NativeTolerances
from ampbridge.comparison.exact.comparator import Comparator
from ampbridge.comparison.recordings.cursor import RunCursor
from ampbridge.comparison.result import Difference, Horizon


class LooseComparator(Comparator):
    """Compares only gradient accumulation, skips, loss scales and learning rates.

    Args:
        a: The cursor of run A, at the first step after the horizon.
        b: The cursor of run B.
        tolerances: Those that were used up to the horizon.
        horizon: The horizon, whose `lone_overflow` this sets.
    """

    tolerances: NativeTolerances

    def __init__(self, a: RunCursor, b: RunCursor, tolerances: NativeTolerances, horizon: Horizon) -> None:
        super().__init__(a, b, tolerances)
        self._horizon = horizon
        self._learning_rates = array.array("d"), array.array("d")
        self._skips = 0, 0

    def at_start(self) -> Difference | None:
        return self.at_step()

    def at_step(self) -> Difference | None:
        return self._accumulation() or self._scale() or self._learning_rate()

    def _scale(self) -> Difference | None:
        a, b, horizon = self.a, self.b, self._horizon
        skips = self._skips = self._skips[0] + a.current.skipped, self._skips[1] + b.current.skipped
        if a.current.skipped != b.current.skipped:
            if not self.tolerances.can_overflow_by_chance:
                return self._one_sided_skip()
            if abs(skips[0] - skips[1]) > 6 + min(skips) / 2:
                what, why = "the count of skips since the horizon", "one run keeps overflowing"
                return Difference(a.step, "gradient", what, *skips, why)
            if horizon.lone_overflow is None:
                horizon.lone_overflow = a.step
                return settings.scale_rule_difference(a, b)
        return super()._scale() if horizon.lone_overflow is None else None

    def _learning_rate(self) -> Difference | None:
        """Accept learning rates that agree by step or by update, since a schedule may count either one."""
        a, b = self.a.current, self.b.current
        for step, rates in zip((a, b), self._learning_rates, strict=True):
            if step.applied:
                rates.append(step.lr)
        if not (a.applied and b.applied and self.tolerances.learning_rates_differ(a.lr, b.lr)):
            return None
        update = min(map(len, self._learning_rates)) - 1
        if not self.tolerances.learning_rates_differ(*(rates[update] for rates in self._learning_rates)):
            return None
        return Difference(
            self.a.step,
            "update",
            "the learning rate",
            a.lr,
            b.lr,
            "the schedules differ",
            cause="the learning rates follow different schedules",
        )
