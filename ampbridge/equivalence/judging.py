"""Whether the runs of one case agree: bit for bit under `exact`, within a bound under `native`."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array
from ampbridge.equivalence import reference
from ampbridge.equivalence.runs import Run
from ampbridge.equivalence.workloads import Case, make_workload

UNIT_ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24}


def loss_bound(dtype: str, step: int, loss: float) -> float:
    """How far two correct `native` losses may lie apart at a step counted from 0. See docs/verify.md."""
    unit = max(UNIT_ROUNDOFF[dtype], 2.0**-19)
    return 4 * unit * max(1.0, abs(loss)) * math.sqrt(step + 1)


def state_bound(dtype: str) -> float:
    """How far two correct `native` runs' weights may end apart, as a share of the way that they moved."""
    return 4 * math.sqrt(UNIT_ROUNDOFF[dtype])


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
            verdict.fault = f"{run.name}, {case}: {verdict.fault}"
        verdicts.append(verdict)
    return verdicts


def _unusable(run: Run, start: Mapping[str, Array]) -> str | None:
    """Why a run proves nothing, even if another is just like it."""
    if run.error is not None:
        return f"failed: {run.error}"
    if not run.losses or {len(run.losses), len(run.skipped), len(run.scales)} != {run.case.steps}:
        return f"has {len(run.losses)} of {run.case.steps} steps"
    if not any(map(math.isfinite, run.losses)):
        return "no loss is finite"
    if all(run.skipped):
        return "every step was skipped; more --steps would let the scale settle"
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


def _compare(verdict: Verdict, baseline: Run, start: Mapping[str, Array]) -> None:
    run, case = verdict.run, verdict.run.case
    exact = case.arithmetic == "exact"

    def note(step: int, what: str, ours: object, theirs: object, more: str = "") -> None:
        verdict.fault = (
            verdict.fault or f"step {step}: {what} is {ours}, but {theirs} in {baseline.name}{more}"
        )

    steps = zip(run.losses, run.skipped, run.scales, baseline.losses, strict=False)
    for index, (loss, skipped, scale, expected) in enumerate(steps):
        same = loss == expected or (math.isnan(loss) and math.isnan(expected))
        gap, bound = 0.0 if same else abs(loss - expected), loss_bound(case.dtype, index, expected)
        if math.isfinite(gap):
            verdict.gap = max(verdict.gap, gap)
            verdict.share_of_bound = max(verdict.share_of_bound, gap / bound if gap else 0)
        if not same and (exact or not math.isfinite(gap) or gap > bound):
            note(
                index + 1,
                "the loss",
                f"{loss:.9g}",
                f"{expected:.9g}",
                "" if exact else f" (bound {bound:.2g})",
            )
        if skipped != baseline.skipped[index]:
            note(index + 1, "skipped", skipped, baseline.skipped[index])
        if scale != baseline.scales[index]:
            note(index + 1, "the scale", f"{scale:.9g}", f"{baseline.scales[index]:.9g}")

    if any(name not in run.state or run.state[name].shape != a.shape for name, a in start.items()):
        return
    with np.errstate(all="ignore"):
        gaps = {name: np.abs(run.state[name].astype(np.float64) - baseline.state[name]) for name in start}
        moved = sum(np.sum((baseline.state[name].astype(np.float64) - start[name]) ** 2) for name in start)
        verdict.state_gap = float(np.sqrt(sum(np.sum(gap**2) for gap in gaps.values()) / moved))
    if any(gap.any() for gap in gaps.values()) and (
        exact or not verdict.state_gap <= state_bound(case.dtype)
    ):
        name = max(gaps, key=lambda name: np.nan_to_num(gaps[name], nan=np.inf).max())
        where = np.unravel_index(np.argmax(gaps[name]), gaps[name].shape)
        values = (f"{float(state[name][where]):.9g}" for state in (run.state, baseline.state))
        note(len(run.losses), f"{name}{[int(i) for i in where]}", *values)
