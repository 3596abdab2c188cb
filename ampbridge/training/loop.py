"""The calls of a training loop: which may follow which, and what a failure in each one undoes."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ampbridge.backend import Array, Cell, Report, StepResult, Tensor, Weight, refusals
from ampbridge.spec.errors import AmpError, AmpWarning, SettingError
from ampbridge.training import arguments, checkpoint
from ampbridge.training.guard import Phase
from ampbridge.training.passes import Passes
from ampbridge.training.pending import PendingBackward
from ampbridge.training.run import Run

T = TypeVar("T")


class Loop:
    """The work behind the methods of `MixedPrecision`, which describe the arguments."""

    def __init__(self, run: Run) -> None:
        self._run, self._guard, self.passes = run, run.guard, Passes(run)
        self.exported = self._holds_average = False
        self._autocast_has_run = False
        """Whether an autocast block has begun since the last update, and so has copied the buffers."""
        self._open_blocks = 0

    # A whole step

    def step(
        self,
        loss_fn: Callable[..., Any],
        batch: tuple[Any, ...],
        keywords: Mapping[str, Any],
        weight: Any,
        scale: Any,
        optimizer: Any,
    ) -> Report:
        arguments.require_function(loss_fn)
        passes, forward = self.passes, arguments.with_keywords(loss_fn, tuple(keywords))

        def run(only: int | None) -> StepResult:
            def work(batch: tuple[Any, ...], weight: Any, scale: Any) -> StepResult:
                return passes.whole(forward, batch, passes.weight(weight), passes.scale(scale), only)

            return self._run.step.backend.run_step(work, (*batch, *keywords.values()), weight, scale)

        return self.stepping(run, optimizer)

    def stepping(self, work: Callable[[int | None], StepResult], optimizer: Any) -> Report:
        """Take a step, which is `work` for the position of the chosen optimizer, whole or not at all."""
        self.require_idle("step")
        only = self._run.setup.position_of(optimizer)

        def guarded() -> Report:
            self._ready()
            self._claim_window(only)
            return self._report(work(only))

        return self._guard.run(self._run.step.backend, guarded, "checks", self._undo)

    def flush(self) -> Report:
        self.require_idle("flush")

        def guarded() -> Report:
            self._ready()
            step = self._run.step
            return self._report(self._run.writing(lambda: step.backend.run(step.flush)), flushed=True)

        return self._guard.run(self._run.step.backend, guarded, "checks", self._undo)

    def trying(self, action: str, work: Callable[[], T]) -> T:
        """Run `work`, which makes passes over the models and trains nothing."""
        self.require_idle(action)

        def guarded() -> T:
            self._run.follow_models()
            if not self._run.step.backend.tracing():
                self._run.step.rollback.remember(self._run.step.at_start())
                self._guard.phase = "passes"
            return work()

        return self._guard.run(self._run.step.backend, guarded, "checks", self._undo)

    # The parts of a step

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        self.require_running()
        run, casting = self._run, self._run.setup.policy.casting
        if self._guard.active or run.step.backend.tracing():
            if not self._guard.active:
                with run.step.backend.outside():
                    self._begin_forward()
            with self.passes.surroundings(), run.step.backend.autocast(casting):
                yield
            return
        self.catch_up()
        restore_modes, open_blocks = run.step.backend.save_modes(), self._open_blocks
        self._guard.run(run.step.backend, self._begin_forward, "held")
        try:
            self._open_blocks += 1
            with self.passes.surroundings(), run.step.backend.autocast(casting):
                yield
            self._open_blocks = open_blocks
        except BaseException as error:
            self._open_blocks, failure = open_blocks, error
            if not isinstance(error, GeneratorExit):  # That one can come at any later time.
                restore_modes()
                self._guard.run(run.step.backend, lambda: self._undo_part("passes", failure), "held")
            raise

    def _begin_forward(self) -> None:
        if self._run.pending is None:
            self._run.step.rollback.remember(self._run.step.at_start(), again=self._autocast_has_run)
            self._autocast_has_run = True

    def backward(self, loss: Tensor, tape: Any, weight: Any, scale: Any, retain_graph: bool) -> None:
        self._require_parts("backward")
        run, passes = self._run, self.passes
        if run.pending is not None and weight is not None:
            raise SettingError("weight belongs to the micro-batch: give it with the first backward only.")

        def guarded() -> None:
            self._ready()
            share, outside_scale = passes.weight(1 if weight is None else weight), passes.scale(scale)
            if run.pending is not None:
                share = run.pending.weight
                run.take_gradients()
            micro_batch = passes.differentiate(
                loss, share, outside_scale, tape, retain_graph=retain_graph, first=run.pending is None
            )
            if run.pending is None:
                run.pending = PendingBackward(run.step, micro_batch)
            else:
                run.pending.add(micro_batch)

        self._guard.run(run.step.backend, guarded, "passes", self._undo_part)

    def update(self, optimizer: Any) -> Report:
        run, pending = self._run, self.require_pending("update")
        only = run.setup.position_of(optimizer)

        def guarded() -> Report:
            run.follow_models()
            self._claim_window(only)
            micro_batch, run.pending = pending.batch(), None
            run.step.backend.clear_gradients()
            return self._report(self.passes.run_update(micro_batch, only))

        return self._guard.run(run.step.backend, guarded, "passes", self._undo_part)

    # Around a step

    def _ready(self) -> None:
        if self._run.step.backend.tracing():
            self._run.is_in_users_graph = True
            self._run.step.rollback.compiled |= self._run.step.backend.before_each_run(self._before_graph)
        else:
            self._run.step.alarms.poll()
            self.undo_failed_graph(waits=False)
        self._run.follow_models()

    def undo_failed_graph(self, *, waits: bool) -> None:
        """The run does not see an error in the user's own graph, but finds its mark afterwards."""
        if self._run.is_in_users_graph and not self._run.step.backend.tracing():
            self._run.step.rollback.after_compiled_failure(waits=waits)

    def _before_graph(self) -> None:
        self._require_own_weights("step")
        self.undo_failed_graph(waits=False)
        self._run.step.alarms.poll_cells()

    def _claim_window(self, only: int | None) -> None:
        """An accumulation window serves one choice of optimizer."""
        step = self._run.step
        if step.accumulator is None:
            return
        if only != step.accumulator.optimizer:
            if step.accumulator.traced if step.backend.tracing() else step.accumulator.held():
                raise SettingError(
                    "optimizer= must be the same for all micro-batches of an accumulation window, and in a "
                    "graph of your own for all steps. Finish the window or call amp.flush(), or give each "
                    "optimizer a MixedPrecision of its own."
                )
            step.accumulator.optimizer = only
        step.accumulator.traced |= step.backend.tracing()

    def _report(self, result: StepResult, *, flushed: bool = False) -> Report:
        step = self._run.step
        self._guard.phase, self._autocast_has_run = "held", False
        report = step.backend.report(result, step.alarms.reader())
        if step.accumulator is not None:
            step.accumulator.count(flushed=flushed)
        if step.dropout is not None:
            step.dropout.begin_again()
        if not step.backend.tracing():
            step.alarms.remember(result["alarms"])
            if self._open_blocks:  # The next forward pass may be in the same block.
                self._begin_forward()
            if self.passes.observer is not None:
                self.passes.observer.stepped(report)
        return report

    def _undo(self, phase: Phase, error: BaseException) -> None:
        step = self._run.step
        self._run.pending, self._autocast_has_run = None, False
        if phase != "checks":
            with contextlib.suppress(AmpError):  # It clears them even so.
                step.backend.clear_gradients()
        if phase == "passes":
            step.rollback.micro_batch.put_back(None)
        elif phase == "compiled":
            step.rollback.after_compiled_failure()
        if step.accumulator is not None:
            step.accumulator.recount()

    def _undo_part(self, phase: Phase, error: BaseException) -> None:
        """Drop the micro-batch of the user's own loop, unless a call was refused and they can make it again."""
        if not isinstance(error, AmpError) or phase == "writing":
            self._undo(phase if self._autocast_has_run else "held", error)

    # Between steps

    def catch_up(self) -> None:
        """Follow the models for a call that only reads. If they cannot be trained, the next step says so."""
        backend = self._run.step.backend
        if not (self.exported or self._holds_average or self._guard.active or backend.tracing()):
            with contextlib.suppress(AmpError):
                self._guard.run(backend, self._run.follow_models, "checks")

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        self.require_idle("averaged")
        self.catch_up()
        step = self._run.step
        with step.backend.outside():
            averages = {step.state.masters.cells[w]: value for w, value in self._run.averages().items()}
            before = {
                cell: cell.numpy() for cell in (*averages, *step.state.rolled_back(random=True).values())
            }

        def put(values: Mapping[Cell, Array]) -> None:
            for cell, value in values.items():
                cell.load(value)
            self._holds_average, self._autocast_has_run = values is averages, False

        try:
            self._guard.run(step.backend, lambda: put(averages), "held")
            averages.clear()
            yield
        finally:
            self._guard.run(step.backend, lambda: put(before), "writing")
        try:
            step.backend.check_models()
        except refusals.ModelChanged:
            warnings.warn(
                "The model changed inside amp.averaged(), so a weight that was made there may keep its "
                "averaged value. Change a copy of the model instead.",
                AmpWarning,
                stacklevel=3,
            )

    def load(self, state: dict[str, Any], source: str, mapping: Any) -> None:
        self.require_idle("loading", whole=False)
        self.catch_up()
        run = self._run
        self._guard.run(run.step.backend, lambda: checkpoint.restore(run, state, source, mapping), "checks")
        self._autocast_has_run = False

    def export(self, averaged: bool) -> None:
        self.require_idle("export", whole=False)
        self.catch_up()
        step = self._run.step

        def guarded() -> None:
            self.undo_failed_graph(waits=True)
            known = {w: step.state.masters.cells[w].numpy() for w in step.weights}
            step.backend.restore(
                _Values(step.state.masters.cells, known | (self._run.averages() if averaged else {}))
            )
            self.exported = True

        self._guard.run(step.backend, guarded, "held")

    # What may follow what

    def require_running(self) -> None:
        if self.exported:
            raise AmpError("export() has ended this run. Make a new MixedPrecision to train further.")

    def _require_trainable(self, action: str, *, whole: bool = True) -> None:
        self.require_running()
        self._require_own_weights(action)
        if whole:
            self._guard.require_whole(action)

    def _require_own_weights(self, action: str) -> None:
        if self._holds_average:
            raise AmpError(
                f"The model holds the moving average, so {action} must wait until amp.averaged() ends."
            )

    def require_idle(self, action: str, *, whole: bool = True) -> None:
        self._require_trainable(action, whole=whole)
        if self._run.pending is not None:
            raise refusals.update_missing(action)

    def _require_parts(self, action: str) -> None:
        if not self._run.step.backend.differentiates_values:
            raise refusals.no_backward(action)
        self._require_trainable(action)

    def require_pending(self, action: str) -> PendingBackward:
        self._require_parts(action)
        if self._run.pending is None:
            raise AmpError(
                f"amp.{action}() needs amp.backward(loss) first. The framework's own backward pass does not "
                "scale the loss, so its gradients cannot be used."
            )
        return self._run.pending


class _Values(Mapping[Weight, Array]):
    """Every weight's value. A frozen one is read only if a backend asks, so a large base is not copied."""

    def __init__(self, cells: Mapping[Weight, Cell], known: Mapping[Weight, Array]) -> None:
        self._cells, self._known = cells, known

    def __getitem__(self, weight: Weight) -> Array:
        return self._known[weight] if weight in self._known else self._cells[weight].numpy()

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)
