"""How far apart two correct runs may be. docs/compare.md has the same as a table.

Under `exact` a stage's inputs were the same bits, so any gap was made in it. Under `native` training amplifies
rounding until no bound holds. Rounding drifts there and a defect leaps, so the recent gaps are kept.
"""

import collections
import math
from abc import ABC, abstractmethod

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison import curves
from ampbridge.comparison.curves import LAST_BITS, UNIT_ROUNDOFF
from ampbridge.comparison.fingerprints import distances
from ampbridge.comparison.sides import Side, larger

_WIDE_NOISE = 1e-12
"""A gradient that is 0 in theory, such as a key's bias has, is float64 noise below this share of the norm."""
_FLOAT16_MAX = 65504.0
_RECENT = 20
_WIDEST = 0.5
"""Of a tensor's size. The gradients of unrelated batches are little more than twice as far apart."""
_LEAP = 8
"""A gap more than so many times the recent ones is a leap. A hard batch made 4.3, and a shifted one over 90."""


class Bounds(ABC):
    """Each gives the gap allowed in the step that the sides are at. `a` and `b` are fingerprints."""

    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b = a, b
        self.noisy = np.zeros(len(a.pieces), bool)
        """Tensors whose gradient is mostly rounding, which an optimizer like Adam turns into whole steps."""

    @abstractmethod
    def start(self, rounding: Array) -> Array: ...

    @abstractmethod
    def loss(self) -> float: ...

    @abstractmethod
    def output(self, size: float) -> float: ...

    @abstractmethod
    def gradients(self, a: Array, b: Array) -> Array: ...

    @abstractmethod
    def norm(self, a: float, b: float) -> float: ...

    @abstractmethod
    def scale(self, scale: float) -> float: ...

    @abstractmethod
    def weights(self, a: Array, b: Array, moves: Array, rounding: Array) -> Array: ...


class ExactBounds(Bounds):
    def start(self, rounding: Array) -> Array:
        return 0 * rounding

    def loss(self) -> float:
        return 0.0

    def output(self, size: float) -> float:
        return 0.0

    def gradients(self, a: Array, b: Array) -> Array:
        tiny = np.maximum(a["norm"], b["norm"]) < _WIDE_NOISE * self._a.entry.norm
        noise = tiny & (distances(a, b) > 0)
        self.noisy |= noise
        return np.where(noise, np.inf, 0)

    def norm(self, a: float, b: float) -> float:
        return 0.0

    def scale(self, scale: float) -> float:
        return 0.0

    def weights(self, a: Array, b: Array, moves: Array, rounding: Array) -> Array:
        return np.where(self.noisy, np.inf, 0)


