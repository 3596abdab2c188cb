"""The forward and the backward pass: from a loss function to the gradients that the step takes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

from ampbridge.backend import Array, MicroBatch, Report, StepResult, Tensor
from ampbridge.backend.records import new_micro_batch
from ampbridge.spec import checks
from ampbridge.training import arguments
from ampbridge.training.step import Step


class Observer(Protocol):
    """Follows a run without changing it, as a recording does."""

    def wants_outputs(self) -> bool:
        """Whether the next forward pass's layer outputs should go to `keep_output`."""

    def keep_output(self, layer: str, output: Array) -> None:
        """Called with the output of each built-in layer, as it is made."""

    def stepped(self, report: Report) -> None:
        """Called with each report that holds values. Where a window ended, `fields` has its `gradients`."""


class Passes:
    def __init__(self, step: Step) -> None:
        self._step, self._backend, self._casting = step, step.backend, step.policy.casting
        self._update = step.update  # One object for the whole run, which a backend may compile.
        self.observer: Observer | None = None

    def whole(
        self, loss_fn: Callable[..., Any], batch: tuple[Any, ...], weight: Tensor, scale: Tensor
    ) -> StepResult:
        """A whole step, traceable."""
        backend = self._backend
        self._step.rollback.remember(self._step.at_start())
        with self.surroundings():
            loss, extras, tape = backend.run_forward(arguments.with_extras(loss_fn), batch, self._casting)
        micro_batch = self.differentiate(loss, weight, scale, tape)
        backend.clear_gradients()
        return {**self.run_update(micro_batch), "extras": backend.detach(extras)}

    def _reduces_in_backward(self) -> bool:
        accumulator, replicas = self._step.accumulator, self._backend.replicas
        overlaps = replicas is not None and replicas.overlaps
        return overlaps and (accumulator is None or not self._step.syncs_at_end or accumulator.ends_next())

    def surroundings(self) -> AbstractContextManager[Any]:
        """What else must know of a forward pass."""
        replicas, observer = self._backend.replicas, self.observer
        captures = observer is not None and not self._backend.tracing() and observer.wants_outputs()
        if replicas is None and not captures:
            return nullcontext()
        stack = ExitStack()
        if observer is not None and captures:
            stack.enter_context(self._backend.capture(observer.keep_output))
        if replicas is not None:
            stack.enter_context(replicas.forward(self._reduces_in_backward()))
        return stack

    def differentiate(
        self,
        loss: Tensor,
        weight: Tensor | None,
        outside_scale: Tensor | None,
        tape: Any,
        *,
        retain_graph: bool = False,
        first: bool = True,
    ) -> MicroBatch:
        """One loss's scaled gradients, as the micro-batch that `Step.update` takes."""
        backend, step = self._backend, self._step
        value = step.f.take(backend.scalar(loss, "The loss"))
        scale = step.scale() if outside_scale is None else outside_scale
        batch = new_micro_batch([], scale, value, weight, outside_scale)
        fold = None
        if step.sync is not None and self._reduces_in_backward():
            used = batch["reduced_in_backward"] = set()
            fold = step.sync.fold(
                scale, weight, step.accumulator if step.syncs_at_end else None, used, first=first
            )
        with nullcontext() if backend.replicas is None else backend.replicas.backward(fold):
            return {**batch, "gradients": backend.backward(loss, scale, self._casting, tape, retain_graph)}

    def run_update(self, micro_batch: MicroBatch) -> StepResult:
        accumulator, backend = self._step.accumulator, self._backend
        if accumulator is not None and backend.counts_on_host and not backend.tracing():
            micro_batch = {**micro_batch, "ends_window": accumulator.ends_next()}
        if self._step.editor is not None or self._step.shows_gradients:
            return self._update(micro_batch)  # A backend's cached update would hold neither.
        return backend.run_update(self._update, micro_batch)

    def weight(self, weight: Any) -> Tensor | None:
        if not arguments.is_plain(weight):
            return self._backend.ops.cast(self._backend.scalar(weight, "weight"), "float32")
        value = checks.number("weight", arguments.plain(weight), least=0)
        # Inside a window a weight of 1 is a tensor too, so that a compiled step has one trace for all.
        return None if value == 1 and self._step.policy.accumulate == 1 else self._step.f.number(value)

    def scale(self, scale: Any) -> Tensor | None:
        if scale is None:
            return None
        if arguments.is_plain(scale):
            return self._step.f.number(checks.scale("scale", arguments.plain(scale)))
        return self._backend.ops.cast(self._backend.scalar(scale, "scale"), "float32")
