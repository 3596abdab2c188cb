"""Trains one workload in one mode, and keeps the results that are compared."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ampbridge.backend import Array
from ampbridge.backend.discovery import plugins
from ampbridge.comparison.result import Curve
from ampbridge.equivalence.reference import Reference
from ampbridge.equivalence.workloads import Case, make_workload


@dataclass
class Run:
    """The results of training one case on one backend, in one mode.

    Args:
        backend: The backend's name.
        mode: The execution mode, such as `eager`.
        case: What was trained.
        losses: The loss of each step.
        skipped: Whether each step skipped its update.
        scales: The loss scale after each step.
        state: The master weights and running statistics after the last step.
        note: What to print beside the mode, such as the compiler that was used.
        error: Why the run failed, if it did.
        seconds: How long it took.
    """

    backend: str
    mode: str
    case: Case
    losses: list[float] = field(default_factory=list)
    skipped: list[bool] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)
    state: dict[str, Array] = field(default_factory=dict)
    note: str = ""
    error: str | None = None
    seconds: float = 0.0

    @property
    def name(self) -> str:
        """The backend and the mode, as in `torch eager`."""
        return f"{self.backend} {self.mode}"

    def add_step(self, loss: float, skipped: bool, scale: float) -> None:
        """Append the results of one step."""
        self.losses.append(float(loss))
        self.skipped.append(bool(skipped))
        self.scales.append(float(scale))

    def curve(self) -> Curve:
        """Return the complete steps in the form that `ampbridge.comparison` takes."""
        rows = list(zip(self.losses, self.scales, self.skipped, strict=False))
        losses, scales, skipped = np.array(rows, float).reshape(-1, 3).T
        return Curve(self.name, np.arange(1, len(rows) + 1), losses, scales, skipped != 0)


def train(
    backend: str,
    mode: str,
    case: Case,
    *,
    text: str | None = None,
    thorough: bool = False,
    on_step: Callable[[], None] = lambda: None,
) -> Run:
    """Train one case in this process.

    Args:
        backend: The backend's name.
        mode: One of its execution modes.
        case: What to train.
        text: The text for the `bert` workload, in place of the bundled one.
        thorough: Whether to use optimising compilers, as `--full` does.
        on_step: Called after each step.

    Returns:
        The run's results.
    """
    plugins().loaded(backend).require_mode(mode)
    workload, run = make_workload(case, text), Run(backend, mode, case)
    with plugins().workloads[backend].trainer(workload, mode, thorough) as trainer:
        for batch in workload.batches:
            run.add_step(*trainer.step(batch))
            on_step()
        run.state, run.note = trainer.state(), trainer.note
    return run


def reference_run(case: Case) -> Run:
    """Train one case with the NumPy reference implementation.

    Args:
        case: A case of the `linear` or the `mlp` workload.

    Returns:
        The run's results, under the name `numpy reference`.
    """
    workload = make_workload(case)
    model = Reference(workload)
    run = Run("numpy", "reference", case, state=model.weights)
    for batch in workload.batches:
        run.add_step(*model.step(batch))
    return run
