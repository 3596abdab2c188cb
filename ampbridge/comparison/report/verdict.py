"""A comparison's verdict as sentences and as JSON."""

from typing import Any

import numpy as np

from ampbridge.comparison.recordings.recording import json_value
from ampbridge.comparison.result import Comparison, Horizon
from ampbridge.spec.checks import printable

VERSION = 1


def verdict_lines(result: Comparison) -> list[str]:
    """Put a comparison into words.

    Args:
        result: The comparison.

    Returns:
        A headline, followed by the sentences that explain it. Control characters in names are escaped.
    """
    cause = [] if result.difference is None else [f"Likely cause: {result.difference.likely_cause}."]
    return [*map(printable, cause), *_evidence(result)]


def _evidence(result: Comparison) -> list[str]:
    lines = _finding(result) + (_horizon_lines(result.horizon) if result.horizon else [])
    return list(map(printable, lines))


def _finding(result: Comparison) -> list[str]:
    if (found := result.difference) is not None:
        place = f"step {found.step}, stage {found.stage}"
        if found.tensor is not None:
            place += f", tensor {found.tensor}"
            place += "" if found.tensor_in_b in (None, found.tensor) else f" ({found.tensor_in_b} in B)"
        what = found.what[:1].upper() + found.what[1:]
        return [
            f"First difference: {place}",
            f"{what} is {format_value(found.a)} in A and {format_value(found.b)} in B.",
            f"It looks like {'rounding' if found.is_rounding else 'a defect'}: {found.why}.",
        ]
    if result.inconclusive is not None:
        return [f"No match: {result.inconclusive}."]
    if result.horizon is not None:
        return [f"Match: {result.standard} up to step {result.horizon.step}, and loosely after it."]
    shared = np.count_nonzero(np.isin(result.a.steps, result.b.steps))
    return [f"Match: {shared} steps agree {result.standard}."]


def _horizon_lines(horizon: Horizon) -> list[str]:
    if horizon.of == "losses":
        rest = "; scales and skips were not compared"
    elif horizon.lone_overflow is None:
        rest = ", and the learning rates, skips and scales to agree"
    else:
        alone = f"once one run overflowed alone, at step {horizon.lone_overflow}"
        rest = f", and the learning rates to agree; {alone}, skips were only counted and scales not compared"
    subject = "Tensors" if horizon.of == "tensors" else "Single losses"
    return [
        f"{subject} were compared up to step {horizon.step}. At the next, {horizon.why}.",
        f"After it the loss curves had only to stay near each other{rest}.",
        "Rounding grows like this in training, but so can a small mistake; arithmetic='exact' tells them apart.",
    ]


def comparison_json(result: Comparison) -> dict[str, Any]:
    """Convert a comparison to what `ampbridge compare --json` writes.

    Args:
        result: The comparison.

    Returns:
        Plain data with the keys that docs/compare.md lists.
    """
    first = None
    if (found := result.difference) is not None:
        keys = ("step", "stage", "tensor", "tensor_in_b", "what", "a", "b")
        first = {key: json_value(getattr(found, key)) for key in keys}
        first |= {"looks_like": "rounding" if found.is_rounding else "defect", "why": found.why}
        first["cause"] = found.likely_cause
    return {
        "version": VERSION,
        "match": result.matches,
        "summary": _evidence(
            result
        ),  # Programs read these lines by their places, so the cause is not among them.
        "standard": result.standard,
        "runs": [{"name": curve.name, "steps": len(curve.steps)} for curve in (result.a, result.b)],
        "first_difference": first,
        "horizon": result.horizon and vars(result.horizon),
        "notes": result.notes,
        "tensors_step": result.tensors_step,
        "tensors": [json_value(vars(gap)) for gap in result.tensors],
    }


def format_value(value: float | bool | str) -> str:
    """Return a value as text. A float gets nine digits, which tell any two float32 values apart."""
    return f"{value:.9g}" if isinstance(value, float) else str(value)
