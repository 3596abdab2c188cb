"""The class that users hold: a thin front over `training` and `diagnosis`."""

import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from ampbridge.backend import Array, Report, StepResult, Tensor, refusals
from ampbridge.backend.discovery import plugins
from ampbridge.diagnosis.gradient_table import GradientTable, measure_gradients
from ampbridge.files import checkpoint_file
from ampbridge.spec import checks
from ampbridge.spec.errors import AmpError, SettingError
from ampbridge.spec.policy import Policy
from ampbridge.training import arguments, checkpoint
from ampbridge.training.model_state import ModelState
from ampbridge.training.passes import Observer, Passes
from ampbridge.training.pending import PendingBackward
from ampbridge.training.setup import make_step
from ampbridge.training.step import GradientEditor

P = ParamSpec("P")
T = TypeVar("T")
_RUNNING: "weakref.WeakSet[MixedPrecision]" = weakref.WeakSet()


def _outside(
    method: "Callable[Concatenate[MixedPrecision, P], T]",
) -> "Callable[Concatenate[MixedPrecision, P], T]":
    """Keep a method's own arithmetic out of any autocast block that it is called in."""

    @functools.wraps(method)
    def call(self: "MixedPrecision", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._backend.outside():
            return method(self, *args, **kwargs)

    return call


class MixedPrecision:
    """Trains unmodified models of one framework under a policy. One instance is a run.

    It does the work of `torch.autocast` and `GradScaler` together, and also accumulates and clips gradients.

    Args:
        model: A built model of PyTorch, TensorFlow or Paddle, or a list of them.
        optimizer: One from `ampbridge.optim` or one of the framework's own, or a list of them.
        policy: The precision, the loss scaling and the other settings.
        scheduler: A learning-rate schedule, which advances with each applied update. With several optimizers,
            give one for each, or one from `ampbridge.optim` for all.
        edit_gradients: A function that is given each window's unscaled gradients by name, before clipping.
            It may change that mapping or return another.

    Attributes:
        framework: The name of the backend, such as `torch`.
        models: The models, as a tuple.

    Example:
        >>> import torch
        >>> from ampbridge import MixedPrecision, Policy, optim
        >>> model = torch.nn.Linear(4, 1)
        >>> amp = MixedPrecision(model, optim.SGD(0.1), Policy("float16", loss_scale=128))
        >>> report = amp.step(lambda x: model(x).square().mean(), torch.ones(8, 4))
        >>> bool(report.applied), float(report.scale)
        (True, 128.0)
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        policy: Policy,
        *,
        scheduler: Any = None,
        edit_gradients: GradientEditor | None = None,
    ) -> None:
        if not isinstance(policy, Policy):
            raise SettingError(
                f"policy must be a Policy, such as Policy('float16'); got {checks.shown(policy)}."
            )
        models, optimizers = arguments.several("model", model), arguments.several("optimizer", optimizer)
        self._framework = plugins().for_models(models)
        self.framework, self.models = self._framework.name, tuple(models)
        self._step = make_step(self._framework, models, optimizers, policy, scheduler, edit_gradients)
        self._backend, self._casting, self._passes = self._step.backend, policy.casting, Passes(self._step)
        self._pending: PendingBackward | None = None
        self._autocast_has_run = self._exported = False
        _RUNNING.add(self)

    # Facts, for trainers and tools

    @property
    def policy(self) -> Policy:
        """The run's policy."""
        return self._step.policy

    @property
    def trainable_names(self) -> tuple[str, ...]:
        """The names of the weights that train, in the model's own order."""
        return tuple(self._step.alarms.names)

    @property
    def is_running(self) -> bool:
        """True until `export` ends the run."""
        return not self._exported

    @property
    def is_first(self) -> bool:
        """Whether this process is the one that writes files and logs. Without replicas it is."""
        return self._step.alarms.is_first

    @property
    def awaits_update(self) -> bool:
        """Whether `backward` has been called, and `update` has not yet followed."""
        return self._pending is not None

    @property
    @_outside
    def accumulated(self) -> int:
        """The number of micro-batches in the open accumulation window. Reading it may wait for the device."""
        return 0 if self._step.accumulator is None else self._step.accumulator.held()

    @property
    def optimizer_settings(self) -> tuple[str, ...]:
        """A description of each optimizer: all settings of a neutral one, and the class of a framework's."""
        return tuple(updater.settings() for updater in self._step.updaters)

    @property
    def model_state(self) -> ModelState:
        """Access to the master weights and buffers as NumPy arrays, and to their common layout."""
        return ModelState(self._step.state)

    @staticmethod
    def running() -> "list[MixedPrecision]":
        """Find the runs of this process, so that a tool that is given a model can find its master weights.

        Returns:
            Every run that still exists and has not been exported, in no particular order.
        """
        return list(_RUNNING)

    # A whole step

    @_outside
    def step(self, loss_fn: Callable[..., Any], *batch: Any, weight: Any = 1, scale: Any = None) -> Report:
        """Train on one micro-batch, and update the weights if it completes an accumulation window.

        Args:
            loss_fn: Called with the batch under autocast. It returns a loss, or `(loss, extras)`.
            *batch: The arguments of `loss_fn`.
            weight: The micro-batch's share of the window's mean, such as its number of tokens.
            scale: A loss scale to use for this step. The policy's own scaler is then left as it is.

        Returns:
            What happened. Nothing waits for the device until you read it.
        """
        arguments.require_function(loss_fn)
        self._ready("step")

        def work(batch: tuple[Any, ...], weight: Any, scale: Any) -> StepResult:
            return self._passes.whole(loss_fn, batch, self._passes.weight(weight), self._passes.scale(scale))

        return self._report(self._backend.run_step(work, batch, weight, scale))

    def compile(
        self, loss_fn: Callable[..., Any], mode: str | None = None, **options: Any
    ) -> Callable[..., Report]:
        """Compile the whole step for one loss function.

        Args:
            loss_fn: As in `step`.
            mode: One of the backend's modes, which `ampbridge backends` lists. None is its usual compiler.
            **options: Passed to the compiler.

        Returns:
            A function that takes `*batch`, `weight` and `scale`, and does what `step` does.
        """
        arguments.require_function(loss_fn)
        self._require_running()
        if mode == self._framework.modes[0] and not options:
            return lambda *batch, **keywords: self.step(loss_fn, *batch, **keywords)
        build = functools.partial(self._backend.compile, self._passes.whole, loss_fn, mode, options)
        variants = {self._step.shows_gradients: build()}  # An observer's step returns more, so it is another.

        def step(*batch: Any, weight: Any = 1, scale: Any = None) -> Report:
            with self._backend.outside():
                self._ready("step")
                shows = self._step.shows_gradients
                if shows not in variants:
                    variants[shows] = build()
                result = variants[shows](batch, self._passes.weight(weight), self._passes.scale(scale))
                return self._report(result)

        return step

    @_outside
    def flush(self) -> Report:
        """End an accumulation window early, as at the end of an epoch.

        Returns:
            The report of the update. If no micro-batch was held, it is neither applied nor skipped.
        """
        self._ready("flush")
        return self._report(self._backend.run(self._step.flush), flushed=True)

    # The parts of a step

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Compute in the policy's precision. On its own this changes no weight and no loss scale.

        Returns:
            A context manager, for this thread only.

        Example:
            >>> import torch
            >>> from ampbridge import MixedPrecision, Policy, optim
            >>> model = torch.nn.Linear(4, 1)
            >>> amp = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16"))
            >>> with amp.autocast():
            ...     loss = model(torch.ones(8, 4)).square().mean()
            >>> amp.backward(loss)
            >>> sorted(amp.gradients())
            ['bias', 'weight']
            >>> bool(amp.update().applied)
            True
        """
        self._require_running()
        if self._pending is None:
            with self._backend.outside():
                self._step.rollback.remember(self._step.at_start(), again=self._autocast_has_run)
            self._autocast_has_run = True
        with self._passes.surroundings(), self._backend.autocast(self._casting):
            yield

    @_outside
    def backward(
        self,
        loss: Tensor,
        *,
        tape: Any = None,
        weight: Any = None,
        scale: Any = None,
        retain_graph: bool = False,
    ) -> None:
        """Scale a loss and compute its gradients. Those of several losses before one `update` add up.

        Args:
            loss: A loss that was computed under `autocast`.
            tape: In TensorFlow, the `GradientTape` that recorded it.
            weight: As in `step`, and 1 by default. Give it with a micro-batch's first loss only.
            scale: As in `step`.
            retain_graph: Set it on all but the last of the losses that share a forward pass. TensorFlow
                needs a persistent tape for those.
        """
        self._require_running()
        self._backend.check_models()
        share, outside_scale = self._passes.weight(1 if weight is None else weight), self._passes.scale(scale)
        if self._pending is not None:
            if weight is not None:
                raise SettingError("weight belongs to the micro-batch: give it with the first backward only.")
            share = self._pending.weight
            self._pending.gradients()
            self._clear_gradients()
        micro_batch = self._passes.differentiate(
            loss, share, outside_scale, tape, retain_graph=retain_graph, first=self._pending is None
        )
        if self._pending is None:
            self._pending = PendingBackward(self._step, micro_batch)
        else:
            self._pending.add(micro_batch)

    @_outside
    def gradients(self) -> dict[str, Tensor]:
        """Unscale the gradients, between `backward` and `update`.

        Returns:
            The float32 gradients by name. `update` uses whatever this mapping holds by then.
        """
        pending = self._require_pending("gradients")
        replicas = self._backend.replicas
        if replicas is not None and replicas.overlaps and pending.weight is not None:
            raise AmpError(
                "The engine reduces weighted sums during the backward pass, so one micro-batch's gradients "
                "are not to be had. Pass edit_gradients= to MixedPrecision, which sees the window's mean."
            )
        return pending.gradients()

    @_outside
    def update(self) -> Report:
        """Finish the micro-batch that `backward` began, and clear its gradients.

        Returns:
            What happened, as from `step`.
        """
        micro_batch = self._require_pending("update").batch()
        self._clear_gradients()
        self._pending = None
        return self._report(self._passes.run_update(micro_batch))

    def _clear_gradients(self) -> None:
        """If the backend finds them tampered with, the micro-batch is dropped so that the run can go on."""
        pending, self._pending = self._pending, None
        self._backend.clear_gradients()
        self._pending = pending

    # Looking

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Let a tool follow the steps taken in a block. `ampbridge.record` is built on this.

        Args:
            observer: An object with the methods `wants_outputs`, `keep_output` and `stepped`.

        Returns:
            A context manager.
        """
        if self._passes.observer is not None:
            raise AmpError("This run is already being recorded. End that recording first.")
        self._passes.observer, self._step.shows_gradients = observer, True
        try:
            yield
        finally:
            self._passes.observer, self._step.shows_gradients = None, False

    def check(self) -> None:
        """Raise the aborts and warnings recorded so far. Call it where a graph's reports are only fetched."""
        self._step.alarms.check()

    @_outside
    def inspect_gradients(self, loss_fn: Callable[..., Any], *batch: Any) -> GradientTable:
        """Measure how much of each layer's gradient underflows, and how near it is to overflow.

        It runs the batch twice, once in float32, and trains nothing.

        Args:
            loss_fn: As in `step`.
            *batch: Its arguments.

        Returns:
            A table to print, with one row for each layer.
        """
        self._require_idle("inspect_gradients")
        return measure_gradients(self._step, loss_fn, batch)

    @_outside
    def master_weights(self) -> dict[str, Array]:
        """Copy the master weights to the host.

        Returns:
            Every weight as a float32 array by name, in the model's own order and layout.
        """
        return {w.name: cell.numpy() for w, cell in self._step.state.masters.cells.items()}

    @_outside
    def averaged_weights(self) -> dict[str, Array]:
        """Copy the moving average that `Policy(ema_decay=...)` keeps to the host.

        Returns:
            Every weight's average, as in `master_weights`.
        """
        average = self._step.average
        if average is None:
            raise SettingError("This run keeps no moving average. Set Policy(ema_decay=...), such as 0.999.")
        started = int(self._step.updates.numpy()) > 0
        return self.master_weights() | {w.name: cell.numpy() for w, cell in average.cells.items() if started}

    # Ending and resuming

    @_outside
    def export(self, *, averaged: bool = False) -> None:
        """End the run, and leave the model in the types that it came in, holding the master weights.

        Args:
            averaged: Leave it holding their moving average instead.
        """
        if self._exported and not averaged:
            return
        self._require_idle("export")
        values = self.averaged_weights() if averaged else self.master_weights()
        self._backend.restore({w: values[w.name] for w in self._backend.weights})
        self._exported = True
        _RUNNING.discard(self)

    @_outside
    def state_dict(self) -> dict[str, Any]:
        """Collect all that is needed to resume, even in the middle of an accumulation window.

        Returns:
            NumPy arrays by name, and JSON text under `header`.
        """
        self._require_idle("saving")
        return checkpoint.collect(self._step, self._framework.name)

    def load_state_dict(self, state: Mapping[str, Any], *, mapping: Any = None) -> None:
        """Resume from a state dict. One that does not fit is refused, and nothing is loaded.

        Args:
            state: What `state_dict` returned, in this framework or another.
            mapping: Which of its layers are which of this model's, as in `copy_weights`.
        """
        self._load(state, "the state", mapping)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict` as a safetensors file, atomically. An aborted run raises instead.

        Every replica must call it. The first writes the file, and all return once it is there.

        Args:
            path: The file to write.
        """
        state = self.state_dict()
        self.check()
        checkpoint_file.write_once(path, state, self._backend.replicas)

    def load(self, path: str | os.PathLike[str], *, mapping: Any = None) -> None:
        """Resume from a checkpoint. One that does not fit is refused, and nothing is loaded.

        Args:
            path: A file that `save` wrote, in this framework or another.
            mapping: As in `load_state_dict`.
        """
        self._load(checkpoint_file.read(path), os.fspath(path), mapping)

    @_outside
    def _load(self, state: Mapping[str, Any], source: str, mapping: Any) -> None:
        self._require_idle("loading")
        checkpoint.restore(self._step, state, source, self._framework.name, mapping)
        self._autocast_has_run = False

    # Guards

    def _ready(self, action: str) -> None:
        self._require_idle(action)
        self._backend.check_models()
        if not self._backend.tracing():
            self._step.alarms.poll()

    def _report(self, result: StepResult, *, flushed: bool = False) -> Report:
        self._autocast_has_run = False
        report = self._backend.report(result, self._step.alarms)
        if self._step.accumulator is not None:
            self._step.accumulator.count(flushed=flushed)
        if not self._backend.tracing():
            self._step.alarms.remember(result["alarms"])
            if self._passes.observer is not None:
                self._passes.observer.stepped(report)
        return report

    def _require_running(self) -> None:
        if self._exported:
            raise AmpError("export() has ended this run. Make a new MixedPrecision to train further.")

    def _require_idle(self, action: str) -> None:
        self._require_running()
        if self._pending is not None:
            raise refusals.update_missing(action)

    def _require_pending(self, action: str) -> PendingBackward:
        self._require_running()
        if self._pending is None:
            raise AmpError(
                f"amp.{action}() needs amp.backward(loss) first. The framework's own backward pass does not "
                "scale the loss, so its gradients cannot be used."
            )
        return self._pending
