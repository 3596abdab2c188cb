"""Accumulation: from micro-batches to the gradients of a whole window."""

from collections.abc import Sequence

from ampbridge.backend import Backend, Cell, Replicas, Shape, Tensor, Weight
from ampbridge.spec.arithmetic import Arithmetic, ExactArithmetic
from ampbridge.training.gradients import Totals, weighted
from ampbridge.training.masters import bundles


class Window:
    """Sums are float32, unscaled and weighted, so the scale may differ between micro-batches.

    With `apart`, each of those replicas keeps sums of its own, of whole weights, until the window ends.
    """

    def __init__(
        self, backend: Backend, f: Arithmetic, weights: Sequence[Weight], length: int, apart: Replicas | None
    ) -> None:
        self._backend, self._f, self._weights, self._length = backend, f, weights, length
        self.apart = apart

        def own(name: str, shape: Shape = ()) -> Cell:
            return (apart.own_cell if apart else backend.cell)(f"window/{name}", shape, "float32")

        self.sums = {
            w: own(f"sum/{w.name}", w.stored.full_shape)
            if apart
            else backend.cell_like(f"window/sum/{w.name}", w)
            for w in weights
        }
        self._position = backend.cell("window/position", (), "int32")
        self._tallies = {
            "total_weight": own("total_weight"),
            "bad_losses": own("bad_losses"),
            "used": own("used", (len(weights),)),
            "spoiled": own("spoiled", (len(weights),)),
        }
        self._loss = own("loss")
        self._counted: int | None = None

    def at_start(self) -> Tensor:
        return self._position.read() < self._backend.ops.constant(1, "int32")

    def closes_next(self) -> bool:
        """Host. It waits for the device only at the start and after a checkpoint is loaded."""
        if self._counted is None:
            self._counted = int(self._position.numpy())
        return self._counted + 1 >= self._length

    def count(self, *, flushed: bool = False) -> None:
        """Host. Follow a step that has run."""
        if self._counted is not None:
            self._counted = 0 if flushed else (self._counted + 1) % self._length

    def recount(self) -> None:
        self._counted = None

    def _factor(self, divisor: Tensor, weight: Tensor | None) -> Tensor:
        return self._f.div(self._f.number(1) if weight is None else weight, divisor)

    def term(self, gradient: Tensor, divisor: Tensor, weight: Tensor | None) -> Tensor:
        """What a micro-batch's gradient adds to the sum, for an engine that adds it on its way."""
        f = self._f
        return weighted(f.ops, weight, f.mul(f.take(gradient), self._factor(divisor, weight)))

    def _add_gradients(self, part: Totals, gate: Tensor | None) -> None:
        f, factor, weights = self._f, self._factor(part.divisor, part.weight), list(part.gradients)
        if gate is None and not isinstance(f, ExactArithmetic):
            weights = list(self._backend.add_scaled(self.sums, part.gradients, factor))
        for bundle in bundles(self._backend, weights):
            cells = [self.sums[w] for w in bundle.weights]
            term = f.mul(f.take(bundle.gather([part.gradients[w] for w in bundle.weights])), factor)
            term = term if gate is None else f.ops.where(gate, term, f.number(0))
            bundle.write(cells, f.add(bundle.read(cells), term))

    def add(self, part: Totals) -> Totals:
        ops, f = self._backend.ops, self._f
        if not part.reduced and part.weight is None:
            self._add_gradients(part, None)
        elif not part.reduced:  # The gradients of a micro-batch of weight 0 may be NaN.
            self._backend.when(part.weight > f.number(0), lambda gate: self._add_gradients(part, gate))
        additions = {
            "total_weight": f.number(1) if part.weight is None else part.weight,
            "bad_losses": ops.cast(part.bad_loss, "float32"),
            "used": part.marks,
            "spoiled": part.spoiled,
        }
        for name, addition in additions.items():
            if addition is not None:
                self._tallies[name].write(f.add(self._tallies[name].read(), addition))
        self._position.write(self._position.read() + ops.constant(1, "int32"))
        self._loss.write(part.loss)
        totals = self._totals(
            self._position.read() >= ops.constant(self._length, "int32"), part.loss, part.certain
        )
        if part.reduced:  # The engine has folded the sums in on its way.
            totals.gradients, totals.divisor, totals.reduced = part.gradients, part.divisor, True
        return totals

    def so_far(self) -> Totals:
        """The window, ended early."""
        ops = self._backend.ops
        return self._totals(ops.negate(self.at_start()), ops.sum(self._loss.read()), [])

    def _totals(self, due: Tensor, loss: Tensor, certain: Sequence[Weight]) -> Totals:
        ops, zero = self._backend.ops, self._f.number(0)
        tallies = {name: cell.read() for name, cell in self._tallies.items()}
        total = tallies["total_weight"]
        return Totals(
            {w: cell.read() for w, cell in self.sums.items()},
            ops.where(total > zero, total, self._f.number(1)),
            weight=total,
            marks=tallies["used"],
            certain=certain,
            bad_loss=tallies["bad_losses"] > zero,
            spoiled=tallies["spoiled"],
            loss=loss,
            due=due,
        )

    def clear(self, due: Tensor) -> None:
        """Start the next window if this one has ended."""
        ops = self._backend.ops

        def empty(gate: Tensor | None) -> None:
            if gate is None:
                self._backend.clear_all(list(self.sums.values()))
            else:
                for bundle in bundles(self._backend, self._weights):
                    cells = [self.sums[w] for w in bundle.weights]
                    bundle.write(cells, ops.where(gate, self._f.number(0), bundle.read(cells)))
            for cell in (*self._tallies.values(), self._position):
                cell.write(ops.where(due, ops.constant(0, cell.dtype), cell.read()))

        self._backend.when(due, empty)

    def cells(self) -> dict[str, Cell]:
        """What a checkpoint in mid-window holds beside the position; one set for each replica if `apart`."""
        return {f"sum/{w.name}": cell for w, cell in self.sums.items()} | self._tallies | {"loss": self._loss}

    @property
    def position(self) -> Cell:
        return self._position
