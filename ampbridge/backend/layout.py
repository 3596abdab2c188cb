"""How a framework holds its built-in layers' tensors, in terms that all frameworks share.

It is plain data, so checkpoints and recordings carry it and can be read without their framework.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ampbridge.spec.ops import Array, Shape

DATA_FACTS = ("channels", "time_first", "normalized_shape", "padding_output")
"""The entries of `Piece.settings` that say how data is laid out, in which equivalent models may differ.

channels: `first` or `last`, in a convolution, and in a norm over several axes that follows one.
time_first: True in an attention or recurrent layer that takes (time, batch, features).
normalized_shape: The sizes of those several axes, joined by `x`.
padding_output: `zeros`, if an embedding ignores its row `padding_idx`.
"""

LSTM_GATES = ("input_", "forget_", "cell_", "output_")
"""What the roles of an LSTM's pieces begin with, if it has a tensor for each gate."""


@dataclass(frozen=True)
class Piece:
    """One tensor of one layer, and where it lies in the framework's tensor.

    The common layout is (in, out) for a linear weight, (out, in / groups, *window) for a convolution's,
    (in, out / groups, *window) for a transposed one's, and a vector for biases and for a norm's tensors.
    Attention is four linear layers: query, key, value and output. A recurrent layer's weights are (in, out),
    with an LSTM's gates side by side as input, forget, cell, output, and a GRU's as separate pieces. An LSTM
    that has a tensor for each gate has separate pieces too, such as `forget_recurrent_weight`.

    Args:
        layer: The layer's dotted name.
        kind: `linear`, `conv`, `conv_transpose`, `embedding`, `layer_norm`, `batch_norm` and the like, or
            `other` if the layer is not built in.
        role: `weight`, `bias`, `mean` or `variance`. In an `other` layer it is the attribute's name.
        source: The `Weight.name` or `Buffer.name` that holds it. A tied weight is the source of several pieces.
        view: The shape that its share of the source is given first.
        axes: The order that the view's axes are then put in.
        part: Which of the source's equal shares it is, as in a packed projection.
        parts: How many such shares there are.
        settings: The layer's settings that change results, by common names such as `epsilon`.
        columns: Whether each row is divided into shares, as with Keras's gates, and not the whole source.
        flipped: Whether a transposed convolution's window is stored back to front.
    """

    layer: str
    kind: str
    role: str
    source: str
    view: Shape
    axes: tuple[int, ...] | None = None
    part: int = 0
    parts: int = 1
    settings: Mapping[str, float | str | bool] = field(default_factory=dict)
    columns: bool = False
    flipped: bool = field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        """A name that is unique among a model's pieces."""
        return f"{self.layer}.{self.role}" if self.layer else self.role

    @property
    def behaviour(self) -> dict[str, float | str | bool]:
        """The `settings` that should be the same in an equivalent model."""
        return {name: value for name, value in self.settings.items() if name not in DATA_FACTS}

    @property
    def source_size(self) -> int:
        """The number of elements in the whole source."""
        return self.parts * math.prod(self.view)

    @property
    def shape(self) -> Shape:
        """The shape in the common layout."""
        return self.view if self.axes is None else tuple(self.view[axis] for axis in self.axes)

    def view_of(self, source: Array) -> Array:
        """Return the piece in the common layout. If `source` is C-contiguous, writing to it writes there."""
        if self.columns:
            share = np.reshape(source, (*self.view[:-1], self.parts, self.view[-1]))[..., self.part, :]
        else:
            share = np.reshape(source, (self.parts, *self.view))[self.part, ...]
        share = share if self.axes is None else share.transpose(self.axes)
        return np.flip(share, tuple(range(2, share.ndim))) if self.flipped else share


def tied_sources(pieces: Sequence[Piece]) -> set[str]:
    """Return the names of the tensors that several layers each use whole."""
    uses = Counter(piece.source for piece in pieces if piece.parts == 1)
    return {source for source, count in uses.items() if count > 1}


@dataclass(frozen=True)
class DataLayout:
    """Where a model keeps its activations' axes, as far as its built-in layers tell.

    Args:
        channels: For each number of axes, the channel counts that its convolutions take and give.
        channels_last: The numbers of axes at which a convolution has its channels last.
        time_first: Whether an attention or recurrent layer takes (time, batch, features).
    """

    channels: Mapping[int, tuple[int, ...]]
    channels_last: tuple[int, ...]
    time_first: bool

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "DataLayout":
        """Return the layout of the model that has these `pieces`."""
        channels: dict[int, set[int]] = {}
        last = set()
        for piece in pieces:
            if piece.kind in ("conv", "conv_transpose") and piece.role == "weight":
                rank, groups = len(piece.shape), int(piece.settings.get("groups", 1))
                channels.setdefault(rank, set()).update((piece.shape[0], piece.shape[1] * groups))
                if piece.settings.get("channels") == "last":
                    last.add(rank)
        time_first = any(piece.settings.get("time_first") for piece in pieces)
        return cls({rank: tuple(counts) for rank, counts in channels.items()}, tuple(last), time_first)

    def neutral_axes(
        self, shape: Sequence[int | None], sequence: tuple[int | None, ...] | None
    ) -> tuple[int, ...] | None:
        """Return the order of axes that puts an activation's batch first and its channels last, or None.

        Args:
            shape: The activation's.
            sequence: The first two sizes of what a time-first layer was last given, if one has run.
        """
        rank, counts = len(shape), self.channels.get(len(shape), ())
        if counts and shape[1] in counts and (shape[-1] not in counts or rank not in self.channels_last):
            return (0, *range(2, rank), 1)
        if rank != 3 or not self.time_first:
            return None
        is_time_first = (
            (shape[0] or 0) > (shape[1] or 0) if sequence is None else tuple(shape[:2]) == sequence
        )
        return (1, 0, 2) if is_time_first else None


def pieces_to_json(pieces: Sequence[Piece]) -> list[dict[str, Any]]:
    """`flipped` is written only where it is true, so a release without it refuses just the files that need it."""
    return [
        {f.name: getattr(p, f.name) for f in fields(p) if f.name != "flipped" or p.flipped}
        | {"settings": dict(p.settings)}
        for p in pieces
    ]


def pieces_from_json(entries: Any) -> list[Piece]:
    """Read what `pieces_to_json` gave, after a trip through a file. Anything else is a ValueError."""
    try:
        return [_from_json(entry) for entry in entries]
    except (TypeError, LookupError) as error:
        raise ValueError(f"a piece is malformed: {error}") from error


def _from_json(entry: Any) -> Piece:
    axes = None if entry["axes"] is None else tuple(entry["axes"])
    piece = Piece(**{**entry, "view": tuple(entry["view"]), "axes": axes})
    if not (
        all(isinstance(text, str) for text in (piece.layer, piece.kind, piece.role, piece.source))
        and all(type(n) is int and n >= 0 for n in (*piece.view, *(axes or ()), piece.part, piece.parts))
        and piece.part < piece.parts
        and (axes is None or sorted(axes) == list(range(len(piece.view))))
        and (piece.view or not piece.columns)
        and (piece.flipped is False or (piece.flipped is True and len(piece.view) > 2))
        and isinstance(piece.settings, dict)
        and all(isinstance(value, float | int | str) for value in piece.settings.values())
    ):
        raise ValueError("a piece is malformed")
    return piece
