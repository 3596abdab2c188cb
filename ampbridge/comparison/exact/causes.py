"""Looks among the recorded settings for the cause of a difference, since a setting is what a user can change."""

from ampbridge.comparison.exact.curves import FOUR_ULPS
from ampbridge.comparison.exact.settings import describe_differences, optimizer_settings, policy_settings
from ampbridge.comparison.recordings.cursor import RunCursor
from ampbridge.comparison.result import Difference

_CASTING = ("level", "allow_ops", "deny_ops", "allow_layers", "deny_layers", "promote")
_SCALE = ("loss_scale", "kind", "value", "init_scale", "growth_interval", "growth_factor", "backoff_factor")
_SCALE_LIMITS = ("hysteresis", "min_scale", "max_scale")
_UPDATE = ("clip_norm", "accumulate", "master_weights")
_MOMENTUM = " (as the old value's share, which is 1 minus torch's momentum)"


def differing_setting(found: Difference, a: RunCursor, b: RunCursor) -> str:
    """Find a setting that differs and acts at the stage of a difference.

    Args:
        found: The difference.
        a: The cursor of run A, at its step.
        b: The cursor of run B.

    Returns:
        A clause that gives both values, or an empty string.
    """
    if found.stage in ("start", "length") or not a.step:
        return ""
    is_exact = a.recording.exact and b.recording.exact and a.recording.dtype == b.recording.dtype
    is_statistic = found.tensor in a.names and bool(a.is_statistic[a.names.index(found.tensor)])
    # Under `native`, a wrong update may stay within the tolerance and show only in a later step.
    blames_update = not is_statistic and (found.stage == "update" or (found.step > 1 and not is_exact))
    clauses = [_layer(found, a, b, is_statistic)]
    if found.stage == "forward":
        clauses.append(_policy(a, b, ("seed", *(_CASTING if is_exact else ()))))
    if found.stage == "scale" or (found.stage == "gradient" and is_exact):
        clauses.insert(0, _policy(a, b, (*_SCALE, *_SCALE_LIMITS, "accumulate")))
    if blames_update:
        clauses += [_learning_rate(a, b), _optimizer(a, b), _policy(a, b, (*_UPDATE, "clip_rule"))]
    return next(filter(None, clauses), "")


def _layer(found: Difference, a: RunCursor, b: RunCursor, is_statistic: bool) -> str:
    if found.stage == "scale" or (found.stage == "update" and not is_statistic):
        return ""
    for x, y in zip(a.pieces, b.pieces, strict=True):
        acting = {name: value for name, value in x.behaviour.items() if (name == "momentum") == is_statistic}
        is_here = found.tensor in (x.layer, x.name) or (
            found.tensor is None and found.step == 1 and not found.cause
        )
        if is_here and (text := describe_differences(acting, y.behaviour)):
            return f"{x.layer or 'the layer'} has {text}{_MOMENTUM * is_statistic}"
    return ""


def _policy(a: RunCursor, b: RunCursor, names: tuple[str, ...]) -> str:
    ours = {name: value for name, value in policy_settings(a).items() if name in names}
    text = describe_differences(ours, policy_settings(b))
    return text and f"the policy has {text}"


def _learning_rate(a: RunCursor, b: RunCursor) -> str:
    x, y = a.current.lr, b.current.lr
    return f"the learning rate is {x:.7g} in A and {y:.7g} in B" if abs(x - y) > FOUR_ULPS * x else ""


def _optimizer(a: RunCursor, b: RunCursor) -> str:
    ours, theirs = (", ".join(text.partition("(")[0] for text in run.recording.optimizers) for run in (a, b))
    if ours != theirs:
        return f"the optimizer is {ours} in A and {theirs} in B"
    text = describe_differences(optimizer_settings(a), optimizer_settings(b))
    return text and f"the optimizer has {text}"
