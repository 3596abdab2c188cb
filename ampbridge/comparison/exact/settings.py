"""Lists the settings in which two recorded runs differ.

Under `exact`, a setting that matters changes a number, so differing settings are only reported as notes.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from ampbridge.comparison.recordings.cursor import RunCursor

_EQUIVALENT_VARIANTS = {"paddle": "torch", "fairseq": "keras"}


def setting_notes(a: RunCursor, b: RunCursor) -> list[str]:
    """Compare the policies, optimizers and layer settings of two runs.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.

    Returns:
        A sentence for each that differs.
    """
    notes = []
    if text := describe_differences(policy_settings(a), policy_settings(b)):
        notes.append(f"The policies differ: {text}.")
    if text := describe_differences(optimizer_settings(a), optimizer_settings(b)):
        notes.append(f"The optimizers differ: {text}.")
    elif a.recording.optimizers != b.recording.optimizers:
        in_a, in_b = (", ".join(run.recording.optimizers) for run in (a, b))
        notes.append(f"The optimizer is {in_a} in A and {in_b} in B.")
    for x, y in zip(a.pieces, b.pieces, strict=True):
        if text := describe_differences(x.behaviour, y.behaviour):
            notes.append(f"The layer {x.layer} has {text}.")
    return list(dict.fromkeys(notes))


def differing_settings(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Compare the settings that both runs have. Floats need only agree to about float32's precision.

    Args:
        a: The settings of run A, by name.
        b: Those of run B.

    Returns:
        The two values of each setting that differs, by its name.
    """

    def differ(x: object, y: object) -> bool:
        if isinstance(x, float) and isinstance(y, float):
            return not math.isclose(x, y, rel_tol=1e-6)
        return x != y

    return {name: (a[name], b[name]) for name in a if name in b and differ(a[name], b[name])}


def describe_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> str:
    """Return `differing_settings(a, b)` in words, or an empty string if there are none."""
    return ", ".join(f"{name} {x} in A and {y} in B" for name, (x, y) in differing_settings(a, b).items())


def optimizer_settings(run: RunCursor) -> dict[str, str]:
    """Read the hyperparameters that always change an optimizer's updates from its recorded `repr`.

    Args:
        run: The cursor of a run.

    Returns:
        Their values as text, by name. It is empty unless the run has just one optimizer from `ampbridge.optim`.
    """
    texts = run.recording.optimizers
    if len(texts) != 1 or not texts[0].startswith(("SGD(", "Adam(", "AdamW(")):
        return {}
    given = {name: text.strip("'") for name, text in re.findall(r"\b(\w+)=(\([^()]*\)|[^,()]+)", texts[0])}
    names = ["momentum", "nesterov", "betas", "eps", "variant"]
    if given.get("groups") == "()":  # Parameter groups can spell the same weight decay in many ways.
        names.append("weight_decay")
        if given.get("weight_decay") != "0.0":
            names.append("spare_norms_and_biases")
    return {name: _EQUIVALENT_VARIANTS.get(given[name], given[name]) for name in names if name in given}


def policy_settings(run: RunCursor) -> dict[str, Any]:
    """Return the settings of a `run`'s policy and of its loss scaler, as one table."""
    policy = run.recording.policy
    rule = policy.get("loss_scale")
    flat = {"clip_norm": None, "seed": None, **policy, **(rule if isinstance(rule, dict) else {})}
    return {name: value for name, value in flat.items() if not isinstance(value, dict)}
