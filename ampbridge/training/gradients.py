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
    """Its share of a larger mean. None is 1, or surely above 0 where no larger mean follows."""
    has_gradient: Tensor
    """For each trainable weight, above 0 if it has had a gradient."""
    surely_used: Sequence[Weight]
    """The weights that are known to have had one without a look at `has_gradient`."""
    bad_loss: Tensor
    found_inf: Tensor | None
    """For each trainable weight, above 0 if its gradient overflowed before the user edited it."""
    loss: Tensor
    """The last micro-batch's, on this replica."""
    due: Tensor | None
    """Whether the window ends now, or None if it surely does."""
    reduced: bool = False
    """Whether the gradients are already the replicas' mean of weighted sums. See `GradientSync`."""
    used_together: Sequence[Sequence[Weight]] | None = None
    """If the host knows: all other weights that may be used, in sets that the same micro-batches used."""

    def is_live(self, ops: Ops) -> Tensor | None:
        """Whether the window ends now and has anything to apply, or None if it surely does."""
        zero = ops.constant(0, "float32")
        anything = None if self.surely_used else ops.max(self.has_gradient) > zero
        return both(ops, self.due, both(ops, anything, None if self.weight is None else self.weight > zero))

    def keep_only(self, ops: Ops, weights: Sequence[Weight], chosen: Collection[Weight]) -> None:
        """Forget the gradients of all `weights` but the `chosen` ones, and their overflows too."""
        mask = ops.constant([float(w in chosen) for w in weights], "float32")
        self.gradients = {w: g for w, g in self.gradients.items() if w in chosen}
        self.surely_used = [w for w in self.surely_used if w in chosen]
        self.has_gradient = self.has_gradient * mask
        self.found_inf = None if self.found_inf is None else self.found_inf * mask

    def possibly_used(self) -> dict[Weight, Tensor]:
        """The gradients, less the zeros of the weights that the host knows to be unused."""
        if self.used_together is None:
            return dict(self.gradients)
        used = {*self.surely_used, *[w for members in self.used_together for w in members]}
        return {w: g for w, g in self.gradients.items() if w in used}

    def maybe_unused(self, ops: Ops, weights: Sequence[Weight]) -> list[tuple[list[Weight], Tensor]]:
        """Sets of weights whose gradients may be mere zeros, each with a flag that holds if they are real."""
        if len(self.surely_used) == len(weights):
            return []
        surely_used = set(self.surely_used)
        sets = [[w] for w in self.gradients] if self.used_together is None else self.used_together
        unsure = [[w for w in members if w in self.gradients and w not in surely_used] for members in sets]
        if not any(unsure):
            return []
        flags = ops.unpack(self.has_gradient > ops.constant(0, "float32"), [()] * len(weights))
        flag_of = dict(zip(weights, flags, strict=True))
        return [(members, flag_of[members[0]]) for members in unsure if members]


def both(ops: Ops, a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The logical and of two flags, where None stands for one that surely holds."""
    if a is None or b is None:
        return b if a is None else a
    return ops.both(a, b)


def present(weights: Sequence[Weight], batch: MicroBatch) -> dict[Weight, Tensor]:
    return {w: g for w, g in zip(weights, batch["gradients"], strict=True) if g is not None}


def of_micro_batch(
    ops: Ops, weights: Sequence[Weight], batch: MicroBatch, *, replicated: bool = False
) -> AccumulatedGradients:
    gradients, share = present(weights, batch), batch["weight"]
    used = batch.get("reduced_in_backward", gradients)
    surely_used = [w for w in gradients if w in used]
    flags = [1.0] * len(weights) if len(used) == len(weights) else [float(w in used) for w in weights]
    has_gradient = ops.constant(flags, "float32")
    found_inf = None if batch["found_inf"] is None else ops.cast(batch["found_inf"], "float32")
    bad_loss = ops.negate(ops.isfinite(batch["loss"]))
    if share is not None and not batch.get("counts"):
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
        due=None,
        reduced="reduced_in_backward" in batch,
    )


def weighted(ops: Ops, share: Tensor | None, value: Tensor) -> Tensor:
    """`value`, which has been multiplied by `share`, with no NaN left where that is 0."""
    zero = ops.constant(0, "float32")
    return value if share is None else ops.where(share > zero, value, zero)
