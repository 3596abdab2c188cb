"""What makes two paired models compute differently although their tensors fit."""

import math
import warnings
from collections.abc import Sequence

from ampbridge.layouts.pairs import Pair, Pairing, region
from ampbridge.layouts.views import changes_of, is_square, normalized_shape
from ampbridge.spec.errors import AmpWarning

_SHOWN_LAYERS = 4
_REORDERS = "Between two models, copy_weights reorders the weight to suit if it is given a varied example=."
_NOTES = {
    "momentum": " (as the old value's share: torch's momentum is 1 minus this)",
    "padding": " (`same` puts an odd row at the end)",
}


def differences(
    pairing: Pairing, *, has_run: bool = False, sides: tuple[str, str] = ("the source", "the target")
) -> list[str]:
    """One sentence for each difference in settings, with the layers that have it.

    Where an example `has_run` through both models, their layouts are known to be right.
    """
    found: dict[tuple[str, object, object], dict[str, None]] = {}
    for pair in pairing.pairs:
        for name, ours in pair.source.behaviour.items():
            theirs = pair.target.settings.get(name, ours)
            is_reordered = name in ("flattened", "unflattened") and (has_run or _is_reordered(pairing, pair))
            if not _same(ours, theirs) and not is_reordered:
                found.setdefault((name, ours, theirs), {})[_layers(pair)] = None
    return [_sentence(*what, _few(list(layers)), sides) for what, layers in found.items()]


def _is_reordered(pairing: Pairing, pair: Pair) -> bool:
    return any(changes_of(other.source) for other in pairing.pairs if other.source.layer == pair.source.layer)


def ambiguities(pairing: Pairing, *, across_frameworks: bool, has_run: bool = False) -> list[str]:
    """What the pairing itself leaves open: ties on one side only, and square matrices of unknown layout."""
    sentences = []
    if untied := splits(pairing.pairs):
        sentences.append(f"The source ties {_few(untied)}, and the target holds separate copies.")
    if has_run:
        return sentences
    squares = [
        repr(pair.source.source[:200])
        for pair in pairing.pairs
        if pair.by not in ("mapping", "example") and pair.source.kind == "other" and is_square(pair.source)
    ]
    if squares and across_frameworks:
        sentences.append(
            f"No built-in layer holds {_few(squares)}, which is square, so it was taken as it is stored. Name it "
            "in the mapping to confirm that, or with (name, 'transposed') if the target uses its transpose."
        )
    if norms := list(
        dict.fromkeys(_layers(p) for p in pairing.pairs if _may_be_reordered(p, across_frameworks))
    ):
        sentences.append(
            f"The norm {_few(norms)} covers several axes, and nothing shows in which order each model keeps them, "
            "so its tensors were taken as they are stored. That is wrong if only one model has its channels last. "
            "Pass example= to copy_weights, which then finds out."
        )
    return sentences


def _may_be_reordered(pair: Pair, across_frameworks: bool) -> bool:
    ours, theirs = normalized_shape(pair.source), normalized_shape(pair.target)
    if not ours or not theirs or changes_of(pair.source) or pair.by in ("example", "mapping"):
        return False
    is_known = "channels" in pair.source.settings and "channels" in pair.target.settings
    return ours != theirs or (across_frameworks and len(set(ours)) == 1 and not is_known)


def guesses(pairing: Pairing, cure: str) -> list[str]:
    """A sentence on the tensors that only their order has paired, if there are any."""
    guessed = [pair for pair in pairing.pairs if pair.is_guess]
    shown = [
        f"{p.source.name[:200]!r} / {p.target.name[:200]!r}" if p.source.kind == "other" else _layers(p)
        for p in guessed
    ]
    if not shown:
        return []
    return [
        f"Only their order has paired {_few(list(dict.fromkeys(shown)))}, among layers of one shape whose names do "
        f"not tell them apart. That is wrong if the models declare them in different orders. {cure}"
    ]


def splits(pairs: Sequence[Pair]) -> list[str]:
    """The quoted names of the source's tensors that go to more than one place."""
    places: dict[tuple[object, ...], set[tuple[object, ...]]] = {}
    for pair in pairs:
        places.setdefault(region(pair.source), set()).add(region(pair.target))
    return list(dict.fromkeys(repr(str(name)[:200]) for (name, *_), to in places.items() if len(to) > 1))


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


def shown_setting(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) else repr(str(value)[:80])[1:-1]


def _sentence(name: str, ours: object, theirs: object, layers: str, sides: tuple[str, str]) -> str:
    values = f"{shown_setting(ours)} in {sides[0]} and {shown_setting(theirs)} in {sides[1]}"
    if name == "flattened":
        return (
            f"The layer {layers} seems to follow a Flatten of a convolution's output, which has its {values}. "
            "Unless one model permutes the axes before it flattens, the layer's inputs come in another order. "
            f"{_REORDERS}"
        )
    if name == "unflattened":
        return (
            f"The outputs of the layer {layers} seem to be reshaped to a feature map, which has its {values}. "
            f"Unless one model permutes the axes after it reshapes, they go to other places. {_REORDERS}"
        )
    return f"The setting {shown_setting(name)} differs at {layers}: {values}{_NOTES.get(name, '')}."
