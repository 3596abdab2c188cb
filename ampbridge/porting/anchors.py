"""Holding two forward passes side by side. An anchor is a place where both have the output of paired layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array
from ampbridge.layouts.pairs import Pair, Pairing, connected
from ampbridge.porting.profiles import Profile, least_gap, pooled
from ampbridge.porting.watching import Call, Watched


@dataclass(frozen=True)
class Anchor:
    """It has several calls on a side where one layer stands for several, as a fused projection does."""

    ours: Sequence[Call]
    theirs: Sequence[Call]
    pairs: Sequence[Pair]

    @property
    def outputs(self) -> tuple[Profile, Profile]:
        ours, theirs = (pooled([call.outputs[0] for call in calls]) for calls in (self.ours, self.theirs))
        return ours, theirs

    @property
    def gap(self) -> float:
        if len(self.ours) == len(self.theirs) == 1:
            return least_gap(self.ours[0].outputs, self.theirs[0].outputs)
        return Profile.gap(*self.outputs)

    @property
    def is_attention(self) -> bool:
        """Whether a side is part of a built-in attention layer, whose call may be given other inputs than it is."""
        return any("heads" in piece.settings for pair in self.pairs for piece in (pair.source, pair.target))

    @property
    def is_doubtful(self) -> bool:
        """Whether equivalent models may differ here, as where one computes positions that it then drops."""
        is_custom = any("other" in (pair.source.kind, pair.target.kind) for pair in self.pairs)
        return is_custom or len({output.size for output in self.outputs}) > 1


class SideBySide:
    """Two passes on the same inputs, after the weights were copied along the `pairing`.

    Attributes:
        fault: The first anchor whose gap is beyond the `tolerance`, in the order in which the source ran.
        agreed: The anchors before it that agree.
    """

    def __init__(self, ours: Watched, theirs: Watched, pairing: Pairing, tolerance: float) -> None:
        self.ours, self.theirs, self.pairing, self.tolerance = ours, theirs, pairing, tolerance
        self.fault: Anchor | None = None
        self.agreed: list[Anchor] = []
        for anchor in sorted(self._anchors(), key=lambda anchor: anchor.ours[0].index):
            if anchor.gap <= tolerance:
                self.agreed, self.fault = [*self.agreed, anchor], None
            else:
                self.fault = self.fault or anchor
                if not anchor.is_doubtful:
                    break

    def _anchors(self) -> Iterator[Anchor]:
        for pairs in connected(self.pairing.pairs, lambda piece: piece.layer):
            sides = [(self.ours, [p.source for p in pairs]), (self.theirs, [p.target for p in pairs])]
            found = []
            for watched, pieces in sides:
                calls = [
                    call
                    for layer in dict.fromkeys(p.layer for p in pieces)
                    for call in watched.calls_of(layer)
                ]
                # The layer that holds a bare tensor need not end where its counterpart does, unless it is a leaf.
                is_bare = any(piece.kind == "other" for piece in pieces)
                is_usable = all(c.outputs and (not is_bare or (c.is_leaf and c.name)) for c in calls)
                found.append(sorted(calls, key=lambda call: call.index) if is_usable else [])
            ours, theirs = found
            if len(ours) == len(theirs) and len({call.name for call in ours}) == 1:
                yield from (Anchor([one], [other], pairs) for one, other in zip(ours, theirs, strict=True))
            elif ours and theirs:
                yield Anchor(ours, theirs, pairs)

    def are_same(self, ours: Sequence[Profile], theirs: Sequence[Profile]) -> bool:
        """Whether one of our tensors holds the values of one of theirs."""
        return least_gap(ours, theirs) <= self.tolerance

    @property
    def result_gap(self) -> float:
        """How far apart the results are, as a share of the largest. One pass may return more tensors."""
        ours, theirs = self.ours.results, self.theirs.results
        if sorted(self.ours.result_keys) == sorted(self.theirs.result_keys):
            theirs = [theirs[self.theirs.result_keys.index(key)] for key in self.ours.result_keys]
        if len(ours) == len(theirs):
            return max(map(_element_gap, ours, theirs), default=np.inf)
        few, many = sorted((ours, theirs), key=len)
        return max((min(_element_gap(one, other) for other in many) for one in few), default=np.inf)

    @property
    def results_agree(self) -> bool:
        return self.result_gap <= self.tolerance

    def suspects(self) -> list[Pair]:
        """The pairs of the fault, and then those that ran since the last anchor that agrees and have none."""
        start = self.agreed[-1].ours[0].index if self.agreed else -1
        end = self.fault.ours[0].index if self.fault else len(self.ours.calls)
        places = ((pair, self.ours.place_of(pair.source)) for pair in self.pairing.pairs)
        between = [pair for pair, place in places if place is not None and start < place <= end]
        return [*(self.fault.pairs if self.fault else ()), *between]


def _element_gap(ours: Array, theirs: Array) -> float:
    """The least gap under the layouts that equivalent models may give their results."""
    if ours.size != theirs.size:
        return np.inf
    moves = [(1, -1), (-1, 1), (0, 1)] if theirs.ndim > 2 else []
    turned = [view for move in moves if (view := np.moveaxis(theirs, *move)).shape == ours.shape]
    is_finite, gaps = np.isfinite(ours), [np.inf]
    for view in (theirs.reshape(ours.shape), *turned):
        if (
            np.array_equal(ours[~is_finite], view[~is_finite], equal_nan=True)
            and np.isfinite(view[is_finite]).all()
        ):
            gaps.append(np.abs(ours[is_finite] - view[is_finite]).max(initial=0))
    return float(min(gaps) / max(np.abs(ours[is_finite]).max(initial=0), 1e-30))
