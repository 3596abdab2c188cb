"""Which layers compute in FP8, and why the others do not."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from ampbridge.backend import Backend, Piece, Verdict
from ampbridge.backend.classifier import ancestry
from ampbridge.backend.layout import tied_sources
from ampbridge.spec.casting import OUT_OF_FP8, Casting, nested
from ampbridge.spec.checks import printable
from ampbridge.spec.errors import AmpWarning

_NOT_LINEAR = {
    "conv": "a convolution",
    "conv_transpose": "a convolution",
    "embedding": "an embedding, whose look-up is not a product",
    **dict.fromkeys(("rnn", "lstm", "gru", "gru_reset_before"), "a recurrent layer"),
}
IF_DECODER = "an embedding; its weight is quantized only in a product, as in a tied decoder"
_IF_LINEAR = "only if its weight is multiplied, as one matrix, with an activation"


class Fp8Layer(NamedTuple):
    """One row of `Fp8Layers`."""

    layer: str
    is_fp8: bool
    reason: str
    """Why it is not, or a condition on its being so. It is empty for a plain linear layer."""


class Fp8Layers(list[Fp8Layer]):
    """A row for each layer that has weights, in the model's order. Print it for a table."""

    def __str__(self) -> str:
        names = [printable(row.layer) or "(model)" for row in self]
        width = max(map(len, names), default=0)
        rows = zip(names, self, strict=True)
        return "\n".join(
            f"{name:<{width}}  {'FP8' if row.is_fp8 else '-  '}  {row.reason}".rstrip() for name, row in rows
        )


def fp8_layers(backend: Backend, casting: Casting) -> Fp8Layers:
    verdicts, rows = {weight.name: weight.verdict for weight in backend.weights}, dict[str, Fp8Layer]()
    for piece in (piece for piece in as_listed(backend.pieces()) if piece.source in verdicts):
        if piece.layer not in rows or (len(piece.shape) >= 2 and not rows[piece.layer].is_fp8):
            verdict = _verdict(piece, verdicts[piece.source], casting)
            rows[piece.layer] = Fp8Layer(piece.layer, *_judged(piece, verdict, casting))
    return Fp8Layers(rows.values())


def as_listed(pieces: Sequence[Piece]) -> list[Piece]:
    """Give each piece the layer's name that a policy knows, such as `q_proj` for the common layout's `query`."""
    tied = tied_sources(pieces)
    return [
        piece
        if piece.layer in ancestry(piece.source) or piece.source in tied
        else dataclasses.replace(piece, layer=piece.source.rpartition(".")[0])
        for piece in pieces
    ]


def warn_if_idle(backend: Backend, casting: Casting) -> None:
    if casting.fp8 is not None and not any(row.is_fp8 for row in fp8_layers(backend, casting)):
        message = f"fp8={casting.fp8!r} finds no linear layer to quantize. amp.fp8_layers() says why."
        warnings.warn(message, AmpWarning, stacklevel=4)


def _verdict(piece: Piece, of_weight: Verdict, casting: Casting) -> Verdict:
    """A tied weight has the verdict on its first layer, and the lists may keep another of its layers out."""
    if of_weight in OUT_OF_FP8:
        return of_weight
    listed = (casting.verdict([path]) for path in ancestry(piece.layer)[::-1])
    return functools.reduce(nested, listed, None) or of_weight


def _judged(piece: Piece, verdict: Verdict, casting: Casting) -> tuple[bool, str]:
    if piece.kind.endswith("_norm"):
        return False, "a normalisation layer"
    if piece.kind == "embedding" and casting.quantizes("linear", verdict):
        return False, IF_DECODER
    if piece.kind not in ("linear", "other") or len(piece.shape) < 2:
        return False, _NOT_LINEAR.get(piece.kind, "it has no matrix")
    if casting.quantizes("linear", verdict):
        return True, "" if piece.kind == "linear" else _IF_LINEAR
    if casting.fp8 is None:
        return False, "the policy has no fp8"
    if verdict == "deny":
        return False, "in deny_layers, or kept in float32 by the model"
    is_half = casting.precision("linear", verdict) == "half"
    return False, "in half_layers" if is_half else "deny_ops has linear"
