"""Following the few elements that fingerprints keep through the first `native` updates.

Rounding can reverse the Adam step of an element whose gradient is near 0, and that hides a wrong formula in the
distance between two tensors. But an element whose own gradients agree must take the same steps:

    gap in the element <= updates * (4 * the largest relative gap in its gradient * the way it went + rounding)
"""

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.curves import LAST_BITS
from ampbridge.comparison.fingerprints import distances
from ampbridge.comparison.sides import Side, larger

_FOLLOWED_UPDATES = 10
_SMALLEST = 6
"""The size from which a fingerprint's four elements are all different ones."""


class Elements:
    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b = a, b
        self._updates = 0
        self._gaps = self._paths = np.zeros(a.start["samples"].shape)
        """The largest relative gap in each element's gradient so far, and the way that it has gone."""
        self._usable = all(side.recording.policy.get("master_weights", True) for side in (a, b))

    def stray(self) -> tuple[int, int] | None:
        """After an update: the first tensor most of whose elements went astray, and one of those."""
        a, b = self._a, self._b
        self._updates += 1
        self._usable &= self._updates <= _FOLLOWED_UPDATES and bool(a.entry.gradients and b.entry.gradients)
        if not self._usable:
            return None
        x, y = a.unpack(a.entry.gradients), b.unpack(b.entry.gradients)
        own = _relative(
            np.abs(x["samples"] - y["samples"]), np.fmin(np.abs(x["samples"]), np.abs(y["samples"]))
        )
        # Clipping, and optimizers that normalise a tensor's step, pass on the gaps of other elements.
        others = _relative(distances(x, y), larger(x, y))[:, None] / 4
        clipping = _relative(np.abs(a.entry.norm - b.entry.norm), np.array(a.entry.norm))
        self._gaps = np.maximum(self._gaps, own + others + clipping)
        ours, theirs = (side.unpack(side.weights)["samples"].astype(float) for side in (a, b))
        steps = [np.abs(now - s.unpack(s.earlier_weights)["samples"]) for s, now in ((a, ours), (b, theirs))]
        self._paths = self._paths + np.maximum(*steps)
        started_apart = np.abs(a.start["samples"] - b.start["samples"])
        allowed = self._updates * ((4 * self._gaps + 1e-4) * self._paths + LAST_BITS * np.abs(ours))
        astray = np.abs(ours - theirs) > allowed + started_apart
        tensors = np.flatnonzero((astray.sum(axis=1) >= 3) & (a.sizes >= _SMALLEST) & ~a.statistics)
        return (int(tensors[0]), int(np.argmax(astray[tensors[0]]))) if tensors.size else None


def _relative(gap: Array, size: Array) -> Array:
    return np.where(gap > 0, gap / size, 0.0)
