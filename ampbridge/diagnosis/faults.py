"""Finding the first thing that is wrong in a pass, by comparing it with the same pass in float32."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from ampbridge.diagnosis.summaries import Summary
from ampbridge.diagnosis.trace import Call, Observation, Trace
from ampbridge.diagnosis.trials import Trials
from ampbridge.spec.formats import FORMATS
from ampbridge.spec.policy import Policy

Cause: TypeAlias = Literal["data", "model", "overflow", "underflow", "rounding"]

FAR_OUTPUT, FAR_GRADIENT = 0.1, 0.5
"""Distances from float32, as a share of the norm. A ReLU that rounding flips moves a gradient more than an output."""
_LEAP = 6
"""Rounding errors grow through any deep model, so a layer is at fault only if it multiplies them by this."""
_VANISHED = 0.25
"""The share of a gradient's elements that must have become zero for it to count as underflow."""
_FEW = 16
"""A tensor with fewer elements may be near zero by chance, so its own distance proves nothing."""
_DRAWS = re.compile("Drop|Attention|LSTM|GRU|RNN")


class Fault(NamedTuple):
    cause: Cause
    call: Call
    """The call that is at fault."""
    seen: Observation
    """Where it shows."""
    in_backward: bool = False
    distance: float = math.nan


class Horizon(NamedTuple):
    """The layer from which on a pass cannot be compared with float32."""

    layer: str
    is_random: bool
    """Whether it draws other random numbers. Otherwise rounding has changed a discrete choice."""


def not_finite(trace: Trace, reference: Trace | None) -> Fault | None:
    """Where values stop being finite: in float32, or beyond what they are in the `reference`."""
    cause: Cause = "model" if reference is None else "overflow"

    def expected(seen: Observation) -> Summary | None:
        twin = reference and reference.twin(seen)
        return twin.value if twin else None

    def is_bad(seen: Observation) -> bool:
        value, usual = seen.value, expected(seen)
        return bool(value and value.nans + value.infinities > (usual.nans + usual.infinities if usual else 0))

    def is_bad_below(seen: Observation) -> bool:
        """-inf is usually a mask. That is never a layer's first input, and float32 has it too."""
        usual = expected(seen)
        may_be_mask = seen.position > 0 or (usual is not None and bool(usual.negative_infinities))
        return bool(seen.value and seen.value.negative_infinities) and not may_be_mask

    forward = [seen for seen in trace.observations if seen.value]
    if reference is not None or not trace.has_finite_loss:
        index = next((i for i, seen in enumerate(forward) if is_bad(seen)), None)
        if index is not None or not trace.has_finite_loss:
            origin = _origin(forward, len(forward) - 1 if index is None else index, is_bad_below)
            return Fault(cause, origin.maker, origin)
    if trace.is_finite:
        return None
    backward = [seen for seen in reversed(trace.observations) if seen.gradient]
    index = next(
        (i for i, seen in enumerate(backward) if seen.gradient and not seen.gradient.is_finite), None
    )
    if index is None:
        return Fault(cause, forward[-1].maker, forward[-1], in_backward=True)
    first = backward[index]
    if reference is None or first.place != "output":
        return Fault(cause, first.gradient_maker, first, in_backward=True)
    for seen in backward[index + 1 :]:  # The gradient was rounded for the innermost layer with this output.
        if seen.place != "output" or not seen.gradient or seen.gradient.is_finite:
            break
        first = seen
    return Fault(cause, first.call, first, in_backward=True)


def _origin(forward: Sequence[Observation], index: int, is_bad: Callable[[Observation], bool]) -> Observation:
    """Follow a value back for as long as the code that made it was itself given a bad one."""
    seen = forward[index]
    for earlier in reversed(forward[:index]):
        if earlier.gradient_maker is seen.maker and is_bad(earlier):  # That is the call which receives it.
            seen = earlier
    return seen


