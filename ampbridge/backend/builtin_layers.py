"""Describing a model's built-in layers as pieces, so that every plugin uses the same roles and settings."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ampbridge.backend.layout import Piece
from ampbridge.backend.state import Buffer, Weight
from ampbridge.spec.ops import Shape

Settings: TypeAlias = Mapping[str, float | str | bool]


class Description:
    """Collects pieces layer by layer, in the model's own order.

    Its methods take a layer's tensors as the framework holds them.

    Args:
        weights: The run's weights.
        buffers: The run's buffers.
        name_of: Gives a tensor's name in the run, or None if the tensor is absent or computed, as it is
            under a parametrization.
    """

    def __init__(
        self, weights: Sequence[Weight], buffers: Sequence[Buffer], name_of: Callable[[Any], str | None]
    ) -> None:
        self._shapes = {w.name: w.stored.full_shape for w in weights}
        self._shapes |= {b.name: b.cell.full_shape for b in buffers if b.undo and "float" in b.cell.dtype}
        self._name_of = name_of
        self._pieces: list[Piece] = []
        self._places: dict[str, int] = {}
        self._image: tuple[int, bool] | None = None
        self._padded = False

    @classmethod
    def of_shapes(cls, shapes: Mapping[str, Shape]) -> "Description":
        """Return a description of tensors that have these `shapes`, and are given to its methods by name."""
        found = cls((), (), lambda name: name if name in shapes else None)
        found._shapes = dict(shapes)
        return found

    def visit(self, layer: str) -> None:
        """Note where `layer` comes in the model, so that tensors which nothing describes keep that place."""
        self._places.setdefault(layer, len(self._pieces))

    def shape_of(self, tensor: Any) -> Shape | None:
        """Return the shape of `tensor`, or None if it is not one of the run's."""
        return self._shapes.get(self._name_of(tensor) or "")

    def add(self, layer: str, kind: str, role: str, tensor: Any, view: Shape | None, **rest: Any) -> None:
        """Describe one piece. A tensor that does not fit the description is left to be listed as `other`.

        Args:
            layer: As in `Piece`, like `kind` and `role`.
            tensor: The piece's source.
            view: As in `Piece`. None means a vector.
            **rest: The other fields of `Piece`.
        """
        source, shape = self._name_of(tensor), self.shape_of(tensor)
        if source is not None and shape is not None:
            size, settings = math.prod(shape), rest.get("settings", {})
            rest["settings"] = {name: _plain(value) for name, value in settings.items() if value is not None}
            piece = Piece(layer, kind, role, source, view or (size // rest.get("parts", 1),), **rest)
            if piece.source_size == size:
                self._pieces.append(piece)

    def matrix(self, layer: str, kind: str, role: str, tensor: Any, out_first: bool, **rest: Any) -> None:
        """`add` a matrix, which is held as (out, in) if `out_first`.

        `layer`, `kind`, `role`, `tensor` and `rest` are as in `add`.
        """
        shape, parts = self.shape_of(tensor), rest.get("parts", 1)
        if shape is not None and len(shape) == 2:
            if out_first:
                self.add(layer, kind, role, tensor, (shape[0] // parts, shape[1]), axes=(1, 0), **rest)
            else:
                self.add(layer, kind, role, tensor, (shape[0], shape[1] // parts), columns=parts > 1, **rest)

    def linear(
        self, layer: str, weight: Any, bias: Any, *, out_first: bool, settings: Settings | None = None
    ) -> None:
        """Describe a linear `layer` by its `weight`, `bias` and `settings`. `out_first` is as in `matrix`."""
        settings, shape = dict(settings or {}), self.shape_of(weight)
        if self._image is not None and shape is not None and len(shape) == 2:
            (channels, last), inputs = self._image, shape[out_first]
            if inputs > channels > 1 and inputs % channels == 0:
                settings["flattened"] = "channels last" if last else "channels first"
        self._image = None
        self.matrix(layer, "linear", "weight", weight, out_first, settings=settings)
        self.add(layer, "linear", "bias", bias, None, settings=settings)

    def convolution(
        self,
        layer: str,
        weight: Any,
        bias: Any,
        *,
        transposed: bool,
        stride: Sequence[int],
        dilation: Sequence[int],
        padding: str | Sequence[int],
        groups: int,
        channels_last: bool,
        padding_mode: str = "zeros",
        window_first: Shape | None = None,
        stored: tuple[Shape, Shape] | None = None,
        flipped: bool = False,
    ) -> None:
        """Describe a convolution.

        Args:
            layer: Its dotted name.
            weight: Its kernel, in the common layout unless `window_first` or `stored` is given.
            bias: Its bias, or None.
            transposed: Whether it is a transposed convolution.
            stride: One for each spatial axis, like `dilation`.
            padding: `same`, `valid`, or one size for each spatial axis.
            groups: The number of channel groups.
            channels_last: Whether its output has the channels last.
            padding_mode: What it pads with.
            window_first: The kernel's shape, if that is the window followed by axes 1 and 0, as in Keras.
            stored: For any other layout, the kernel's `view` and `axes`, as in `Piece`.
            flipped: As in `Piece`.
        """
        view, order = stored or (window_first or self.shape_of(weight), None)
        if view is None or len(view) != len(dilation) + 2:
            return
        rank = len(view) - 2
        axes = (rank + 1, rank, *range(rank)) if window_first else order
        first, second, *window = (view[axis] for axis in axes or range(rank + 2))
        settings: dict[str, float | str] = {
            "stride": _listed(stride),
            "dilation": _listed(dilation),
            "groups": groups,
            "channels": "last" if channels_last else "first",
        }
        if not self._padded:
            reach = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
            settings["padding"] = _padding(padding, reach, stride, transposed)
            settings["padding_mode"] = padding_mode
        kind = "conv_transpose" if transposed else "conv"
        self._unflattens(first if transposed else second * groups, channels_last)
        self.add(layer, kind, "weight", weight, view, axes=axes, settings=settings, flipped=flipped)
        self.add(layer, kind, "bias", bias, None, settings=settings)
        self._image, self._padded = (second * groups if transposed else first, channels_last), False

    def _unflattens(self, channels: int, last: bool) -> None:
        """Mark the linear layer before a convolution, if its outputs seem to be reshaped to a feature map."""
        before = next((piece for piece in reversed(self._pieces) if len(piece.shape) > 1), None)
        if before is not None and before.kind == "linear" and channels > 1:
            positions, rest = divmod(before.shape[1], channels)
            fact = {"unflattened": "channels last" if last else "channels first"}
            for place, piece in enumerate(self._pieces if positions >= 4 and not rest else ()):
                if piece.layer == before.layer:
                    self._pieces[place] = replace(piece, settings={**piece.settings, **fact})

    def pads(self) -> None:
        """Note a layer that pads for the next convolution, whose own padding is then not compared."""
        self._padded = True

    def reorders(self, channels_last: bool | None) -> None:
        """Note a layer that moves the last convolution's channels.

        `channels_last` says whether they end up last or first, and is None if that is not known.
        """
        if self._image is not None:
            self._image = None if channels_last is None else (self._image[0], channels_last)

    def embedding(
        self, layer: str, table: Any, padding_idx: int | None = None, *, pads_with_zeros: bool = False
    ) -> None:
        """Describe an embedding.

        Args:
            layer: Its dotted name.
            table: Its weight.
            padding_idx: The row that gets no gradient, if there is one.
            pads_with_zeros: Whether that index gives zeros, whatever the row holds.
        """
        settings: dict[str, float | str] = {}
        if padding_idx is not None and (shape := self.shape_of(table)):
            settings["padding_idx"] = padding_idx % shape[0]
            settings |= {"padding_output": "zeros"} if pads_with_zeros else {}
        self.matrix(layer, "embedding", "weight", table, False, settings=settings)

    def norm(self, layer: str, kind: str, tensors: Sequence[Any], **settings: float | str | bool) -> None:
        """Describe a normalisation layer.

        Args:
            layer: As in `Piece`, like `kind`.
            tensors: Its weight, bias, mean and variance, or the first few of them.
            **settings: As in `Piece`. `momentum` is the share that the old value keeps. A layer norm whose
                weight is stored flat needs `normalized_shape`, as in `4x5x5`, if it has several axes.
        """
        shape = self.shape_of(tensors[0]) or ()
        if kind in ("layer_norm", "rms_norm") and len(shape) > 1:
            settings.setdefault("normalized_shape", "x".join(map(str, shape)))
        if "x" not in str(settings.get("normalized_shape")):
            settings.pop("normalized_shape", None)
        elif self._image is not None:
            settings["channels"] = "last" if self._image[1] else "first"
        for role, tensor in zip(("weight", "bias", "mean", "variance"), tensors, strict=False):
            self.add(layer, kind, role, tensor, None, settings=settings)

    def gate_rows(self, layer: str, kind: str, tensor_of: Callable[[str], Any], settings: Settings) -> None:
        """Describe a recurrent cell as torch and Paddle hold it, with the gates stacked in rows.

        Args:
            layer: As in `Piece`, like `kind` and `settings`.
            tensor_of: Gives the cell's `weight_ih`, `weight_hh`, `bias_ih` or `bias_hh` by name.
        """
        gates = ("reset_", "update_", "new_") if kind == "gru" else ("",)
        for part, gate in enumerate(gates):
            rest: dict[str, Any] = {"part": part, "parts": len(gates), "settings": settings}
            self.matrix(layer, kind, f"{gate}weight", tensor_of("weight_ih"), True, **rest)
            self.matrix(layer, kind, f"{gate}recurrent_weight", tensor_of("weight_hh"), True, **rest)
            self.add(layer, kind, f"{gate}bias", tensor_of("bias_ih"), None, **rest)
            self.add(layer, kind, f"{gate}recurrent_bias", tensor_of("bias_hh"), None, **rest)

    def recurrent_stack(
        self, layer: str, kind: str, owner: Any, depth: int, directions: int, settings: Settings
    ) -> None:
        """Describe stacked recurrent cells. If there are several, each counts as a layer.

        Args:
            layer: As in `Piece`, like `kind` and `settings`.
            owner: The object that has their tensors as attributes, such as `weight_ih_l1_reverse`.
            depth: The number of levels.
            directions: 2 if it is bidirectional, and otherwise 1.
        """
        cells = [f"l{level}{way}" for level in range(depth) for way in ("", "_reverse")[:directions]]
        for cell in cells:

            def tensor_of(name: str, cell: str = cell) -> Any:
                return getattr(owner, f"{name}_{cell}", None)

            name = layer if len(cells) == 1 else f"{layer}.{cell}".lstrip(".")
            self.gate_rows(name, kind, tensor_of, settings)

    def pieces(self) -> list[Piece]:
        """Return the pieces that were described, and all other tensors as `other`."""
        described = {piece.source for piece in self._pieces}
        placed = [(place + 0.5, piece) for place, piece in enumerate(self._pieces)]
        for name, shape in self._shapes.items():
            if name not in described:
                layer, _, role = name.rpartition(".")
                holder = layer
                while holder and holder not in self._places:
                    holder = holder.rpartition(".")[0]
                placed.append((self._places.get(holder, 0), Piece(layer, "other", role, name, shape)))
        return [piece for _, piece in sorted(placed, key=lambda entry: entry[0])]


def _plain(value: object) -> float | str:
    """Users give layers NumPy's numbers too, and a checkpoint's header is JSON."""
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return str(value)


def _listed(sizes: Sequence[int]) -> str:
    return str(sizes[0]) if len(set(sizes)) == 1 else f"({', '.join(map(str, sizes))})"


def _padding(padding: str | Sequence[int], reach: Sequence[int], stride: Sequence[int], up: bool) -> str:
    """In numbers, where `same` pads both ends alike whatever the input's size."""
    if not isinstance(padding, str):
        return _listed(padding)
    if padding.lower() == "valid" or set(reach) == {1}:
        return "0"
    totals = [size - step for size, step in zip(reach, stride, strict=True)]
    if padding.lower() == "same" and (up or set(stride) == {1}) and all(t >= 0 == t % 2 for t in totals):
        return _listed([total // 2 for total in totals])
    return padding.lower()
