"""Following the user's mapping: finding the tensors that each entry names, and pairing them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ampbridge.backend.layout import Piece
from ampbridge.layouts import names
from ampbridge.layouts.entries import Entry, arranged, divided, read_entry
from ampbridge.layouts.pairs import FreePieces, Pair, Pairing, grouped, listed, share
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError

PairAll: TypeAlias = Callable[[Sequence[Piece], Sequence[Piece]], Pairing]
_SIDES = ("source", "target")


def follow(rest: FreePieces, mapping: Any, pair_all: PairAll) -> None:
    """Pair what the mapping says. `pair_all` pairs the insides of two submodules that it names."""
    if isinstance(mapping, Pairing):
        _repeat(rest, mapping)
        return
    if not isinstance(mapping, Mapping):
        raise SettingError(
            f"mapping must be a dict from the source's names to the target's; got {checks.shown(mapping)}."
        )
    entries = [
        read_entry(key, value) for key, value in mapping.items() if key is not None and value is not None
    ]
    named = [(entry, [_named(rest, 0, name) for name in entry.sources]) for entry in entries]
    left_out = [(side, p) for key, value in mapping.items() for side, p in _left_out(rest, key, value)]
    # The narrowest entry first, so that a tensor's entry overrules its layer's.
    for entry, sources in sorted(named, key=lambda found: len(found[1][0])):
        sources = [[p for p in pieces if (0, p) not in left_out] or pieces for pieces in sources]
        sources = [[p for p in pieces if id(p) in rest.free[0]] or pieces for pieces in sources]
        _follow_entry(rest, entry, sources, [_free_targets(rest, name) for name in entry.targets], pair_all)
    for side, piece in left_out:
        rest.free[side].pop(id(piece), None)


def _repeat(rest: FreePieces, pairing: Pairing) -> None:
    """Take the pairs that `copy_weights` found for models like these. What they lack was left out then."""
    known = [{(p.name, p.source, p.source_size): p for p in side} for side in rest.all]
    for pair in pairing.pairs:
        for side, piece in enumerate((pair.source, pair.target)):
            if (piece.name, piece.source, piece.source_size) not in known[side]:
                raise SettingError(
                    f"The pairing that was given as the mapping is of other models: the {_SIDES[side]} has no "
                    f"{listed([piece])}."
                )
        rest.pairs.append(replace(pair, by="mapping", is_guess=False))
    for free in rest.free:
        free.clear()


def _matches(rest: FreePieces, side: int, name: str) -> list[Piece]:
    pieces = rest.all[side]
    tensor = [p for p in pieces if p.name == name] or [p for p in pieces if p.source == name]
    if tensor:
        return [tied[0] for tied in grouped(tensor, share).values()]
    layer = [p for p in pieces if f"{p.layer}.".startswith(f"{name}.")]
    return layer or [p for p in pieces if p.source.startswith(f"{name}.")]


def _named(rest: FreePieces, side: int, name: object) -> list[Piece]:
    found = _matches(rest, side, name) if isinstance(name, str) else []
    if not found:
        known = list(dict.fromkeys(n for p in rest.all[side] for n in (p.layer, p.source) if n))
        hint = checks.suggestion(str(name), [*known, "transposed", "reshaped", "interleaved"])
        raise SettingError(
            f"The mapping names {checks.shown(name)}, and the {_SIDES[side]} has no such layer "
            f"or tensor.{hint} Its names start {checks.shown(known[:6])}."
        )
    return found


def _free_targets(rest: FreePieces, name: str) -> list[Piece]:
    if pieces := [piece for piece in _named(rest, 1, name) if id(piece) in rest.free[1]]:
        return pieces
    raise SettingError(f"The mapping gives the target's {name!r} more than one source.")


def _left_out(rest: FreePieces, name: Any, value: Any) -> list[tuple[int, Piece]]:
    if name is None:
        targets = value if isinstance(value, list | tuple | set) else [value]
        return [(1, piece) for each in targets for piece in _named(rest, 1, each)]
    if value is not None:
        return []
    theirs = _matches(rest, 1, name) if isinstance(name, str) else []
    ours = _matches(rest, 0, name) if theirs else _named(rest, 0, name)
    if ours and name.partition(".")[0].isdigit():  # A Sequential's index says nothing of the other model.
        theirs = []
    return [(0, piece) for piece in ours] + [(1, piece) for piece in theirs]


def _layers(pieces: Sequence[Piece]) -> list[list[Piece]]:
    return list(grouped(pieces, lambda piece: piece.layer).values())


def _unpacked(groups: list[list[Piece]], others: list[list[Piece]]) -> list[list[Piece]]:
    """One name for a packed parameter, such as torch's `in_proj_weight`, stands for its parts."""
    is_packed = len(groups) == 1 and len({piece.source for piece in groups[0]}) == 1
    return [[piece] for piece in groups[0]] if is_packed and len(others[0]) == 1 else groups


