"""Pieces that are seen in another arrangement, so that two models' tensors fit each other."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from ampbridge.backend.layout import Piece
from ampbridge.spec.ops import Array, Shape

Change: TypeAlias = tuple[Literal["reshape", "transpose", "slice"], tuple[int, ...]]
"""What is done, and the new shape, the order of the axes, or (axis, start, stop)."""


@dataclass(frozen=True)
class View(Piece):
    """A piece after some further changes. `view_of` may give a copy, so write to it with `put`."""

    changes: tuple[Change, ...] = ()

    @property
    def shape(self) -> Shape:
        return self._changed(np.broadcast_to(False, super().shape)).shape

    def view_of(self, source: Array) -> Array:
        return self._changed(super().view_of(source))

    def _changed(self, array: Array) -> Array:
        for what, how in self.changes:
            if what == "slice":
                array = array[(*[slice(None)] * how[0], slice(*how[1:]))]
            else:
                array = array.reshape(how) if what == "reshape" else array.transpose(how)
        return array


def changed(piece: Piece, *changes: Change) -> Piece:
    own: dict[str, Any] = {field.name: getattr(piece, field.name) for field in fields(Piece)}
    return View(**own, changes=(*changes_of(piece), *changes))


def changes_of(piece: Piece) -> tuple[Change, ...]:
    return piece.changes if isinstance(piece, View) else ()


def unchanged(piece: Piece) -> Piece:
    return replace(piece, changes=()) if isinstance(piece, View) else piece


def as_plain(piece: Piece) -> Piece:
    """A piece that has a view's name, shape and settings, for a file. It no longer says where the values lie."""
    if not isinstance(piece, View):
        return piece
    role = piece.role + "".join(f"[{start}:{stop}]" for _, start, stop in slices(piece))
    return Piece(piece.layer, piece.kind, role, piece.source, piece.shape, settings=piece.settings)


def as_stored(piece: Piece) -> Piece:
    """The piece with its axes in the framework's own order."""
    return replace(piece, axes=None, flipped=False)


def transposed(piece: Piece) -> Piece:
    return changed(piece, ("transpose", tuple(reversed(range(len(piece.shape))))))


def with_channels_moved(piece: Piece, sizes: Shape, *, to_last: bool) -> Piece:
    """The piece with its first axis reordered, which is a flattened feature map of these `sizes`."""
    count, rest = len(sizes), piece.shape[1:]
    axes = (*range(1, count), 0) if to_last else (count - 1, *range(count - 1))
    kept = range(count, count + len(rest))
    return changed(
        piece, ("reshape", (*sizes, *rest)), ("transpose", (*axes, *kept)), ("reshape", piece.shape)
    )


def slices(piece: Piece) -> tuple[tuple[int, ...], ...]:
    return tuple(how for what, how in changes_of(piece) if what == "slice")


def put(piece: Piece, target: Array, value: Array) -> None:
    """Write `value` to where the piece lies in `target`, which is C-contiguous."""
    if changes_of(piece):
        target.reshape(-1)[piece.view_of(np.arange(target.size))] = value
    else:
        piece.view_of(target)[...] = value


def is_vector(piece: Piece) -> bool:
    return sum(size > 1 for size in piece.view) <= 1


def is_square(piece: Piece) -> bool:
    """Whether it would fit with two of its axes exchanged."""
    sizes = [size for size in piece.view if size > 1]
    return len(set(sizes)) < len(sizes)


def extent(piece: Piece) -> Shape:
    return (piece.source_size // piece.parts,) if is_vector(piece) else piece.shape


def normalized_shape(piece: Piece) -> Shape:
    """The sizes of a norm's several axes, or nothing. They may come from a file."""
    words = str(piece.settings.get("normalized_shape", "")).split("x")
    sizes = tuple(int(word) for word in words if word.isascii() and word.isdigit() and len(word) < 10)
    return sizes if 1 < len(sizes) < 9 and (np.prod(sizes, dtype=object),) == extent(piece) else ()


def fitted(ours: Piece, theirs: Piece, *, stored: bool = False) -> tuple[Piece, Piece] | None:
    """Two pieces as they must be seen to have one meaning, or None if their shapes do not fit.

    Where a layout is not known, both count as `stored`.
    """
    if stored or "other" in (ours.kind, theirs.kind):
        if is_vector(ours) and extent(ours) == extent(theirs):
            ours, theirs = (
                replace(p, view=extent(p), axes=None, columns=False, flipped=False) for p in (ours, theirs)
            )
        ours, theirs = as_stored(ours), as_stored(theirs)
    elif (to_last := _norm_moves(ours, theirs)) is not None:
        ours = with_channels_moved(ours, normalized_shape(ours), to_last=to_last)
    return (ours, theirs) if ours.shape == theirs.shape else None


def _norm_moves(ours: Piece, theirs: Piece) -> bool | None:
    """For norms over a whole feature map: whether its channels go last or first in `theirs`, or None if they stay."""
    sizes, wanted = normalized_shape(ours), normalized_shape(theirs)
    if not sizes:
        return None
    fits = {True: (*sizes[1:], sizes[0]) == wanted, False: (sizes[-1], *sizes[:-1]) == wanted}
    if sizes != wanted:
        return next((to_last for to_last in fits if fits[to_last]), None)
    sides = ours.settings.get("channels"), theirs.settings.get("channels")
    return sides[1] == "last" if fits[True] and set(sides) == {"first", "last"} else None
