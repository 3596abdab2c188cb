"""Which layers compute in FP8, and why the others do not."""

from typing import NamedTuple

from ampbridge.backend import Backend, Piece, Verdict
from ampbridge.spec.casting import Casting
from ampbridge.spec.checks import printable

_NOT_LINEAR = {
    "conv": "a convolution",
    "conv_transpose": "a convolution",
    "embedding": "an embedding, whose look-up is not a product",
    **dict.fromkeys(("rnn", "lstm", "gru", "gru_reset_before"), "a recurrent layer"),
}


class Fp8Layer(NamedTuple):
    """One row of `Fp8Layers`."""

    layer: str
    is_fp8: bool
    reason: str
    """Why it is not, or a condition on its being so. It is empty for a plain linear layer."""


class Fp8Layers(list[Fp8Layer]):
    """A row for each layer that has weights, in the model's order. Print it for a table."""

    def __str__(self) -> str:
        names = [printable(row.layer) or "(the model)" for row in self]
        width = max(map(len, names), default=0)
        rows = zip(names, self, strict=True)
        return "\n".join(
            f"{name:<{width}}  {'FP8' if row.is_fp8 else '-  '}  {row.reason}".rstrip() for name, row in rows
        )


def fp8_layers(backend: Backend, casting: Casting) -> Fp8Layers:
    verdicts, rows = {weight.name: weight.verdict for weight in backend.weights}, dict[str, Fp8Layer]()
    for piece in (piece for piece in backend.pieces() if piece.source in verdicts):
        if piece.layer not in rows or (len(piece.shape) >= 2 and not rows[piece.layer].is_fp8):
            rows[piece.layer] = Fp8Layer(piece.layer, *_judged(piece, verdicts[piece.source], casting))
    return Fp8Layers(rows.values())


def _judged(piece: Piece, verdict: Verdict, casting: Casting) -> tuple[bool, str]:
    if piece.kind.endswith("_norm"):
        return False, "a normalisation layer"
    if piece.kind not in ("linear", "other") or len(piece.shape) < 2:
        return False, _NOT_LINEAR.get(piece.kind, "it has no matrix")
    if casting.quantizes("linear", verdict):
        return (
            True,
            ""
            if piece.kind == "linear"
            else "only if its weight is multiplied, as one matrix, with an activation",
        )
    if casting.fp8 is None:
        return False, "the policy has no fp8"
    if verdict == "deny":
        return False, "in deny_layers, or kept in float32 by the model"
    return False, "in half_layers" if casting.precision(
        "linear", verdict
    ) == "half" else "deny_ops has linear"
