"""Judging two `native` recordings after their horizon, when their tensors can tell nothing more.

What does not depend on the weights must still agree. `curves.leaving` judges the losses.
"""

import array

from ampbridge.comparison import settings
from ampbridge.comparison.bounds import NativeBounds
from ampbridge.comparison.result import Difference, Horizon
from ampbridge.comparison.sides import Side
from ampbridge.comparison.stages import lone_skip, scale_difference, window_difference


class LooseJudge:
    """Its first step is the one at which the tensors were given up."""

    def __init__(self, a: Side, b: Side, bounds: NativeBounds, horizon: Horizon) -> None:
        self._a, self._b, self._bounds, self._horizon = a, b, bounds, horizon
        self._rates = array.array("d"), array.array("d")
        self._skips = [0, 0]

    def judge(self) -> Difference | None:
        return window_difference(self._a, self._b) or self._scale() or self._rate()

    def _scale(self) -> Difference | None:
        a, b, horizon = self._a, self._b, self._horizon
        self._skips = [count + side.entry.skipped for count, side in zip(self._skips, (a, b), strict=True)]
        if a.entry.skipped != b.entry.skipped:
            if self._bounds.dtype != "float16":  # The other types do not overflow by chance.
                return lone_skip(a, b)[0]
            if abs(self._skips[0] - self._skips[1]) > 6 + min(self._skips) / 2:
                what, why = "the count of skips since the horizon", "one run keeps overflowing"
                return Difference(a.step, "gradient", what, self._skips[0], self._skips[1], False, why)
            if horizon.lone_overflow is None:
                horizon.lone_overflow = a.step
                return settings.scale_rule_difference(a, b)
        return scale_difference(a, b, self._bounds) if horizon.lone_overflow is None else None

    def _rate(self) -> Difference | None:
        """A schedule may count steps or updates, and after a skip in one run alone those are not the same."""
        a, b = self._a.entry, self._b.entry
        for entry, rates in zip((a, b), self._rates, strict=True):
            if entry.applied:
                rates.append(entry.lr)
        if not (a.applied and b.applied and self._bounds.rates_differ(a.lr, b.lr)):
            return None
        update = min(map(len, self._rates)) - 1
        if not self._bounds.rates_differ(self._rates[0][update], self._rates[1][update]):
            return None
        return Difference(self._a.step, "update", "the rate", a.lr, b.lr, False, "the schedules differ")
