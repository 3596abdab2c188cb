"""Reading one entry of a mapping, and arranging its tensors as it says. docs/moving.md has the forms."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ampbridge.backend.layout import Piece
from ampbridge.layouts.views import as_stored, changed, fitted, is_vector, transposed
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError

_WORDS = ("transposed", "reshaped", "interleaved")


@dataclass(frozen=True)
class Entry:
    """Several `sources` are joined, and one is split among several `targets`."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    transposed: bool = False
    axes: tuple[int, ...] | None = None
    reshaped: bool = False
    heads: int = 1

    @property
    def is_literal(self) -> bool:
        """Whether it speaks of the tensors as they are stored."""
        return self.transposed or self.reshaped or self.axes is not None

    def turned(self, source: Piece) -> Piece:
        """One of the source's pieces as it is stored, with its axes in the order that the entry asks for."""
        source = as_stored(source)
        if self.axes is not None and len(self.axes) == len(source.view):
            return changed(source, ("transpose", self.axes))
        if self.transposed:
            return replace(source, axes=tuple(reversed(range(len(source.view)))))
        return source


def _are(kind: type, items: object) -> bool:
    return isinstance(items, tuple | list) and bool(items) and all(type(item) is kind for item in items)


def read_entry(key: Any, value: Any) -> Entry:
    def refusal() -> SettingError:
        return SettingError(
            f"The mapping gives {checks.shown(key)} {checks.shown(value)}. Give a name of the target, a list of "
            "names to split it among, or None to leave it out. After them may come 'transposed' or an order of "
            "axes, 'reshaped', and 'interleaved' with the number of heads, as in (name, 'transposed')."
        )

    items = list(value) if isinstance(value, tuple | list) else [value]
    if items and _are(str, items[0]):
        targets, options = list(items[0]), items[1:]
    else:
        targets = items[:1] + list(
            itertools.takewhile(lambda w: type(w) is str and w not in _WORDS, items[1:])
        )
        options = items[len(targets) :]
    if not _are(str, targets):
        raise refusal()
    entry = Entry(tuple(key) if _are(str, key) else (key,), tuple(targets))
    if len(entry.sources) > 1 and len(entry.targets) > 1:
        raise SettingError(f"The mapping's entry for {checks.shown(key)} both joins and splits. Do only one.")
    while options:
        option = options.pop(0)
        if _are(int, option) and sorted(option) == list(range(len(option))):
            entry = replace(entry, axes=tuple(option))
        elif not isinstance(option, str) or option not in _WORDS:
            raise refusal()
        elif option == "interleaved":
            heads = checks.integer(
                "The number after 'interleaved'", options.pop(0) if options else None, least=1
            )
            entry = replace(entry, heads=heads)
        else:
            entry = (
                replace(entry, transposed=True) if option == "transposed" else replace(entry, reshaped=True)
            )
    return entry


def _reshaped(piece: Piece, like: Piece) -> Piece:
    fits = piece.shape != like.shape and math.prod(piece.shape) == math.prod(like.shape)
    return changed(piece, ("reshape", like.shape)) if fits else piece


def arranged(entry: Entry, ours: Piece, theirs: Piece) -> tuple[Piece, Piece] | None:
    """One piece of each side as they must be seen, or None if they do not fit."""
    if not entry.is_literal or (is_vector(ours) and is_vector(theirs)):
        return fitted(ours, theirs, stored=entry.is_literal)
    source, target = entry.turned(ours), as_stored(theirs)
    source = _reshaped(source, target) if entry.reshaped else source
    return (source, target) if source.shape == target.shape else None


def divided(entry: Entry, whole: Piece, parts: Sequence[Piece], *, splits: bool) -> list[tuple[Piece, Piece]]:
    """Each of the `parts`, after its slice of the `whole`. The list is empty if they do not fit.

    The whole is the source's if the entry `splits`, and the target's otherwise.
    """
    kinds = {part.kind for part in parts}
    if not entry.is_literal and "other" not in {whole.kind, *kinds}:
        return _slices(entry, whole, parts)
    if not entry.is_literal and kinds == {"linear"} and len(whole.view) == 2:
        # A fused projection holds its parts' outputs side by side, which shows how it is stored.
        fits = [
            found for turn in (whole, transposed(whole)) if (found := _slices(entry, turn, parts, axes=[1]))
        ]
        if len(fits) == 1:
            return fits[0]
    if splits:
        return _slices(entry, entry.turned(whole), list(map(as_stored, parts)))
    return _slices(entry, as_stored(whole), list(map(entry.turned, parts)))


def _slices(
    entry: Entry, whole: Piece, parts: Sequence[Piece], axes: Sequence[int] | None = None
) -> list[tuple[Piece, Piece]]:
    shape, size = whole.shape, math.prod(whole.shape)
    for axis in axes or sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        before, after, start, found = shape[:axis], shape[axis + 1 :], 0, []
        if not size or shape[axis] % entry.heads:
            continue
        by_head = changed(whole, ("reshape", (*before, entry.heads, shape[axis] // entry.heads, *after)))
        for part in parts:
            width, left_over = divmod(math.prod(part.shape) * shape[axis], size * entry.heads)
            may_differ = entry.reshaped or is_vector(whole)
            if left_over or not (may_differ or part.shape == (*before, width * entry.heads, *after)):
                break
            cut = changed(by_head, ("slice", (axis + 1, start, start + width)), ("reshape", part.shape))
            start += width
            found.append((cut, part))
        if len(found) == len(parts) and start * entry.heads == shape[axis]:
            return found
    return []
