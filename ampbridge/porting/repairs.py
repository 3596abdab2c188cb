"""Other pairings to try where two passes part. Each changes only what names and the mapping have left open."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ampbridge.backend import Piece, Shape
from ampbridge.layouts import names
from ampbridge.layouts.pairs import Pair, Pairing, grouped
from ampbridge.layouts.views import (
    changes_of,
    is_square,
    is_vector,
    normalized_shape,
    transposed,
    unchanged,
    with_channels_moved,
)
from ampbridge.porting.anchors import SideBySide
from ampbridge.porting.profiles import Profile

_MOST_OF_A_KIND = 8
"""Each costs a forward pass."""


def repairs(seen: SideBySide) -> Iterator[Pairing]:
    for kind in (_exchanged, _reordered, _siblings, _transposed):
        yield from itertools.islice(kind(seen), _MOST_OF_A_KIND)


def _with(pairing: Pairing, changes: Mapping[int, Pair]) -> Pairing:
    """The pairing with other pairs in the place of those that have these ids."""
    return replace(pairing, pairs=tuple(changes.get(id(pair), pair) for pair in pairing.pairs))


# Layers of one shape that only their order has paired


def _guessed(seen: SideBySide) -> dict[str, list[Pair]]:
    """Their pairs by the source's layer."""
    return grouped((pair for pair in seen.pairing.pairs if pair.is_guess), lambda pair: pair.source.layer)


def _signature(pairs: Sequence[Pair]) -> tuple[object, ...]:
    return tuple((p.source.kind, p.source.role, p.source.shape, p.target.kind, p.target.role) for p in pairs)


def _dealt(pairing: Pairing, layers: Sequence[Sequence[Pair]], donors: Sequence[Sequence[Pair]]) -> Pairing:
    """Give each of the `layers` the target that the donor in its place has."""
    couples = (zip(layer, donor, strict=True) for layer, donor in zip(layers, donors, strict=True))
    return _with(pairing, {id(p): replace(p, target=q.target) for p, q in itertools.chain(*couples)})


def _exchanged(seen: SideBySide) -> Iterator[Pairing]:
    """Parallel branches run in another order. The right partner is the one that is given the same input."""
    guessed = _guessed(seen)
    done = {pair.source.layer for anchor in seen.agreed for pair in anchor.pairs}
    for name in dict.fromkeys(p.source.layer for p in seen.suspects() if p.source.layer in guessed):
        own = guessed[name]
        inputs = [one for call in seen.ours.calls_of(name) for one in call.inputs]
        others = [
            o for n, o in guessed.items() if n != name and n not in done and _signature(o) == _signature(own)
        ]
        given = [[x for call in seen.theirs.calls_of(o[0].target.layer) for x in call.inputs] for o in others]
        fitting = [
            other for other, theirs in zip(others, given, strict=True) if seen.are_same(inputs, theirs)
        ]
        for other in fitting or others[:2]:  # A padding layer before it hides the input.
            yield _dealt(seen.pairing, [own, other], [other, own])


def _families(seen: SideBySide) -> list[list[list[Pair]]]:
    """Guessed layers of one shape that share an input, as query, key and value do. The latest come first."""
    end = seen.fault.ours[0].index if seen.fault else len(seen.ours.calls)
    places = ((seen.ours.place_of(own[0].source), own) for own in _guessed(seen).values())
    families: list[tuple[list[Profile], list[list[Pair]]]] = []
    for place, own in sorted(
        ((p, own) for p, own in places if p is not None and p <= end), key=lambda found: -found[0]
    ):
        first, inputs = own[0].source, seen.ours.calls[place].inputs
        if (
            "heads" in first.settings and names.leaf(first.layer) == "output"
        ):  # Its call is the whole attention's.
            continue
        for shared, family in families[-_MOST_OF_A_KIND:]:
            if _signature(family[0]) == _signature(own) and seen.are_same(inputs, shared):
                family.append(own)
                break
        else:
            families.append((inputs, [own]))
    return [family for _, family in families if len(family) > 1]


def _siblings(seen: SideBySide) -> Iterator[Pairing]:
    """Such layers agree however they are paired. Only later ones tell."""
    for family in _families(seen):
        for order in itertools.islice(itertools.permutations(family), 1, None):
            yield _dealt(seen.pairing, family, order)


def rivals(seen: SideBySide) -> Iterator[tuple[set[str], Pairing]]:
    """Pairings that a telling example rules out, each after the layers that are in doubt if it does not.

    One family stands for all of its shape.
    """
    for alike in grouped(_families(seen), lambda family: _signature(family[0])).values():
        layers = {own[0].source.layer for family in alike for own in family}
        for one, other in itertools.islice(itertools.combinations(alike[0], 2), _MOST_OF_A_KIND):
            yield layers, _dealt(seen.pairing, [one, other], [other, one])


# Layouts


def _maps(seen: SideBySide, size: int) -> list[Shape]:
    """The shapes of the source's latest feature maps that have this many elements in a sample."""
    end = seen.fault.ours[0].index + 1 if seen.fault else len(seen.ours.calls)
    shapes = (x.shape[1:] for call in reversed(seen.ours.calls[:end]) for x in (*call.outputs, *call.inputs))
    return list(dict.fromkeys(shape for shape in shapes if len(shape) > 1 and math.prod(shape) == size))[:2]


def _reordered(seen: SideBySide) -> Iterator[Pairing]:
    """One model flattens a feature map with its channels first and the other with them last, or builds one so."""
    layers = [(pairs, False) for pairs in grouped(seen.suspects(), lambda p: p.source.layer).values()]
    if seen.agreed and seen.agreed[-1].pairs[0].source.kind == "linear":
        layers.append((list(seen.agreed[-1].pairs), True))
    for pairs, of_outputs in layers:
        first = pairs[0].source
        if first.kind in ("conv", "conv_transpose", "embedding") or not first.shape:
            continue
        moved = [p for p in pairs if of_outputs or is_vector(first) or not is_vector(p.source)]
        size = first.shape[-1 if of_outputs else 0]
        if is_norm := bool(normalized_shape(first)):
            yield _with(
                seen.pairing, {id(p): replace(p, source=unchanged(p.source), by="example") for p in moved}
            )
        for sizes, to_last in itertools.product(
            [normalized_shape(first)] if is_norm else _maps(seen, size), (True, False)
        ):
            changes = {
                id(p): replace(p, source=_moved(p.source, sizes, to_last, of_outputs, is_norm), by="example")
                for p in moved
                if p.source.shape[-1 if of_outputs else 0] == size
            }
            yield _with(seen.pairing, changes)


def _moved(piece: Piece, sizes: Shape, to_last: bool, of_outputs: bool, afresh: bool) -> Piece:
    if of_outputs:
        return transposed(with_channels_moved(transposed(piece), sizes, to_last=to_last))
    return with_channels_moved(unchanged(piece) if afresh else piece, sizes, to_last=to_last)


def _transposed(seen: SideBySide) -> Iterator[Pairing]:
    """A bare square matrix is stored the other way round."""
    squares = [
        pair
        for pair in seen.pairing.pairs
        if pair.by != "mapping" and pair.source.kind == "other" and not changes_of(pair.source)
        if len(pair.source.shape) == 2 and is_square(pair.source)
    ]
    for chosen in [squares, *([pair] for pair in squares)][len(squares) < 2 :]:
        yield _with(
            seen.pairing, {id(p): replace(p, source=transposed(p.source), by="example") for p in chosen}
        )
