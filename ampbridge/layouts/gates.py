"""Meeting an LSTM that has a tensor for each gate, as Flax's has, with one that has its gates side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ampbridge.backend.layout import LSTM_GATES, Piece


def with_gates_alike(
    source: Sequence[Piece], target: Sequence[Piece]
) -> tuple[Sequence[Piece], Sequence[Piece]]:
    """If either model has such an LSTM, every LSTM of both is seen gate by gate."""
    if not any(piece.kind == "lstm" and piece.role.startswith(LSTM_GATES) for piece in (*source, *target)):
        return source, target
    ours, theirs = ([gate for piece in side for gate in _gates(piece)] for side in (source, target))
    return ours, theirs


def _gates(piece: Piece) -> Iterator[Piece]:
    count = len(LSTM_GATES)
    if piece.kind != "lstm" or piece.role.startswith(LSTM_GATES) or not piece.view or piece.shape[-1] % count:
        yield piece
        return
    axis = piece.axes[-1] if piece.axes else len(piece.view) - 1
    view = tuple(size // count if place == axis else size for place, size in enumerate(piece.view))
    for part, gate in enumerate(LSTM_GATES, piece.part * count):
        yield replace(
            piece, role=gate + piece.role, view=view, part=part, parts=piece.parts * count, columns=axis > 0
        )
