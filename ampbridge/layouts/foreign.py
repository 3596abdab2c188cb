"""Describing another program's safetensors file, which has only names and shapes. docs/moving.md has the rules.

Such a file cannot show whether a matrix is an embedding's, or which kind a norm is. So its layers and the target's
are paired under coarser kinds.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ampbridge.backend import Description, Piece, Shape, join_names, word_table
from ampbridge.layouts import names
from ampbridge.layouts.differences import guesses
from ampbridge.layouts.pairing import pair_pieces
from ampbridge.layouts.pairs import Pairing, grouped
from ampbridge.layouts.views import is_vector
from ampbridge.spec.errors import SettingError

LAYOUTS = ("torch", "paddle", "keras")
FORMAT_LAYOUTS = word_table(torch="pt", paddle="pd paddle", keras="tf flax")
"""By the `format` that transformers and others write into a file's metadata."""
_ROLES = word_table(
    weight="weight kernel gamma scale embeddings embedding",
    bias="bias beta",
    mean="running_mean _mean moving_mean mean",
    variance="running_var _variance moving_variance var",
)
_KINDS = word_table(
    linear="embedding", conv="conv_transpose", norm="layer_norm rms_norm group_norm batch_norm"
)
_GATES = {1: "rnn", 3: "gru", 4: "lstm"}


def pair_file(
    shapes: Mapping[str, Shape], target: Sequence[Piece], mapping: Any, layout: str | None
) -> tuple[Pairing, str]:
    """Pair a file's tensors with a model's, and return the layout too. Without one, only one may fit."""
    found, errors = {}, []
    for each in [layout] if layout else LAYOUTS:
        try:
            found[each] = pair_pieces(
                _Reader(shapes, target, each).pieces(), [_coarse(p, each) for p in target], mapping
            )
        except SettingError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    fitting = {each: pairing for each, pairing in found.items() if pairing.complete}
    if len({_effect(pairing) for pairing in fitting.values()}) > 1:
        raise SettingError(
            f"the file does not say which framework's layout it has, and its shapes fit {' and '.join(fitting)} "
            "alike, which would give different weights. Say which with layout='torch', 'paddle' or 'keras'"
        )
    layout = min(found, key=lambda each: len(found[each].unpaired_source) + len(found[each].unpaired_target))
    if doubts := guesses(found[layout], "A file has no order, so name them in the mapping"):
        raise SettingError(doubts[0].replace("Only their order has paired", "only an order could pair"))
    return found[layout], layout


def _effect(pairing: Pairing) -> frozenset[tuple[object, ...]]:
    """What tells pairings apart that would copy differently."""

    def turn(source: Piece, target: Piece) -> tuple[int, ...]:
        ours, theirs = (piece.axes or tuple(range(len(piece.view))) for piece in (source, target))
        return tuple(axis for _, axis in sorted(zip(theirs, ours, strict=False)))

    return frozenset((p.source.name, p.target.name, turn(p.source, p.target)) for p in pairing.pairs)


def _coarse(piece: Piece, layout: str) -> Piece:
    """In torch's layout every matrix of the file is read as a linear layer's, so an embedding is seen so too."""
    axes = (1, 0) if piece.kind == "embedding" and layout == "torch" else piece.axes
    return replace(piece, kind=_KINDS.get(piece.kind, piece.kind), axes=axes)


