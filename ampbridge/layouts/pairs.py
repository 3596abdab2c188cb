"""Which tensor of one model is which of another, as plain data."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ampbridge.backend.layout import Piece
from ampbridge.layouts.views import slices
from ampbridge.spec import checks

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Pair:
    """`view_of` gives both pieces the same shape and the same meaning."""

    source: Piece
    target: Piece
    by: str
    """mapping, name, order or example."""
    is_guess: bool = False
    """Whether only the order chose it among several that would fit."""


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
    """The framework's own name for it, with the part that is meant if that is not the whole tensor."""
    name = piece.source if piece.parts == 1 else f"{piece.source} [{piece.name}]"
    return name + "".join(f"[{start}:{stop}]" for _, start, stop in slices(piece))


def listed(pieces: Sequence[Piece]) -> str:
    """For a message: names and stored shapes."""
    return ", ".join(f"{label(piece)[:200]!r} {piece.view}" for piece in pieces) or "nothing"


def share(piece: Piece) -> tuple[str, int]:
    """The same for pieces that are tied, and for the slices of one."""
    return piece.source, piece.part


def region(piece: Piece) -> tuple[object, ...]:
    """The same for pieces that are tied."""
    return *share(piece), slices(piece)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def connected(pairs: Iterable[Pair], key: Callable[[Piece], str]) -> list[list[Pair]]:
    """Group the pairs that share a `key` on either side, directly or through others."""
    pairs, leaders = list(pairs), dict[tuple[int, str], tuple[int, str]]()

    def leader(node: tuple[int, str]) -> tuple[int, str]:
        while leaders.get(node, node) != node:
            node = leaders[node]
        return node

    for pair in pairs:
        leaders[leader((1, key(pair.target)))] = leader((0, key(pair.source)))
    return list(grouped(pairs, lambda pair: leader((0, key(pair.source)))).values())


class FreePieces:
    """A pairing that is being made. Side 0 is the source, and side 1 the target."""

    def __init__(self, source: Sequence[Piece], target: Sequence[Piece]) -> None:
        self.all = source, target
        self.free = {id(p): p for p in source}, {id(p): p for p in target}
        self.pairs: list[Pair] = []
        self.misfits: set[tuple[int, str]] = set()
        """Side and layer, of layers that have met. What is left of such a layer meets no other by order."""

    def take(self, ours: Piece, theirs: Piece, pair: Pair) -> None:
        """Add a `pair`, which shows the pieces `ours` and `theirs` or parts of them."""
        self.pairs.append(pair)
        self.free[0].pop(id(ours), None)
        self.free[1].pop(id(theirs), None)

    def unpaired(self) -> tuple[tuple[Piece, ...], tuple[Piece, ...]]:
        done = {share(p.source) for p in self.pairs}, {share(p.target) for p in self.pairs}
        source, target = (tuple(p for p in self.free[s].values() if share(p) not in done[s]) for s in (0, 1))
        return source, target

    def pairing(self) -> Pairing:
        places = {piece.name: place for place, piece in enumerate(self.all[0])}
        return Pairing(tuple(sorted(self.pairs, key=lambda pair: places[pair.source.name])), *self.unpaired())
