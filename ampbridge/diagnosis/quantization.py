"""What FP8 does to each linear layer by itself, worked out on the host from the float32 pass."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ampbridge.backend import Arithmetic, Array, Backend, HostOps, Piece, Quantizer
from ampbridge.backend.probing import Side
from ampbridge.diagnosis.faults import FAR_OUTPUT
from ampbridge.diagnosis.trace import Call, Trace
from ampbridge.spec.policy import Policy
from ampbridge.training.fp8_layers import IF_DECODER, as_listed, fp8_layers

FAR_GRADIENT = 0.3
"""On normal values e4m3fn moves a product by 4%, and e5m2 by 6%. A layer beyond this or `FAR_OUTPUT` stays out."""
_ROWS = 256
"""How many rows of an input are measured. With the row that holds its largest value, they stand for all."""


class Quantization(NamedTuple):
    """One layer's errors under FP8, as shares of the true values' norm. None is one that could not be measured."""

    layer: str
    weight: float
    output: float | None
    """The mean over its rows, so that a few large ones do not hide what becomes of the others."""
    gradients: float | None
    """The larger of the errors in the gradients of its input and its weight."""

    @property
    def is_far(self) -> bool:
        """Whether the layer should stay out of FP8."""
        output = self.weight if self.output is None else self.output
        return output > FAR_OUTPUT or (self.gradients or 0) > FAR_GRADIENT


def _share(found: Array, true: Array, axis: int | None = None) -> float:
    sizes, gaps = (
        np.atleast_1d(np.linalg.norm(x.astype(np.float64), axis=axis)) for x in (true, found - true)
    )
    return float(np.mean(gaps[sizes > 0] / sizes[sizes > 0])) if (sizes > 0).any() else 0.0


class QuantizingTrace(Trace):
    """The float32 pass of a run with FP8. It also measures each call of a layer that the run quantizes."""

    def __init__(self, backend: Backend, policy: Policy) -> None:
        super().__init__(Policy("float32"), 1.0)
        assert policy.fp8 is not None
        self._quantizer = Quantizer(policy.fp8, Arithmetic(HostOps()), HostOps())
        rows = fp8_layers(backend, policy.casting)
        chosen = {row.layer for row in rows if row.is_fp8}
        self.tables = [row.layer for row in rows if row.reason == IF_DECODER]
        """The embeddings whose weight is quantized if the model multiplies by it, which no layer's call shows."""
        self._pieces: dict[str, Piece] = {}
        for piece in as_listed(backend.pieces()):
            if piece.layer in chosen and len(piece.shape) == 2:
                self._pieces.setdefault(piece.layer, piece)
        self._cells = {weight.name: weight.stored for weight in backend.weights}
        self._inputs: dict[Call, tuple[Array, Array]] = {}
        self._outputs: dict[str, list[float]] = {}
        self._gradients: dict[str, list[float]] = {}

    def _weight(self, layer: str) -> Array:
        piece = self._pieces[layer]
        return piece.view_of(self._cells[piece.source].numpy())

    def _product(self, a: Array, b: Array, gradient: int | None = None) -> Array:
        with np.errstate(all="ignore"):
            left = self._quantizer.emulated(a, 1, is_gradient=gradient == 0)
            return np.asarray(left @ self._quantizer.emulated(b, 0, is_gradient=gradient == 1))

    def see(self, side: Side, value: Array) -> Callable[[Array], None]:
        call, see_gradient = self._running, super().see(side, value)
        is_first = len(call.at(side)) == 1 and value.ndim and value.size and value.dtype.kind == "f"
        if call.layer not in self._pieces or not is_first or not np.isfinite(value).all():
            return see_gradient
        piece = self._pieces[call.layer]
        if piece.parts > 1:  # The call holds several projections, as torch's attention does.
            return see_gradient
        # A projection to or from attention's heads has two axes on that side.
        width = piece.shape[side == "output"] if piece.kind == "linear" else value.shape[-1]
        if value.size % width:
            return see_gradient
        matrix = value.reshape(-1, width)
        if side == "input":
            rows = np.union1d(
                np.arange(0, len(matrix), -(-len(matrix) // _ROWS)), np.abs(matrix).max(1).argmax()
            )
            self._inputs[call] = matrix[rows].astype(np.float32), rows
            return see_gradient
        if call not in self._inputs:
            return see_gradient
        x, rows = self._inputs.pop(call)
        if rows[-1] >= len(matrix) or (turned := self._is_turned(call.layer, x, matrix[rows])) is None:
            return see_gradient
        w = self._weight(call.layer).T if turned else self._weight(call.layer)
        self._outputs.setdefault(call.layer, []).append(_share(self._product(x, w), x @ w, axis=1))

        def measure(gradient: Array) -> None:
            see_gradient(gradient)
            g = gradient.reshape(-1, width)[rows].astype(np.float32)
            w = self._weight(call.layer).T if turned else self._weight(call.layer)
            errors = _share(self._product(g, w.T, 0), g @ w.T), _share(self._product(x.T, g, 1), x.T @ g)
            self._gradients.setdefault(call.layer, []).append(max(errors))

        return measure

    def _is_turned(self, layer: str, x: Array, y: Array) -> bool | None:
        """Whether the layer multiplies by its matrix's transpose, or None if its output is no such product."""
        w = self._weight(layer)
        fitting = {
            turned: m for turned, m in ((False, w), (True, w.T)) if m.shape == (x.shape[1], y.shape[1])
        }
        if self._pieces[layer].kind == "linear":
            return False if False in fitting else None
        gaps = {
            turned: float(np.std(y - x @ m, axis=0).sum()) for turned, m in fitting.items()
        }  # Less its bias.
        return next((turned for turned, gap in gaps.items() if gap <= 1e-3 * np.abs(y).mean(0).sum()), None)

    def last_layer(self) -> list[str]:
        """The quantized layer that was reached last, if any was measured. It is often the output layer."""
        return list(self._outputs)[-1:]

    def errors(self) -> list[Quantization]:
        """A layer that is never called by itself, such as a dict of a pytree, has only its weight's."""
        found = []
        for layer, piece in self._pieces.items():
            if piece.kind != "linear" and layer in self.layers and layer not in self._outputs:
                continue  # Its calls have shown that it is no linear layer.
            w = self._weight(layer)
            with np.errstate(all="ignore"):
                weight = _share(self._quantizer.emulated(w, 0), w, axis=0)
            measured = (
                max(errors.get(layer, ()), default=None) for errors in (self._outputs, self._gradients)
            )
            found.append(Quantization(layer, weight, *measured))
        return found


def without_fp8(policy: Policy) -> Policy:
    return dataclasses.replace(policy, fp8=None, half_layers=())


def with_fp8(policy: Policy, like: Policy, kept_out: Sequence[str] = ()) -> Policy:
    """`policy` with the FP8 settings of `like`, and further layers `kept_out`."""
    names = [name for name in (*like.half_layers, *kept_out) if name not in policy.deny_layers]
    allowed = [name for name in policy.allow_layers if name not in names]
    return dataclasses.replace(
        policy, fp8=like.fp8, half_layers=list(dict.fromkeys(names)), allow_layers=allowed
    )


class Moved(NamedTuple):
    """How far a whole pass is from float32's, as shares of the true values. None is what could not be measured."""

    loss: float | None
    gradient: float | None
    """The median over the layers, for their weights."""

    @property
    def is_loss_far(self) -> bool:
        """Whether the loss is too far off."""
        return (self.loss or 0) > FAR_OUTPUT

    @property
    def is_far(self) -> bool:
        """Whether either is too far off."""
        return self.is_loss_far or (self.gradient or 0) > FAR_GRADIENT


def moved(trace: Trace | None, reference: Trace) -> Moved:
    """Compare a pass, if there was one, with float32's."""
    if trace is None:
        return Moved(None, None)
    loss = None if trace.loss is None or reference.loss is None else trace.loss.distance_from(reference.loss)
    pairs = [(seen.gradient, trace.twin(seen)) for seen in reference.observations if seen.place == "weights"]
    gaps = [twin.gradient.distance_from(true) for true, twin in pairs if true and twin and twin.gradient]
    known = [gap for gap in gaps if gap is not None]
    return Moved(loss, statistics.median(known) if known else None)
