"""A summary of an activation that stays the same however its elements are arranged.

So two models can be compared without knowing where each keeps its channels, its heads or its time axis. The gap
between two profiles is never more than that between the tensors' furthest elements.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array, Shape

_ENDS = 32
_MASK = 1e9
"""A value this large is taken for a mask, which each model fills in with a number of its own."""
_STATISTICS = ("least element", "greatest element", "mean", "mean magnitude", "root mean square")


@dataclass(frozen=True, eq=False)
class Profile:
    shape: Shape
    lows: Array
    highs: Array
    """The least and the greatest elements, in rising order."""
    sums: Array
    """Of the elements, of their magnitudes and of their squares."""
    by_feature: tuple[Array, ...] = ()
    """The sums of squares along the last axis, and along axis 1. Only these depend on the order."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def statistics(self) -> Array:
        mean, magnitude, square = self.sums / self.size
        return np.array([self.lows[0], self.highs[-1], mean, magnitude, math.sqrt(square)])

    def gap(self, other: "Profile") -> float:
        """As a share of the largest magnitude. A tensor that is repeated along some axis stays the same."""
        ours, theirs = self.statistics, other.statistics
        gaps = [np.abs(ours - theirs).max()]
        if self.size == other.size:
            gaps += [np.abs(self.lows - other.lows).max(), np.abs(self.highs - other.highs).max()]
        return float(max(gaps) / max(np.abs(ours).max(), np.abs(theirs).max(), 1e-300))

    def clearest(self, other: "Profile") -> tuple[str, float, float]:
        """The statistic that differs most, and its two values."""
        index = int(np.argmax(np.abs(self.statistics - other.statistics)))
        return _STATISTICS[index], float(self.statistics[index]), float(other.statistics[index])

    def is_reordered(self, other: "Profile") -> bool:
        """For equal profiles: whether the features come in another order, wherever each keeps them."""
        couples = [(x, y) for x in self.by_feature for y in other.by_feature if x.shape == y.shape]
        is_known = self.size == other.size and sorted(self.shape) == sorted(other.shape) and bool(couples)
        return is_known and not any(np.allclose(x, y, rtol=1e-4, atol=0) for x, y in couples)


def profile(value: Array) -> Profile:
    """`value` must not be empty."""
    wide = np.array(value, np.float64, ndmin=1)
    wide[~(np.abs(wide) < _MASK)] = 0
    flat, squares, count = wide.ravel(), wide * wide, min(_ENDS, wide.size)
    sums = np.array([flat.sum(), np.abs(flat).sum(), squares.sum()])
    axes = range(wide.ndim)
    kept = {wide.ndim - 1, 1} if wide.ndim > 1 else set()
    by_feature = tuple(squares.sum(tuple(axis for axis in axes if axis != one)) for one in kept)
    flat.partition(count - 1)
    lows = np.sort(flat[:count])
    flat.partition(flat.size - count)
    return Profile(wide.shape, lows, np.sort(flat[-count:]), sums, by_feature)


def pooled(parts: Sequence[Profile]) -> Profile:
    """The profile of several tensors side by side."""
    lows, highs = (
        np.sort(np.concatenate(ends)) for ends in zip(*((p.lows, p.highs) for p in parts), strict=True)
    )
    size, sums = sum(part.size for part in parts), np.sum([part.sums for part in parts], axis=0)
    return parts[0] if len(parts) == 1 else Profile((size,), lows[:_ENDS], highs[-_ENDS:], sums)


def least_gap(ours: Iterable[Profile], theirs: Sequence[Profile]) -> float:
    return min((one.gap(other) for one in ours for other in theirs), default=math.inf)
