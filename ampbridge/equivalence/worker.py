"""Trains in a child process, since frameworks print on start-up, keep global state and sometimes crash.

The parent writes a job to a folder and starts `python -m ampbridge.equivalence.worker FOLDER`. The child
answers with a line for each step, and leaves each run's result in that folder.
"""

import dataclasses
import functools
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import numpy as np
from safetensors.numpy import load_file, save_file

from ampbridge.backend.discovery import plugins
from ampbridge.backend.releases import ModeUnavailable
from ampbridge.equivalence.runs import Run, train
from ampbridge.equivalence.workloads import Case
from ampbridge.spec.errors import PluginError

# The models are small, so one thread each and several processes is the faster way.
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1"
)
_RESULT = ("losses", "skipped", "scales", "note", "error", "seconds")


@dataclasses.dataclass(frozen=True)
class Job:
    """The work of one child process.

    Args:
        backend: The backend's name.
        mode: The execution mode.
        cases: The cases to train, in order.
        text: The text for the `bert` workload, in place of the bundled one.
        thorough: Whether to use optimising compilers.
    """

    backend: str
    mode: str
    cases: Sequence[Case]
    text: str | None
    thorough: bool


def run_job(job: Job, on_step: Callable[[], bool]) -> list[Run]:
    """Train a job's cases in one child process.

    Args:
        job: What to train.
        on_step: Called after each step. The child is killed if it returns False.

    Returns:
        A run for each case. One that raised or crashed has its `error` set.

    Raises:
        PluginError: The backend cannot be loaded.
        ModeUnavailable: The framework's release cannot offer the mode.
    """
    with tempfile.TemporaryDirectory(prefix="ampbridge-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(dataclasses.asdict(job)))
        # -P: a file such as torch.py in the user's folder must not stand in for the framework.
        command = [sys.executable, "-P", "-m", __name__, name]
        with (
            (folder / "log").open("wb") as log,
            Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=log, env=_ONE_THREAD | os.environ) as child,
        ):
            for _ in child.stdout or ():
                if not on_step():
                    child.kill()
        if (folder / "unloadable").exists():
            raise PluginError((folder / "unloadable").read_text("utf-8"))
        if (folder / "refused").exists():
            raise ModeUnavailable((folder / "refused").read_text("utf-8"))
        last_line = (folder / "log").read_text("utf-8", "replace").strip().rpartition("\n")[2]
        crash = f"its process ended with status {child.returncode}: {last_line[:300]}"
        if not (folder / "loaded").exists():
            raise PluginError(f"The backend {job.backend!r} cannot load: {crash}")
        return [_collect(job, case, folder / str(index), crash) for index, case in enumerate(job.cases)]


def _collect(job: Job, case: Case, stem: Path, crash: str) -> Run:
    if not stem.with_suffix(".json").exists():
        return Run(job.backend, job.mode, case, error=crash)
    result = json.loads(stem.with_suffix(".json").read_text())
    return Run(job.backend, job.mode, case, state=load_file(stem.with_suffix(".safetensors")), **result)


def _serve(folder: Path) -> None:
    on_step = functools.partial(print, file=os.fdopen(os.dup(1), "w", buffering=1))
    os.dup2(2, 1)
    job = Job(**(fields := json.loads((folder / "job.json").read_text())))
    try:
        plugins().loaded(job.backend).require_mode(job.mode)
    except ModeUnavailable as error:
        (folder / "refused").write_text(str(error), "utf-8")
        return
    except PluginError as error:
        (folder / "unloadable").write_text(str(error), "utf-8")
        return
    (folder / "loaded").touch()
    for index, case in enumerate(Case(**settings) for settings in fields["cases"]):
        began = time.perf_counter()
        try:
            run = train(job.backend, job.mode, case, text=job.text, thorough=job.thorough, on_step=on_step)
        except BrokenPipeError:
            return  # The parent has gone.
        except Exception as error:
            words = " ".join("".join(traceback.format_exception_only(error)).split())
            run = Run(job.backend, job.mode, case, error=words[:500])
        run.seconds = time.perf_counter() - began
        state = {name: np.ascontiguousarray(array) for name, array in run.state.items()}
        save_file(state, folder / f"{index}.safetensors")
        (folder / f"{index}.json").write_text(json.dumps({name: getattr(run, name) for name in _RESULT}))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
