"""Deciding which tensor of one model is which of another. It sees only pieces: no values and no framework.

Tensors are paired in this order:
    as the user's mapping says
    built-in layers whose names agree
    built-in layers of one kind and shape, in their order, if both models have equally many
    bare tensors, which are those outside built-in layers: by name, then by role and order, then by order

A shape never decides a layout. So a bare matrix is paired with one of a built-in layer only through the mapping,
and a square bare matrix, which could be transposed without changing shape, is paired by name only.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ampbridge.backend.layout import Piece
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError

T = TypeVar("T")
_SYNONYMS = {
    "kernel": "weight",
    "gamma": "weight",
    "scale": "weight",
    "w": "weight",
    "beta": "bias",
    "b": "bias",
}


@dataclass(frozen=True)
class Pair:
    """`view_of` gives both pieces the same shape and the same meaning."""

    source: Piece
    target: Piece
    by: str
    """mapping, name or order."""


@dataclass(frozen=True)
class Pairing:
    pairs: tuple[Pair, ...]
    """In the source's order."""
    unpaired_source: tuple[Piece, ...] = ()
    unpaired_target: tuple[Piece, ...] = ()
    """Neither list has what the mapping leaves out, nor a tied tensor that is paired under another name."""

    @property
    def complete(self) -> bool:
        return not self.unpaired_source and not self.unpaired_target

    def __str__(self) -> str:
        return "\n".join(
            checks.printable(f"{label(p.source)} -> {label(p.target)} (by {p.by})") for p in self.pairs
        )


def label(piece: Piece) -> str:
    """The framework's own name for it, with its common name if it is only a part of that tensor."""
    return piece.source if piece.parts == 1 else f"{piece.source} [{piece.name}]"


def share(piece: Piece) -> tuple[str, int]:
    """The same for pieces that are tied."""
    return piece.source, piece.part


def is_square(piece: Piece) -> bool:
    """Whether it would fit with two of its axes exchanged."""
    sizes = [size for size in piece.view if size > 1]
    return len(set(sizes)) < len(sizes)


def pair_pieces(
    source: Sequence[Piece], target: Sequence[Piece], mapping: Mapping[Any, Any] | None = None
) -> Pairing:
    """Pair what can be paired. Only a mapping that cannot be followed raises, as a SettingError."""
    pairs: list[Pair] = []
    rest = _Rest(source, target, pairs)
    if mapping is not None:
        rest.follow(mapping)
    rest.pair_all()
    places = {piece.name: place for place, piece in enumerate(source)}
    pairs.sort(key=lambda pair: places[pair.source.name])
    return Pairing(tuple(pairs), *rest.unpaired())


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _plain(name: str) -> str:
    return re.sub(r"[._/]+", ".", name.lower()).strip(".")


def _role(piece: Piece) -> str:
    role = _plain(piece.role)
    return _SYNONYMS.get(role, role)


def _full_name(piece: Piece) -> str:
    return _plain(f"{piece.layer}.{_role(piece)}")


def _agreeing(ours: Iterable[str], theirs: Iterable[str]) -> set[str]:
    """The names on both sides that can be trusted.

    A number is trusted only if its whole series agrees: layer 2 of torch's Sequential, which counts the
    activations, is not layer 2 of Keras's.
    """
    left, right = (_grouped(names, lambda name: re.sub(r"\d+", "#", name)) for names in (ours, theirs))
    return {name for stem, names in left.items() if set(names) == set(right.get(stem, ())) for name in names}


def _is_vector(piece: Piece) -> bool:
    return sum(size > 1 for size in piece.view) <= 1


