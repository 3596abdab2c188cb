"""The random numbers of stochastic rounding.

An element's draw follows from its place in the common layout, so two frameworks round an equivalent model alike,
however each lays out or packs its tensors.
"""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from ampbridge.backend import Backend, DrawKey, Draws, Piece, Tensor, Weight

Sited: TypeAlias = tuple[Piece, int]


def sites_of(weights: Sequence[Weight], pieces: Sequence[Piece]) -> dict[Weight, list[Sited]]:
    """Each weight's parts and their sites. Frameworks differ in names, so a site counts the tensors of a shape."""
    by_name, seen = {weight.name: weight for weight in weights}, Counter[str]()
    parts: dict[Weight, dict[int, Sited]] = {weight: {} for weight in weights}
    tables = {piece.source: piece for piece in reversed(pieces) if piece.kind == "embedding"}

    def sited(piece: Piece) -> Sited:
        family = "x".join(map(str, piece.shape)) + " norm" * piece.kind.endswith("_norm")
        seen[family] += 1
        return piece, zlib.crc32(f"{family} {seen[family]}".encode())

    for piece in pieces:
        own = parts.get(by_name.get(piece.source))  # type: ignore[arg-type]
        if own is not None and piece.part not in own and tables.get(piece.source, piece) is piece:
            own[piece.part] = sited(piece)
    found = {}
    for weight, own in parts.items():
        is_whole = bool(own) and all(piece.parts == len(own) for piece, _ in own.values())
        plain = Piece(weight.name, "other", "", weight.name, weight.stored.full_shape)
        found[weight] = [own[part] for part in sorted(own)] if is_whole else [sited(plain)]
    return found


class DrawSource:
    def __init__(self, backend: Backend, *, exact: bool) -> None:
        self._backend, self._exact = backend, exact
        self._parts = sites_of(backend.weights, backend.pieces())
        self.sites = {weight: parts[0][1] for weight, parts in self._parts.items()}

    def of(self, weights: Sequence[Weight], key: DrawKey) -> list[Draws]:
        """Traced. The draws of each weight, in its shape."""
        backend, ops = self._backend, self._backend.ops
        found = {w: None if self._exact else backend.quick_draws(key, self.sites[w], w) for w in weights}
        if rest := [w for w in weights if found[w] is None]:
            parts = [part for weight in rest for part in self._parts[weight]]
            sizes = [math.prod(piece.shape) for piece, _ in parts]
            halves = backend.philox_draws(
                key, [(site, -(-n // 4)) for (_, site), n in zip(parts, sizes, strict=True)]
            )
            shapes = [
                shape
                for (piece, _), n in zip(parts, sizes, strict=True)
                for shape in (piece.shape, (-n % 4,))
            ]
            kept = [shape for place, shape in enumerate(shapes) if place % 2 == 0 or shape != (0,)]
            is_draw = [
                place % 2 == 0 for place, shape in enumerate(shapes) if place % 2 == 0 or shape != (0,)
            ]
            low, high = (
                iter([x for x, wanted in zip(ops.unpack(half, kept), is_draw, strict=True) if wanted])
                for half in halves
            )
            for weight in rest:
                own = self._parts[weight]
                found[weight] = (
                    self._as_stored(weight, [next(low) for _ in own]),
                    self._as_stored(weight, [next(high) for _ in own]),
                )
        return [draws for draws in found.values() if draws is not None]

    def _as_stored(self, weight: Weight, tensors: Sequence[Tensor]) -> Tensor:
        """Undo `Piece.view_of` for the tensors of a weight's parts."""
        ops, pieces, shape = (
            self._backend.ops,
            [piece for piece, _ in self._parts[weight]],
            weight.stored.full_shape,
        )
        views = [
            x
            if p.axes is None
            else ops.transpose(x, tuple(p.axes.index(axis) for axis in range(len(p.axes))))
            for p, x in zip(pieces, tensors, strict=True)
        ]
        first, whole = pieces[0], views[0]
        if first.columns and first.parts > 1:
            (stacked,) = ops.unpack(
                ops.pack(views), [(first.parts, math.prod(first.view[:-1]), first.view[-1])]
            )
            views = [ops.transpose(stacked, (1, 0, 2))]
        if first.parts > 1 or first.view != shape:
            (whole,) = ops.unpack(ops.pack(views), [shape])
        return self._backend.shard_of(weight, whole)