def _follow_entry(
    rest: FreePieces, entry: Entry, sources: list[list[Piece]], targets: list[list[Piece]], pair_all: PairAll
) -> None:
    if len({piece.source for piece in sources[0]}) == len({piece.source for piece in targets[0]}) == 1:
        sources, targets = _unpacked(sources, targets), _unpacked(targets, sources)
    if len(set(entry.targets)) < len(entry.targets):
        raise SettingError(f"The mapping gives the target's {entry.targets[0]!r} more than one source.")
    if len(sources) == len(targets):
        for ours, theirs in zip(sources, targets, strict=True):
            _one_to_one(rest, entry, ours, theirs, pair_all)
    elif len(sources) == 1 or len(targets) == 1:
        _split_or_join(rest, entry, sources, targets)
    else:
        raise _unrelated(entry, sources, targets)


def _said(given: Sequence[str]) -> str:
    return checks.shown(given[0] if len(given) == 1 else list(given))


def _unrelated(
    entry: Entry, sources: Sequence[Sequence[Piece]], targets: Sequence[Sequence[Piece]]
) -> SettingError:
    ours, theirs = (listed([piece for pieces in side for piece in pieces]) for side in (sources, targets))
    return SettingError(
        f"The mapping pairs {_said(entry.sources)} with {_said(entry.targets)}, but their tensors do not "
        f"correspond: {ours} against {theirs}. Name the tensors one by one."
    )


def _by_role(ours: Sequence[Piece], theirs: Sequence[Piece]) -> list[tuple[Piece, Piece]]:
    """A tensor with a tensor, or a layer's tensors with a layer's."""
    if len(ours) == len(theirs) == 1:
        return [(ours[0], theirs[0])]
    roles = (
        {names.role(piece): piece for piece in theirs}
        if len(_layers(ours)) == len(_layers(theirs)) == 1
        else {}
    )
    return [(piece, roles[names.role(piece)]) for piece in ours if names.role(piece) in roles]


def _one_to_one(
    rest: FreePieces, entry: Entry, ours: Sequence[Piece], theirs: Sequence[Piece], pair_all: PairAll
) -> None:
    couples = [(one, other, False) for one, other in _by_role(ours, theirs)]
    if not couples:
        left, right = ({piece.name: piece for piece in side} for side in (ours, theirs))
        couples = [
            (left[p.source.name], right[p.target.name], p.is_guess) for p in pair_all(ours, theirs).pairs
        ]
    if not couples:
        raise _unrelated(entry, [ours], [theirs])
    for one, other, is_guess in couples:
        views = arranged(entry, one, other)
        if views is None:
            how, name = ", transposed" if entry.transposed else "", entry.targets[0]
            hint = f" If one is the other's transpose, give ({name!r}, 'transposed')."
            raise SettingError(
                f"The mapping pairs {listed([one])} with {listed([other])}{how}, and their shapes do not "
                f"fit.{'' if entry.is_literal else hint}"
            )
        rest.take(one, other, Pair(*views, "mapping", is_guess))
        rest.misfits |= {(0, one.layer), (1, other.layer)}


def _split_or_join(
    rest: FreePieces, entry: Entry, sources: list[list[Piece]], targets: list[list[Piece]]
) -> None:
    splits = len(sources) == 1
    (fused,), several = (sources, targets) if splits else (targets, sources)
    partners = [{id(whole): part for whole, part in _by_role(fused, pieces)} for pieces in several]
    wholes = [whole for whole in fused if all(id(whole) in found for found in partners)]
    if not wholes:
        raise _unrelated(entry, sources, targets)
    for whole in wholes:
        parts = [found[id(whole)] for found in partners]
        views = divided(entry, whole, parts, splits=splits)
        if not views:
            heads = f" in {entry.heads} heads" if entry.heads > 1 else ""
            raise SettingError(
                f"The mapping {'splits' if splits else 'fills'} {listed([whole])} {'among' if splits else 'from'} "
                f"{listed(parts)}{heads}, and their shapes do not add up to it. If one side stores the transpose, "
                "put 'transposed' after the target's names."
            )
        for part, (cut, seen) in zip(parts, views, strict=True):
            ours, theirs = (whole, part) if splits else (part, whole)
            rest.take(ours, theirs, Pair(*((cut, seen) if splits else (seen, cut)), "mapping"))
            rest.misfits |= {(0, ours.layer), (1, theirs.layer)}
