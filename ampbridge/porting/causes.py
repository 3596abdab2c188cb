"""Why the gradients or the updates of two models differ although their forward passes agree."""

from collections.abc import Sequence

from ampbridge.comparison.recordings.cursor import RunCursor
from ampbridge.comparison.result import Difference
from ampbridge.layouts.differences import splits
from ampbridge.layouts.pairs import Pair, share
from ampbridge.porting.anchors import SideBySide
from ampbridge.porting.carrying import is_second_bias
from ampbridge.porting.locating import named, two_biases

SIDES = ("the original", "the port")


def later_cause(found: Difference, seen: SideBySide, runs: Sequence[RunCursor]) -> str:
    """A clause, or nothing if the comparison's own cause is as good."""
    pairing = seen.pairing
    if found.stage == "start":
        return _second_bias(seen)
    if found.tensor not in runs[0].names:
        left_out = "a tensor that the mapping leaves out gets a gradient, which counts in the norm"
        return (_second_bias(seen) or left_out) if found.what == "the norm" else ""
    index = runs[0].names.index(found.tensor)
    pair = pairing.pairs[index]
    if found.stage == "update":
        ours, theirs = pair.source.source in seen.ours.updated, pair.target.source in seen.theirs.updated
        if ours != theirs:
            return f"only {SIDES[theirs]} updates {found.tensor}, so check the training mode"
        own = "a constraint, a learning rate or a decay of its own"
        return (
            ""
            if runs[0].is_statistic[index] or found.is_rounding
            else f"one model gives {found.tensor} {own}"
        )
    if found.stage != "gradient" or found.what == "skipped" or found.is_rounding:
        return ""
    trains = [
        any(weight.trainable and weight.name == piece.source for weight in watched.backend.weights)
        for watched, piece in ((seen.ours, pair.source), (seen.theirs, pair.target))
    ]
    if trains[0] != trains[1]:
        return f"{found.tensor} is frozen in {SIDES[trains[0]]} only"
    norms = [run.unpack(run.current.gradients)["norm"][index] for run in runs]
    if bool(norms[0]) != bool(norms[1]):
        return f"no gradient reaches {found.tensor} in {SIDES[bool(norms[0])]}, so look for a detach or a stop_gradient"
    rows = [piece.settings.get("padding_idx") for piece in (pair.source, pair.target)]
    if rows[0] != rows[1]:
        values = f"{rows[0]} in the original and {rows[1]} in the port"
        return f"{named(pair.source.layer)} has padding_idx {values}, and that row gets no gradient"
    return (
        _tie(pair, pairing.pairs)
        or _starved_norm(seen)
        or ("times" in found.cause and found.cause)
        or _backward(pair, pairing.pairs[index + 1 :])
    )


def _second_bias(seen: SideBySide) -> str:
    for side, pieces in zip(SIDES, (seen.pairing.unpaired_source, seen.pairing.unpaired_target), strict=True):
        for piece in filter(is_second_bias, pieces):
            return two_biases(piece.layer, side)
    return ""


def _starved_norm(seen: SideBySide) -> str:
    for piece in (pair.source for pair in seen.pairing.pairs if pair.source.kind == "batch_norm"):
        if any(call.outputs[0].size <= 2 * piece.shape[0] for call in seen.ours.calls_of(piece.layer)):
            text = (
                "sees only two values in each channel, which leaves little but float64 noise in its gradient"
            )
            return f"{named(piece.layer)} {text}, so use a larger batch"
    return ""


def _tie(pair: Pair, pairs: Sequence[Pair]) -> str:
    turned = [Pair(p.target, p.source, p.by) for p in pairs if share(p.target) == share(pair.target)]
    for side, tied in zip(
        SIDES, ([p for p in pairs if share(p.source) == share(pair.source)], turned), strict=True
    ):
        if splits(tied):
            return f"only {side} ties {tied[0].source.name} to {tied[-1].source.name}"
    return ""


def _backward(pair: Pair, later: Sequence[Pair]) -> str:
    after = next((named(p.source.layer) for p in later if p.source.layer != pair.source.layer), "the loss")
    return (
        f"the forward passes agree, but the backward pass differs in {named(pair.source.layer)} or between "
        f"it and {after}, so look for a custom gradient, a detach or a tied weight"
    )
