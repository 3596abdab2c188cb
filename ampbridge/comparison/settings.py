"""What two recorded runs were told to do differently.

Under `exact` a setting that matters changes a number, so these are only notes. Under `native` its effect can
hide in the rounding, so those that always change the formula are evidence in themselves.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from ampbridge.comparison.result import Difference
from ampbridge.comparison.sides import Side
from ampbridge.files.policy_file import policy_table
from ampbridge.spec.scale import DynamicScale

_SAME_FORMULA = {"paddle": "torch", "fairseq": "keras"}


def notes(a: Side, b: Side) -> list[str]:
    found = []
    if text := in_words(_flat(a.recording.policy), _flat(b.recording.policy)):
        found.append(f"The policies differ: {text}.")
    if text := in_words(_formula(a), _formula(b)):
        found.append(f"The optimizers differ: {text}.")
    elif a.recording.optimizers != b.recording.optimizers:
        ours, theirs = (", ".join(side.recording.optimizers) for side in (a, b))
        found.append(f"The optimizer is {ours} in A and {theirs} in B.")
    for x, y in zip(a.pieces, b.pieces, strict=True):
        if text := in_words(x.settings, y.settings):
            found.append(f"The layer {x.layer} has {text}.")
    return list(dict.fromkeys(found))


def in_words(a: Mapping[str, Any], b: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {a[name]} in A and {b[name]} in B" for name in _differing(a, b))


def layer_difference(a: Side, b: Side, name: str, stage: str) -> Difference | None:
    """The first paired layer whose setting `name` differs."""
    for x, y in zip(a.pieces, b.pieces, strict=True):
        if name in _differing(x.settings, y.settings):
            values, why = (x.settings[name], y.settings[name]), _hidden("the layers")
            return Difference(a.step, stage, f"the {name}", *values, False, why, x.layer, y.layer)
    return None


def optimizer_difference(a: Side, b: Side) -> Difference | None:
    ours, theirs = _formula(a), _formula(b)
    for name in _differing(ours, theirs):
        what, why = f"the optimizer's {name}", _hidden("the optimizers")
        return Difference(a.step, "update", what, ours[name], theirs[name], False, why)
    return None


def scale_rule_difference(a: Side, b: Side) -> Difference | None:
    """For runs whose scales an overflow has parted, so that the numbers no longer show the rule."""
    ours, theirs = (_scale_rule(side.recording.policy) for side in (a, b))
    for name in _differing(ours, theirs):
        why = "the scales follow different rules, and cannot be compared after an overflow in one run alone"
        return Difference(a.step, "scale", f"the scale's {name}", ours[name], theirs[name], False, why)
    return None


def _hidden(things: str) -> str:
    return f"{things} were set up differently, although the effect is as small as rounding so far"


def _differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """The settings that both have, with other values. Numbers count as float32."""

    def differ(x: object, y: object) -> bool:
        if isinstance(x, float) and isinstance(y, float):
            return not math.isclose(x, y, rel_tol=1e-6)
        return x != y

    return [name for name in a if name in b and differ(a[name], b[name])]


def _formula(side: Side) -> dict[str, str]:
    """The settings of a run's one neutral optimizer that always change its updates, read from its repr."""
    texts = side.recording.optimizers
    if len(texts) != 1 or not texts[0].startswith(("SGD(", "Adam(", "AdamW(")):
        return {}
    given = {name: text.strip("'") for name, text in re.findall(r"(\w+)=(\([^()]*\)|[^,()]+)", texts[0])}
    names = ["momentum", "nesterov", "betas", "eps", "variant"]
    if given.get("groups") == "()":  # Groups can spell one decay in many ways.
        names.append("weight_decay")
        if given.get("weight_decay") != "0.0":
            names.append("spare_norms_and_biases")
    return {name: _SAME_FORMULA.get(given[name], given[name]) for name in names if name in given}


def _scale_rule(policy: Mapping[str, Any]) -> dict[str, Any]:
    rule = policy.get("loss_scale")
    table = rule if isinstance(rule, dict) else policy_table(DynamicScale())
    return {
        name: table[name] for name in ("growth_interval", "growth_factor", "backoff_factor") if name in table
    }


def _flat(policy: Mapping[str, Any]) -> dict[str, Any]:
    rule = policy.get("loss_scale")
    flat = {"clip_norm": None, **policy, **(rule if isinstance(rule, dict) else {})}
    return {name: value for name, value in flat.items() if not isinstance(value, dict)}
