"""Compares the losses, skipped steps and loss scales of two runs. Recordings, logs and `verify` share this."""

import math
from typing import Any

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.result import Curve, Difference
from ampbridge.spec.formats import FORMATS

FOUR_ULPS = 8 * FORMATS["float32"].unit_roundoff
"""A relative gap of four units in float32's last place. A difference within it is reported as rounding."""


def same(a: float, b: float) -> bool:
    """Return whether two numbers are equal, counting NaN as equal to NaN."""
    return a == b or (a != a and b != b)


def gaps(a: Array, b: Array) -> Array:
    """Measure the absolute difference between two arrays, element by element.

    Args:
        a: An array.
        b: Another of the same shape.

    Returns:
        0 where the values are equal or both NaN, and infinity where they differ and one is not finite.
    """
    with np.errstate(all="ignore"):
        apart = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.where(np.isnan(apart), np.inf, apart))


def relative(gap: Any, size: Any) -> Array:
    """Express gaps as fractions of sizes.

    Args:
        gap: Absolute gaps.
        size: What each is measured against.

    Returns:
        0 where there is no gap, whatever the size, and infinity where the fraction is not a number.
    """
    return np.where(gap == 0, 0.0, np.where(np.isnan(gap / size), np.inf, gap / size))


def at_shared_steps(a: Curve, b: Curve) -> tuple[Curve, Curve]:
    """Align two curves.

    Args:
        a: The curve of run A.
        b: The curve of run B.

    Returns:
        Both curves, restricted to the steps that both have.
    """
    _, in_a, in_b = np.intersect1d(a.steps, b.steps, assume_unique=True, return_indices=True)
    return a.at(in_a), b.at(in_b)


def first_difference(a: Curve, b: Curve, allowed: Array) -> Difference | None:
    """Compare two curves that have the same steps. Skips and loss scales must be equal if both have them.

    Args:
        a: The curve of run A.
        b: The curve of run B.
        allowed: The gap that is allowed between the losses at each step.

    Returns:
        The difference at the earliest step, or None if the curves agree.
    """
    apart, found = gaps(a.losses, b.losses), []
    for row in np.flatnonzero(np.isinf(apart) | (apart > allowed))[:1]:
        losses = float(a.losses[row]), float(b.losses[row])
        found.append(loss_difference(int(a.steps[row]), *losses, float(allowed[row])))
    if a.skipped is not None and b.skipped is not None:
        for row in np.flatnonzero(a.skipped != b.skipped)[:1]:
            skips = bool(a.skipped[row]), bool(b.skipped[row])
            why = "the losses agree, but only one run dropped its update"
            found.append(
                Difference(int(a.steps[row]), "scale", "skipped", *skips, why, cause="only one run overflows")
            )
    if a.scales is not None and b.scales is not None:
        for row in np.flatnonzero(gaps(a.scales, b.scales))[:1]:
            found.append(scale_difference(int(a.steps[row]), float(a.scales[row]), float(b.scales[row])))
    return min(found, key=lambda difference: difference.step, default=None)


def loss_difference(step: int, a: float, b: float, allowed: float) -> Difference:
    """Describe two losses that are too far apart.

    Args:
        step: The step.
        a: The loss of run A.
        b: The loss of run B.
        allowed: The gap that was allowed.

    Returns:
        The difference, with a hint if one loss is a whole multiple of the other.
    """
    gap, (small, large) = abs(a - b), sorted((abs(a), abs(b)))
    is_rounding = math.isfinite(gap) and gap <= FOUR_ULPS * large
    if not math.isfinite(gap):
        why = "a loss is not finite, and the other is not the same"
    elif is_rounding:
        why = f"the gap of {gap:.2g} is in the last bits of float32"
    elif allowed:
        why = f"the gap of {gap:.2g} is beyond the {allowed:.2g} that is allowed here"
    else:
        ulps = gap / large / (FOUR_ULPS / 4)
        why = f"the gap of {gap:.2g} is {ulps:,.0f} times float32's precision, and none is allowed"
    cause = ""
    ratio = large / small if small else math.inf
    slack = max(FOUR_ULPS, min(allowed / large, 2e-3)) if large else 0
    if 1.5 < ratio < 2**40 and abs(ratio - round(ratio)) <= ratio * slack:
        why += f"; one loss is {round(ratio)} times the other, as a sum is to a mean"
        cause = f"one loss is a sum where the other is a mean, since it is {round(ratio)} times as large"
    return Difference(step, "forward", "the loss", a, b, why, is_rounding=is_rounding, cause=cause)


def scale_difference(step: int, a: float, b: float) -> Difference:
    """Describe two loss scales that are not equal.

    Args:
        step: The step.
        a: The loss scale of run A after that step.
        b: That of run B.

    Returns:
        The difference.
    """
    if math.isfinite(a - b) and abs(a - b) <= FOUR_ULPS * abs(a):
        return Difference(step, "scale", "the scale", a, b, "only last bits differ", is_rounding=True)
    why = "the scales followed different rules; check the starting scale, the growth interval and the factors"
    return Difference(step, "scale", "the scale", a, b, why)


def length_difference(a: Curve, b: Curve) -> Difference:
    """Describe two runs that end at different steps.

    Args:
        a: The curve of run A.
        b: The curve of run B.

    Returns:
        A difference at the first step after the end of the shorter run.
    """
    ends = int(a.steps[-1]), int(b.steps[-1])
    longer = a if ends[0] > ends[1] else b
    step = int(longer.steps[np.searchsorted(longer.steps, min(ends), side="right")])
    why = f"the runs agree as far as both go, but {'B' if longer is a else 'A'} is shorter"
    return Difference(step, "length", "the last step", *ends, why)


def why_inconclusive(*curves: Curve) -> str | None:
    """Check that each run really trained, since two runs that both failed to train agree trivially.

    Args:
        curves: The runs.

    Returns:
        Why one of them proves nothing, or None.
    """
    for curve in curves:
        if not np.isfinite(curve.losses).any():
            return "no loss is finite"
        if curve.skipped is not None and curve.skipped.all():
            return "every step was skipped"
    return None
