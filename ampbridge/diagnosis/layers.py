"""One row for each layer, as a diagnosis shows them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ampbridge.diagnosis.summaries import Summary
from ampbridge.diagnosis.trace import LOSS, Observation, Trace


class Range(NamedTuple):
    """The magnitudes of some tensors in float32, and what the policy makes of those tensors."""

    low: float
    """All but one in a hundred of the nonzero values are at least this large."""
    peak: float
    distance: float | None
    """The largest distance from float32 as a share of the norm, or None if none could be measured."""
    is_finite: bool


class LayerRanges(NamedTuple):
    """What one layer gave, over all its calls."""

    layer: str
    kind: str
    """The name of its class."""
    outputs: Range | None
    gradients: Range | None
    """Those of its outputs and its weights, times the loss scale."""
    is_rounded: bool
    """Whether it is a projection that runs in the half type. Others may hold values beyond that type's range."""


def layer_ranges(reference: Trace, trace: Trace | None, scale: float) -> list[LayerRanges]:
    """List the layers in the order in which they return. Without a `trace` only float32 was run."""
    shown: dict[str, list[Observation]] = {}
    for seen in sorted(reference.observations, key=lambda seen: seen.place == "weights"):
        if seen.place != "input" and not (seen.value and seen.value.is_integer):
            shown.setdefault(seen.call.layer, []).append(seen)
    rounded = {call.layer for call in trace.calls if trace.rounds(call)} if trace else set()
    rows = []
    for layer in _ordered(list(shown), trace or reference):
        own = shown[layer]
        pairs = [(seen, trace and trace.twin(seen)) for seen in own]
        outputs = _range(((seen.value, twin.value if twin else None) for seen, twin in pairs), 1)
        gradients = _range(((seen.gradient, twin.gradient if twin else None) for seen, twin in pairs), scale)
        kind = "" if own[0].call.layer_type is object or layer == LOSS else own[0].call.layer_type.__name__
        rows.append(LayerRanges(layer, kind, outputs, gradients, layer in rounded))
    return rows


def _ordered(layers: Sequence[str], trace: Trace) -> list[str]:
    """A layer that is called several times goes where it first fails, or it would seem to be the first that does."""
    places = {layer: float(place) for place, layer in enumerate(layers)}
    reached, failed = 0.0, dict[str, float]()
    for seen in trace.observations:
        if seen.place == "output" and seen.value and (place := places.get(seen.call.layer)) is not None:
            if seen.value.nans or seen.value.infinities:
                failed.setdefault(seen.call.layer, max(place, reached + 0.5))
            reached = max(reached, place)
    return sorted(layers, key=(places | failed).__getitem__)


def _range(pairs: Iterable[tuple[Summary | None, Summary | None]], scale: float) -> Range | None:
    found = [(true, seen) for true, seen in pairs if true is not None]
    if not found:
        return None
    distances = [d for true, seen in found if seen and (d := seen.distance_from(true)) is not None]
    shown = [(seen or true, true.is_masked) for true, seen in found]
    is_finite = not any(
        s.nans or s.infinities or (s.negative_infinities and not masked) for s, masked in shown
    )
    low, peak = (
        min((true.low for true, _ in found if true.low), default=0),
        max(true.peak for true, _ in found),
    )
    return Range(low * scale, peak * scale, max(distances, default=None), is_finite)
