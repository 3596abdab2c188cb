"""Carrying out a plan, and its result as data."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from ampbridge.equivalence.judging import Verdict, judge
from ampbridge.equivalence.plan import Plan
from ampbridge.equivalence.worker import run_job

VERSION = 1
_MOST_PROCESSES = 4  # Each holds a framework, which is about a gigabyte.


def verify(plan: Plan, on_step: Callable[[], None] = lambda: None) -> list[Verdict]:
    stopping = threading.Event()

    def step() -> bool:
        on_step()
        return not stopping.is_set()

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, _MOST_PROCESSES))
    try:
        futures = [pool.submit(run_job, job, step) for job in plan.jobs]
        for future in as_completed(futures):
            future.result()  # A backend that cannot load ends the whole run at once.
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
    runs = [run for future in futures for run in future.result()]
    text = plan.jobs[0].text
    return [verdict for case in plan.cases for verdict in judge([r for r in runs if r.case == case], text)]


def passed(verdicts: Sequence[Verdict]) -> bool:
    return bool(verdicts) and all(verdict.fault is None for verdict in verdicts)


def as_json(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    entries = [(verdict.run.mode == "reference", _entry(verdict)) for verdict in verdicts]
    return {
        "version": VERSION,
        "passed": passed(verdicts),
        "runs": [entry for is_reference, entry in entries if not is_reference],
        "references": [entry for is_reference, entry in entries if is_reference],
    }


def _entry(verdict: Verdict) -> dict[str, Any]:
    run, case = verdict.run, verdict.run.case
    return {
        "backend": run.backend,
        "mode": run.mode,
        "note": run.note,
        "workload": case.workload,
        "dtype": case.dtype,
        "level": case.level,
        "arithmetic": case.arithmetic,
        "losses": [_number(loss) for loss in run.losses],
        "skipped": run.skipped,
        "scales": [_number(scale) for scale in run.scales],
        "loss_gap": verdict.gap,
        "share_of_bound": verdict.share_of_bound,
        "state_gap": _number(verdict.state_gap),
        "seconds": round(run.seconds, 2),
        "fault": verdict.fault,
    }


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity, so they are the strings that `float` reads back."""
    return value if math.isfinite(value) else str(value)
