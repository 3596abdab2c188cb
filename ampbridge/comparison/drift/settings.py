"""Treats a differing setting as a difference in itself.

Under `native`, the effect of a wrong setting can be smaller than the rounding error. So the settings that always
change a formula are compared directly.
"""

from typing import Any

from ampbridge.comparison.exact.settings import differing_settings, optimizer_settings
from ampbridge.comparison.recordings.cursor import RunCursor
from ampbridge.comparison.result import Difference, Stage
from ampbridge.files.policy_file import policy_table
from ampbridge.spec.scale import DynamicScale

_HIDDEN = "were set up differently, although the effect is as small as rounding so far"


def layer_difference(a: RunCursor, b: RunCursor, name: str, stage: Stage) -> Difference | None:
    """Compare one setting of each pair of layers.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.
        name: The setting, such as `epsilon`.
        stage: The stage of the step that the setting affects.

    Returns:
        The first layer in which it differs, or None.
    """
    for x, y in zip(a.pieces, b.pieces, strict=True):
        if values := differing_settings(x.settings, y.settings).get(name):
            why, cause = (
                f"the layers {_HIDDEN}",
                f"{x.layer} has {name} {values[0]} in A and {values[1]} in B",
            )
            return Difference(a.step, stage, f"the {name}", *values, why, x.layer, y.layer, cause=cause)
    return None


def optimizer_difference(a: RunCursor, b: RunCursor) -> Difference | None:
    """Compare the optimizers' hyperparameters.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.

    Returns:
        The first that differs, or None.
    """
    for name, values in differing_settings(optimizer_settings(a), optimizer_settings(b)).items():
        return Difference(a.step, "update", f"the optimizer's {name}", *values, f"the optimizers {_HIDDEN}")
    return None


def scale_rule_difference(a: RunCursor, b: RunCursor) -> Difference | None:
    """Compare the loss scalers' settings, once an overflow in one run has separated the scales themselves.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.

    Returns:
        The first of the growth interval, the growth factor and the backoff factor that differs, or None.
    """
    for name, values in differing_settings(_scale_rule(a), _scale_rule(b)).items():
        why = "the scales follow different rules, and cannot be compared after an overflow in one run alone"
        return Difference(a.step, "scale", f"the scale's {name}", *values, why)
    return None


def _scale_rule(run: RunCursor) -> dict[str, Any]:
    rule = run.recording.policy.get("loss_scale")
    table = rule if isinstance(rule, dict) else policy_table(DynamicScale())
    return {key: table[key] for key in ("growth_interval", "growth_factor", "backoff_factor") if key in table}
