"""What two `exact` runs may differ in: nothing, except gradients that are zero in theory.

Each stage of such runs starts from the same bits, so any gap in its result was made in that stage.
"""

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.recordings.cursor import RunCursor
from ampbridge.comparison.recordings.fingerprints import distances

_FLOAT64_NOISE = 1e-12
"""A gradient that is 0 in theory, as that of attention's key bias is, stays below this share of the norm."""


class Tolerances:
    """The absolute gap that is allowed in each quantity, at the step that the cursors are at.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.
    """

    def __init__(self, a: RunCursor, b: RunCursor) -> None:
        self._a, self._b, self._has_specks = a, b, False
        self.noisy = np.zeros(len(a.pieces), bool)
        """Which gradients are mostly rounding noise, which an optimizer such as Adam turns into whole steps."""

    def describe(self) -> str:
        """Say what it means for two runs to agree within these tolerances."""
        exception = (
            ", but for noise in gradients that are 0 in theory"
            if self.noisy.any() or self._has_specks
            else ""
        )
        return f"bit for bit{exception}"

    def initial_weights(self, rounding: Array) -> Array:
        """Return the gap allowed in each initial weight, given what float32 rounding would explain."""
        return 0 * rounding

    def loss(self) -> float:
        """Return the gap allowed in the loss."""
        return 0.0

    def output(self, norm: float) -> float:
        """Return the gap allowed in a layer output that has this norm."""
        return 0.0

    def gradients(self, a: Array, b: Array) -> Array:
        """Return the gap allowed in each gradient, given both runs' fingerprints, and update `noisy`."""
        tiny = np.maximum(a["norm"], b["norm"]) < _FLOAT64_NOISE * self._a.current.norm
        apart, pooled = distances(a, b), list(self._a.pooled)
        tiny[pooled] = (
            apart[pooled] < _FLOAT64_NOISE * self._a.current.norm
        )  # A fused bias includes the key's.
        noise = tiny & (apart > 0)
        self.noisy |= noise
        # Some elements alone may be noise, as those of a neuron in gelu's far tail are. The weight is still checked.
        is_specked = (apart > 0) & (apart < _FLOAT64_NOISE * a["norm"])
        self._has_specks |= bool(is_specked.any())
        return np.where(noise | is_specked, np.inf, 0)

    def gradient_norm(self) -> float:
        """Return the gap allowed in the global gradient norm."""
        return 0.0

    def scale(self) -> float:
        """Return the gap allowed in the loss scale."""
        return 0.0

    def weights(self, a: Array, b: Array, update_norms: Array, rounding: Array) -> Array:
        """Return the gap allowed in each weight after an update.

        Args:
            a: The fingerprints of A's weights.
            b: Those of B's.
            update_norms: How far this update moved each weight.
            rounding: The gap in each weight that float32 rounding would explain.
        """
        return np.where(self.noisy, np.inf, 0)