class NativeBounds(Bounds):
    def __init__(self, a: Side, b: Side, dtype: str) -> None:
        super().__init__(a, b)
        self.dtype = dtype
        self.updates = 0
        self._norms = collections.deque[Array](maxlen=_RECENT)
        self._global_norms = collections.deque[float](maxlen=_RECENT)
        self._gaps = collections.deque[float](maxlen=_RECENT)
        """For each recent update, the largest gap in a gradient, as a share of its size."""
        self._gap = self._first_gap = 0.0
        self._used = self._used_before = 0.0
        """The largest share of its bound that a weight's gap takes, and the same before this step."""
        self._edge = math.inf
        """The lowest scale at which both runs have overflowed."""
        self._peak_rate = self._next_scale = 0.0

    # The bounds

    def _share(self) -> float:
        """The relative gap allowed in a tensor. One ReLU that flips moves a small one far."""
        bound = curves.state_bound(self.dtype)
        if self.dtype == "float32" and not self.updates:
            return bound
        return float(min(max(bound, 0.2) * (self.updates + 1) ** 0.25, _WIDEST))

    def start(self, rounding: Array) -> Array:
        return rounding

    def loss(self) -> float:
        """The bound of `verify`, plus what the gap in the weights explains to first order."""
        a, b = self._a, self._b
        bound = float(curves.loss_bound(self.dtype, self.updates, a.entry.loss))
        if a.earlier_weights == b.earlier_weights:
            return bound
        apart = distances(a.unpack(a.earlier_weights), b.unpack(b.earlier_weights))
        if a.gradients is None or b.gradients is None:
            effect = max(a.entry.norm, b.entry.norm) * float(np.linalg.norm(apart))
        else:
            effect = float(larger(a.unpack(a.gradients), b.unpack(b.gradients)) @ apart)
        return bound + effect if math.isfinite(effect) else bound

    def output(self, size: float) -> float:
        return size * (self._share() if self.updates else 16 * max(UNIT_ROUNDOFF[self.dtype], 2.0**-17))

    def gradients(self, a: Array, b: Array) -> Array:
        self._norms.append(larger(a, b))
        own, apart = np.max(self._norms, axis=0), distances(a, b)
        sizes = np.maximum(own, 0.05 * np.linalg.norm(own))
        self.noisy |= (apart > 0.3 * own) & (own < sizes)
        self._gap = float(np.max(apart / sizes, where=apart > 0, initial=0))
        if self.dtype == "float32" and not self.updates:
            # A flip spares the layers after it. A gap in every gradient comes from the forward pass.
            tight = 2.0**-16 * own
            if own.any() and (apart > tight)[own > 0].all():
                return np.where(self.noisy, np.inf, tight)
        return np.asarray(self._share() * sizes)

    def norm(self, a: float, b: float) -> float:
        self._global_norms.append(max(a, b))
        size = max(self._global_norms)
        self._gap = max(self._gap, abs(a - b) / size if size else 0)
        return self._share() * size

    def scale(self, scale: float) -> float:
        return LAST_BITS * scale

    def weights(self, a: Array, b: Array, moves: Array, rounding: Array) -> Array:
        ours, theirs = self._a, self._b
        share, sizes, statistics = self._share(), larger(a, b), ours.statistics
        if self.rates_differ(ours.entry.lr, theirs.entry.lr) or self._same_inputs():
            allowed = np.where(statistics, share * (moves + sizes), 4 * rounding)
        else:
            way = np.maximum(distances(a, ours.start), distances(b, theirs.start)) + moves
            way = np.where(statistics, way + sizes, way)
            # Adam moves an element by a whole step either way, however near to 0 its gradient is.
            allowed = rounding + (max(share, 0.1) + 3 / np.sqrt(ours.sizes)) * way / 2
            allowed = np.where(statistics, 2 * allowed, allowed)
        allowed = np.where(self.noisy, np.inf, allowed)
        self._used = float(np.max(distances(a, b) / allowed, where=allowed > 0, initial=0))
        return allowed

    def rates_differ(self, a: float, b: float) -> bool:
        """A schedule that ends near 0 loses its digits there."""
        self._peak_rate = max(self._peak_rate, a)
        return abs(a - b) > 1e-4 * a + 1e-6 * self._peak_rate

    def _same_inputs(self) -> bool:
        """Whether nothing has drifted yet, as in two `native` runs of one framework."""
        a, b = self._a, self._b
        if not (a.entry.gradients and b.entry.gradients) or self._have_drifted():
            return False
        return not distances(a.unpack(a.entry.gradients), b.unpack(b.entry.gradients)).any()

    def _have_drifted(self) -> bool:
        a, b = self._a, self._b
        return bool(distances(a.unpack(a.earlier_weights), b.unpack(b.earlier_weights)).any())

    # Drift or leap

    def end_step(self) -> None:
        if self._a.entry.applied:
            self._gaps.append(self._gap)
            self._first_gap = self._first_gap if self.updates else self._gap
            self.updates += 1
        elif self._a.entry.skipped and math.isfinite(self._a.entry.loss):
            self._edge = min(self._edge, self._scale())
        self._gap, self._used_before, self._next_scale = 0.0, self._used, self._a.entry.scale

    def _drift(self) -> float:
        """The largest recent gap in the gradients, if it has grown. One that was always there is no drift."""
        drift = max(self._gaps, default=0.0)
        return drift if drift > 2 * self._first_gap else 0.0

    def crept(self, stage: str) -> bool:
        """Whether a gap beyond this stage's bound came gradually."""
        a, b = self._a.entry, self._b.entry
        if stage == "forward":
            return math.isfinite(a.loss - b.loss) and _LEAP * self._drift() > 2 * _WIDEST
        if stage == "gradient":
            return self._gap <= _LEAP * self._drift()
        gradual = self.updates >= _RECENT and self._used <= 1.5 * self._used_before
        return gradual and not self.rates_differ(a.lr, b.lr)

    def near_overflow(self, peak: float) -> bool:
        """Whether an unscaled gradient would overflow float16 with the gap that the runs have lately had."""
        least = 0.98 - min(2 * self._drift(), 0.5)
        return self.dtype == "float16" and least < peak * self._scale() / _FLOAT16_MAX <= 1

    def overflow_is_chance(self, peak: float) -> bool:
        """Whether drift can explain an overflow in one run alone.

        It may begin in the gradient of a layer's output, which is not recorded. So a scale near one at which
        both runs overflowed is evidence too, and so is a wide drift.
        """
        if self.dtype != "float16" or not self.updates or not self._have_drifted():
            return False
        if self._a.entry.loss == self._b.entry.loss:
            return False
        return self.near_overflow(peak) or 2 * self._scale() >= self._edge or self.crept("forward")

    def _scale(self) -> float:
        """That of this step. An entry has the one after its step, which at step 1 must serve."""
        return self._next_scale or max(self._a.entry.scale, self._b.entry.scale)
