"""The gradients of a micro-batch or of a whole accumulation window, with what is known about them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ampbridge.backend import MicroBatch, Ops, Tensor, Weight


@dataclass(eq=False)
class AccumulatedGradients:
    """The mean gradient is `gradients[w] / divisor`. Each stage returns a new one, or changes this one."""

    gradients: Mapping[Weight, Tensor]
    divisor: Tensor
    weight: Tensor | None
    """Its share of a larger mean, or None for 1."""
    has_gradient: Tensor
    """For each trainable weight, above 0 if it has had a gradient."""
    surely_used: Sequence[Weight]
    """The weights that are known to have had one without a look at `has_gradient`."""
    bad_loss: Tensor
    found_inf: Tensor | None
    """For each trainable weight, above 0 if its gradient overflowed before the user edited it."""
    loss: Tensor
    """The last micro-batch's, on this replica."""
    due: Tensor
    """Whether the window ends now."""
    reduced: bool = False
    """Whether the gradients are already the replicas' mean of weighted sums. See `GradientSync`."""

    def has_any(self, ops: Ops) -> Tensor:
        """Whether there is anything to apply."""
        zero = ops.constant(0, "float32")
        anything = ops.constant(True, "bool") if self.surely_used else ops.max(self.has_gradient) > zero
        return anything if self.weight is None else ops.both(anything, self.weight > zero)

    def keep_only(self, ops: Ops, weights: Sequence[Weight], chosen: Collection[Weight]) -> None:
        """Forget the gradients of all `weights` but the `chosen` ones, and their overflows too."""
        mask = ops.constant([float(w in chosen) for w in weights], "float32")
        self.gradients = {w: g for w, g in self.gradients.items() if w in chosen}
        self.surely_used = [w for w in self.surely_used if w in chosen]
        self.has_gradient = self.has_gradient * mask
        self.found_inf = None if self.found_inf is None else self.found_inf * mask

    def maybe_unused(self, ops: Ops, weights: Sequence[Weight]) -> dict[Weight, Tensor]:
        """For each weight whose gradient may be mere zeros, a flag that holds if it is real."""
        surely_used = set(self.surely_used)
        unsure = [w for w in self.gradients if w not in surely_used]
        if not unsure:
            return {}
        counts = dict(zip(weights, ops.unpack(self.has_gradient, [()] * len(weights)), strict=True))
        return {w: counts[w] > ops.constant(0, "float32") for w in unsure}


def present(weights: Sequence[Weight], batch: MicroBatch) -> dict[Weight, Tensor]:
    return {w: g for w, g in zip(weights, batch["gradients"], strict=True) if g is not None}


def of_micro_batch(
    ops: Ops, weights: Sequence[Weight], batch: MicroBatch, *, replicated: bool = False
) -> AccumulatedGradients:
    gradients, share = present(weights, batch), batch["weight"]
    used = batch.get("reduced_in_backward", gradients)
    surely_used = [w for w in gradients if w in used]
    has_gradient = ops.constant([float(w in used) for w in weights], "float32")
    found_inf = None if batch["found_inf"] is None else ops.cast(batch["found_inf"], "float32")
    bad_loss = ops.negate(ops.isfinite(batch["loss"]))
    if share is not None:
        # A micro-batch of weight 0 is left out whole, because the mean loss over no items is NaN.
        zero = ops.constant(0, "float32")
        bad_share = ops.negate(ops.both(ops.isfinite(share), share >= zero))
        bad_loss = ops.either(ops.both(bad_loss, share > zero), bad_share)
        found_inf = None if found_inf is None else weighted(ops, share, found_inf)
        if "certain" in batch:
            surely_used = [weights[place] for place in batch["certain"]]
        # A replica that takes a weight for used must say so, or the others would not update it.
        if not (replicated and surely_used):
            has_gradient = weighted(ops, share, has_gradient)
    return AccumulatedGradients(
        gradients,
        batch["divisor"],
        weight=share,
        has_gradient=has_gradient,
        surely_used=surely_used,
        bad_loss=bad_loss,
        found_inf=found_inf,
        loss=batch["loss"],
        due=ops.constant(True, "bool"),
        reduced="reduced_in_backward" in batch,
    )


def weighted(ops: Ops, share: Tensor | None, value: Tensor) -> Tensor:
    """`value`, which has been multiplied by `share`, with no NaN left where that is 0."""
    zero = ops.constant(0, "float32")
    return value if share is None else ops.where(share > zero, value, zero)
