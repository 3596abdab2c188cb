"""The forward and the backward pass: from a loss function to the gradients that the step takes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

from ampbridge.backend import Array, Fields, Report, Tensor, Weight
from ampbridge.spec import checks
from ampbridge.training import arguments
from ampbridge.training.step import Step


class Observer(Protocol):
    """Follows a run without changing it, as a recording does."""

    def wants_outputs(self) -> bool:
        """Whether the next forward pass's layer outputs should go to `keep_output`."""

    def keep_output(self, layer: str, output: Array) -> None: ...

    def stepped(self, report: Report) -> None:
        """Called with each report that holds values. Where a window ended, `fields` has its `gradients`."""


class Passes:
    def __init__(self, step: Step) -> None:
        self._step, self._backend, self._casting = step, step.backend, step.policy.casting
        self._update = step.update  # One object for the whole run, which a backend may compile.
        self.observer: Observer | None = None

    def whole(
        self, loss_fn: Callable[..., Any], batch: tuple[Any, ...], weight: Tensor, scale: Tensor
    ) -> Fields:
        """A whole step, traceable."""
        backend = self._backend
        self._step.undo.remember(self._step.at_start())
        with backend.recording() as tape, self.surroundings(), backend.autocast(self._casting):
            loss, extras = arguments.split_loss(loss_fn(*batch))
        micro_batch = self.differentiate(loss, weight, scale, tape)
        backend.clear_gradients()
        return {**self.run_update(micro_batch), "extras": backend.detach(extras)}

    def _closing(self) -> bool | None:
        """Whether the next micro-batch ends its window, where the host knows and it matters."""
        window, backend = self._step.window, self._backend
        return window.closes_next() if window and backend.counts_on_host and not backend.tracing() else None

    def _reduces_in_backward(self) -> bool:
        window, replicas = self._step.window, self._backend.replicas
        overlaps = replicas is not None and replicas.overlaps
        return overlaps and (window is None or window.apart is None or window.closes_next())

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
    ) -> Fields:
        """One loss's scaled gradients, as the micro-batch that `Step.update` takes."""
        backend, step = self._backend, self._step
        value = step.f.take(backend.scalar(loss, "The loss"))
        scale = step.scale() if outside_scale is None else outside_scale
        batch = {"divisor": scale, "loss": value, "weight": weight, "scale": outside_scale, "spoiled": None}
        fold = None
        if step.exchange is not None and self._reduces_in_backward():
            batch["folded"] = set[Weight]()
            window = step.window if step.window is not None and step.window.apart is not None else None
            fold = step.exchange.fold(scale, weight, window, batch["folded"], first=first)
        with nullcontext() if backend.replicas is None else backend.replicas.backward(fold):
            return {**batch, "gradients": backend.backward(loss, scale, self._casting, tape, retain_graph)}

    def run_update(self, micro_batch: Fields) -> Fields:
        closing = self._closing()
        inputs = micro_batch if closing is None else {**micro_batch, "closing": closing}
        if self._step.editor is not None or self._step.shows_gradients:
            return self._update(inputs)  # A backend's cached update would hold neither.
        return self._backend.run_update(self._update, inputs)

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
