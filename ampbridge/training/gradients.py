"""The gradients of a micro-batch or of a window, with what the decision needs to know about them."""

from collections.abc import Mapping, Sequence

from ampbridge.backend import Fields, Ops, Tensor, Weight


class Totals:
    """The mean gradient is `gradients[w] / divisor`. Each stage returns a new one, or changes this one."""

    def __init__(
        self,
        gradients: Mapping[Weight, Tensor],
        divisor: Tensor,
        *,
        weight: Tensor | None,
        marks: Tensor,
        certain: Sequence[Weight],
        bad_loss: Tensor,
        spoiled: Tensor | None,
        loss: Tensor,
        due: Tensor,
    ) -> None:
        self.gradients, self.divisor = gradients, divisor
        self.weight = weight
        """Its share of a larger mean; None for 1."""
        self.marks = marks
        """For each trainable weight, above 0 if it has had a gradient."""
        self.certain = certain
        """The weights known to have had one without a look at `marks`."""
        self.bad_loss = bad_loss
        self.spoiled = spoiled
        """For each trainable weight, above 0 if it overflowed before the user edited it."""
        self.loss = loss
        """The last micro-batch's, on this replica."""
        self.due = due
        """Whether the window ends now."""
        self.reduced = False
        """Whether the gradients are already the replicas' mean of weighted sums; see `Exchange`."""

    def counts(self, ops: Ops) -> Tensor:
        """Whether there is anything to apply."""
        zero = ops.constant(0, "float32")
        anything = ops.constant(True, "bool") if self.certain else ops.max(self.marks) > zero
        return anything if self.weight is None else ops.both(anything, self.weight > zero)

    def doubts(self, ops: Ops, weights: Sequence[Weight]) -> dict[Weight, Tensor]:
        """For each weight whose gradient may be mere zeros: whether it is real."""
        certain = set(self.certain)
        doubtful = [w for w in self.gradients if w not in certain]
        if not doubtful:
            return {}
        marks = dict(zip(weights, ops.unpack(self.marks, [()] * len(weights)), strict=True))
        return {w: marks[w] > ops.constant(0, "float32") for w in doubtful}


def present(weights: Sequence[Weight], batch: Fields) -> dict[Weight, Tensor]:
    return {w: g for w, g in zip(weights, batch["gradients"], strict=True) if g is not None}


def of_micro_batch(ops: Ops, weights: Sequence[Weight], batch: Fields) -> Totals:
    gradients, share = present(weights, batch), batch["weight"]
    used = batch.get("folded", gradients)
    bad_loss = ops.negate(ops.isfinite(batch["loss"]))
    if share is not None:
        # A micro-batch of weight 0 is left out whole: the mean loss over no items is NaN.
        zero = ops.constant(0, "float32")
        bad_share = ops.negate(ops.both(ops.isfinite(share), share >= zero))
        bad_loss = ops.either(ops.both(bad_loss, share > zero), bad_share)
    totals = Totals(
        gradients,
        batch["divisor"],
        weight=share,
        marks=ops.constant([float(w in used) for w in weights], "float32"),
        certain=[w for w in gradients if w in used],
        bad_loss=bad_loss,
        spoiled=None if batch["spoiled"] is None else ops.cast(batch["spoiled"], "float32"),
        loss=batch["loss"],
        due=ops.constant(True, "bool"),
    )
    totals.reduced = "folded" in batch
    return totals


def weighted(ops: Ops, share: Tensor | None, value: Tensor) -> Tensor:
    """`value`, which has been multiplied by `share`, with no NaN left where that is 0."""
    zero = ops.constant(0, "float32")
    return value if share is None else ops.where(share > zero, value, zero)
