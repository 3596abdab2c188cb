"""What makes two paired models compute differently although their tensors fit."""

import math
import warnings
from collections.abc import Sequence

from ampbridge.layouts.pairing import Pair, Pairing, is_square, share
from ampbridge.spec.errors import AmpWarning

_SHOWN_LAYERS = 4
_NOTES = {
    "momentum": " (as the old value's share: torch's momentum is 1 minus this)",
    "padding": " (`same` puts an odd row at the end)",
}


def differences(pairing: Pairing) -> list[str]:
    """One sentence for each difference in settings, with the layers that have it."""
    found: dict[tuple[str, object, object], dict[str, None]] = {}
    for pair in pairing.pairs:
        for name, ours in pair.source.behaviour.items():
            theirs = pair.target.settings.get(name, ours)
            if not _same(ours, theirs):
                found.setdefault((name, ours, theirs), {})[_layers(pair)] = None
    return [_sentence(*what, _few(list(layers))) for what, layers in found.items()]


def ambiguities(pairing: Pairing, *, across_frameworks: bool) -> list[str]:
    """What the pairing itself leaves open: ties on one side only, and square matrices of unknown layout."""
    sentences = []
    if untied := splits(pairing.pairs):
        sentences.append(f"The source ties {_few(untied)}, and the target holds separate copies.")
    squares = [
        repr(pair.source.source[:200])
        for pair in pairing.pairs
        if pair.by != "mapping" and pair.source.kind == "other" and is_square(pair.source)
    ]
    if squares and across_frameworks:
        sentences.append(
            f"No built-in layer holds {_few(squares)}, which is square, so it was taken as it is stored. Name it "
            "in the mapping to confirm that, or with (name, 'transposed') if the target uses its transpose."
        )
    return sentences


def splits(pairs: Sequence[Pair]) -> list[str]:
    """The quoted names of the source's tensors that go to more than one place."""
    places: dict[tuple[str, int], set[tuple[str, int]]] = {}
    for pair in pairs:
        places.setdefault(share(pair.source), set()).add(share(pair.target))
    return list(dict.fromkeys(repr(name[:200]) for (name, _), to in places.items() if len(to) > 1))


def warn(sentences: Sequence[str], stacklevel: int) -> None:
    for sentence in sentences:
        warnings.warn(sentence, AmpWarning, stacklevel=stacklevel + 1)


def _same(ours: object, theirs: object) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-7)  # 1 - 0.9, or a trip through float32
    return ours == theirs


def _layers(pair: Pair) -> str:
    pieces = pair.source, pair.target
    return " / ".join(dict.fromkeys(repr(p.layer[:200]) if p.layer else "the model itself" for p in pieces))


def _few(names: Sequence[str]) -> str:
    more = len(names) - _SHOWN_LAYERS
    return ", ".join(names[:_SHOWN_LAYERS]) + (f" and {more} more" if more > 0 else "")


def _shown(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) else repr(str(value)[:80])[1:-1]


def _sentence(name: str, ours: object, theirs: object, layers: str) -> str:
    values = f"{_shown(ours)} in the source and {_shown(theirs)} in the target"
    if name == "flattened":
        return (
            f"The layer {layers} seems to follow a Flatten of a convolution's output, which has its {values}. "
            "Unless one model permutes the axes before it flattens, the layer's inputs come in another order."
        )
    return f"The setting {_shown(name)} differs at {layers}: {values}{_NOTES.get(name, '')}."