class Examiner:
    """Judges passes beside the `reference`, and runs a pass of its own where that settles a doubt.

    Attributes:
        horizon: That of the last pass, if it has one.
    """

    def __init__(self, trials: Trials, reference: Trace) -> None:
        self._trials, self.reference = trials, reference
        self._bfloat16: list[Trace | None] = []
        self.horizon: Horizon | None = None

    def first_fault(self, trace: Trace) -> Fault | None:
        self.horizon = None
        if overflow := not_finite(trace, self.reference):
            return overflow
        rounding, underflow = self._rounding(trace), self._underflow(trace)
        if rounding is None or rounding.in_backward:
            return underflow or rounding
        twin = self.reference.twin(rounding.seen)
        is_tiny = twin and twin.value and twin.value.peak < FORMATS[trace.policy.dtype].smallest_normal
        return underflow if underflow and is_tiny else rounding

    def in_bfloat16(self, policy: Policy) -> Trace | None:
        """The pass under the policy with float32's range, if the models can have that."""
        if not self._bfloat16:
            wider = replace(policy, dtype="bfloat16", loss_scale="auto")
            is_narrow = FORMATS[policy.dtype].has_narrow_range
            self._bfloat16.append(self._trials.attempt(wider, 1.0) if is_narrow else None)
        return self._bfloat16[0]

    def hides_overflow(self, fault: Fault, policy: Policy) -> bool:
        """Whether a finite but wrong result comes from an infinity inside the layer, as 1 / inf is 0.

        The layer must be given values whose products may not fit, and bfloat16, which is coarser, must do better.
        """
        if fault.cause != "rounding" or fault.in_backward:
            return False
        given = (o for o in self.reference.observations if o.gradient_maker.layer == fault.call.layer)
        norm = max((seen.value.norm for seen in given if seen.value), default=0)
        wider = self.in_bfloat16(policy) if norm**2 > FORMATS[policy.dtype].largest else None
        twin = wider.twin(fault.seen) if wider else None
        distance = self.value_distance(twin) if twin else None
        return distance is not None and distance < FAR_OUTPUT

    def gradient_distance(self, seen: Observation) -> float | None:
        twin = self.reference.twin(seen)
        return (
            seen.gradient.distance_from(twin.gradient) if twin and twin.gradient and seen.gradient else None
        )

    def value_distance(self, seen: Observation) -> float | None:
        twin = self.reference.twin(seen)
        return seen.value.distance_from(twin.value) if twin and twin.value and seen.value else None

    # Underflow

    def _underflow(self, trace: Trace) -> Fault | None:
        if not FORMATS[trace.policy.dtype].has_narrow_range:
            return None
        for seen in reversed(trace.observations):
            distance = self.gradient_distance(seen) if seen.place == "weights" else None
            if distance is None or distance < FAR_GRADIENT or self._is_negligible(seen):
                continue
            has_vanished = any(self._lost_share(own) > _VANISHED for own in (seen, *seen.call.at("output")))
            if has_vanished and self._is_real(seen, trace.policy):
                return Fault("underflow", seen.call, seen, True, distance)
        return None

    @cached_property
    def _total_norm(self) -> float:
        own = (seen.gradient for seen in self.reference.observations if seen.place == "weights")
        return math.hypot(*(gradient.norm for gradient in own if gradient))

    def _is_negligible(self, seen: Observation) -> bool:
        """Whether a gradient is lost beside the others under SGD, and beside epsilon under Adam, even in float32."""
        twin = self.reference.twin(seen)
        return bool(twin and twin.gradient and twin.gradient.peak < min(1e-12, 1e-7 * self._total_norm))

    def _lost_share(self, seen: Observation) -> float:
        twin = self.reference.twin(seen)
        if not (twin and twin.gradient and seen.gradient and twin.gradient.zero_share < 1):
            return 0
        return (seen.gradient.zero_share - twin.gradient.zero_share) / (1 - twin.gradient.zero_share)

    def _is_real(self, seen: Observation, policy: Policy) -> bool:
        """A gradient that is 0 in theory is only noise in float32, and bfloat16 has noise of another size."""
        wider, usual = self.in_bfloat16(policy), self.reference.twin(seen)
        twin = wider and wider.twin(seen)
        if not (twin and twin.gradient and usual and usual.gradient):
            return True
        return 1 / 4 < twin.gradient.norm / usual.gradient.norm < 4

    # Rounding

    def _rounding(self, trace: Trace) -> Fault | None:
        level = FORMATS[trace.policy.dtype].unit_roundoff
        matters = self._moves_a_gradient(trace)
        for seen in trace.observations[:-1]:  # The loss itself may well be near zero.
            if self._takes_another_path(seen):
                self.horizon = Horizon(seen.maker.layer, is_random=False)
                return None
            distance = self.value_distance(seen)
            if distance is None or not seen.value or (seen.value.size < _FEW and not matters):
                continue
            if distance > max(FAR_OUTPUT, _LEAP * level):
                if not self._is_chance(seen, distance):
                    return Fault("rounding", seen.maker, seen, False, distance)
                self.horizon = Horizon(seen.maker.layer, is_random=True)
                return None
            level = max(level, distance)
        for seen, distance in self._weighty_gradients(trace) if matters else ():
            if distance > max(FAR_GRADIENT, _LEAP * level):
                call = seen.gradient_maker
                if seen.place == "output":  # It is the layer's output that was too coarse for what follows.
                    call = next(c for c in reversed(trace.calls) if _is_within(c, seen.call))
                return Fault("rounding", call, seen, True, distance)
            level = max(level, distance)
        return None

    def _weighty_gradients(self, trace: Trace) -> Iterator[tuple[Observation, float]]:
        """Each gradient's distance, in the backward pass's order. Weights with next to no gradient are left out."""
        least = 1e-3 * self._total_norm
        for seen in reversed(trace.observations):
            twin, distance = self.reference.twin(seen), self.gradient_distance(seen)
            if distance is not None and twin and twin.gradient:
                is_weighty = twin.gradient.norm > least if seen.place == "weights" else distance < 100
                if is_weighty:
                    yield seen, distance

    def _moves_a_gradient(self, trace: Trace) -> bool:
        found = self._weighty_gradients(trace)
        return any(seen.place == "weights" and distance > FAR_GRADIENT for seen, distance in found)

    def _takes_another_path(self, seen: Observation) -> bool:
        twin = self.reference.twin(seen)
        if not (seen.value and twin and twin.value):
            return False
        if seen.value.shape != twin.value.shape:
            return True
        return seen.value.is_integer and bool((seen.value.sketch != twin.value.sketch).any())

    @cached_property
    def _redrawn(self) -> Trace | None:
        return self._trials.run(self.reference.policy, 1.0, other_draws=True) if self._trials.left else None

    def is_random(self) -> bool:
        """Whether the batch gives other values each time, as with dropout. Finding out takes a pass."""
        return self._redrawn is not None and any(map(self.value_distance, self._redrawn.observations))

    def _is_chance(self, seen: Observation, distance: float) -> bool:
        """Some kernels draw other dropout masks in half precision. Other masks in float32 show how far that goes."""
        if self._redrawn is None:
            return False
        noisy = {
            o.key: noise for o in self._redrawn.observations if (noise := self.value_distance(o) or 0) > 1e-3
        }
        draws = next(iter(noisy), None) == seen.key or _DRAWS.search(seen.maker.layer_type.__name__)
        return bool(draws) and distance < 2 * noisy.get(seen.key, 0)


def _is_within(call: Call | None, outer: Call) -> bool:
    while call is not None and call is not outer:
        call = call.parent
    return call is outer
