"""A moving average of the masters, kept in float32 and moved only by applied updates."""

from collections.abc import Sequence

from ampbridge.backend import Backend, Tensor, Weight
from ampbridge.spec.arithmetic import Arithmetic
from ampbridge.training.masters import Masters, bundles


class Average:
    def __init__(
        self, backend: Backend, f: Arithmetic, masters: Masters, weights: Sequence[Weight], decay: float
    ) -> None:
        self._backend, self._f, self._masters, self._decay = backend, f, masters, decay
        self.cells = {w: backend.cell_like(f"average/{w.name}", w) for w in weights}

    def seed(self, gate: Tensor | None) -> None:
        """Start from the masters. Done at the first update, since a graph's weights have no value before."""
        self._move(gate, seeding=True)

    def follow(self, gate: Tensor | None) -> None:
        self._move(gate, seeding=False)

    def _move(self, gate: Tensor | None, *, seeding: bool) -> None:
        for bundle in bundles(self._backend, self.cells):
            cells = [self.cells[w] for w in bundle.weights]
            old, new = bundle.read(cells), self._masters.read(bundle)
            if not seeding:
                # The average plus a share of the gap, so that a weight at rest keeps its exact value.
                f = self._f
                new = f.add(old, f.mul(f.sub(new, old), f.number(1 - self._decay)))
            bundle.write(cells, new if gate is None else self._backend.ops.where(gate, new, old))
