"""The sentences of a diagnosis."""

import cmath
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ampbridge.backend import Array
from ampbridge.diagnosis import headroom
from ampbridge.diagnosis.batch import BadValue
from ampbridge.diagnosis.faults import FAR_OUTPUT, Fault, Horizon
from ampbridge.diagnosis.layers import LayerRanges
from ampbridge.diagnosis.quantization import FAR_GRADIENT, Moved, Quantization
from ampbridge.diagnosis.trace import LOSS, Trace
from ampbridge.spec.formats import FORMATS
from ampbridge.spec.policy import Policy
from ampbridge.spec.scale import DynamicScale, StaticScale

CODE = "    "
"""A line that begins so is code to paste."""


WITHOUT_DROPOUT = (
    "Dropout draws other masks than in float32, so it was off while underflow and rounding were judged."
)


def named(layer: str) -> str:
    return {LOSS: "the loss function", "": "the model's own code"}.get(layer, repr(layer))


def _place(bad: BadValue) -> str:
    value = "NaN" if cmath.isnan(bad.value) else f"{bad.value:g}"
    position = f" at {list(bad.position)}" if bad.position else ""
    others = f", the first of {bad.total:,} values that are not finite" if bad.total > 1 else ""
    return f"{bad.argument} has {value}{position}{others}"


def data(bad: Sequence[BadValue]) -> list[str]:
    return [
        f"Bad data: {_place(bad[0])}.",
        *(f"Also, {_place(other)}." for other in bad[1:4]),
        "No precision can train on that. Mend the data or leave the sample out.",
    ]


def harmless(bad: BadValue) -> str:
    return f"Note that {_place(bad)}. In float32 that reaches neither the loss nor a gradient."


def model(fault: Fault, broken_weights: Sequence[str]) -> list[str]:
    what = "gradient" if fault.in_backward else "value"
    first = f"The model fails in float32 too: {named(fault.call.layer)} gives the first {what} that is not finite."
    if broken_weights:
        hint = f"The weight {broken_weights[0]!r} is not finite itself. Load an earlier checkpoint."
    elif fault.in_backward:
        hint = "The loss is finite. Look for a square root, a norm or a power at 0, or a branch that `where` hides."
    else:
        hint = "Look for a logarithm or a root out of its domain, a division by 0, or weights that have diverged."
    return [first, f"Precision is not the cause. {hint}"]


def settling(scale: float, lower: float) -> str:
    return (
        f"Gradients overflow at the present loss scale of {scale:g}, and fit at {lower:g}. That is normal: "
        "the dynamic scale backs off by itself, and skips a few steps on the way."
    )


def healthy(
    trace: Trace, reference: Trace, layers: Sequence[LayerRanges], horizon: Horizon | None
) -> list[str]:
    lines = [f"This batch is healthy in {trace.policy.dtype}."]
    kinds = {
        "activations": headroom.of_activations(trace, reference),
        f"gradients, at a loss scale of {trace.scale:g},": headroom.of_gradients(trace, reference),
    }
    room = [
        f"{what} can grow {_figure(max(found.factor, 1))} times (least in {named(found.layer)})"
        for what, found in kinds.items()
        if found is not None
    ]
    if room:
        lines.append(f"Headroom before an overflow: {', and '.join(room)}.")
    distances = [(row.outputs.distance, row.layer) for row in layers if row.outputs and row.outputs.distance]
    if horizon is not None:
        why = "draws other random numbers" if horizon.is_random else "makes another discrete choice"
        lines.append(
            f"Rounding was judged only as far as {named(horizon.layer)}, which {why} than in float32."
        )
    elif distances := [pair for pair in distances if pair[1] != LOSS]:
        distance, layer = max(distances)
        lines.append(f"The output furthest from float32's is that of {named(layer)}, by {share(distance)}.")
        if distance > FAR_OUTPUT:
            lines.append(
                "That builds up over many layers, as it does with batch norm, and no one layer causes it."
            )
    return lines


