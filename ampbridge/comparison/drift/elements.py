"""Follows the few elements that a fingerprint samples through the first `native` updates.

Rounding can reverse the Adam step of an element whose gradient is near 0, and that hides a wrong optimizer formula
in the distance between two tensors. But an element whose own gradients agree must take the same steps:

    gap in the element <= updates * (4 * the largest relative gap in its gradient * its path length + rounding)
"""

import numpy as np

from ampbridge.comparison.exact.curves import FOUR_ULPS, relative
from ampbridge.comparison.recordings.cursor import RunCursor
from ampbridge.comparison.recordings.fingerprints import distances, larger_norms

_TRACKED_UPDATES = 10
_SMALLEST_TENSOR = 6
"""From this size on, the four elements that a fingerprint samples are all different ones."""


class ElementTracker:
    """Checks that sampled elements with the same gradients get the same updates.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.
    """

    def __init__(self, a: RunCursor, b: RunCursor) -> None:
        self._a, self._b = a, b
        self._updates = 0
        self._gradient_gaps = self._path_lengths = np.zeros(a.initial_weights["samples"].shape)
        self._usable = all(run.recording.policy.get("master_weights", True) for run in (a, b))

    def find_outlier(self) -> tuple[int, int] | None:
        """Check the update that was just applied. Call this once after each update.

        Returns:
            The index of the first tensor in which most samples are too far apart, and of one of those samples.
            None if there is no such tensor.
        """
        a, b = self._a, self._b
        self._updates += 1
        has_gradients = bool(a.current.gradients and b.current.gradients)
        self._usable &= has_gradients and self._updates <= _TRACKED_UPDATES
        if not self._usable:
            return None
        x, y = a.unpack(a.current.gradients), b.unpack(b.current.gradients)
        smaller = np.fmin(np.abs(x["samples"]), np.abs(y["samples"]))
        own = relative(np.abs(x["samples"] - y["samples"]), smaller)
        # Clipping, and optimizers that normalise a tensor's step, pass on the gaps of other elements.
        others = relative(distances(x, y), larger_norms(x, y))[:, None] / 4
        clipping = relative(np.abs(a.current.norm - b.current.norm), a.current.norm)
        self._gradient_gaps = np.maximum(self._gradient_gaps, own + others + clipping)
        new_a, new_b = (run.unpack(run.weights)["samples"].astype(float) for run in (a, b))
        old_a, old_b = (run.unpack(run.previous_weights)["samples"] for run in (a, b))
        self._path_lengths = self._path_lengths + np.maximum(np.abs(new_a - old_a), np.abs(new_b - old_b))
        initial_gaps = np.abs(a.initial_weights["samples"] - b.initial_weights["samples"])
        per_update = (4 * self._gradient_gaps + 1e-4) * self._path_lengths + FOUR_ULPS * np.abs(new_a)
        outliers = np.abs(new_a - new_b) > self._updates * per_update + initial_gaps
        is_checked = (a.sizes >= _SMALLEST_TENSOR) & ~a.is_statistic
        tensors = np.flatnonzero(is_checked & (outliers.sum(axis=1) >= 3))
        return (int(tensors[0]), int(np.argmax(outliers[tensors[0]]))) if tensors.size else None
