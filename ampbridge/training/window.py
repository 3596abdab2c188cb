"""Accumulation: from micro-batches to the gradients of a whole window."""

import functools
from collections.abc import Mapping, Sequence

from ampbridge.backend import Backend, Cell, Fields, Tensor, Weight
from ampbridge.spec.arithmetic import Arithmetic
from ampbridge.training.masters import bundles


class Totals:
    """A window so far. The mean gradient is `gradients[w] / divisor`."""

    def __init__(
        self,
        gradients: Mapping[Weight, Tensor],
        divisor: Tensor,
        *,
        due: Tensor,
        counts: Tensor,
        bad_loss: Tensor,
        loss: Tensor,
        used: Mapping[Weight, Tensor] | None = None,
    ) -> None:
        self.gradients, self.divisor = gradients, divisor
        self.due = due
        """Whether the window ends now."""
        self.counts = counts
        """Whether it holds any gradient of a micro-batch whose weight is above 0."""
        self.bad_loss = bad_loss
        self.loss = loss
        """The last micro-batch's."""
        self.used = used or {}
        """For each weight without a gradient in the last micro-batch: whether an earlier one gave it any."""


class Window:
    """A window of one micro-batch. It keeps nothing, and the gradients stay scaled until the update."""

    def __init__(self, backend: Backend, f: Arithmetic, weights: Sequence[Weight]) -> None:
        self._backend, self._f, self._weights = backend, f, weights

    def _present(self, batch: Fields) -> dict[Weight, Tensor]:
        return {w: g for w, g in zip(self._weights, batch["gradients"], strict=True) if g is not None}

    def _counts(self, batch: Fields) -> Tensor:
        """A micro-batch of weight 0 is left out whole: the mean loss over no items is NaN."""
        ops = self._backend.ops
        if batch["weight"] is None:
            return ops.constant(True, "bool")
        return ops.negate(ops.abs(batch["weight"]) <= self._f.number(0))

    def _bad_loss(self, batch: Fields) -> Tensor:
        ops = self._backend.ops
        sound = ops.isfinite(batch["loss"])
        if batch["weight"] is not None:
            sound = ops.both(
                sound, ops.both(ops.isfinite(batch["weight"]), batch["weight"] > self._f.number(0))
            )
        return ops.both(self._counts(batch), ops.negate(sound))

    def at_start(self) -> Tensor | None:
        """Whether no micro-batch is held; None if that is always so."""
        return None

    def add(self, batch: Fields) -> Totals:
        ops, gradients = self._backend.ops, self._present(batch)
        return Totals(
            gradients,
            batch["divisor"],
            due=ops.constant(True, "bool"),
            counts=self._counts(batch) if gradients else ops.constant(False, "bool"),
            bad_loss=self._bad_loss(batch),
            loss=batch["loss"],
        )

    def so_far(self) -> Totals:
        """The window, ended early."""
        no, zero = self._backend.ops.constant(False, "bool"), self._f.number(0)
        return Totals({}, self._f.number(1), due=no, counts=no, bad_loss=no, loss=zero)

    def clear(self, due: Tensor) -> None:
        """Start the next window if this one has ended."""

    def cells(self) -> dict[str, Cell]:
        """What a checkpoint in mid-window holds."""
        return {}


class AccumulatingWindow(Window):
    """Sums are float32, unscaled and weighted, so the scale may differ between micro-batches."""

    def __init__(self, backend: Backend, f: Arithmetic, weights: Sequence[Weight], length: int) -> None:
        super().__init__(backend, f, weights)
        self._length = length
        self._sums = {w: backend.cell(f"window/sum/{w.name}", w.stored.shape, "float32") for w in weights}
        self._marks = {
            "position": backend.cell("window/position", (), "int32"),
            "total_weight": backend.cell("window/total_weight", (), "float32"),
            "bad_losses": backend.cell("window/bad_losses", (), "int32"),
            "used": backend.cell("window/used", (len(weights),), "float32"),
        }
        self._loss = backend.cell("window/loss", (), "float32")

    def at_start(self) -> Tensor | None:
        return self._marks["position"].read() < self._backend.ops.constant(1, "int32")

    def add(self, batch: Fields) -> Totals:
        ops, f, gradients = self._backend.ops, self._f, self._present(batch)
        counts = self._counts(batch)
        weight = f.number(1) if batch["weight"] is None else batch["weight"]
        share = f.div(weight, batch["divisor"])
        for bundle in bundles(self._backend, gradients):
            cells = [self._sums[w] for w in bundle.weights]
            part = f.mul(f.take(bundle.gather([gradients[w] for w in bundle.weights])), share)
            if batch["weight"] is not None:
                part = ops.where(counts, part, f.number(0))
            bundle.write(cells, f.add(bundle.read(cells), part))

        marks = self._marks
        present = ops.constant([float(w in gradients) for w in self._weights], "float32")
        marks["used"].write(ops.at_least(marks["used"].read(), present * ops.cast(counts, "float32")))
        marks["total_weight"].write(f.add(marks["total_weight"].read(), weight))
        marks["bad_losses"].write(marks["bad_losses"].read() + ops.cast(self._bad_loss(batch), "int32"))
        marks["position"].write(marks["position"].read() + ops.constant(1, "int32"))
        self._loss.write(batch["loss"])
        due = marks["position"].read() >= ops.constant(self._length, "int32")
        return self._totals(due, batch["loss"], [w for w in self._weights if w not in gradients])

    def so_far(self) -> Totals:
        ops = self._backend.ops
        return self._totals(ops.negate(self.at_start()), ops.sum(self._loss.read()), self._weights)

    def _totals(self, due: Tensor, loss: Tensor, doubtful: Sequence[Weight]) -> Totals:
        ops, zero = self._backend.ops, self._f.number(0)
        marks, used = self._marks["used"].read(), {}
        if doubtful:
            flags = dict(zip(self._weights, ops.unpack(marks, [()] * len(self._weights)), strict=True))
            used = {w: flags[w] > zero for w in doubtful}
        total = self._marks["total_weight"].read()
        return Totals(
            {w: cell.read() for w, cell in self._sums.items()},
            ops.where(total > zero, total, self._f.number(1)),
            due=due,
            counts=ops.max(marks) > zero,
            bad_loss=self._marks["bad_losses"].read() > ops.constant(0, "int32"),
            loss=loss,
            used=used,
        )

    def clear(self, due: Tensor) -> None:
        self._backend.when(due, functools.partial(self._empty, due))

    def _empty(self, due: Tensor, _: Tensor | None) -> None:
        ops = self._backend.ops
        for bundle in bundles(self._backend, self._weights):
            cells = [self._sums[w] for w in bundle.weights]
            bundle.write(cells, ops.where(due, self._f.number(0), bundle.read(cells)))
        for cell in self._marks.values():
            cell.write(ops.where(due, ops.constant(0, cell.dtype), cell.read()))

    def cells(self) -> dict[str, Cell]:
        return {f"sum/{w.name}": cell for w, cell in self._sums.items()} | self._marks | {"loss": self._loss}
