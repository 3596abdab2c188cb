"""Gradient accumulation: from micro-batches to the gradients of a whole window."""

from collections.abc import Sequence

from ampbridge.backend import Cell, MicroBatch, Shape, Tensor, Weight
from ampbridge.backend.records import Usage
from ampbridge.backend.state import Transfer
from ampbridge.training.gradients import AccumulatedGradients, weighted
from ampbridge.training.masters import buckets
from ampbridge.training.state import RunState
from ampbridge.training.usage import UsageHistory


class GradientAccumulator:
    """Its sums are float32, unscaled and weighted, so the loss scale may differ between micro-batches.

    If the replicas are `RunState.apart`, each keeps sums of its own, of whole weights, until the window ends.
    """

    def __init__(self, state: RunState) -> None:
        self._backend, self._f, self._length = state.backend, state.f, state.policy.accumulate
        self._exact = state.policy.arithmetic == "exact"

        def add(name: str, shape: Shape | Weight = (), transfer: Transfer = "as_is") -> Cell:
            return state.add(f"window/{name}", shape, transfer=transfer, saved="mid_window", per_replica=True)

        self.sums = {w: add(f"sum/{w.name}", w, "like_gradient") for w in state.trainable}
        self.position = state.add("window/position", (), "int32", saved="mid_window")
        self._tallies = {
            "weight": add("total_weight"),
            "bad_loss": add("bad_losses"),
            "has_gradient": add("used", (len(self.sums),), "per_weight"),
            "found_inf": add("spoiled", (len(self.sums),), "per_weight"),
        }
        self._loss = add("loss")
        self._counted: int | None = None
        self._history = UsageHistory()
        self.optimizer: int | None = None
        """The one optimizer that the open window is for, if the user chose one."""
        self.traced = False
        """Whether a graph of the user's own has that choice built in."""

    def at_start(self) -> Tensor:
        return self.position.read() < self._backend.ops.constant(1, "int32")

    def held(self) -> int:
        """Host. The number of micro-batches in the open window.

        If the backend `counts_on_host`, it waits for the device only at the start and after a load.
        """
        if self._counted is None or not self._backend.counts_on_host:
            self._counted = int(self.position.numpy())
        return self._counted

    def ends_next(self) -> bool:
        return self.held() + 1 >= self._length

    def announce(self, batch: MicroBatch, *, counts: bool) -> None:
        """Host. Add to a micro-batch what is known of its window. `counts` says that its weight is above 0."""
        batch["ends_window"], batch["counts"] = self.ends_next(), counts
        own = batch.get("reduced_in_backward")
        pairs = enumerate(zip(self.sums, batch["gradients"], strict=True))
        used = [place for place, (w, g) in pairs if g is not None and (own is None or w in own)]
        self._history.note(self.held(), used, counts=counts)
        usage = self._history.summary(self._length) if batch["ends_window"] else None
        if usage is not None:
            batch["usage"] = usage

    def count(self, *, flushed: bool = False) -> None:
        """Host. Follow a step that has run."""
        if self._counted is not None:
            self._counted = 0 if flushed else (self._counted + 1) % self._length
        if not self._counted:
            self._history.clear()

    def recount(self) -> None:
        self._counted = None
        self._history.clear()

    def _factor(self, divisor: Tensor, weight: Tensor | None) -> Tensor:
        return self._f.div(self._f.number(1) if weight is None else weight, divisor)

    def term(self, gradient: Tensor, divisor: Tensor, weight: Tensor | None) -> Tensor:
        """What a micro-batch's gradient adds to the sum, for an engine that adds it on its way."""
        f = self._f
        return weighted(f.ops, weight, f.mul(f.take(gradient), self._factor(divisor, weight)))

    def _add_gradients(self, part: AccumulatedGradients, gate: Tensor | None) -> None:
        f, factor, weights = self._f, self._factor(part.divisor, part.weight), list(part.gradients)
        if not self._exact and gate is None:
            weights = list(self._backend.add_scaled(self.sums, part.gradients, factor))
        elif not self._exact:
            weights = list(self._backend.add_scaled_if(self.sums, part.gradients, factor, gate))
        for bucket in buckets(self._backend, weights):
            cells = [self.sums[w] for w in bucket.weights]
            term = f.mul(f.take(bucket.gather([part.gradients[w] for w in bucket.weights])), factor)
            term = term if gate is None else f.ops.where(gate, term, f.number(0))
            bucket.write(cells, f.add(bucket.read(cells), term))

    def add(self, part: AccumulatedGradients, batch: MicroBatch) -> AccumulatedGradients:
        """Add `part`, which comes from `batch`, and return the window so far."""
        ops, f, ends = self._backend.ops, self._f, batch.get("ends_window")
        if not part.reduced and (part.weight is None or batch.get("counts")):
            self._add_gradients(part, None)
        elif not part.reduced:  # The gradients of a micro-batch of weight 0 may be NaN.
            self._backend.when(part.weight > f.number(0), lambda gate: self._add_gradients(part, gate))
        additions = {
            "weight": f.number(1) if part.weight is None else part.weight,
            "bad_loss": ops.cast(part.bad_loss, "float32"),
            "has_gradient": part.has_gradient,
            "found_inf": part.found_inf,
        }
        new = {
            self._tallies[n]: f.add(self._tallies[n].read(), x) for n, x in additions.items() if x is not None
        }
        self._backend.write_all([*new, self._loss], [*new.values(), part.loss])
        self.position.write(self.position.read() + ops.constant(1, "int32"))
        if ends is False:
            return part
        due = None if ends else self.position.read() >= ops.constant(self._length, "int32")
        window = self._window(due, part.loss, part.surely_used)
        self._sort_by_use(window, batch.get("usage"))
        if part.reduced:  # The engine has added the sums on its way.
            window.gradients, window.divisor, window.reduced = part.gradients, part.divisor, True
        return window

    def so_far(self) -> AccumulatedGradients:
        """The window, ended early."""
        ops = self._backend.ops
        window = self._window(ops.negate(self.at_start()), ops.sum(self._loss.read()), [])
        self._sort_by_use(window, self._history.summary(self._counted))
        return window

    def _sort_by_use(self, window: AccumulatedGradients, usage: Usage | None) -> None:
        if usage is None:
            return
        weights, (certain, doubtful) = list(self.sums), usage
        window.surely_used = [weights[place] for place in certain]
        if self._backend.replicas is None:  # Another may have used any weight, and needs this one's share.
            window.used_together = [[weights[place] for place in places] for places in doubtful]
            window.weight = None if certain else window.weight

    def _window(
        self, due: Tensor | None, loss: Tensor, surely_used: Sequence[Weight]
    ) -> AccumulatedGradients:
        ops, zero = self._backend.ops, self._f.number(0)
        tallies = {name: cell.read() for name, cell in self._tallies.items()}
        total, tallies["bad_loss"] = tallies["weight"], tallies["bad_loss"] > zero
        sums = {w: cell.read() for w, cell in self.sums.items()}
        divisor = ops.where(total > zero, total, self._f.number(1))
        return AccumulatedGradients(sums, divisor, surely_used=surely_used, loss=loss, due=due, **tallies)

    def clear(self, due: Tensor | None) -> None:
        """Start the next window if this one has ended, which None means that it has."""
        ops = self._backend.ops

        def empty(gate: Tensor | None) -> None:
            tallies = list(self._tallies.values())
            if gate is None:
                self._backend.clear_all([*self.sums.values(), *tallies])
                self.position.write(ops.constant(0, "int32"))
                return
            for bucket in buckets(self._backend, self.sums):
                cells = [self.sums[w] for w in bucket.weights]
                bucket.write(cells, ops.where(gate, self._f.number(0), bucket.read(cells)))
            for cell in (*tallies, self.position):
                cell.write(ops.where(gate, ops.constant(0, cell.dtype), cell.read()))

        if due is None:
            empty(None)
        else:
            self._backend.when(due, empty)