def _extent(piece: Piece) -> tuple[int, ...]:
    return (piece.source_size // piece.parts,) if _is_vector(piece) else piece.shape


class _Rest:
    """The pieces of both sides that are still free."""

    def __init__(self, source: Sequence[Piece], target: Sequence[Piece], pairs: list[Pair]) -> None:
        self._all = source, target
        self._free = {id(p): p for p in source}, {id(p): p for p in target}
        self._pairs = pairs
        self._misfits: set[tuple[int, str]] = set()
        """Side and layer, where the names agree. What is left of such a layer meets no other by order."""

    def unpaired(self) -> tuple[tuple[Piece, ...], tuple[Piece, ...]]:
        done = {share(p.source) for p in self._pairs}, {share(p.target) for p in self._pairs}
        source, target = (tuple(p for p in self._free[s].values() if share(p) not in done[s]) for s in (0, 1))
        return source, target

    def _take(self, ours: Piece, theirs: Piece, by: str, transposed: bool = False) -> bool:
        """Pair two pieces if they fit. Where a layout is not known, or is overruled, both count as stored."""
        source, target = ours, theirs
        if transposed or "other" in (ours.kind, theirs.kind):
            turned = tuple(reversed(range(len(ours.view)))) if transposed else None
            source, target = replace(ours, axes=turned), replace(theirs, axes=None)
            if _is_vector(source) and _extent(source) == _extent(target):
                source, target = (
                    replace(p, view=_extent(p), axes=None, columns=False) for p in (ours, theirs)
                )
        if source.shape != target.shape:
            return False
        self._pairs.append(Pair(source, target, by))
        self._free[0].pop(id(ours), None)
        self._free[1].pop(id(theirs), None)
        return True

    # Without a mapping

    def pair_all(self) -> None:
        self._layers_by_name(trusting=False)
        self._layers_by_order(self._free[0].values(), self._free[1].values())
        self._layers_by_order(*self.unpaired())  # Without a tied layer that only one side spells out.
        names = _agreeing(*([_full_name(p) for p in side] for side in self.unpaired()))
        self._bare(lambda p: _full_name(p) if _full_name(p) in names else None, "name")
        self._bare(lambda p: (_role(p), _extent(p)), "order")
        self._bare(_extent, "order")
        self._layers_by_name(trusting=True)  # One side has a layer more: do not blame its whole series.

    def _layers(self, pieces: Iterable[Piece]) -> list[list[Piece]]:
        return list(_grouped((p for p in pieces if p.kind != "other"), lambda p: p.layer).values())

    def _take_layer(self, ours: Sequence[Piece], theirs: Sequence[Piece], by: str) -> None:
        roles = {piece.role: piece for piece in theirs}
        for piece in ours:
            if piece.role in roles:
                self._take(piece, roles[piece.role], by)
        self._misfits |= {(0, ours[0].layer), (1, theirs[0].layer)}

    def _layers_by_name(self, *, trusting: bool) -> None:
        ours, theirs = (
            _grouped(self._layers(free.values()), lambda layer: f"{layer[0].kind} {_plain(layer[0].layer)}")
            for free in self._free
        )
        names = _agreeing(map(str, ours), map(str, theirs))
        if trusting:
            names = {str(n) for n in ours if n in theirs and not re.search(r"[ .]\d+$", str(n))}
        for name in ours:
            if name in names and len(ours[name]) == len(theirs[name]):
                for one, other in zip(ours[name], theirs[name], strict=True):
                    self._take_layer(one, other, "name")

    def _layers_by_order(self, source: Iterable[Piece], target: Iterable[Piece]) -> None:
        ours, theirs = (
            _grouped(
                self._layers(p for p in pieces if (side, p.layer) not in self._misfits),
                lambda layer: (layer[0].kind, layer[0].shape),
            )
            for side, pieces in enumerate((source, target))
        )
        for key, layers in ours.items():
            if len(layers) == len(theirs.get(key, ())):
                for one, other in zip(layers, theirs[key], strict=True):
                    self._take_layer(one, other, "order")

    def _bare(self, key: Callable[[Piece], Hashable], by: str) -> None:
        def may_meet(one: Piece, other: Piece) -> bool:
            bare = [one.kind, other.kind].count("other")
            return bare > 0 if _is_vector(one) else bare == 2 and (by == "name" or not is_square(one))

        ours, theirs = (_grouped(side, key) for side in self.unpaired())
        for name, pieces in ours.items():
            if name is not None and len(pieces) == len(theirs.get(name, ())):
                couples = list(zip(pieces, theirs[name], strict=True))
                if all(may_meet(*couple) for couple in couples):
                    for one, other in couples:
                        self._take(one, other, by)

    # With one

    def follow(self, mapping: Mapping[Any, Any]) -> None:
        if not isinstance(mapping, Mapping):
            raise SettingError(
                f"mapping must be a dict from the source's names to the target's; got {checks.shown(mapping)}."
            )
        entries = [(self._named(0, k), k, v) for k, v in mapping.items() if k is not None and v is not None]
        left_out = [(side, p) for k, v in mapping.items() for side, p in self._left_out(k, v)]
        # The narrowest entry first, so that a tensor's entry overrules its layer's.
        entries.sort(key=lambda entry: len(entry[0]))
        for pieces, name, value in entries:
            self._entry([p for p in pieces if (0, p) not in left_out] or pieces, name, value)
        for side, piece in left_out:
            self._free[side].pop(id(piece), None)

    def _matches(self, side: int, name: str) -> list[Piece]:
        pieces = self._all[side]
        tensor = [p for p in pieces if p.name == name] or [p for p in pieces if p.source == name]
        if tensor:
            return [tied[0] for tied in _grouped(tensor, share).values()]
        layer = [p for p in pieces if f"{p.layer}.".startswith(f"{name}.")]
        return layer or [p for p in pieces if p.source.startswith(f"{name}.")]

    def _named(self, side: int, name: object) -> list[Piece]:
        found = self._matches(side, name) if isinstance(name, str) else []
        if not found:
            known = list(dict.fromkeys(n for p in self._all[side] for n in (p.layer, p.source) if n))
            raise SettingError(
                f"The mapping names {checks.shown(name)}, and the {('source', 'target')[side]} has no such layer "
                f"or tensor.{checks.suggestion(str(name), known)} Its names start {checks.shown(known[:6])}."
            )
        return found

    def _left_out(self, name: Any, value: Any) -> list[tuple[int, Piece]]:
        if name is None:
            names = value if isinstance(value, list | tuple | set) else [value]
            return [(1, piece) for each in names for piece in self._named(1, each)]
        if value is not None:
            return []
        theirs = self._matches(1, name) if isinstance(name, str) else []
        ours = self._matches(0, name) if theirs else self._named(0, name)
        if ours and name.partition(".")[0].isdigit():  # A Sequential's index says nothing of the other model.
            theirs = []
        return [(0, piece) for piece in ours] + [(1, piece) for piece in theirs]

    def _entry(self, pieces: Sequence[Piece], name: str, value: Any) -> None:
        transposed = isinstance(value, tuple | list) and len(value) == 2 and value[1] == "transposed"
        other = value[0] if transposed else value
        if not isinstance(other, str):
            raise SettingError(
                f"The mapping gives {name!r} {checks.shown(value)}. Give a name of the target, "
                "(name, 'transposed'), or None to leave it out."
            )
        named = self._named(1, other)
        ours = [p for p in pieces if id(p) in self._free[0]] or pieces
        theirs = [p for p in named if id(p) in self._free[1]]
        if not theirs:
            raise SettingError(f"The mapping gives the target's {other!r} more than one source.")
        couples = self._couples(ours, theirs)
        if not couples:
            raise SettingError(
                f"The mapping pairs {name!r} with {other!r}, but their tensors do not correspond: "
                f"{listed(ours)} against {listed(theirs)}. Name the tensors one by one."
            )
        for one, partner in couples:
            if not self._take(one, partner, "mapping", transposed):
                how = ", transposed" if transposed else ""
                hint = (
                    "" if transposed else f" If one is the other's transpose, give ({other!r}, 'transposed')."
                )
                raise SettingError(
                    f"The mapping pairs {listed([one])} with {listed([partner])}{how}, and their shapes do not "
                    f"fit.{hint}"
                )
        self._misfits |= {(side, p.layer) for couple in couples for side, p in enumerate(couple)}

    @staticmethod
    def _couples(ours: Sequence[Piece], theirs: Sequence[Piece]) -> list[tuple[Piece, Piece]]:
        """Within one entry: a tensor with a tensor, a layer with a layer by role, or else as whole models."""
        if len(ours) == len(theirs) == 1:
            return [(ours[0], theirs[0])]
        if len({p.layer for p in ours}) == len({p.layer for p in theirs}) == 1:
            roles = {_role(p): p for p in theirs}
            if couples := [(p, roles[_role(p)]) for p in ours if _role(p) in roles]:
                return couples
        left, right = ({p.name: p for p in side} for side in (ours, theirs))
        return [(left[p.source.name], right[p.target.name]) for p in pair_pieces(ours, theirs).pairs]


def listed(pieces: Sequence[Piece]) -> str:
    """For a message: names and stored shapes."""
    return ", ".join(f"{label(piece)[:200]!r} {piece.view}" for piece in pieces) or "nothing"
