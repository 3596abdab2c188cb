"""The order of a diagnosis: float32 first, then the run's own policy, then the search for a cure."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ampbridge.diagnosis import dropout, verdicts
from ampbridge.diagnosis.batch import BadValue, bad_values
from ampbridge.diagnosis.cures import Search, lower_scale
from ampbridge.diagnosis.faults import Examiner, Fault, not_finite
from ampbridge.diagnosis.layers import layer_ranges
from ampbridge.diagnosis.quantization import (
    Moved,
    Quantization,
    QuantizingTrace,
    moved,
    with_fp8,
    without_fp8,
)
from ampbridge.diagnosis.result import Diagnosis
from ampbridge.diagnosis.trace import Trace
from ampbridge.diagnosis.trials import Trials
from ampbridge.spec.errors import AmpError
from ampbridge.spec.policy import Policy
from ampbridge.spec.scale import DynamicScale
from ampbridge.training.arguments import require_function, with_keywords
from ampbridge.training.step import Step

_MOST_BACKOFF = 2**-10
"""A dynamic scale that has to fall further than this is worth curing, although it would get there."""
_WORTHWHILE = 0.75
"""Keeping a layer out of FP8 for the gradient's sake must leave no more than this share of the error."""


def diagnose(
    step: Step, loss_fn: Callable[..., Any], batch: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Diagnosis:
    require_function(loss_fn)
    backend = step.backend
    if backend.tracing():
        raise AmpError(
            "amp.diagnose reads values as it goes, so it cannot be part of a graph or a static program. Call it "
            "eagerly. A model that exists only in a graph must be built eagerly too, and given amp.load."
        )
    backend.require_diagnosable()
    scale = backend.to_numpy(step.scale())
    assert scale is not None
    bad = list(bad_values(backend, loss_fn, batch, keywords))
    with Trials(step, with_keywords(loss_fn, tuple(keywords)), (*batch, *keywords.values())) as trials:
        first = (
            Trace(Policy("float32"), 1.0)
            if step.policy.fp8 is None
            else QuantizingTrace(backend, step.policy)
        )
        reference = trials.fill(first, may_fail=any(not b.may_be_mask for b in bad))
        if not reference.is_finite:
            return _fails_in_float32(trials, reference, bad, step.policy, float(scale))
        notes = [verdicts.harmless(b) for b in bad if not b.may_be_mask]
        if not isinstance(reference, QuantizingTrace):
            return _in_half(step, step.policy, trials, reference, notes, float(scale))
        trials.reserved = 4
        found = _in_half(step, without_fp8(step.policy), trials, reference, notes, float(scale))
        return _in_fp8(step.policy, trials, reference, found)


def _in_fp8(policy: Policy, trials: Trials, reference: QuantizingTrace, in_half: Diagnosis) -> Diagnosis:
    """Add what FP8 does to the diagnosis without it, and try the policy that follows from both."""
    errors, trials.reserved = reference.errors(), 0
    base = in_half.policy or without_fp8(policy)
    far = [row.layer for row in errors if row.is_far and row.layer not in base.deny_layers]
    proposed = with_fp8(base, policy, far)
    scale = in_half.scale if in_half.policy is None else float(proposed.scale_rule.initial_state()["scale"])
    tried = trials.attempt(proposed, scale) if in_half.policy or not in_half.cause else None
    before = moved(tried, reference)
    if before.is_far and (cured := _cure_of_whole(before, errors, proposed, trials, reference, scale)):
        layers, tried = cured
        far, proposed = list(dict.fromkeys(far + layers)), tried.policy
    cause, layer = (in_half.cause, in_half.layer) if in_half.cause or not far else ("rounding", far[0])
    is_cured = tried is not None and tried.is_finite
    if tried is not None and not is_cured and cause is None:
        fault = not_finite(tried, reference)
        cause, layer = "overflow", fault and fault.call.layer
    after = moved(tried, reference)
    lines = verdicts.fp8(in_half.cause is None, in_half.verdict, errors, proposed, far, tried, before, after)
    cure = proposed if is_cured and cause else None
    return replace(
        in_half, cause=cause, layer=layer, policy=cure, verdict=lines, passes=trials.passes, fp8=errors
    )


def _cure_of_whole(
    before: Moved,
    errors: Sequence[Quantization],
    policy: Policy,
    trials: Trials,
    reference: QuantizingTrace,
    scale: float,
) -> tuple[list[str], Trace] | None:
    """Keep one more group of layers out of FP8 at a time, until the pass is near. Return them and that pass.

    Only the loss can tell of the layers that were not measured. The last layer's error reaches every gradient.
    """
    unmeasured = [row.layer for row in errors if row.output is None]
    last = [name for name in reference.last_layer() if name not in (*policy.half_layers, *policy.deny_layers)]
    groups = (unmeasured, reference.tables, last) if before.is_loss_far else (last, reference.tables)
    for layers in itertools.accumulate(filter(None, groups)):
        tried = trials.attempt(with_fp8(policy, policy, layers), scale)
        if tried is not None and _is_cured(before, moved(tried, reference)):
            return layers, tried
    return None


def _is_cured(before: Moved, after: Moved) -> bool:
    if before.is_loss_far:
        return after.loss is not None and not after.is_loss_far
    assert before.gradient is not None
    return after.gradient is not None and not after.is_far and after.gradient <= _WORTHWHILE * before.gradient


def _fails_in_float32(
    trials: Trials, reference: Trace, bad: Sequence[BadValue], policy: Policy, scale: float
) -> Diagnosis:
    fault = not_finite(reference, None) if reference.observations else None
    # Only the model's own first use of a -inf can tell a mask from bad data.
    meets_bad_input = (
        fault is None
        or fault.call.parent is None
        or any(seen.value and not seen.value.is_finite for seen in fault.call.at("input"))
    )
    blamed = sorted((b for b in bad if meets_bad_input or not b.may_be_mask), key=lambda b: b.may_be_mask)
    layers = layer_ranges(reference, None, scale)
    if blamed or fault is None:
        return Diagnosis(
            "data", None, None, verdicts.data(blamed), layers, policy.dtype, scale, trials.passes
        )
    broken = [name for name, value in trials.weights.items() if not np.isfinite(value).all()]
    lines = verdicts.model(fault, broken)
    return Diagnosis("model", fault.call.layer, None, lines, layers, policy.dtype, scale, trials.passes)


def _in_half(
    step: Step, policy: Policy, trials: Trials, reference: Trace, notes: list[str], scale: float
) -> Diagnosis:
    examiner = Examiner(trials, reference)
    trace = trials.run(policy, scale)
    fault = examiner.first_fault(trace)
    if _is_scale_too_high(fault) and (settled := _settled(step, trials, examiner, trace)):
        trace, fault = settled
        notes = [verdicts.settling(scale, trace.scale), *notes]
    if examiner.horizon is None or not examiner.horizon.is_random:
        return _concluded(trials, examiner, trace, fault, notes)
    with dropout.switched_off(reference.layers.values()):
        examiner = Examiner(trials, trials.run(reference.policy, 1.0))
        trace = trials.run(policy, trace.scale)
        notes = [*notes, verdicts.WITHOUT_DROPOUT]
        return _concluded(trials, examiner, trace, examiner.first_fault(trace), notes)


def _concluded(
    trials: Trials, examiner: Examiner, trace: Trace, fault: Fault | None, notes: Sequence[str]
) -> Diagnosis:
    reference, policy = examiner.reference, trace.policy
    layers = layer_ranges(reference, trace, trace.scale)
    if fault is None:
        lines = [*verdicts.healthy(trace, reference, layers, examiner.horizon), *notes]
        return Diagnosis(None, None, None, lines, layers, policy.dtype, trace.scale, trials.passes)
    is_hidden = examiner.hides_overflow(fault, policy)
    cured = Search(trials, examiner, trace, fault).cure()
    if is_hidden:
        fault = fault._replace(cause="overflow")
    cure, layer = cured.policy if cured else None, fault.call.layer
    added = [name for name in cure.deny_layers if name not in policy.deny_layers] if cure else []
    if (
        fault.cause == "rounding" and added and layer not in added
    ):  # It only magnified an earlier layer's error.
        layer = added[0] or layer
    lines = [
        *verdicts.fault(fault, layer, trace, reference),
        *verdicts.large_weight(fault, trials.weights, policy),
        *notes,
        *verdicts.cure(policy, trace.scale, cured, reference),
    ]
    if cured is not None and (remaining := examiner.first_fault(cured)) is not None:
        lines.append(verdicts.remaining(remaining))
    return Diagnosis(fault.cause, layer, cure, lines, layers, policy.dtype, trace.scale, trials.passes)


def _is_scale_too_high(fault: Fault | None) -> bool:
    return fault is not None and fault.cause == "overflow" and fault.in_backward


def _settled(
    step: Step, trials: Trials, examiner: Examiner, trace: Trace
) -> tuple[Trace, Fault | None] | None:
    """A dynamic scale is meant to overflow now and then. Return the pass at the scale that it soon backs off to."""
    rule = step.policy.scale_rule
    if not isinstance(rule, DynamicScale) or rule.backoff_factor == 1:
        return None
    if trace.scale > DynamicScale().init_scale and not int(step.updates.numpy()):  # The user chose that one.
        return None
    least = max(trace.scale * _MOST_BACKOFF, rule.min_scale or 0, rule.abort_scale or 0, 1)
    while trace.scale > least:
        trace = trials.run(trace.policy, max(lower_scale(trace, examiner.reference), least))
        if not _is_scale_too_high(fault := examiner.first_fault(trace)):
            return trace, fault
    return None
