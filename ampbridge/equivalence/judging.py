"""Whether the runs of one case agree: bit for bit under `exact`, within a bound under `native`."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison import curves
from ampbridge.comparison.curves import loss_bound, state_bound
from ampbridge.comparison.result import Comparison, Curve, Difference, TensorGap, shown
from ampbridge.equivalence import reference
from ampbridge.equivalence.runs import Run
from ampbridge.equivalence.workloads import Case, make_workload


@dataclass
class Verdict:
    run: Run
    fault: str | None
    """One line with the backend, mode, step and both values; None if the run agrees."""
    gap: float = 0.0
    """The largest distance of a loss from the baseline's."""
    share_of_bound: float = 0.0
    state_gap: float = 0.0
    is_baseline: bool = False
    comparison: Comparison | None = None
    """With the baseline as A, if there was anything to compare."""


def reference_run(case: Case) -> Run:
    workload, run = make_workload(case), Run("numpy", "reference", case)
    model = reference.Reference(workload)
    for batch in workload.batches:
        loss, skipped, scale = model.step(batch)
        run.losses.append(loss)
        run.skipped.append(skipped)
        run.scales.append(scale)
    run.state = model.weights
    return run


def judge(runs: Sequence[Run], text: str | None = None) -> list[Verdict]:
    """A verdict on each run of one case, after one on the NumPy reference if the workload has it."""
    case = runs[0].case
    start = make_workload(case, text).state
    unusable = {id(run): why for run in runs if (why := _unusable(run, start))}
    usable = [run for run in runs if id(run) not in unusable]
    verdicts = []
    if case.workload in reference.WORKLOADS:
        baseline = reference_run(case)
        verdicts.append(Verdict(baseline, None, is_baseline=True))
    else:
        baseline = _commonest(usable or runs)
    for run in runs:
        verdict = Verdict(run, None, is_baseline=run is baseline)
        if run.error is None and id(baseline) not in unusable:
            _compare(verdict, baseline, start)
        if verdict.fault is None:
            verdict.fault = unusable.get(id(run))
        if verdict.fault is None and len(usable) < 2 and not unusable:
            verdict.fault = "a single run is no comparison"
        if verdict.fault is not None:
            if verdict.comparison is not None:
                verdict.comparison.void = verdict.fault
            verdict.fault = f"{run.name}, {case}: {verdict.fault}"
        verdicts.append(verdict)
    return verdicts


def _unusable(run: Run, start: Mapping[str, Array]) -> str | None:
    """Why a run proves nothing, even if another is just like it."""
    if run.error is not None:
        return f"failed: {run.error}"
    if not run.losses or {len(run.losses), len(run.skipped), len(run.scales)} != {run.case.steps}:
        return f"has {len(run.losses)} of {run.case.steps} steps"
    if why := curves.void(_curve(run)):
        return why + ("; more --steps would let the scale settle" if all(run.skipped) else "")
    if {name: a.shape for name, a in run.state.items()} != {name: a.shape for name, a in start.items()}:
        return "its final state has other names or shapes than the workload's"
    if not all(np.isfinite(array).all() for array in run.state.values()):
        return "its final state is not finite"
    if all(np.array_equal(run.state[name], start[name]) for name in start):
        return "no weight changed"
    return None


def _commonest(runs: Sequence[Run]) -> Run:
    """The run that most others equal, so that the odd one out takes the blame."""
    traces = [repr((run.losses, run.skipped, run.scales)) for run in runs]
    return runs[traces.index(collections.Counter(traces).most_common(1)[0][0])]


def _curve(run: Run) -> Curve:
    count = min(len(run.losses), len(run.skipped), len(run.scales))
    losses, scales = np.array(run.losses[:count], float), np.array(run.scales[:count], float)
    return Curve(run.name, np.arange(1, count + 1), losses, scales, np.array(run.skipped[:count], bool))


def _compare(verdict: Verdict, baseline: Run, start: Mapping[str, Array]) -> None:
    run, case = verdict.run, verdict.run.case
    exact = case.arithmetic == "exact"
    whole = _curve(baseline), _curve(run)
    theirs, ours = curves.shared(*whole)
    gaps = curves.gaps(theirs.losses, ours.losses)
    bounds = loss_bound(case.dtype, theirs.steps - 1, theirs.losses)
    finite = np.isfinite(gaps)
    verdict.gap = float(gaps[finite].max(initial=0))
    verdict.share_of_bound = float((gaps[finite] / bounds[finite]).max(initial=0))
    allowed = np.zeros_like(bounds) if exact else bounds
    standard = "bit for bit" if exact else "within the bound"
    result = Comparison(*whole, standard, curves.first_difference(theirs, ours, allowed), bounds=allowed)
    if all(name in run.state and run.state[name].shape == a.shape for name, a in start.items()):
        with np.errstate(all="ignore"):
            _compare_states(verdict, result, baseline, start)
    verdict.comparison = result
    if (found := result.difference) is not None:
        verdict.fault = (
            f"step {found.step}: {found.what} is {shown(found.b)}, but {shown(found.a)} in {baseline.name}"
        )
        if found.stage == "forward" and not exact:
            verdict.fault += f" (bound {bounds[found.step - 1]:.2g})"


def _compare_states(verdict: Verdict, result: Comparison, baseline: Run, start: Mapping[str, Array]) -> None:
    run, case = verdict.run, verdict.run.case
    gaps = {name: np.abs(run.state[name].astype(np.float64) - baseline.state[name]) for name in start}
    moved = sum(np.sum((baseline.state[name].astype(np.float64) - start[name]) ** 2) for name in start)
    verdict.state_gap = float(np.sqrt(sum(np.sum(gap**2) for gap in gaps.values()) / moved))
    shares = {
        name: float(np.nan_to_num(np.linalg.norm(gap) / np.linalg.norm(baseline.state[name]), nan=np.inf))
        if gap.any()
        else 0.0
        for name, gap in gaps.items()
    }
    result.tensors = [TensorGap(n, n, None, shares[n]) for n in sorted(shares, key=lambda n: -shares[n])]
    result.tensors_step = len(run.losses)
    allowed = case.arithmetic != "exact" and verdict.state_gap <= state_bound(case.dtype)
    if result.difference is None and not allowed and any(gap.any() for gap in gaps.values()):
        name = max(gaps, key=lambda name: np.nan_to_num(gaps[name], nan=np.inf).max())
        where = np.unravel_index(np.argmax(gaps[name]), gaps[name].shape)
        result.difference = Difference(
            len(run.losses),
            "update",
            f"{name}{[int(i) for i in where]}",
            float(baseline.state[name][where]),
            float(run.state[name][where]),
            max(shares.values()) <= curves.LAST_BITS,
            f"the weights end {verdict.state_gap:.2g} of the way that they moved apart",
            name,
        )
