"""One workload trained in one mode, and what is kept of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ampbridge.backend import Array
from ampbridge.backend.discovery import plugins
from ampbridge.equivalence.workloads import Case, make_workload


@dataclass
class Run:
    backend: str
    mode: str
    case: Case
    losses: list[float] = field(default_factory=list)
    skipped: list[bool] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)
    state: dict[str, Array] = field(default_factory=dict)
    """Masters and running statistics after the last step."""
    note: str = ""
    error: str | None = None
    seconds: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.backend} {self.mode}"


def train(
    backend: str,
    mode: str,
    case: Case,
    *,
    text: str | None = None,
    thorough: bool = False,
    on_step: Callable[[], None] = lambda: None,
) -> Run:
    """Train in this process."""
    plugins().loaded(backend)
    workload, run = make_workload(case, text), Run(backend, mode, case)
    with plugins().workloads[backend].trainer(workload, mode, thorough) as trainer:
        for batch in workload.batches:
            loss, skipped, scale = trainer.step(batch)
            run.losses.append(float(loss))
            run.skipped.append(bool(skipped))
            run.scales.append(float(scale))
            on_step()
        run.state, run.note = trainer.state(), trainer.note
    return run
