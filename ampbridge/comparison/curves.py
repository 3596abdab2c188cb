"""Comparing losses, skips and scales: all that a log has, and what `verify` and recordings share."""

import math
from typing import Any

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.result import Comparison, Curve, Difference, Horizon
from ampbridge.spec.errors import SettingError

UNIT_ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24}
LAST_BITS = 2.0**-21
"""A relative gap of four units in float32's last place."""
_WINDOW = 50


def loss_bound(dtype: str, step: Any, loss: Any) -> Any:
    """How far two correct `native` losses may lie apart at a step counted from 0. See docs/verify.md."""
    unit = max(UNIT_ROUNDOFF[dtype], 2.0**-19)
    return 4 * unit * np.fmax(1.0, np.abs(loss)) * np.sqrt(step + 1)


def state_bound(dtype: str) -> float:
    """How far two correct `native` runs' weights may end apart, as a share of the way that they moved."""
    return 4 * math.sqrt(UNIT_ROUNDOFF[dtype])


def same(a: float, b: float) -> bool:
    return a == b or (a != a and b != b)


def gaps(a: Array, b: Array) -> Array:
    """0 where the values are the same, NaN included; infinite where they are not and one is not finite."""
    with np.errstate(all="ignore"):
        apart = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.where(np.isnan(apart), np.inf, apart))


def first_difference(a: Curve, b: Curve, bounds: Array) -> Difference | None:
    """Of two curves with the same steps. Losses may lie `bounds` apart; skips and scales must be equal."""
    apart = gaps(a.losses, b.losses)
    losses = np.isinf(apart) | (apart > bounds)
    nowhere = np.zeros_like(losses)
    skips = nowhere if a.skipped is None or b.skipped is None else a.skipped != b.skipped
    scales = nowhere if a.scales is None or b.scales is None else gaps(a.scales, b.scales) > 0
    rows = np.flatnonzero(losses | skips | scales)
    if not rows.size:
        return None
    row = rows[0]
    step = int(a.steps[row])
    if a.skipped is not None and b.skipped is not None and skips[row] and not losses[row]:
        why = "the losses agree, but only one run dropped its update"
        return Difference(step, "scale", "skipped", bool(a.skipped[row]), bool(b.skipped[row]), False, why)
    if a.scales is not None and b.scales is not None and not losses[row]:
        return scale_difference(step, float(a.scales[row]), float(b.scales[row]))
    return loss_difference(step, float(a.losses[row]), float(b.losses[row]), float(bounds[row]))


def leaving(a: Curve, b: Curve, first_row: int, dtype: str, tolerance: float | None) -> Difference | None:
    """After a horizon, where single losses may lie far apart: the first step at which the curves part.

    one gap        <= 2 * largest, the largest loss that both runs have reached
    the mean of 50 <= largest / 20 + 2 * the gaps' deviation, since unstable training spikes by chance
    """
    sizes = np.nan_to_num(np.abs([a.losses, b.losses]), posinf=0)
    largest = np.maximum.accumulate(sizes.min(axis=0))
    single = 2 * largest + loss_bound(dtype, 0, 1.0) if tolerance is None else tolerance * sizes.max(axis=0)
    apart = gaps(a.losses, b.losses)
    leaps = np.isinf(apart) | (apart > single)

    def means(values: Array) -> Array:
        sums = np.cumsum(np.where(np.isfinite(values), values, 0))
        return np.asarray((sums - np.append(np.zeros(_WINDOW), sums)[: len(sums)]) / _WINDOW)

    signed = a.losses - b.losses
    mean = means(signed)
    allowed = largest / 20 + 2 * np.sqrt(np.fmax(means(signed**2) - mean**2, 0))
    strays = (np.abs(mean) > allowed) & (tolerance is None)
    rows = first_row + np.flatnonzero((leaps | strays)[first_row:])
    if not rows.size:
        return None
    row, step = rows[0], int(a.steps[rows[0]])
    if leaps[row]:
        return loss_difference(step, float(a.losses[row]), float(b.losses[row]), float(single[row]))
    ours, theirs = (float(means(curve.losses)[row]) for curve in (a, b))
    why = f"one curve has left the other by more than the {allowed[row]:.2g} that drift explains"
    return Difference(step, "forward", f"the mean of the last {_WINDOW} losses", ours, theirs, False, why)


