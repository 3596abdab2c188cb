"""Running one batch again and again under other policies, with everything put back after each pass."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ampbridge.backend import HALF_TYPES, Array, Backend
from ampbridge.backend.layout import tied_sources
from ampbridge.diagnosis.summaries import Summary, summarise
from ampbridge.diagnosis.trace import Trace
from ampbridge.files.progress import show_progress
from ampbridge.spec.errors import AmpError, SettingError
from ampbridge.spec.policy import Policy
from ampbridge.training import dropout
from ampbridge.training.arguments import with_extras
from ampbridge.training.generators import put_back, save_generators
from ampbridge.training.step import Step

MOST_PASSES = 20


class Trials:
    """Use it as a context manager. At its end the models and every random generator are as they were."""

    def __init__(self, step: Step, loss_fn: Callable[..., Any], batch: tuple[Any, ...]) -> None:
        backend = self._backend = step.backend
        self._step, self._forward, self._batch = step, with_extras(loss_fn), batch
        self.passes = self.reserved = 0
        # A loss function may write to weights too. Only a frozen half base, which may be huge, is not copied.
        weights = [w for w in backend.weights if w.trainable or w.stored.dtype not in HALF_TYPES]
        self.weights = {w.name: w.stored.numpy() for w in weights}
        self._values = {w.stored: self.weights[w.name] for w in weights}
        self._values |= {b.cell: b.cell.numpy() for b in backend.buffers() if not (b.random or b.frozen)}
        self._rewind = save_generators(backend)
        pieces = backend.pieces()
        shared = tied_sources(pieces) & {piece.source for piece in pieces if piece.kind != "embedding"}
        self._tied = {piece.layer for piece in pieces if piece.source in shared}

    def __enter__(self) -> "Trials":
        self._step.guard.phase = "held"  # Ctrl-C strikes in a pass, and never while things are put back.
        return self

    def __exit__(self, *_: object) -> None:
        self._rewind()
        show_progress("")

    @property
    def left(self) -> int:
        return MOST_PASSES - self.passes - self.reserved

    def run(
        self, policy: Policy, scale: float, *, other_draws: bool = False, may_fail: bool = False
    ) -> Trace:
        """Run a forward and a backward pass. Each draws the same random numbers, unless it asks for others.

        An error is raised again unless the pass `may_fail`, or has seen a value that is not finite.
        """
        with self._trial(trace := Trace(policy, scale)) as backend:
            return self._run(backend, trace, other_draws, may_fail)

    def fill(self, trace: Trace, *, may_fail: bool) -> Trace:
        """As `run`, for a trace that the caller has made."""
        with self._trial(trace) as backend:
            return self._run(backend, trace, False, may_fail)

    def attempt(self, policy: Policy, scale: float) -> Trace | None:
        """As `run`, but None if no pass is left or if these models cannot be trained under the policy."""
        if not self.left:
            return None
        with contextlib.ExitStack() as stack:
            try:
                backend = stack.enter_context(self._trial(trace := Trace(policy, scale)))
            except SettingError:
                return None
            return self._run(backend, trace)

    @contextlib.contextmanager
    def _trial(self, trace: Trace) -> Iterator[Backend]:
        own, policy = self._backend, trace.policy
        is_alike = policy.dtype == "float32" or policy.casting == self._step.policy.casting
        try:
            with (
                contextlib.nullcontext() if policy.dtype == self._step.policy.dtype else own.unrounded(),
                own.trial(None if is_alike else policy, trace) as backend,
            ):
                yield backend
        finally:
            put_back(self._values)

    def _run(
        self, backend: Backend, trace: Trace, other_draws: bool = False, may_fail: bool = False
    ) -> Trace:
        guard, casting, restore_modes = self._step.guard, trace.policy.casting, backend.save_modes()
        self.passes += 1
        show_progress(f"Diagnosing: pass {self.passes} of at most {MOST_PASSES}, in {trace.policy.dtype}")
        if not other_draws:
            self._rewind()
        gradients: dict[str, Summary | None] = dict.fromkeys(w.name for w in backend.weights)
        try:
            guard.phase = "passes"
            guard.let_interrupt_through()
            with dropout.trying(self._step.dropout, backend, ahead=int(other_draws)):
                loss, _, tape = backend.run_forward(self._forward, self._batch, casting)
            trace.end_forward(_fetched(backend, backend.scalar(loss, "The loss")))
            if trace.has_finite_loss:
                scale = backend.ops.constant(trace.scale, "float32")
                found = backend.backward(loss, scale, casting, tape)
                for weight, gradient in zip((w for w in backend.weights if w.trainable), found, strict=True):
                    if gradient is not None:
                        gradients[weight.name] = summarise(_fetched(backend, gradient), trace.scale)
        except Exception as error:
            # Many losses and distributions check their inputs, so a NaN often ends in an error.
            if isinstance(error, (AmpError, *backend.memory_errors)) or not (may_fail or _has_fault(trace)):
                raise
            trace.error = error.with_traceback(None)
        finally:
            guard.phase, trace.is_open = "held", False
            restore_modes()
            with contextlib.suppress(AmpError):  # It clears them even so.
                backend.clear_gradients()
        trace.add_weights(gradients, self._tied)
        return trace


def _has_fault(trace: Trace) -> bool:
    summaries = (summary for seen in trace.observations for summary in (seen.value, seen.gradient) if summary)
    return any(summary.nans or summary.infinities for summary in summaries)


def _fetched(backend: Backend, tensor: Any) -> Array:
    array = backend.to_numpy(backend.ops.cast(tensor, "float32"))
    assert array is not None
    return array
