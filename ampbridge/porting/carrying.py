"""Working out a target's tensors from a source's, along a pairing. Nothing is written here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ampbridge.backend import Array, Piece
from ampbridge.layouts.pairs import Pair, Pairing, label, region
from ampbridge.layouts.transfer import by_target, filled, unpaired
from ampbridge.spec.errors import SettingError

Read: TypeAlias = Callable[[Collection[str]], dict[str, Array]]


class Cargo:
    """What a pairing puts into the target. One that is incomplete, or fills a tie unequally, is refused.

    Attributes:
        pairing: The pairing, without the second biases of recurrent layers.
        tensors: The new values of the target's tensors, by name.
        cautions: Sentences on values that the target cannot use as the source does.
    """

    def __init__(self, pairing: Pairing, read_source: Read, read_target: Read) -> None:
        self.pairing, merged, zeroed = _with_one_bias(pairing)
        if not self.pairing.complete:
            reason = unpaired(self.pairing, "the source", "the target")
            raise SettingError(f"Cannot copy the weights: {reason}. Nothing was copied.")
        values = read_source({pair.source.source for pair in (*pairing.pairs, *merged)})
        groups = by_target(pairing.pairs)
        self.tensors = read_target({*groups, *(piece.source for piece in zeroed)})
        for name, pairs in groups.items():
            self.tensors[name] = filled(self.tensors[name], pairs, values)
            _require_agreement(pairs, values)
        for pair in merged:
            second_bias = pair.source.view_of(values[pair.source.source])
            pair.target.view_of(self.tensors[pair.target.source])[...] += second_bias
        for piece in zeroed:
            piece.view_of(self.tensors[piece.source])[...] = 0
        self.cautions = [sentence for pair in pairing.pairs for sentence in _padding_rows(pair, values)]
        if merged or zeroed:
            self.cautions.append(
                f"The layer of {(zeroed or [merged[0].source])[0].source!r} has two biases in one model and their "
                "sum in the other. The outputs agree, but in training two biases move twice as fast as one."
            )


def _with_one_bias(pairing: Pairing) -> tuple[Pairing, list[Pair], list[Piece]]:
    """The recurrent layers of Keras, Flax and Equinox hold the sum of the others' two biases.

    Returns the pairing without the second biases, those to add to the target's one, and those to set to 0.
    """
    biases = [pair for pair in pairing.pairs if pair.source.role == pair.target.role]
    sums, firsts = {p.source.name: p.target for p in biases}, {p.target.name for p in biases}
    merged = [
        Pair(piece, sums[_first_bias(piece)], "name")
        for piece in pairing.unpaired_source
        if is_second_bias(piece) and _first_bias(piece) in sums
    ]
    zeroed = [p for p in pairing.unpaired_target if is_second_bias(p) and _first_bias(p) in firsts]
    rest = replace(
        pairing,
        unpaired_source=tuple(p for p in pairing.unpaired_source if p not in [m.source for m in merged]),
        unpaired_target=tuple(p for p in pairing.unpaired_target if p not in zeroed),
    )
    return rest, merged, zeroed


def is_second_bias(piece: Piece) -> bool:
    """That of a GRU's new gate is none, since the reset gate multiplies it."""
    is_recurrent = piece.kind in ("lstm", "rnn", "gru") and piece.role.endswith("recurrent_bias")
    return is_recurrent and piece.role != "new_recurrent_bias"


def _first_bias(second: Piece) -> str:
    return second.name.removesuffix("recurrent_bias") + "bias"


def _require_agreement(pairs: Sequence[Pair], values: Mapping[str, Array]) -> None:
    """A tensor that the target ties can take several of the source's only if they are equal."""
    firsts: dict[tuple[object, ...], Pair] = {}
    for pair in pairs:
        first = firsts.setdefault(region(pair.target), pair)
        if first is not pair:
            blank = np.zeros(pair.target.source_size, np.float32)
            one, other = (filled(blank, [p], values) for p in (first, pair))
            if not np.array_equal(one, other, equal_nan=True):
                raise SettingError(
                    f"The target ties {first.target.name!r} to {pair.target.name!r}, but the source's "
                    f"{label(first.source)!r} and {label(pair.source)!r} differ. Untie them, or leave one out "
                    "with mapping={name: None}. Nothing was copied."
                )


def _padding_rows(pair: Pair, values: Mapping[str, Array]) -> list[str]:
    """Paddle's embedding gives zeros for its `padding_idx`, where the others give what the row holds."""
    ours, theirs = (
        piece.settings.get("padding_idx") if "padding_output" in piece.settings else None
        for piece in (pair.source, pair.target)
    )
    if ours == theirs:
        return []
    table = pair.source.view_of(values[pair.source.source])
    table = table if pair.target.axes is None else table.T
    return [
        f"Row {row} of {pair.source.source[:200]!r} is not zero. It is the {side}'s padding_idx, for which the "
        f"{side} gives zeros and the other model gives the row. Leave padding_idx out there, or set the row to zero."
        for row, side in ((ours, "source"), (theirs, "target"))
        if isinstance(row, int) and table[row : row + 1].any()
    ]