def loss_difference(step: int, a: float, b: float, bound: float) -> Difference:
    gap, (small, large) = abs(a - b), sorted((abs(a), abs(b)))
    rounding = math.isfinite(gap) and gap <= LAST_BITS * large
    if not math.isfinite(gap):
        why = "a loss is not finite, and the other is not the same"
    elif rounding:
        why = f"the gap of {gap:.2g} is in the last bits of float32"
    elif bound:
        why = f"the gap of {gap:.2g} is beyond the {bound:.2g} that is allowed here"
    else:
        why = f"the gap of {gap:.2g} is {gap / large / 2**-23:,.0f} times float32's precision, and none is allowed"
    ratio = large / small if small else math.inf
    if 1.5 < ratio < 2**40 and abs(ratio - round(ratio)) <= ratio * max(LAST_BITS, min(bound / large, 2e-3)):
        why += f"; one loss is {round(ratio)} times the other, as a sum is to a mean"
    return Difference(step, "forward", "the loss", a, b, rounding, why)


def scale_difference(step: int, a: float, b: float) -> Difference:
    rounding = math.isfinite(a - b) and abs(a - b) <= LAST_BITS * abs(a)
    why = "the scales followed different rules; check the starting scale, the growth interval and the factors"
    return Difference(
        step, "scale", "the scale", a, b, rounding, "only last bits differ" if rounding else why
    )


def length_difference(a: Curve, b: Curve) -> Difference:
    ends = int(a.steps[-1]), int(b.steps[-1])
    longer = a if ends[0] > ends[1] else b
    step = int(longer.steps[np.searchsorted(longer.steps, min(ends), side="right")])
    why = f"the runs agree as far as both go, but {'B' if longer is a else 'A'} is shorter"
    return Difference(step, "length", "the last step", *ends, False, why)


def void(curve: Curve) -> str | None:
    """Why a run proves nothing, even if another is just like it."""
    if not np.isfinite(curve.losses).any():
        return "no loss is finite"
    if curve.skipped is not None and curve.skipped.all():
        return "every step was skipped"
    return None


def shared(a: Curve, b: Curve) -> tuple[Curve, Curve]:
    """Both curves at the steps that both have."""
    if np.array_equal(a.steps, b.steps):
        return a, b
    _, in_a, in_b = np.intersect1d(a.steps, b.steps, assume_unique=True, return_indices=True)
    return a.at(in_a), b.at(in_b)


def compare_logs(a: Curve, b: Curve, dtype: str, tolerance: float | None) -> Comparison:
    """Curves that say nothing of their arithmetic. `tolerance` replaces the bound by a relative one."""
    notes = []
    from_0_and_1 = {int(a.steps[0]), int(b.steps[0])} == {0, 1} and a.steps[-1] != b.steps[-1]
    if from_0_and_1 and _interval(a) == _interval(b):
        b = Curve(b.name, b.steps + a.steps[0] - b.steps[0], b.losses, b.scales, b.skipped)
        notes.append("One run counts steps from 0 and the other from 1. They are numbered here as in A.")
    x, y = shared(a, b)
    if not len(x.steps):
        raise SettingError(
            f"The runs have no step in common: A has {a.steps[0]} to {a.steps[-1]}, and B {b.steps[0]} to "
            f"{b.steps[-1]}. To pair the rows in order, pass --step-column none."
        )
    apart = gaps(x.losses, y.losses)
    sizes = np.nan_to_num(np.fmax(np.abs(x.losses), np.abs(y.losses)), posinf=0)
    if tolerance is None:
        bounds, standard = _log_bounds(x, y, apart, sizes, dtype), f"within the rounding of {dtype}"
    else:
        bounds, standard = tolerance * sizes, f"within a relative tolerance of {tolerance:g}"
    if not apart.any():
        standard = "in every digit"
    if x.scales is not None and y.scales is not None:  # Loggers print a scale with few digits.
        y = Curve(y.name, y.steps, y.losses, _snapped(y.scales, x.scales), y.skipped)
    found, horizon = first_difference(x, y, bounds), None
    if found is not None and found.stage == "forward" and tolerance is None:
        row = int(np.searchsorted(x.steps, found.step))
        if _crept(x.losses[: row + 1] - y.losses[: row + 1]):
            horizon = Horizon(int(x.steps[row - 1]), "the losses had drifted too far apart", of="losses")
            found, bounds = leaving(x, y, row, dtype, None), bounds[:row]
    found = found or _missing(a, b, x)
    if apart.any():
        first = x.steps[np.argmax(apart > 0)]
        notes.append(f"The losses are first unequal at step {first}. The largest gap is {apart.max():.2g}.")
    if len(x.steps) < max(len(a.steps), len(b.steps)):
        notes.append(f"Only the {len(x.steps)} steps that both runs have were compared.")
    return Comparison(a, b, standard, found, void(x) or void(y), notes, bounds, horizon=horizon)


