"""How far a pass is from the half type's largest value, going by the true values in float32."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ampbridge.diagnosis.trace import Observation, Trace
from ampbridge.spec.formats import FORMATS

NEAR = 4
"""A value that comes within this factor of the limit may well pass it on another batch."""


class Headroom(NamedTuple):
    factor: float
    """By how much the largest value can grow before it overflows."""
    layer: str


def _rounded(trace: Trace, reference: Trace) -> Iterator[Observation]:
    """The reference's tensors that the pass holds in the half type. A loss that a layer returns is float32."""
    layers = {call.layer for call in trace.calls if trace.rounds(call)}
    for seen in reference.observations:
        is_real = seen.value is None or (bool(seen.value.shape) and not seen.value.is_integer)
        if is_real and (seen.call.layer in layers or len(trace.calls) == 1):
            yield seen


def _least(trace: Trace, peaks: Iterator[tuple[float, str]]) -> Headroom | None:
    peak, layer = max(peaks, default=(0.0, ""))
    return Headroom(FORMATS[trace.policy.dtype].largest / peak, layer) if peak else None


def of_activations(trace: Trace, reference: Trace) -> Headroom | None:
    return _least(trace, ((s.value.peak, s.call.layer) for s in _rounded(trace, reference) if s.value))


def of_gradients(trace: Trace, reference: Trace) -> Headroom | None:
    rounded = _rounded(trace, reference)
    return _least(trace, ((s.gradient.peak * trace.scale, s.call.layer) for s in rounded if s.gradient))


def highest_scale(trace: Trace, reference: Trace) -> float:
    """The largest power of two at which no gradient that can be seen overflows."""
    found = of_gradients(trace, reference)
    return 2.0 ** math.floor(math.log2(trace.scale * (found.factor if found else 1)))


def overflowing(trace: Trace, reference: Trace, margin: float = 1) -> list[str]:
    """The projections whose inputs or outputs, times `margin`, do not fit. A half pass shows only the first."""
    limit = FORMATS[trace.policy.dtype].largest / margin
    found = (seen for seen in _rounded(trace, reference) if seen.call.is_leaf)
    return list(dict.fromkeys(seen.call.layer for seen in found if seen.value and seen.value.peak > limit))
