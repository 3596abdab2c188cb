"""The forward and the backward pass: from a loss function to the gradients that the step takes."""

import warnings
from collections import deque
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

from ampbridge.backend import Array, Backend, MicroBatch, Report, StepResult, Tensor
from ampbridge.backend.records import new_micro_batch
from ampbridge.spec import checks
from ampbridge.training import arguments
from ampbridge.training.run import Run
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
    def __init__(self, run: Run) -> None:
        self._run, self._casting = run, run.setup.policy.casting
        # One object for the whole run, which a backend may compile.
        self._update: Callable[[MicroBatch], StepResult] = lambda batch: run.writing(
            lambda: run.step.update(batch)
        )
        self.observer: Observer | None = None
        self._plain: tuple[Tensor | None, float] = None, 1
        """The last weight that was given as a number, as a tensor and as that number."""
        self._in_every_trace: set[str] | None = None
        """The weights that have a gradient in every step that has been traced."""
        self._recent: deque[Collection[str]] = deque(maxlen=run.setup.policy.accumulate)
        """The weights that had a gradient in each of the last eager micro-batches, which cover the window."""

    @property
    def _step(self) -> Step:
        return self._run.step

    @property
    def _backend(self) -> Backend:
        return self._run.step.backend

    def whole(
        self,
        loss_fn: Callable[..., Any],
        batch: tuple[Any, ...],
        weight: Tensor,
        scale: Tensor,
        only: int | None = None,
    ) -> StepResult:
        """A whole step, traceable. `only` is the position of the one optimizer to update with."""
        guard, is_traced = self._run.guard, self._backend.tracing()
        guard.phase = "checks"
        self._step.rollback.remember(self._step.at_start())
        if is_traced:
            self._step.rollback.mark_begun()
        else:
            guard.phase = "passes"
        with self.surroundings():
            loss, extras, tape = self.forward(loss_fn, batch)
        if self._backend.replicas is None and (not is_traced or self._backend.changes_while_tracing):
            self._run.follow_models()  # The forward pass may have built, converted or unfrozen a layer.
        micro_batch = self.differentiate(loss, weight, scale, tape)
        self._backend.clear_gradients()
        extras = self._backend.detach(extras)
        result = self.run_update(micro_batch, only)
        if is_traced:
            guard.phase = "compiled"
        return {**result, "extras": extras}

    def forward(self, loss_fn: Callable[..., Any], batch: tuple[Any, ...]) -> tuple[Tensor, Any, Any]:
        """Return the loss, the extras and the tape. The buffers must have been copied."""
        backend, function = self._backend, arguments.with_extras(loss_fn)
        prepare = backend.second_chance(self._casting)
        if prepare is None:
            return backend.run_forward(function, batch, self._casting)
        masks = None if self._step.dropout is None else self._step.dropout.current()
        start = None if masks is None else masks.position
        try:
            return backend.run_forward(function, batch, self._casting)
        except Exception as error:
            warning = prepare(error)
            if warning is None:
                raise
        self._step.rollback.micro_batch.put_back(None)
        if masks is not None and start is not None:
            masks.position = start
        result = backend.run_forward(function, batch, self._casting)
        warnings.warn(warning, stacklevel=2)
        return result

    def _reduces_in_backward(self) -> bool:
        accumulator, replicas = self._step.accumulator, self._backend.replicas
        overlaps = replicas is not None and replicas.overlaps
        return overlaps and (accumulator is None or not self._step.syncs_at_end or accumulator.ends_next())

    def surroundings(self) -> AbstractContextManager[Any]:
        """What else must know of a forward pass."""
        replicas, observer, dropout = self._backend.replicas, self.observer, self._step.dropout
        captures = observer is not None and not self._backend.tracing() and observer.wants_outputs()
        if replicas is None and not captures:
            return nullcontext() if dropout is None else dropout.forward()
        stack = ExitStack()
        if dropout is not None:
            stack.enter_context(dropout.forward())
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

    def run_update(self, micro_batch: MicroBatch, only: int | None) -> StepResult:
        step, backend, batch = self._step, self._backend, micro_batch.copy()
        if step.accumulator is not None and backend.counts_on_host and not backend.tracing():
            step.accumulator.announce(batch, counts=self._counts(batch["weight"]))
        elif step.accumulator is None and step.sync is None and not backend.tracing():
            batch["weight"] = (
                None if self._counts(batch["weight"]) else batch["weight"]
            )  # It is the whole mean.
        if only is not None:
            batch["optimizer"] = only
        if step.counts.revision:
            batch["revision"] = step.counts.revision
        certain = self._certain(batch)  # TensorFlow's AutoGraph converts this method, and cannot parse `:=`.
        if certain is not None:
            batch["certain"] = certain
        if step.editor is not None or step.shows_gradients:
            return self._update(batch)  # A backend's cached update would hold neither.
        return self._run.writing(lambda: backend.run_update(self._update, batch))

    def _certain(self, batch: MicroBatch) -> tuple[int, ...] | None:
        """Which gradients the update may count on although the micro-batch's weight may be 0. None is all."""
        step, backend = self._step, self._backend
        if step.accumulator is None and step.sync is None:
            return None
        if backend.tracing() and backend.counts_on_host:  # Its host runs a micro-batch of weight 0 eagerly.
            return None
        present = {w.name: p for p, w in enumerate(step.weights) if batch["gradients"][p] is not None}
        # A window that counts has a micro-batch of some weight, so a gradient that all of them have is certain.
        if backend.tracing():
            always = set(present) if self._in_every_trace is None else self._in_every_trace & set(present)
            self._in_every_trace = always
        else:
            self._recent.append(present)
            if (is_weightless := self.is_weightless(batch["weight"])) is not None:
                return () if is_weightless else None
            always = set(present).intersection(*self._recent)
        return None if len(always) == len(present) else tuple(p for n, p in present.items() if n in always)

    def is_weightless(self, weight: Tensor | None) -> bool | None:
        """Whether a micro-batch's weight is 0, or None if only a wait for the device would tell."""
        if weight is None or weight is self._plain[0]:
            return weight is not None and self._plain[1] < checks.FLOAT32_TINY
        counts = self._backend.peek(weight > self._step.f.number(0))
        return None if counts is None else not counts

    def _counts(self, weight: Tensor | None) -> bool:
        """Whether a micro-batch's weight is known to be finite and above 0."""
        if weight is None or weight is self._plain[0]:
            return weight is None or checks.FLOAT32_TINY <= self._plain[1] <= checks.FLOAT32_MAX
        backend = self._backend
        return self.is_weightless(weight) is False and bool(backend.peek(backend.ops.isfinite(weight)))

    def weight(self, weight: Any) -> Tensor | None:
        if not arguments.is_plain(weight):
            return self._backend.ops.cast(self._backend.scalar(weight, "weight"), "float32")
        value = checks.number("weight", arguments.plain(weight), least=0)
        # Inside a window a weight of 1 is a tensor too, so that a compiled step has one trace for all.
        if value == 1 and self._step.policy.accumulate == 1:
            return None
        self._plain = self._step.f.number(value), value
        return self._plain[0]

    def scale(self, scale: Any) -> Tensor | None:
        if scale is None:
            return None
        if arguments.is_plain(scale):
            return self._step.f.number(checks.scale("scale", arguments.plain(scale)))
        return self._backend.ops.cast(self._backend.scalar(scale, "scale"), "float32")
