"""A plain training loop in NumPy, which shares no code with the step."""

from collections.abc import Mapping

import numpy as np

from ampbridge.backend import Array


class PlainAdamW:
    """torch's AdamW, with a count of updates for each weight, and a moving average of the weights.

    Args:
        lr: The learning rate.
        ema_decay: The decay of the moving average.
    """

    def __init__(self, lr: float = 0.1, ema_decay: float = 0.5) -> None:
        self.lr, self._ema_decay = lr, ema_decay
        self.weights: dict[str, Array] = {}
        self.average: dict[str, Array] = {}
        self._state: dict[str, tuple[int, Array, Array]] = {}

    def put(self, name: str, value: object) -> None:
        """Add a new weight `name` of this `value`, or replace one."""
        self.weights[name] = np.atleast_1d(np.array(value, np.float64))
        self._state.pop(name, None)
        self.average.pop(name, None)

    def update(self, gradients: Mapping[str, object], factor: float = 1) -> None:
        """Update the weights that have `gradients`, at `factor` times the learning rate."""
        self.average = self.weights | self.average
        for name, given in gradients.items():
            weight, gradient = self.weights[name], np.asarray(given, np.float64)
            count, m, v = self._state.get(name, (0, weight * 0, weight * 0))
            count, m, v = count + 1, 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
            change = m / (1 - 0.9**count) / (np.sqrt(v / (1 - 0.999**count)) + 1e-8) + 0.01 * weight
            self.weights[name], self._state[name] = weight - self.lr * factor * change, (count, m, v)
        keep = self._ema_decay
        self.average = {n: keep * self.average[n] + (1 - keep) * value for n, value in self.weights.items()}


def assert_close(found: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
    """Each `expected` array is among those `found`, to float32's precision."""
    for name, value in expected.items():
        np.testing.assert_allclose(np.ravel(found[name]), np.ravel(value), rtol=2e-5, atol=2e-6, err_msg=name)
