"""The search for a policy under which the batch is healthy. Only a policy that was run is returned."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ampbridge.diagnosis import headroom
from ampbridge.diagnosis.faults import Examiner, Fault
from ampbridge.diagnosis.trace import LOSS, Call, Trace
from ampbridge.diagnosis.trials import Trials
from ampbridge.spec.policy import Policy
from ampbridge.spec.scale import DynamicScale, StaticScale

_LEAST_SCALE, _MOST_SCALE = 2.0**-60, 2.0**60
_HURRY = 8
"""With so few passes left, a fault is taken to recur in every layer like its own. Pruning then gets the rest."""


def lower_scale(trace: Trace, reference: Trace) -> float:
    """The scale to try after a gradient has overflowed. If none that can be seen did, it is a guess."""
    highest = headroom.highest_scale(trace, reference)
    return max(highest / 2 if highest < trace.scale else trace.scale / 16, _LEAST_SCALE)


def starting_at(policy: Policy, scale: float) -> Policy:
    """The policy with a rule that begins at this scale. One that was raised must be able to back off again."""
    rule = policy.scale_rule
    if rule.initial_state()["scale"] == scale:
        return policy
    if isinstance(rule, StaticScale) and scale < rule.value:
        return replace(policy, loss_scale=scale)
    if not isinstance(rule, DynamicScale):
        return replace(policy, loss_scale=DynamicScale(scale))
    bounds = {"min_scale": min(rule.min_scale or scale, scale), "max_scale": max(rule.max_scale or 0, scale)}
    return replace(policy, loss_scale=replace(rule, init_scale=scale, **bounds))  # type: ignore[arg-type]


class Search:
    """Amends the policy of a `failing` pass for one fault after another, and then drops what was not needed."""

    def __init__(self, trials: Trials, examiner: Examiner, failing: Trace, fault: Fault) -> None:
        self._trials, self._examiner, self._reference = trials, examiner, examiner.reference
        self._failing, self._fault = failing, fault
        self._denied: list[str] = []
        self._needed: set[str] = set()
        """The denied layers that are known to overflow, which pruning can leave alone."""
        self._scale, self._too_high = failing.scale, _MOST_SCALE
        self._tries: dict[str, int] = {}
        """How often each layer has been at fault."""
        self._order = {call.layer: call for call in failing.calls}

    def cure(self) -> Trace | None:
        """Return the pass under the best policy. A scale below 1 or a whole model in float32 is a last resort."""
        amended = self._amend()
        if amended is None or amended.scale < min(1, self._failing.scale):
            wider = self._examiner.in_bfloat16(self._failing.policy)
            if wider is not None and self._is_cured(self._examiner.first_fault(wider), strictly=False):
                return wider
        if amended is None:
            self._scale = self._failing.scale
            return self._if_cured([call.layer for call in self._failing.calls if _is_outermost(call)])
        return self._pruned(amended)

    def _is_cured(self, fault: Fault | None, *, strictly: bool = True) -> bool:
        """A layer that rounds badly as well is another matter, unless that was the complaint."""
        if fault is not None and fault.cause == "rounding" and fault.in_backward != self._fault.in_backward:
            return fault.in_backward or self._fault.cause != "rounding"
        causes = {self._fault.cause, "overflow", *(["underflow"] if strictly else [])}
        return fault is None or fault.cause not in causes

    def _run(self, denied: Sequence[str]) -> Trace | None:
        policy = starting_at(self._failing.policy, self._scale)
        outermost = [n for n in self._order if n in denied and not any(_holds(o, n) for o in denied)]
        lists = {
            "allow_layers": [name for name in policy.allow_layers if name not in outermost],
            "deny_layers": [*policy.deny_layers, *(n for n in outermost if n not in policy.deny_layers)],
        }
        return self._trials.attempt(replace(policy, **lists), self._scale)  # type: ignore[arg-type]

    def _if_cured(self, denied: Sequence[str]) -> Trace | None:
        trace = self._run(denied) if denied else None
        return trace if trace and self._is_cured(self._examiner.first_fault(trace)) else None

    def _amend(self) -> Trace | None:
        trace: Trace | None = self._failing
        fault: Fault | None = self._fault
        while trace is not None and fault is not None and self._trials.left > 2:
            self._order |= {call.layer: call for call in trace.calls}
            if not self._change_for(trace, fault) or (trace := self._run(self._denied)) is None:
                return None
            if self._is_cured(fault := self._examiner.first_fault(trace)):
                return trace
        return None

    def _change_for(self, trace: Trace, fault: Fault) -> bool:
        """Change the scale or the denied layers, and return whether there was anything left to try."""
        before = self._scale, len(self._denied)
        if fault.cause == "underflow":
            highest = min(headroom.highest_scale(trace, self._reference) / 4, self._too_high / 2)
            self._scale = max(self._scale, highest)
        elif fault.cause == "overflow" and fault.in_backward:
            self._too_high, self._scale = self._scale, lower_scale(trace, self._reference)
        else:
            self._denied += [name for name in self._suspects(trace, fault) if name not in self._denied]
        return (self._scale, len(self._denied)) != before

    def _suspects(self, trace: Trace, fault: Fault) -> list[str]:
        call = fault.call
        tries = self._tries[call.layer] = self._tries.get(call.layer, 0) + 1
        can_deny = call.layer != LOSS and not _is_outermost(call) and not call.denied
        if tries > 1 or not can_deny:
            # What it was given was already too coarse, or half where it must not be. Go back twice as far each time.
            end = trace.observations.index(fault.seen) + 1
            earlier = [s.call for s in reversed(trace.observations[:end]) if s.place == "output"]
            names = dict.fromkeys(c.layer for c in earlier if trace.rounds(c) and not _is_outermost(c))
            return list(names)[: 2 ** max(tries - 1 - call.denied, 0)]
        found = [call.layer]
        if self._examiner.hides_overflow(fault, self._failing.policy):
            self._needed.add(call.layer)
        if fault.cause == "overflow":
            foreseen = headroom.overflowing(trace, self._reference)
            found += [name for name in foreseen if name in self._order]
            alike = [name for name in found if self._order[name].layer_type is call.layer_type]
            self._needed.update(alike)
            near = [n for n in headroom.overflowing(trace, self._reference, headroom.NEAR) if n not in found]
            near = [name for name in near if name in self._order and _kind(self._order[name]) == _kind(call)]
            if near and self._examiner.is_random():  # Other dropout masks would take these past the limit.
                found += near
                self._needed.update(near)
        if self._trials.left <= _HURRY:
            later = trace.calls[trace.calls.index(call) :]
            kinds = {_kind(self._order[name]) for name in (*self._tries, *found)}
            found += [c.layer for c in later if _kind(c) in kinds]
        return list(dict.fromkeys(found))

    def _pruned(self, best: Trace) -> Trace:
        """Try the policy without the layers that were only guessed: all of them, then each half, and so on.

        They are sorted by the largest value that they are given, which tends to put the harmless ones together.
        """
        peaks: dict[str, float] = defaultdict(float)
        for seen in self._reference.observations:
            if seen.value:
                peaks[seen.gradient_maker.layer] = max(peaks[seen.gradient_maker.layer], seen.value.peak)
        groups = [sorted((name for name in self._denied if name not in self._needed), key=peaks.__getitem__)]
        tried = [self._denied]
        while groups and self._trials.left:
            group = groups.pop(0)
            fewer = [name for name in self._denied if name not in group]
            trace = None if fewer in tried else self._if_cured(fewer)
            tried.append(fewer)
            if trace is not None:
                self._denied, best = fewer, trace
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return best


def _is_outermost(call: Call) -> bool:
    """Whether it is the whole model, or one of several, which are named by their numbers."""
    is_called_first = call.parent is not None and call.parent.layer == LOSS
    return not call.layer or (is_called_first and call.layer.isdigit() and not call.is_leaf)


def _holds(outer: str, inner: str) -> bool:
    return inner != outer and (not outer or inner.startswith(f"{outer}."))


def _kind(call: Call) -> tuple[str, str]:
    """What is the same for a layer in every block."""
    return call.layer_type.__name__, re.sub(r"_?\d+", "", call.layer)