def fp8(
    is_healthy: bool,
    in_half: Sequence[str],
    errors: Sequence[Quantization],
    proposed: Policy,
    kept_out: Sequence[str],
    tried: Trace | None,
    before: Moved,
    after: Moved,
) -> list[str]:
    """The verdict on a run with FP8. `in_half` is the one without it, which `is_healthy` or not.

    `before` is the pass without the layers that are far by themselves, and `after` the one under `proposed`.
    """
    if kept_out:
        how = f"an output by more than {share(FAR_OUTPUT)}, or a gradient by more than {share(FAR_GRADIENT)}"
        if not any(row.is_far for row in errors):
            how = f"a typical layer's gradient by {share(before.gradient or 0)}"
            how = f"the loss by {share(before.loss or 0)}" if before.is_loss_far else how
        them = "them" if len(kept_out) > 1 else "it"
        own = [
            f"FP8 is too coarse for {_some(kept_out)}: it moves {how}. Keep {them} in {proposed.dtype}:",
            CODE + as_code(proposed),
        ]
    elif any(row.is_far for row in errors):
        own = ["That also keeps out the layers for which FP8 is too coarse."]
    else:
        own = _no_layer_is_far(errors, after)
    own += _whole_pass(after)
    if tried is not None and not tried.is_finite:
        own.insert(
            0,
            "With FP8 this batch overflows, and without it it does not. Lower the loss scale, or use bfloat16.",
        )
    without = [
        f"Without FP8: {in_half[0]}",
        *(CODE + as_code(proposed) if line.startswith(CODE) else line for line in in_half[1:]),
    ]
    return [*own, *without] if is_healthy else [*without, *own]


def _whole_pass(whole: Moved) -> list[str]:
    if whole.loss is None:
        return []
    also = "" if whole.gradient is None else f", and a typical layer's gradient {share(whole.gradient)}"
    advice = " That is far. Compare a short run with one without FP8 before you rely on it." * whole.is_far
    return [f"Under this policy the loss is {share(whole.loss)} from float32's{also}.{advice}"]


def _no_layer_is_far(errors: Sequence[Quantization], whole: Moved) -> list[str]:
    lines = ["No linear layer of this model runs in FP8. amp.fp8_layers() says why."]
    if errors:
        error, layer = max((row.weight if row.output is None else row.output, row.layer) for row in errors)
        verdict = (
            "FP8 is fine for each layer by itself, but the errors add up."
            if whole.is_far
            else "No layer needs to stay out of FP8."
        )
        lines = [f"{verdict} The largest error is {share(error)}, in {named(layer)}."]
    if unmeasured := [row.layer for row in errors if row.output is None]:
        lines.append(f"Only the weights could be measured in {_some(unmeasured)}.")
    return lines


def _some(layers: Sequence[str]) -> str:
    return ", ".join(map(named, layers[:4])) + f" and {len(layers) - 4} more" * (len(layers) > 4)


def _figure(value: float) -> str:
    return f"{value:.0f}" if 100 <= value < 1e6 else f"{value:.3g}"


def share(distance: float) -> str:
    return f"{100 * distance:.2g}%" if distance < 0.995 else f"{distance:,.0%}"


