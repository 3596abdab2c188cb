"""Runs the jobs of a plan in parallel, compares the runs, and converts the verdicts to JSON."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from ampbridge.backend.releases import ModeUnavailable
from ampbridge.comparison.recordings.recording import json_value
from ampbridge.equivalence.plan import Plan
from ampbridge.equivalence.runs import Run
from ampbridge.equivalence.verdicts import Verdict, compare_runs
from ampbridge.equivalence.worker import Job, run_job
from ampbridge.spec.errors import SettingError

VERSION = 1
_WHAT_RAN = ("backend", "mode", "note", "workload", "dtype", "level", "arithmetic")
_RESULTS = ("losses", "skipped", "scales", "loss_gap", "share_of_bound", "state_gap", "seconds", "fault")
_MOST_PROCESSES = 4  # Each holds a framework, which is about a gigabyte.


def verify(plan: Plan, on_step: Callable[[], None] = lambda: None) -> list[Verdict]:
    """Train every job of a plan, each in a process of its own, and compare the runs.

    Args:
        plan: What to train. Modes that turn out to be unavailable are added to its `refused`.
        on_step: Called after each step of any run, from another thread.

    Returns:
        A verdict on each run, grouped by case.

    Raises:
        PluginError: A backend cannot be loaded.
        SettingError: A mode that was asked for is unavailable, or without such modes a case has a single run.
    """
    stopping = threading.Event()

    def step() -> bool:
        on_step()
        return not stopping.is_set()

    def runs_of(job: Job) -> list[Run]:
        try:
            return run_job(job, step)
        except ModeUnavailable as error:  # Only the child knows, since this process imports no framework.
            if job.mode in plan.asked_modes:
                raise
            plan.refused[f"{job.backend} {job.mode}"] = str(error)
            return []

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, _MOST_PROCESSES))
    try:
        futures = [pool.submit(runs_of, job) for job in plan.jobs]
        for future in as_completed(futures):
            future.result()  # A backend that cannot load ends the whole run at once.
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
    runs = [run for future in futures for run in future.result()]
    groups = [[run for run in runs if run.case == case] for case in plan.cases]
    if plan.refused and any(len(group) < 2 for group in groups):
        raise SettingError(f"There is nothing to compare. {' '.join(sorted(plan.refused.values()))}")
    return [verdict for group in groups for verdict in compare_runs(group)]


def passed(verdicts: Sequence[Verdict]) -> bool:
    """Return whether there are verdicts and none of them has a fault."""
    return bool(verdicts) and all(verdict.fault is None for verdict in verdicts)


def verdicts_json(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """Convert verdicts to what `ampbridge verify --json` writes.

    Args:
        verdicts: The result of `verify`.

    Returns:
        Plain data with the keys that docs/verify.md lists.
    """
    return {
        "version": VERSION,
        "passed": passed(verdicts),
        "runs": [_entry(verdict) for verdict in verdicts if verdict.run.mode != "reference"],
        "references": [_entry(verdict) for verdict in verdicts if verdict.run.mode == "reference"],
    }


def _entry(verdict: Verdict) -> dict[str, Any]:
    facts = vars(verdict) | vars(verdict.run) | vars(verdict.run.case)
    facts["seconds"] = round(facts["seconds"], 2)
    return {
        key: json_value(facts[key]) for key in (*_WHAT_RAN, *["variant"] * bool(facts["variant"]), *_RESULTS)
    }
