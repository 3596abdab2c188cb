"""How far rounding error may take two loss curves apart. Recordings, logs and `verify` share these rules."""

import math
from typing import Any

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.exact.curves import gaps, loss_difference
from ampbridge.comparison.result import Curve, Difference
from ampbridge.spec.formats import FORMATS

_MEAN_STEPS = 50


def loss_tolerance(dtype: str, step: Any, loss: Any) -> Any:
    """Bound the gap between the losses of two correct `native` runs. docs/verify.md gives the reasoning.

    Args:
        dtype: The type that the runs compute in.
        step: The step, counted from 0, or an array of steps.
        loss: The loss at that step, or an array of losses.

    Returns:
        The absolute gap that is allowed at each step.
    """
    unit = max(FORMATS[dtype].unit_roundoff, 2.0**-19)
    return 4 * unit * np.fmax(1.0, np.abs(loss)) * np.sqrt(step + 1)


def weight_tolerance(dtype: str) -> float:
    """Bound the distance between the final weights of two correct `native` runs.

    Args:
        dtype: The type that the runs compute in.

    Returns:
        The distance that is allowed, relative to the distance that the weights moved in training.
    """
    return 4 * math.sqrt(FORMATS[dtype].unit_roundoff)


def log_tolerances(a: Curve, b: Curve, dtype: str) -> Array:
    """Bound the gaps between two logged curves. A gap must be small, and after ten rows it must not jump.

    Args:
        a: The curve of run A.
        b: The curve of run B, with the same steps.
        dtype: The type whose rounding error is allowed.

    Returns:
        The absolute gap that is allowed at each step.
    """
    sizes = loss_magnitudes(a, b)
    sizes = np.maximum(sizes, np.minimum(1, np.maximum.accumulate(sizes)))
    ceiling = loss_tolerance(dtype, np.clip(a.steps - min(1, a.steps[0]), 0, 255), 1.0)
    with np.errstate(all="ignore"):
        relative = np.nan_to_num(gaps(a.losses, b.losses) / sizes, posinf=1)
    jump = 30 * np.maximum.accumulate(np.append(0, relative[:-1])) + loss_tolerance(dtype, 0, 1.0) / 16
    jump[:10] = np.inf
    return np.asarray(np.minimum(ceiling, jump) * sizes)


def loss_magnitudes(a: Curve, b: Curve) -> Array:
    """Return the larger absolute loss of two aligned curves at each step, or 0 where it is not finite."""
    return np.asarray(np.nan_to_num(np.fmax(np.abs(a.losses), np.abs(b.losses)), posinf=0))


def grew_gradually(signed_gaps: Array) -> bool:
    """Decide whether a gap between two logs is drift. A bug shows early, jumps, or keeps to one sign.

    Args:
        signed_gaps: A's losses minus B's, up to and including the first that is beyond its tolerance.

    Returns:
        Whether the last gap looks like accumulated rounding error.
    """
    before = signed_gaps[-2 * _MEAN_STEPS : -1]
    before = before[np.isfinite(before)]
    if len(before) < _MEAN_STEPS or not abs(signed_gaps[-1]) <= 8 * np.abs(before).max():
        return False
    return bool(min(np.mean(before > 0), np.mean(before < 0)) > 0.15)


def curve_divergence(a: Curve, b: Curve, first_row: int, dtype: str, rtol: float | None) -> Difference | None:
    """Compare two loss curves after their horizon, where single losses may lie far apart.

    With `largest` the largest loss that both runs have reached, these must hold:

        any one gap         <= 2 * largest
        the mean of 50 gaps <= largest / 20 + 2 * their standard deviation, since unstable training spikes

    Args:
        a: The curve of run A.
        b: The curve of run B, with the same steps.
        first_row: The first row after the horizon.
        dtype: The type whose rounding error is allowed.
        rtol: The user's relative tolerance, which replaces both rules.

    Returns:
        The first step at which the curves diverge, or None.
    """
    sizes = np.nan_to_num(np.abs([a.losses, b.losses]), posinf=0)
    largest = np.maximum.accumulate(sizes.min(axis=0))
    single = 2 * largest + loss_tolerance(dtype, 0, 1.0) if rtol is None else rtol * sizes.max(axis=0)
    apart = gaps(a.losses, b.losses)
    jumps = np.isinf(apart) | (apart > single)
    signed = a.losses - b.losses
    mean = _moving_mean(signed)
    allowed = largest / 20 + 2 * np.sqrt(np.fmax(_moving_mean(signed**2) - mean**2, 0))
    biased = (np.abs(mean) > allowed) & (rtol is None)
    rows = first_row + np.flatnonzero((jumps | biased)[first_row:])
    if not rows.size:
        return None
    row, step = rows[0], int(a.steps[rows[0]])
    if jumps[row]:
        return loss_difference(step, float(a.losses[row]), float(b.losses[row]), float(single[row]))
    mean_a, mean_b = (float(_moving_mean(curve.losses)[row]) for curve in (a, b))
    why = f"one curve has left the other by more than the {allowed[row]:.2g} that drift explains"
    return Difference(step, "forward", f"the mean of the last {_MEAN_STEPS} losses", mean_a, mean_b, why)


def _moving_mean(values: Array) -> Array:
    sums = np.cumsum(np.where(np.isfinite(values), values, 0))
    return np.asarray((sums - np.append(np.zeros(_MEAN_STEPS), sums)[: len(sums)]) / _MEAN_STEPS)
