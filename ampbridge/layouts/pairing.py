"""Deciding which tensor of one model is which of another. It sees only pieces: no values and no framework.

Tensors are paired in this order:
    as the user's mapping says
    built-in layers whose names agree
    built-in layers of one kind and shape, if both models have equally many: by the last part of their names, and
        then in their order
    bare tensors, which are those outside built-in layers: by name, then by role and order, then by order

A shape never decides a layout. So a bare matrix is paired with one of a built-in layer only through the mapping,
and a square bare matrix, which could be transposed without changing shape, is paired by name only.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from ampbridge.backend.layout import Piece
from ampbridge.layouts import names
from ampbridge.layouts.gates import with_gates_alike
from ampbridge.layouts.mapping import follow
from ampbridge.layouts.pairs import FreePieces, Pair, Pairing, grouped
from ampbridge.layouts.views import extent, fitted, is_square, is_vector

Layer: TypeAlias = Sequence[Piece]


def pair_pieces(source: Sequence[Piece], target: Sequence[Piece], mapping: Any = None) -> Pairing:
    """Pair what can be paired. Only a mapping that cannot be followed raises, as a SettingError."""
    return pair_rest(mapped(source, target, mapping))


def mapped(
    source: Sequence[Piece], target: Sequence[Piece], mapping: Any, *, cuts_gates: bool = True
) -> FreePieces:
    """A pairing that has only what the mapping says. A recording's pieces cannot be cut into an LSTM's gates."""
    rest = FreePieces(*(with_gates_alike(source, target) if cuts_gates else (source, target)))
    if mapping is not None:
        follow(rest, mapping, pair_pieces)
    return rest


def pair_rest(rest: FreePieces) -> Pairing:
    _layers_by_name(rest, names.plain)
    _layers_by_name(rest, names.usual)
    _layers_by_shape(rest, rest.free[0].values(), rest.free[1].values())
    _layers_by_shape(rest, *rest.unpaired())  # Without a tied layer that only one side spells out.
    trusted = names.agreeing(*([names.full_name(p) for p in side] for side in rest.unpaired()))
    _bare(rest, lambda p: names.full_name(p) if names.full_name(p) in trusted else None, "name")
    _bare(rest, lambda p: (names.role(p), extent(p)), "order")
    _bare(rest, extent, "order")
    # One side has a layer more: do not blame its whole series.
    _layers_by_name(rest, names.plain, trusting=True)
    return rest.pairing()


def layers_of(pieces: Iterable[Piece]) -> list[Layer]:
    """The built-in layers among some pieces."""
    return list(grouped((p for p in pieces if p.kind != "other"), lambda p: p.layer).values())


def take_layer(rest: FreePieces, ours: Layer, theirs: Layer, by: str, is_guess: bool = False) -> None:
    roles = {piece.role: piece for piece in theirs}
    for piece in ours:
        if piece.role in roles:
            _take(rest, piece, roles[piece.role], by, is_guess)
    rest.misfits |= {(0, ours[0].layer), (1, theirs[0].layer)}


def _take(rest: FreePieces, ours: Piece, theirs: Piece, by: str, is_guess: bool) -> None:
    if views := fitted(ours, theirs):
        rest.take(ours, theirs, Pair(*views, by, is_guess))


def _layers_by_name(rest: FreePieces, spelled: Callable[[str], str], *, trusting: bool = False) -> None:
    ours, theirs = (
        grouped(layers_of(free.values()), lambda layer: f"{layer[0].kind} {spelled(layer[0].layer)}")
        for free in rest.free
    )
    trusted = names.agreeing(ours, theirs)
    if trusting:
        trusted = {name for name in ours if name in theirs and not re.search(r"[ .]\d+$", name)}
    for name in ours:
        if name in trusted and len(ours[name]) == len(theirs[name]):
            for one, other in zip(ours[name], theirs[name], strict=True):
                take_layer(rest, one, other, "name", len(ours[name]) > 1)


def _layers_by_shape(rest: FreePieces, source: Iterable[Piece], target: Iterable[Piece]) -> None:
    ours, theirs = (
        grouped(
            layers_of(p for p in pieces if (side, p.layer) not in rest.misfits),
            lambda layer: (layer[0].kind, layer[0].shape),
        )
        for side, pieces in enumerate((source, target))
    )
    for key, layers in ours.items():
        if len(layers) == len(theirs.get(key, ())):
            _alike(rest, layers, theirs[key])


def _roles(layer: Layer) -> str:
    return " ".join(sorted(piece.role for piece in layer))


def _alike(rest: FreePieces, ours: Sequence[Layer], theirs: Sequence[Layer]) -> None:
    """Pair equally many layers of one shape. Whatever else tells them apart comes before their order."""

    def by_leaf(spelled: Callable[[str], str]) -> Callable[[Layer], str]:
        return lambda layer: "" if names.is_index(layer[0].layer) else spelled(layer[0].layer)

    keys = [(by_leaf(names.numbered_leaf), "name"), (by_leaf(names.leaf), "name"), (_roles, "order")]
    for key, by in [*keys, (lambda layer: "rest", "order")]:
        left, right = (
            grouped((layer for layer in layers if (side, layer[0].layer) not in rest.misfits), key)
            for side, layers in enumerate((ours, theirs))
        )
        for name in names.agreeing(left, right) - {""}:
            if len(left[name]) == len(right[name]):
                is_guess = len(left[name]) > 1
                for one, other in zip(left[name], right[name], strict=True):
                    take_layer(rest, one, other, "order" if is_guess else by, is_guess)


def _bare(rest: FreePieces, key: Callable[[Piece], Hashable], by: str) -> None:
    def may_meet(one: Piece, other: Piece) -> bool:
        bare = [one.kind, other.kind].count("other")
        return bare > 0 if is_vector(one) else bare == 2 and (by == "name" or not is_square(one))

    ours, theirs = (grouped(side, key) for side in rest.unpaired())
    for name, pieces in ours.items():
        if name is not None and len(pieces) == len(theirs.get(name, ())):
            couples = list(zip(pieces, theirs[name], strict=True))
            if all(may_meet(*couple) for couple in couples):
                for one, other in couples:
                    _take(rest, one, other, by, len(couples) > 1)