class _Reader:
    def __init__(self, shapes: Mapping[str, Shape], target: Sequence[Piece], layout: str) -> None:
        shapes = {name: shape for name, shape in shapes.items() if not _is_alias(name, shapes)}
        self._shapes, self._layout = shapes, layout
        self._found = Description.of_shapes(shapes)
        bare = {names.full_name(piece) for piece in target if piece.kind == "other" and not is_vector(piece)}
        self._layers = {
            layer: {name.rpartition(".")[2]: name for name in own}
            for layer, own in grouped(
                sorted(shapes, key=_natural), lambda name: name.rpartition(".")[0]
            ).items()
            if not any(
                names.full_name(Piece(layer, "other", n.rpartition(".")[2], n, ())) in bare for n in own
            )
        }
        self._is_mixed = any(self._contradicts(own) for own in self._layers.values())
        """Whether some matrix is stored the other way round, as in GPT-2. A square one may then be either."""
        self._has_maps = any(len(shape) > 2 and name.endswith("weight") for name, shape in shapes.items())

    def _is_out_first(self, own: Mapping[str, str]) -> bool:
        return self._layout == "torch" and "kernel" not in own

    def _contradicts(self, own: Mapping[str, str]) -> bool:
        weight, bias = (self._shapes.get(own.get(leaf, ""), ()) for leaf in ("weight", "bias"))
        return len(weight) == 2 and len(bias) == 1 and bias[0] != weight[not self._is_out_first(own)]

    def pieces(self) -> list[Piece]:
        for layer, own in self._layers.items():
            self._found.visit(layer)
            self._attention(layer, own)
            self._recurrent(layer, own)
            self._plain(layer, own)
        return self._found.pieces()

    def _attention(self, layer: str, own: Mapping[str, str]) -> None:
        for part, which in enumerate(("query", "key", "value")):
            name = join_names(layer, which)
            self._found.matrix(name, "linear", "weight", own.get("in_proj_weight"), True, part=part, parts=3)
            self._found.matrix(name, "linear", "weight", own.get(f"{which[0]}_proj_weight"), True)
            self._found.add(name, "linear", "bias", own.get("in_proj_bias"), None, part=part, parts=3)

    def _recurrent(self, layer: str, own: Mapping[str, str]) -> None:
        cells = [leaf.removeprefix("weight_hh") for leaf in own if leaf.startswith("weight_hh")]
        for cell in cells:
            shape = self._shapes[own[f"weight_hh{cell}"]]
            if len(shape) == 2 and shape[1] and (kind := _GATES.get(shape[0] // shape[1])):
                name = layer if len(cells) == 1 else join_names(layer, cell.lstrip("_"))
                tensors = {
                    leaf.removesuffix(cell): tensor for leaf, tensor in own.items() if leaf.endswith(cell)
                }
                self._found.gate_rows(name, kind, tensors.get, {})

    def _plain(self, layer: str, own: Mapping[str, str]) -> None:
        roles = {_ROLES[leaf]: name for leaf, name in own.items() if leaf in _ROLES}
        weight, bias = (self._shapes.get(roles.get(role, ""), ()) for role in ("weight", "bias"))
        found, rank = self._found, len(weight)
        if rank == 1 or (rank > 1 and weight == bias) or "variance" in roles:
            found.norm(
                layer,
                "norm",
                [roles.get(role) for role in ("weight", "bias", "mean", "variance")],
                **({"normalized_shape": "x".join(map(str, weight))} if rank > 1 else {}),
            )
        elif rank == 2 and not (
            self._contradicts(own) or (self._is_mixed and bias and weight[0] == weight[1])
        ):
            settings = {"flattened": "channels first"} if self._has_maps and self._layout != "keras" else {}
            found.matrix(
                layer, "linear", "weight", roles["weight"], self._is_out_first(own), settings=settings
            )
            found.add(layer, "linear", "bias", roles.get("bias"), None)
        elif rank > 2:
            is_window_first = self._layout == "keras" or "kernel" in own
            axes = (rank - 1, rank - 2, *range(rank - 2)) if is_window_first else None
            found.add(layer, "conv", "weight", roles["weight"], weight, axes=axes)
            found.add(layer, "conv", "bias", roles.get("bias"), None)


def _is_alias(name: str, shapes: Mapping[str, Shape]) -> bool:
    """Paddle's recurrent layers list each tensor again, under its cell."""
    found = re.fullmatch(r"(.*\.)?\d+\.cell(_fw|_bw)?\.(weight|bias)_[ih]h", name)
    return found is not None and f"{found[1] or ''}weight_ih_l0" in shapes


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
