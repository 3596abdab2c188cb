"""Carrying arrays along a pairing."""

from collections.abc import Mapping, Sequence

import numpy as np

from ampbridge.backend import Array
from ampbridge.layouts.pairs import Pair, Pairing, listed
from ampbridge.layouts.views import is_vector, put


def unpaired(pairing: Pairing, source: str, target: str) -> str:
    """Both lists, and the cure."""
    pieces, hints = (*pairing.unpaired_source, *pairing.unpaired_target), ""
    if any(piece.kind == "gru_reset_before" for piece in pieces):
        hints += " A Keras GRU with reset_after=False computes another formula than any other GRU."
    lone = {piece.role for piece in pieces if piece.kind == "gru"}
    if "new_recurrent_bias" in lone and "new_bias" not in lone:
        hints += " Only one GRU has a bias inside its reset gate's product. Leave it out if it is zero."
    if any(piece.kind == "other" and not is_vector(piece) for piece in pieces):
        hints += " A matrix of a custom layer has no known layout, so it may need the mapping even under the same name."
    return (
        f"some tensors have no partner.{hints}\n  Unpaired in {source}: {listed(pairing.unpaired_source)}\n"
        f"  Unpaired in {target}: {listed(pairing.unpaired_target)}\n"
        "Pair layers or tensors with mapping={'source name': 'target name'}. In place of the target's name, "
        "(name, 'transposed') transposes and None leaves out; {None: [names]} leaves the target's alone"
    )


def by_target(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    """The pairs that fill each of the target's tensors."""
    groups: dict[str, list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(pair.target.source, []).append(pair)
    return groups


def filled(base: Array, pairs: Sequence[Pair], values: Mapping[str, Array]) -> Array:
    """A copy of one of the target's tensors, with the source's `values` wherever `pairs` put them."""
    result = np.array(base, order="C")
    for pair in pairs:
        put(pair.target, result, pair.source.view_of(values[pair.source.source]))
    return result
