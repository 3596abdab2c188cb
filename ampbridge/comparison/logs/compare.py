"""Compares two loss logs, which may count steps differently and print only a few digits."""

from dataclasses import replace

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.drift import losses
from ampbridge.comparison.exact import curves
from ampbridge.comparison.result import Comparison, Curve, Difference, Horizon
from ampbridge.spec.errors import SettingError


def compare_logs(a: Curve, b: Curve, dtype: str, rtol: float | None) -> Comparison:
    """Compare two curves whose arithmetic is not known.

    Args:
        a: The curve of run A.
        b: The curve of run B.
        dtype: The type whose rounding error is allowed.
        rtol: A relative tolerance that replaces the default one for the losses.

    Returns:
        The comparison of the steps that both curves have.

    Raises:
        SettingError: The curves have no step in common.
    """
    notes = []
    from_0_and_1 = {int(a.steps[0]), int(b.steps[0])} == {0, 1} and a.steps[-1] != b.steps[-1]
    if from_0_and_1 and _logging_interval(a) == _logging_interval(b):
        b = replace(b, steps=b.steps + a.steps[0] - b.steps[0])
        notes.append("One run counts steps from 0 and the other from 1. They are numbered here as in A.")
    x, y = curves.at_shared_steps(a, b)
    if not len(x.steps):
        raise SettingError(
            f"The runs have no step in common: A has {a.steps[0]} to {a.steps[-1]}, and B {b.steps[0]} to "
            f"{b.steps[-1]}. To pair the rows in order, pass --step-column none."
        )
    if rtol is None:
        allowed = losses.log_tolerances(x, y, dtype) + _printing_error(x.losses, y.losses)
        standard = f"within the rounding of {dtype}"
    else:
        allowed, standard = rtol * losses.loss_magnitudes(x, y), f"within a relative tolerance of {rtol:g}"
    if x.scales is not None and y.scales is not None:  # Loggers print a loss scale with few digits.
        y = replace(y, scales=np.where(np.isclose(y.scales, x.scales, rtol=5e-3, atol=0), x.scales, y.scales))
    found, horizon = curves.first_difference(x, y, allowed), None
    if found is not None and found.stage == "forward" and rtol is None:
        row = int(np.searchsorted(x.steps, found.step))
        if losses.grew_gradually(x.losses[: row + 1] - y.losses[: row + 1]):
            horizon = Horizon(int(x.steps[row - 1]), "the losses had drifted too far apart", of="losses")
            found, allowed = losses.curve_divergence(x, y, row, dtype, None), allowed[:row]
    found = found or _missing_step(a, b, x.steps[-1])
    if (apart := curves.gaps(x.losses, y.losses)).any():
        first = x.steps[np.argmax(apart > 0)]
        notes.append(f"The losses are first unequal at step {first}. The largest gap is {apart.max():.2g}.")
    else:
        standard = "in every digit"
    if len(x.steps) < max(len(a.steps), len(b.steps)):
        notes.append(f"Only the {len(x.steps)} steps that both runs have were compared.")
    return Comparison(a, b, standard, found, curves.why_inconclusive(x, y), notes, allowed, horizon=horizon)


def _logging_interval(curve: Curve) -> int:
    return int(np.median(np.diff(curve.steps))) if len(curve.steps) > 1 else 1


def _missing_step(a: Curve, b: Curve, last_shared: int) -> Difference | None:
    """Require the same steps of both logs. Logs with different intervals need only end within an interval."""
    intervals = _logging_interval(a), _logging_interval(b)
    same_interval = intervals[0] == intervals[1]
    if same_interval:
        unshared = np.setxor1d(a.steps, b.steps, assume_unique=True)
        if unshared.size and unshared[0] < last_shared:
            states = ("logged", "missing") if unshared[0] in a.steps else ("missing", "logged")
            why = "only one run has it, so nothing shows that they agree there"
            return Difference(int(unshared[0]), "length", "this step", *states, why)
    ends_differ = abs(int(a.steps[-1]) - int(b.steps[-1])) >= (1 if same_interval else max(intervals))
    return curves.length_difference(a, b) if ends_differ else None


def _printing_error(a: Array, b: Array) -> float:
    """Return the gap that printing few decimals can cause. Values as short as 0.5 are taken to be exact."""

    def decimals(values: Array) -> int:
        values = values[np.abs(values) < 1e9]
        return next((d for d in range(9) if np.array_equal(np.round(values, d), values)), 9)

    fewer, more = sorted((decimals(a), decimals(b)))
    if fewer == more:
        return 1.001 * 10.0**-fewer if 3 <= fewer < 9 else 0
    return 0.501 * 10.0**-fewer if fewer >= 2 else 0