def _crept(signed: Array) -> bool:
    """Whether the last of these gaps is amplified rounding. A mistake comes early, leaps, or keeps to one side."""
    before = signed[-2 * _WINDOW : -1]
    before = before[np.isfinite(before)]
    if len(before) < _WINDOW or not abs(signed[-1]) <= 8 * np.abs(before).max():
        return False
    return bool(min(np.mean(before > 0), np.mean(before < 0)) > 0.15)


def _snapped(values: Array, others: Array) -> Array:
    return np.where(np.isclose(values, others, rtol=5e-3, atol=0), others, values)


def _interval(curve: Curve) -> int:
    return int(np.median(np.diff(curve.steps))) if len(curve.steps) > 1 else 1


def _missing(a: Curve, b: Curve, both: Curve) -> Difference | None:
    """Runs logged at different intervals may end less than an interval apart. Others need the same steps."""
    intervals = _interval(a), _interval(b)
    alike = intervals[0] == intervals[1]
    if alike:
        lone = np.setxor1d(a.steps, b.steps, assume_unique=True)
        if lone.size and lone[0] < both.steps[-1]:
            in_a = bool(lone[0] in a.steps)
            states = ["logged" if present else "missing" for present in (in_a, not in_a)]
            why = "only one run has it, so nothing shows that they agree there"
            return Difference(int(lone[0]), "length", "this step", states[0], states[1], False, why)
    beyond = abs(int(a.steps[-1]) - int(b.steps[-1])) >= (1 if alike else max(intervals))
    return length_difference(a, b) if beyond else None


def _log_bounds(a: Curve, b: Curve, apart: Array, sizes: Array, dtype: str) -> Array:
    """Rounding drifts, so a gap must be small, and after ten steps also no leap from the gaps before it."""
    sizes = np.maximum(sizes, np.minimum(1, np.maximum.accumulate(sizes)))
    ceiling = loss_bound(dtype, np.clip(a.steps - min(1, a.steps[0]), 0, 255), 1.0)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(apart / sizes, posinf=1)
    leap = 30 * np.maximum.accumulate(np.append(0, shares[:-1])) + loss_bound(dtype, 0, 1.0) / 16
    leap[:10] = np.inf
    return np.asarray(np.minimum(ceiling, leap) * sizes + _printing_error(a.losses, b.losses))


def _printing_error(a: Array, b: Array) -> float:
    """The gap that printing few decimals can make. Values as short as 0.5 are taken at their word."""

    def decimals(values: Array) -> int:
        values = values[np.abs(values) < 1e9]
        return next((d for d in range(9) if np.array_equal(np.round(values, d), values)), 9)

    fewer, more = sorted((decimals(a), decimals(b)))
    if fewer == more:
        return 1.001 * 10.0**-fewer if 3 <= fewer < 9 else 0
    return 0.501 * 10.0**-fewer if fewer >= 2 else 0
