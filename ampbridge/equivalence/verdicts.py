"""Decides whether the runs of one case agree: bit for bit under `exact`, and within a bound under `native`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.drift.losses import loss_tolerance, weight_tolerance
from ampbridge.comparison.exact import curves
from ampbridge.comparison.exact.tensors import furthest_element
from ampbridge.comparison.report.verdict import format_value
from ampbridge.comparison.result import Comparison, Difference, TensorGap
from ampbridge.equivalence import reference
from ampbridge.equivalence.runs import Run, reference_run
from ampbridge.equivalence.workloads import make_workload


@dataclass
class Verdict:
    """How one run compares with the baseline of its case.

    Args:
        run: The run.
        is_baseline: Whether it is the run that the others were compared with.
        fault: One line with the backend, the mode, the step and both values, or None if the run agrees.
        loss_gap: The largest gap between one of its losses and the baseline's.
        share_of_bound: The largest fraction of the `native` tolerance that a gap between losses used.
        state_gap: The distance between the final weights, relative to the distance that they moved.
        comparison: The details, with the baseline as run A, if there was anything to compare.
    """

    run: Run
    is_baseline: bool
    fault: str | None = None
    loss_gap: float = 0.0
    share_of_bound: float = 0.0
    state_gap: float = 0.0
    comparison: Comparison | None = None


def compare_runs(runs: Sequence[Run]) -> list[Verdict]:
    """Compare the runs of one case with a baseline.

    The baseline is the NumPy reference if the workload has one, and otherwise the run that most others equal.

    Args:
        runs: The runs, all of the same case.

    Returns:
        A verdict on each run, preceded by one on the NumPy reference if that was the baseline.
    """
    case = runs[0].case
    start = make_workload(case).state
    unusable = {id(run): why for run in runs if (why := _why_unusable(run, start))}
    usable = [run for run in runs if id(run) not in unusable]
    has_reference = case.workload in reference.WORKLOADS
    baseline = reference_run(case) if has_reference else _most_common(usable or runs)
    verdicts = [Verdict(baseline, is_baseline=True)] if has_reference else []
    alone = "a single run is no comparison" if len(runs) < 2 else None
    for run in runs:
        verdict = Verdict(run, is_baseline=run is baseline)
        if run.error is None and id(baseline) not in unusable:
            _compare(verdict, baseline, start)
        if fault := verdict.fault or unusable.get(id(run)) or alone:
            verdict.fault = f"{run.name}, {case}: {fault}"
            if verdict.comparison is not None:
                verdict.comparison.inconclusive = fault
        verdicts.append(verdict)
    return verdicts


def _why_unusable(run: Run, start: Mapping[str, Array]) -> str | None:
    """Say why a run proves nothing even if another is just like it, or return None."""
    if run.error is not None:
        return f"failed: {run.error}"
    if not run.losses or {len(run.losses), len(run.skipped), len(run.scales)} != {run.case.steps}:
        return f"has {len(run.losses)} of {run.case.steps} steps"
    if why := curves.why_inconclusive(run.curve()):
        return why + ("; more --steps would let the scale settle" if all(run.skipped) else "")
    if {name: a.shape for name, a in run.state.items()} != {name: a.shape for name, a in start.items()}:
        return "its final state has other names or shapes than the workload's"
    if not all(np.isfinite(array).all() for array in run.state.values()):
        return "its final state is not finite"
    if all(np.array_equal(run.state[name], start[name]) for name in start):
        return "no weight changed"
    return None


def _most_common(runs: Sequence[Run]) -> Run:
    """Return the run that most others equal, so that the odd one out is the one reported."""
    traces = [repr((run.losses, run.skipped, run.scales)) for run in runs]
    return runs[traces.index(max(traces, key=traces.count))]


def _compare(verdict: Verdict, baseline: Run, start: Mapping[str, Array]) -> None:
    run, case = verdict.run, verdict.run.case
    exact = case.arithmetic == "exact"
    whole = baseline.curve(), run.curve()
    a, b = curves.at_shared_steps(*whole)
    gaps, bounds = curves.gaps(a.losses, b.losses), loss_tolerance(case.dtype, a.steps - 1, a.losses)
    finite = np.isfinite(gaps)
    verdict.loss_gap = float(gaps[finite].max(initial=0))
    verdict.share_of_bound = float((gaps[finite] / bounds[finite]).max(initial=0))
    allowed, standard = (np.zeros_like(bounds), "bit for bit") if exact else (bounds, "within the bound")
    result = Comparison(*whole, standard, curves.first_difference(a, b, allowed), allowed_gaps=allowed)
    if all(name in run.state and run.state[name].shape == a.shape for name, a in start.items()):
        with np.errstate(all="ignore"):
            _compare_states(verdict, result, baseline, start)
    verdict.comparison = result
    if (found := result.difference) is not None:
        observed, expected = format_value(found.b), format_value(found.a)
        verdict.fault = f"step {found.step}: {found.what} is {observed}, but {expected} in {baseline.name}"
        if found.stage == "forward" and not exact:
            verdict.fault += f" (bound {bounds[found.step - 1]:.2g})"


def _compare_states(verdict: Verdict, result: Comparison, baseline: Run, start: Mapping[str, Array]) -> None:
    run, case = verdict.run, verdict.run.case
    gaps = {name: np.abs(run.state[name].astype(np.float64) - baseline.state[name]) for name in start}
    moved = sum(np.sum((baseline.state[name].astype(np.float64) - start[name]) ** 2) for name in start)
    verdict.state_gap = float(np.sqrt(sum(np.sum(gap**2) for gap in gaps.values()) / moved))
    norms = {name: (np.linalg.norm(gaps[name]), np.linalg.norm(baseline.state[name])) for name in start}
    shares = {name: float(curves.relative(*pair)) for name, pair in norms.items()}
    result.tensors = [TensorGap(n, n, None, shares[n]) for n in sorted(shares, key=lambda n: -shares[n])]
    result.tensors_step = len(run.losses)
    allowed = case.arithmetic != "exact" and verdict.state_gap <= weight_tolerance(case.dtype)
    if result.difference is None and not allowed and any(gap.any() for gap in gaps.values()):
        name = max(gaps, key=lambda name: np.nan_to_num(gaps[name], nan=np.inf).max())
        element, expected, observed = furthest_element(baseline.state[name], run.state[name])
        what, values = f"{name}{element}", (expected, observed)
        why = f"the weights end {verdict.state_gap:.2g} of the way that they moved apart"
        is_rounding = max(shares.values()) <= curves.FOUR_ULPS
        result.difference = Difference(len(run.losses), "update", what, *values, why, name, name, is_rounding)
