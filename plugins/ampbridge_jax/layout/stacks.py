"""Layers that `vmap` has made, whose tensors have a leading axis. Each slice is described as a layer of its own."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ampbridge.backend import Piece, Shape, join_names


class Stacks:
    """The slices of `blocks.norm` are called `blocks.0.norm` and so on, as in a list of blocks.

    Args:
        shapes: Those of all tensors, by name.
        depths: For each stock layer with weights, the number of slices that it has, or None.
    """

    def __init__(self, shapes: Mapping[str, Shape], depths: Mapping[str, int | None]) -> None:
        self.depths = {name: depth for name, depth in depths.items() if depth}
        self._shapes, self._holders = shapes, {}
        self._stacked = {
            tensor: depth
            for tensor, shape in shapes.items()
            if (depth := self.depths.get(tensor.rpartition(".")[0])) and shape[:1] == (depth,)
        }
        found: dict[str, set[int | None]] = {}
        for name, depth in depths.items() if self.depths else ():
            for holder in _holders(name):
                found.setdefault(holder, set()).add(depth)
        for name in self.depths:
            self._holders[name] = next((holder for holder in _holders(name) if len(found[holder]) == 1), name)

    def sliced_shapes(self) -> dict[str, Shape]:
        return {name: shape[1:] if name in self._stacked else shape for name, shape in self._shapes.items()}

    def name(self, called: str, layer: str, index: int) -> str:
        """`layer` is the `Piece.layer` of the layer that is `called` so."""
        holder = self._holders[called]
        rest = layer[len(holder) :] if f"{layer}.".startswith(f"{holder}.") else ""
        return join_names(holder if rest else layer, str(index), rest.lstrip("."))

    def expanded(self, pieces: Sequence[Piece]) -> list[Piece]:
        result: list[Piece] = []
        for holder, group in itertools.groupby(pieces, self._holder):
            own = list(group)
            if holder is None:
                result += [
                    replace(p, view=self._shapes[p.source]) if p.source in self._stacked else p for p in own
                ]
                continue
            depth = self._stacked[own[0].source]
            result += [
                replace(
                    piece,
                    layer=self.name(piece.source.rpartition(".")[0], piece.layer, index),
                    part=index * piece.parts + piece.part,
                    parts=depth * piece.parts,
                )
                for index in range(depth)
                for piece in own
            ]
        return result

    def _holder(self, piece: Piece) -> str | None:
        is_sliced = piece.source in self._stacked and piece.kind != "other"
        return self._holders[piece.source.rpartition(".")[0]] if is_sliced else None


def _holders(name: str) -> list[str]:
    """From the outermost below the model, to the layer itself."""
    return list(itertools.accumulate(name.split("."), join_names))
