"""An exponential moving average of the master weights, kept in float32 and moved only by applied updates."""

from collections.abc import Iterable

from ampbridge.backend import Tensor, Weight
from ampbridge.training.masters import buckets
from ampbridge.training.state import RunState


class MovingAverage:
    def __init__(self, state: RunState, decay: float) -> None:
        self._state, self._decay = state, decay
        self.cells = {w: state.add(f"average/{w.name}", w, transfer="like_weight") for w in state.trainable}

    def seed(self, gate: Tensor | None) -> None:
        """Start from the masters. It waits for the first update, since a graph's weights have no value before."""
        self._move(self.cells, gate, seeding=True)

    def follow(self, weights: Iterable[Weight], gate: Tensor | None) -> None:
        self._move(weights, gate, seeding=False)

    def _move(self, weights: Iterable[Weight], gate: Tensor | None, *, seeding: bool) -> None:
        state, f = self._state, self._state.f
        if state.policy.arithmetic != "exact":
            weights = list(weights)
            plain = {w: self.cells[w] for w in state.masters.stored_as("float32", weights)}
            left = set(state.backend.move_averages(plain, 1.0 if seeding else 1 - self._decay, gate))
            weights = [w for w in weights if w in left or w not in plain]
        for bucket in buckets(self._state.backend, weights):
            cells = [self.cells[w] for w in bucket.weights]
            old, new = bucket.read(cells), self._state.masters.read(bucket)
            if not seeding:
                # The average plus a share of the gap, so that a weight at rest keeps its exact value.
                new = f.add(old, f.mul(f.sub(new, old), f.number(1 - self._decay)))
            bucket.write(cells, new if gate is None else f.ops.where(gate, new, old))