def fault(found: Fault, layer: str, trace: Trace, reference: Trace) -> list[str]:
    number_format, twin = FORMATS[trace.policy.dtype], reference.twin(found.seen)
    name, where = number_format.name, named(found.call.layer)
    true = twin and (twin.gradient if found.in_backward else twin.value)
    peak = true.peak * (trace.scale if found.in_backward else 1) if true else 0
    if found.cause == "underflow":
        return [
            f"Underflow: gradients that float32 keeps vanish in {name}, first in {where}.",
            f"At a loss scale of {trace.scale:g} its weights' gradient is {share(found.distance)} from float32's. "
            f"{name} loses digits below {number_format.smallest_normal:.2g}.",
        ]
    if found.cause == "rounding":
        what = "gradient" if found.in_backward else "result"
        shown = "that layer" if layer == found.call.layer else where
        return [
            f"Rounding: all is finite, but {name} is too coarse for {named(layer)}.",
            f"The {what} of {shown} is {share(found.distance)} from float32's, and nothing before it is far off.",
        ]
    what = f"A gradient, at a loss scale of {trace.scale:g}," if found.in_backward else "A value"
    how = f"reaches {peak:.3g}" if peak > number_format.largest else "inside it does not fit"
    lines = [
        f"Overflow in the {'backward' if found.in_backward else 'forward'} pass, first in {where}.",
        f"{what} {how}, and {name} ends at {number_format.largest:g}. In float32 the batch is fine.",
    ]
    if not math.isnan(found.distance):
        lines.append(
            f"Its result is finite but {share(found.distance)} from float32's, so no step is skipped."
        )
    return lines


def large_weight(found: Fault, weights: Mapping[str, Array], policy: Policy) -> list[str]:
    """Name a weight of the layer at fault that does not fit the half type itself."""
    if found.cause != "overflow" or found.in_backward:
        return []
    for name, value in weights.items():
        is_own = name.rpartition(".")[0] == found.call.layer
        if is_own and (peak := float(abs(value).max(initial=0))) > FORMATS[policy.dtype].largest:
            return [f"The weight {name!r} itself reaches {peak:.3g}."]
    return []


def remaining(found: Fault) -> str:
    what = "gradient" if found.in_backward else "result"
    return (
        f"A second fault remains under that policy: the {what} of {named(found.call.layer)} is "
        f"{share(found.distance)} from float32's. Apply the cure and diagnose again."
    )


def cure(policy: Policy, scale: float, cured: Trace | None, reference: Trace) -> list[str]:
    if cured is None:
        return [
            "No policy that was tried cures it. Run the code at fault in float32, or use Policy('float32')."
        ]
    added = [name for name in cured.policy.deny_layers if name not in policy.deny_layers]
    changes = ["use bfloat16"] if cured.policy.dtype != policy.dtype else []
    if added:
        which = (
            f"{len(added)} layers" if len(added) > 1 else named(added[0]) if added[0] else "the whole model"
        )
        changes.append(f"run {which} in float32")
    if cured.scale != scale and cured.policy.dtype == policy.dtype:
        changes.append(f"{'raise' if cured.scale > scale else 'lower'} the loss scale to {cured.scale:g}")
    lines = [f"The cure, tried on this batch, is to {' and '.join(changes)}:", CODE + as_code(cured.policy)]
    if near := headroom.overflowing(cured, reference, headroom.NEAR):
        more = f" and {len(near) - 3} more" if len(near) > 3 else ""
        lines.append(
            f"Other batches may overflow in {', '.join(map(named, near[:3]))}{more}, where values come within "
            f"a factor of {headroom.NEAR} of the limit."
        )
    return lines


def as_code(value: Any) -> str:
    """Write a policy as the call that makes it, without the arguments that have their defaults."""
    if isinstance(value, Policy | DynamicScale):
        first, *others = (field.name for field in dataclasses.fields(value))
        plain = type(value)(getattr(value, first))
        changed = [name for name in others if getattr(value, name) != getattr(plain, name)]
        arguments = [as_code(getattr(value, first)), *(f"{n}={as_code(getattr(value, n))}" for n in changed)]
        return f"{type(value).__name__}({', '.join(arguments)})"
    if isinstance(value, StaticScale):
        return as_code(value.value)
    if isinstance(value, float) and (exponent := math.frexp(value))[0] == 0.5 and abs(exponent[1]) > 1:
        return f"{value:.0f}" if 1 < value <= 2**16 else f"2**{exponent[1] - 1}"
    return repr(list(value) if isinstance(value, tuple) else value)
