"""A training log that makes the device wait only when it prints."""

import sys
import time
from collections.abc import Mapping
from typing import Any, TextIO

from ampbridge.backend import Report, Tensor
from ampbridge.spec import checks


class Logger:
    """Prints the step, samples a second, each named loss, the learning rate, the loss scale, the gradient norm and
    the number of skipped steps.

    Named losses are the scalar entries of a dict that the loss function returns as its extras. Of several
    processes, only the first prints.

    Args:
        every: The number of steps between two lines.
        start: The number of steps already taken, for a resumed run.
        file: Where to print, if not to standard output.

    Example:
        >>> values = {"loss": 0.25, "lr": 1e-3, "scale": 1024, "grad_norm": 1.5, "skipped": False}
        >>> Logger(every=1).log(values, samples=32)  # doctest: +ELLIPSIS
        step 1  samples/s ...  loss 0.25  lr 0.001  scale 1024  grad_norm 1.5  skipped 0
    """

    def __init__(self, every: int = 100, *, start: int = 0, file: TextIO | None = None) -> None:
        self._every = checks.integer("every", every, least=1)
        self._steps = checks.integer("start", start, least=0)
        self._file = file
        self._samples = 0
        self._since = time.perf_counter()
        self._unread: list[dict[str, Any]] = []
        """Each step's norm and whether it was skipped, since the last line."""
        self._skips, self._norm = 0, 0.0

    @staticmethod
    def fetches(report: Report) -> dict[str, Tensor]:
        """Select what a line shows, so that a v1 graph or a Paddle program can fetch it for `log`.

        Args:
            report: A step's report.

        Returns:
            The tensors by name.
        """
        extras = report.extras if isinstance(report.extras, Mapping) else {}
        own = {"loss": report.loss, "lr": report.lr, "scale": report.scale}
        own |= {"grad_norm": report.grad_norm, "skipped": report.skipped}
        named = {f"extras.{k}" if k in own else str(k): v for k, v in extras.items() if _is_scalar(v)}
        return {"loss": own.pop("loss"), **named, **own}

    def log(self, report: Report | Mapping[str, Any], samples: int) -> None:
        """Count one step, and print a line if one is due.

        Args:
            report: The step's report, or the values of its `fetches`.
            samples: The number of items in the step's batch.
        """
        self._samples += checks.integer("samples", samples, least=0)
        self._steps += 1
        if isinstance(report, Report) and not report.reader.is_first:
            return
        fields = report.fields if isinstance(report, Report) else report
        self._unread.append({name: fields[name] for name in ("grad_norm", "skipped") if name in fields})
        if self._steps % self._every:
            return
        # Read first, so that the time includes the work still queued on the device.
        tensors = self.fetches(report) if isinstance(report, Report) else report
        shown = {name: float(value) for name, value in tensors.items()}
        unread, self._unread = self._unread, []
        self._skips += sum(bool(step.get("skipped")) for step in unread)
        norms = (float(step.get("grad_norm", 0)) for step in reversed(unread))
        self._norm = next(filter(None, norms), self._norm)  # It is 0 in the middle of an accumulation window.
        totals = {"grad_norm": self._norm, "skipped": self._skips}
        values = [f"{checks.printable(name)} {totals.get(name, value):.6g}" for name, value in shown.items()]
        now = time.perf_counter()
        speed = f"samples/s {self._samples / max(now - self._since, 1e-9):.1f}"
        self._samples, self._since = 0, now
        print(f"step {self._steps}", speed, *values, sep="  ", file=self._file or sys.stdout, flush=True)


def _is_scalar(value: object) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(value, int | float) if shape is None else len(shape) == 0
