"""What the three libraries' descriptions are written on. Tensors are given by their names in the run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ampbridge.backend import LSTM_GATES, Array, Description, Piece, Shape, join_names

GATES = {"lstm": LSTM_GATES, "gru": ("reset_", "update_", "new_"), "rnn": ("",)}


class Output(NamedTuple):
    """How a layer's output is shown: under which `Piece.layer`, and where its features are."""

    layer: str
    channel_axis: int | None = None
    feature_axes: int = 1

    def in_common_layout(self, value: Array) -> Array:
        if self.channel_axis is not None and value.ndim > 2:
            return np.moveaxis(value, self.channel_axis, 1)
        return value.reshape(*value.shape[: -self.feature_axes], -1) if self.feature_axes > 1 else value


class Sheet:
    """`outputs` has an entry for each layer whose output is captured, by the name that its calls have."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes, self.found = shapes, Description.of_shapes(shapes)
        self.outputs: dict[str, Output] = {}
        self.inner: set[str] = set()
        """The layers that have been described as parts of another."""
        self.unknown_settings: set[str] = set()
        """The convolutions of which only the tensors are known."""

    def shape(self, tensor: str | None) -> Shape:
        return self.shapes.get(tensor or "", ())

    def linear(self, name: str, weight: str | None, bias: str | None, *, out_first: bool = False) -> None:
        self.found.linear(name, weight, bias, out_first=out_first)
        self.outputs[name] = Output(name)

    def general(
        self,
        name: str,
        weight: str | None,
        bias: str | None,
        cut: int,
        *,
        out_first: bool = False,
        called: str | None = None,
        heads: int | None = None,
    ) -> None:
        """A linear layer whose kernel has its inputs on one side of the axis `cut`, and its outputs on the other."""
        shape, layer, settings = self.shape(weight), called or name, {"heads": heads}
        view = math.prod(shape[:cut]), math.prod(shape[cut:])
        self.found.reorders(None)
        self.found.add(
            layer, "linear", "weight", weight, view, axes=(1, 0) if out_first else None, settings=settings
        )
        self.found.add(layer, "linear", "bias", bias, (view[not out_first],), settings=settings)
        self.outputs[name] = Output(layer, feature_axes=cut if out_first else len(shape) - cut)
        self.inner.add(name)

    def embedding(self, name: str, table: str | None) -> None:
        self.found.embedding(name, table)
        self.outputs[name] = Output(name)

    def norm(
        self,
        name: str,
        kind: str,
        tensors: Sequence[str | None],
        channel_axis: int | None = None,
        **settings: Any,
    ) -> None:
        self.found.norm(name, kind, tensors, **settings)
        self.outputs[name] = Output(name, channel_axis)

    def flax_convolution(
        self, name: str, kernel: str | None, bias: str | None, *, flipped: bool = False, **settings: Any
    ) -> None:
        """A `flipped` kernel is that of a transposed convolution without `transpose_kernel`."""
        shape = self.shape(kernel)
        rank = len(shape) - 2
        axes = (*((rank, rank + 1) if flipped else (rank + 1, rank)), *range(rank))
        self.found.convolution(
            name, kernel, bias, channels_last=True, stored=(shape, axes), flipped=flipped, **settings
        )
        self.outputs[name] = Output(name, -1)

    def gates(
        self,
        layer: str,
        kind: str,
        tensors: Mapping[str, str | None],
        settings: Mapping[str, Any],
        *,
        out_first: bool,
    ) -> None:
        """A cell whose `tensors`, which are by role, each hold all its gates."""
        gates = GATES[kind] if kind == "gru" else ("",)
        for part, gate in enumerate(gates):
            rest: dict[str, Any] = {"part": part, "parts": len(gates), "settings": settings}
            for role, tensor in tensors.items():
                if role == "bias":
                    self.found.add(layer, kind, gate + role, tensor, None, **rest)
                else:
                    self.found.matrix(layer, kind, gate + role, tensor, out_first, **rest)

    def gate(
        self,
        layer: str,
        kind: str,
        gate: str,
        inputs: Sequence[str | None],
        hidden: Sequence[str | None],
        settings: Mapping[str, Any],
    ) -> None:
        """One gate, by the kernel and the bias of each of its two projections. A single bias is the first."""
        self.found.matrix(layer, kind, f"{gate}weight", inputs[0], False, settings=settings)
        self.found.matrix(layer, kind, f"{gate}recurrent_weight", hidden[0], False, settings=settings)
        biases = [bias for bias in (inputs[1], hidden[1]) if bias in self.shapes]
        for role, bias in zip(("bias", "recurrent_bias"), biases, strict=False):
            self.found.add(layer, kind, gate + role, bias, None, settings=settings)

    def slope(self, name: str, slope: str | None) -> None:
        """PReLU's, which the other frameworks call its weight."""
        self.found.add(name, "other", "weight", slope, None)

    def is_inner(self, name: str) -> bool:
        while name and name not in self.inner:
            name = name.rpartition(".")[0]
        return bool(name)

    def pieces(self) -> list[Piece]:
        return [
            replace(piece, settings={"channels": "last"}) if piece.layer in self.unknown_settings else piece
            for piece in self.found.pieces()
        ]


def padding_of(padding: Any) -> str | list[int]:
    """In the form that `Description.convolution` takes. `padding` is a word, or a size or a pair for each axis."""
    if isinstance(padding, str):
        return padding
    pairs = [(int(ends[0]), int(ends[-1])) for ends in map(np.ravel, padding)]
    return [low for low, _ in pairs] if all(low == high for low, high in pairs) else str(pairs)


def below(name: str, *leaves: str) -> list[str]:
    return [join_names(name, leaf) for leaf in leaves]
