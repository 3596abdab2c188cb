"""Pairing the tensors of two recordings. Where names differ, equal starting values show which is which."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ampbridge.backend import Array
from ampbridge.backend.layout import DataLayout, Piece
from ampbridge.comparison.recordings.fingerprints import distances, pooled
from ampbridge.comparison.recordings.recording import Recording
from ampbridge.layouts import names
from ampbridge.layouts.pairing import mapped, pair_rest
from ampbridge.layouts.pairs import Pair, Pairing, connected, grouped
from ampbridge.layouts.views import changes_of, extent, fitted, is_vector

_MOST_PARTS = 4
"""Of a fused tensor: attention has three, and an LSTM four."""


class Link(NamedTuple):
    """Tensors of A and of B that hold the same values, by their indices in the recordings."""

    ours: list[int]
    theirs: list[int]
    in_order: bool
    """False if they were recorded in different arrangements, so that only their values can be compared."""


def link(a: Recording, b: Recording, mapping: Mapping[Any, Any] | None) -> tuple[list[Link], Pairing]:
    """Pair the tensors of two runs.

    Args:
        a: Run A.
        b: Run B.
        mapping: The layers that the user paired or left out.

    Returns:
        The links in A's order, and the pairing that they come from.
    """
    matcher = _Matcher(a, b, mapping or None)
    pairing = matcher.pairing()
    links = []
    for pairs in connected(pairing.pairs, lambda piece: piece.name):
        ours = list(dict.fromkeys(matcher.indices[0][pair.source.name] for pair in pairs))
        theirs = list(dict.fromkeys(matcher.indices[1][pair.target.name] for pair in pairs))
        (pair, *more), recorded = pairs, (a.pieces[ours[0]].axes, b.pieces[theirs[0]].axes)
        is_plain = not (more or changes_of(pair.source) or changes_of(pair.target) or pair.by == "values")
        links.append(Link(ours, theirs, is_plain and (pair.source.axes, pair.target.axes) == recorded))
    return links, pairing


class _Matcher:
    def __init__(self, a: Recording, b: Recording, mapping: Mapping[Any, Any] | None) -> None:
        self._runs, self._mapping = (a, b), mapping
        self.indices = [{piece.name: index for index, piece in enumerate(run.pieces)} for run in (a, b)]
        self._rest = mapped(a.pieces, b.pieces, mapping, cuts_gates=False)
        is_moved = DataLayout.of(a.pieces).channels_last != DataLayout.of(b.pieces).channels_last
        layers = [piece for piece in a.pieces if is_moved and not is_vector(piece)]
        self._map_makers = {
            x.layer for x, y in itertools.pairwise(layers) if x.kind == "linear" and "conv" in y.kind
        }
        """The linear layers of A whose outputs become a feature map, which B lays out otherwise."""

    def _start(self, side: int, piece: Piece) -> Array:
        return self._runs[side].initial_weights[self.indices[side][piece.name]]  # type: ignore[no-any-return]

    def _digest(self, side: int, piece: Piece) -> Hashable:
        return int(self._start(side, piece)["digest"]), extent(piece)

    def _values(self, side: int, *pieces: Piece) -> Hashable:
        return int(pooled(np.array([self._start(side, piece) for piece in pieces]))["digest"])

    def _take(self, ours: Piece, theirs: Piece, by: str) -> None:
        """`by` is `values` if the two hold them in other places."""
        self._rest.take(ours, theirs, Pair(*(fitted(ours, theirs) or (ours, theirs)), by))
        self._rest.misfits |= {(0, ours.layer), (1, theirs.layer)}

    def _groups(self, key: Callable[[int, Piece], Hashable]) -> Iterable[tuple[list[Piece], list[Piece]]]:
        ours, theirs = (
            grouped(free, functools.partial(key, side)) for side, free in enumerate(self._rest.unpaired())
        )
        return [(pieces, theirs[name]) for name, pieces in ours.items() if name in theirs]

    def pairing(self) -> Pairing:
        a, b = self._runs
        usual = pair_rest(mapped(a.pieces, b.pieces, self._mapping, cuts_gates=False))
        is_right = all(self._digest(0, p.source) == self._digest(1, p.target) for p in usual.pairs)
        if usual.complete and is_right and not any(pair.is_guess for pair in usual.pairs):
            return usual
        free = [{piece.name: piece for piece in side.values()} for side in self._rest.free]
        for pair in usual.pairs:
            is_named = names.full_name(pair.source) == names.full_name(pair.target) and not names.is_index(
                pair.source.layer
            )
            if is_named and pair.by == "name":
                self._rest.take(free[0][pair.source.name], free[1][pair.target.name], pair)
        taken = len(self._rest.pairs)
        for ours, theirs in self._groups(self._digest):
            if len(ours) == len(theirs) == 1:
                self._take(ours[0], theirs[0], "digest")
        for ours, theirs in self._groups(self._values):
            if len(ours) == len(theirs) == 1 and self._may_be_rearranged(ours[0], theirs[0]):
                self._take(ours[0], theirs[0], "values")
            elif len(ours) == len(theirs) == 1 and ours[0].shape == theirs[0].shape:
                self._take(ours[0], theirs[0], "digest")
        self._fused()
        self._layer_mates()
        for ours, theirs in self._groups(lambda side, piece: (self._digest(side, piece), names.role(piece))):
            if len(ours) == len(theirs):
                self._equal_starts(ours, theirs)
        self._layer_mates()
        return pair_rest(self._rest) if len(self._rest.pairs) > taken else usual

    def _fused(self) -> None:
        """A matrix of one run holds the values of several neighbours in the other."""
        for side in (0, 1):
            free = [[piece for piece in pieces if not is_vector(piece)] for pieces in self._rest.unpaired()]
            wholes = {self._values(side, piece): piece for piece in free[side]}
            for count in range(2, _MOST_PARTS + 1):
                for start in range(len(free[not side]) - count + 1):
                    parts = free[not side][start : start + count]
                    if whole := wholes.pop(self._values(not side, *parts), None):
                        self._take_all(*(([whole], parts) if side == 0 else (parts, [whole])), "values")

    def _take_all(self, ours: Sequence[Piece], theirs: Sequence[Piece], by: str) -> None:
        for one in ours:
            for other in theirs:
                self._take(one, other, by)

    def _layer_mates(self) -> None:
        """What is left of layers that have met goes together by role, as a bias of zeros does."""
        free = [
            grouped(side, lambda piece: (piece.layer, names.role(piece))) for side in self._rest.unpaired()
        ]
        for pairs in connected(self._rest.pairs, lambda piece: piece.layer):
            layers = (
                dict.fromkeys(p.source.layer for p in pairs),
                dict.fromkeys(p.target.layer for p in pairs),
            )
            for role in dict.fromkeys(role for layer, role in free[0] if layer in layers[0]):
                ours, theirs = (
                    [p for layer in layers[s] for p in free[s].get((layer, role), ())] for s in (0, 1)
                )
                sizes = {sum(p.source_size // p.parts for p in side) for side in (ours, theirs)}
                if (
                    len(sizes) == 1
                    and all(map(is_vector, (*ours, *theirs)))
                    and 1 in (len(ours), len(theirs))
                ):
                    self._take_all(ours, theirs, "values" if ours[0].layer in self._map_makers else "digest")

    def _equal_starts(self, ours: list[Piece], theirs: list[Piece]) -> None:
        """Fresh norms all start alike, and only the first update tells them apart. Others are left to their order."""
        if len(ours) == 1:
            self._take(ours[0], theirs[0], "digest")
            return
        after = [run.first_update for run in self._runs]
        if after[0] is None or after[1] is None:
            return
        for piece in ours:
            moved = after[0][self.indices[0][piece.name]]
            gaps = distances(moved, after[1][[self.indices[1][other.name] for other in theirs]])
            if gaps.min() < distances(moved, self._start(0, piece)) / 4:
                self._take(piece, theirs.pop(int(gaps.argmin())), "digest")

    def _may_be_rearranged(self, ours: Piece, theirs: Piece) -> bool:
        """Whether a right port may hold the values in other places. Mostly that is a defect, in two built-in layers."""
        is_flattened = ours.settings.get("flattened") != theirs.settings.get("flattened")
        is_map = is_flattened or "normalized_shape" in ours.settings or ours.layer in self._map_makers
        return is_map or "other" in (ours.kind, theirs.kind)
