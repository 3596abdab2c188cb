"""The class that users hold: a thin front over `training` and `diagnosis`."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from ampbridge.backend import Array, Backend, Report, Tensor
from ampbridge.backend.discovery import plugins
from ampbridge.diagnosis.diagnose import diagnose
from ampbridge.diagnosis.gradient_table import GradientTable, measure_gradients
from ampbridge.diagnosis.result import Diagnosis
from ampbridge.files import checkpoint_file
from ampbridge.spec import checks
from ampbridge.spec.errors import AmpError, AmpWarning, SettingError
from ampbridge.spec.policy import Policy
from ampbridge.training import arguments, checkpoint
from ampbridge.training.compiled import CompiledLoss
from ampbridge.training.loop import Loop
from ampbridge.training.model_state import ModelState
from ampbridge.training.passes import Observer
from ampbridge.training.run import Run
from ampbridge.training.setup import Setup
from ampbridge.training.step import GradientEditor, Step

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
        model: A built model of PyTorch, TensorFlow, Paddle or Flax NNX, or a list of them.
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
        framework = plugins().for_models(models)
        self.framework, self.models = framework.name, tuple(models)
        self._run = Run(Setup(framework, optimizers, policy, scheduler, edit_gradients), models)
        self._loop = Loop(self._run)
        _RUNNING.add(self)

    @property
    def _step(self) -> Step:
        return self._run.step

    @property
    def _backend(self) -> Backend:
        return self._run.step.backend

    # Facts, for trainers and tools

    @property
    def policy(self) -> Policy:
        """The run's policy."""
        return self._step.policy

    @property
    def trainable_names(self) -> tuple[str, ...]:
        """The names of the weights that train, in the model's own order."""
        self._loop.catch_up()
        return tuple(self._step.alarms.names)

    @property
    def is_running(self) -> bool:
        """True until `export` ends the run."""
        return not self._loop.exported

    @property
    def is_first(self) -> bool:
        """Whether this process is the one that writes files and logs. Without replicas it is."""
        return self._step.alarms.is_first

    @property
    def awaits_update(self) -> bool:
        """Whether `backward` has been called, and `update` has not yet followed."""
        return self._run.pending is not None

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
        self._loop.catch_up()
        return ModelState(lambda: self._step.state)

    @staticmethod
    def running() -> "list[MixedPrecision]":
        """Find the runs of this process, so that a tool that is given a model can find its master weights.

        Returns:
            Every run that still exists and has not been exported, in no particular order.
        """
        return list(_RUNNING)

    # A whole step

    def step(
        self,
        loss_fn: Callable[..., Any],
        *batch: Any,
        weight: Any = 1,
        scale: Any = None,
        optimizer: Any = None,
        **keywords: Any,
    ) -> Report:
        """Train on one micro-batch, and update the weights if it completes an accumulation window.

        If it fails or is interrupted before the update, the run is as it was. Ctrl-C waits for an update.

        Args:
            loss_fn: Called with the batch under autocast. It returns a loss, or `(loss, extras)`, or an
                object with a `loss`, as a Hugging Face model does.
            *batch: The arguments of `loss_fn`.
            weight: The micro-batch's share of the window's mean, such as its number of tokens.
            scale: A loss scale to use for this step. The policy's own scaler is then left as it is.
            optimizer: Update with only this one of the run's optimizers, as a GAN does.
            **keywords: The keyword arguments of `loss_fn`.

        Returns:
            What happened. Nothing waits for the device until you read it.
        """
        return self._loop.step(loss_fn, batch, keywords, weight, scale, optimizer)

    def compile(
        self, loss_fn: Callable[..., Any], mode: str | None = None, **options: Any
    ) -> Callable[..., Report]:
        """Compile the whole step for one loss function.

        Args:
            loss_fn: As in `step`.
            mode: One of the backend's modes, which `ampbridge backends` lists. None is its usual compiler.
            **options: Passed to the compiler.

        Returns:
            A function that takes the arguments of `step` after `loss_fn`, and does what `step` does.
        """
        compiled = CompiledLoss(self._loop, self._run, loss_fn, mode, options)

        def step(
            *batch: Any, weight: Any = 1, scale: Any = None, optimizer: Any = None, **keywords: Any
        ) -> Report:
            self._loop.require_running()  # This reference keeps the run among those that are `running`.
            return compiled.step(batch, keywords, weight, scale, optimizer)

        return step

    def flush(self) -> Report:
        """End an accumulation window early, as at the end of an epoch.

        Returns:
            The report of the update. If no micro-batch was held, it is neither applied nor skipped.
        """
        return self._loop.flush()

    # The parts of a step

    def autocast(self) -> AbstractContextManager[None]:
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
        return self._loop.autocast()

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
        self._loop.backward(loss, tape, weight, scale, retain_graph)

    @_outside
    def gradients(self) -> dict[str, Tensor]:
        """Unscale the gradients, between `backward` and `update`.

        Returns:
            The float32 gradients by name. `update` uses whatever this mapping holds by then.
        """
        pending = self._loop.require_pending("gradients")
        replicas = self._backend.replicas
        if replicas is not None and replicas.overlaps and pending.weight is not None:
            raise AmpError(
                "The engine reduces weighted sums during the backward pass, so one micro-batch's gradients "
                "are not to be had. Pass edit_gradients= to MixedPrecision, which sees the window's mean."
            )
        return pending.gradients()

    def update(self, *, optimizer: Any = None) -> Report:
        """Finish the micro-batch that `backward` began, and clear its gradients.

        Args:
            optimizer: As in `step`. The gradients of the other optimizers' weights are dropped.

        Returns:
            What happened, as from `step`.
        """
        return self._loop.update(optimizer)

    # Looking

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Let a tool follow the steps taken in a block. `ampbridge.record` is built on this.

        Args:
            observer: An object with the methods `wants_outputs`, `keep_output` and `stepped`.

        Returns:
            A context manager.
        """
        if self._loop.passes.observer is not None:
            raise AmpError("This run is already being recorded. End that recording first.")
        self._loop.passes.observer, self._step.shows_gradients = observer, True
        try:
            yield
        finally:
            self._loop.passes.observer, self._step.shows_gradients = None, False

    def check(self) -> None:
        """Raise the aborts and warnings recorded so far. Call it where a graph's reports are only fetched."""
        self._loop.undo_failed_graph(waits=True)
        self._step.alarms.check()

    def diagnose(self, loss_fn: Callable[..., Any], *batch: Any, **keywords: Any) -> Diagnosis:
        """Find out why a batch fails in half precision, in which layer, and what cures it.

        It runs the batch eagerly up to 20 times, in float32 and under other policies, and changes nothing.

        Args:
            loss_fn: As in `step`.
            *batch: Its arguments.
            **keywords: Its keyword arguments.

        Returns:
            The `cause`, the `layer` at fault, and a `policy` that cured this batch. Print it for the verdict.

        Example:
            >>> import torch
            >>> from ampbridge import MixedPrecision, Policy, optim
            >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
            >>> _ = torch.nn.init.constant_(model[1].weight, 300), torch.nn.init.constant_(model[0].bias, 300)
            >>> amp = MixedPrecision(model, optim.SGD(0.1), Policy("float16", loss_scale=1))
            >>> found = amp.diagnose(lambda x: model(x).mean(), torch.ones(8, 4))
            >>> found.cause, found.layer, found.policy.deny_layers
            ('overflow', '1', ('1',))
        """
        return self._loop.trying("diagnose", lambda: diagnose(self._step, loss_fn, batch, keywords))

    def inspect_gradients(self, loss_fn: Callable[..., Any], *batch: Any, **keywords: Any) -> GradientTable:
        """Measure how much of each layer's gradient underflows, and how near it is to overflow.

        It runs the batch twice, once in float32, and trains nothing.

        Args:
            loss_fn: As in `step`.
            *batch: Its arguments.
            **keywords: Its keyword arguments.

        Returns:
            A table to print, with one row for each layer.
        """
        forward, values = arguments.with_keywords(loss_fn, tuple(keywords)), (*batch, *keywords.values())
        return self._loop.trying("inspect_gradients", lambda: measure_gradients(self._step, forward, values))

    @_outside
    def master_weights(self) -> dict[str, Array]:
        """Copy the master weights to the host.

        Returns:
            Every weight as a float32 array by name, in the model's own order and layout.
        """
        self._loop.catch_up()
        return {w.name: cell.numpy() for w, cell in self._step.state.masters.cells.items()}

    @_outside
    def averaged_weights(self) -> dict[str, Array]:
        """Copy the moving average that `Policy(ema_decay=...)` keeps to the host.

        Returns:
            Every weight's average, as in `master_weights`.
        """
        self._loop.catch_up()
        return self.master_weights() | {w.name: value for w, value in self._run.averages().items()}

    def averaged(self) -> AbstractContextManager[None]:
        """Put the moving average into the model for a block, to evaluate or save it. The run goes on after it.

        Returns:
            A context manager. At its end the weights and the running statistics are as they were before it.

        Example:
            >>> import torch
            >>> from ampbridge import MixedPrecision, Policy, optim
            >>> model = torch.nn.Linear(1, 1, bias=False)
            >>> _ = torch.nn.init.zeros_(model.weight)
            >>> amp = MixedPrecision(model, optim.SGD(1), Policy("bfloat16", ema_decay=0.75))
            >>> _ = amp.step(model, torch.ones(1))
            >>> with amp.averaged():
            ...     model.weight.item()
            -0.25
            >>> model.weight.item()
            -1.0
        """
        return self._loop.averaged()

    # Ending and resuming

    def export(self, *, averaged: bool = False) -> None:
        """End the run, and leave the model in the types that it came in, holding the master weights.

        Args:
            averaged: Leave it holding their moving average instead.
        """
        if self._loop.exported and not averaged:
            return
        self._loop.export(averaged)
        _RUNNING.discard(self)
        if self._run.guard.broken_by is not None:
            warnings.warn(
                "An error struck the last update, so it may be half applied.", AmpWarning, stacklevel=2
            )

    @_outside
    def state_dict(self, *, frozen: bool = True) -> dict[str, Any]:
        """Collect all that is needed to resume, even in the middle of an accumulation window.

        Args:
            frozen: False leaves frozen weights out. Loading then checks that the model has the same ones.

        Returns:
            NumPy arrays by name, and JSON text under `header`.
        """
        self._loop.require_idle("saving")
        self._loop.undo_failed_graph(waits=True)
        self._loop.catch_up()
        return checkpoint.collect(self._step, self.framework, frozen=checks.flag("frozen", frozen))

    def load_state_dict(self, state: Mapping[str, Any], *, mapping: Any = None) -> None:
        """Resume from a state dict. One that does not fit is refused, and nothing is loaded.

        Args:
            state: What `state_dict` returned, in this framework or another.
            mapping: Which of its layers are which of this model's, as in `copy_weights`.
        """
        self._loop.load(dict(state) if isinstance(state, Mapping) else {}, "the state", mapping)

    def save(self, path: str | os.PathLike[str], *, frozen: bool = True) -> None:
        """Write `state_dict` as a safetensors file, atomically. An aborted run raises instead.

        Every replica must call it. The first writes the file, and all return once it is there.

        Args:
            path: The file to write.
            frozen: As in `state_dict`. With False, a LoRA run's file holds only its adapters and their state.
        """
        state = self.state_dict(frozen=frozen)
        self.check()
        checkpoint_file.write_once(path, state, self._backend.replicas)

    def load(self, path: str | os.PathLike[str], *, mapping: Any = None) -> None:
        """Resume from a checkpoint. One that does not fit is refused, and nothing is loaded.

        Args:
            path: A file that `save` wrote, in this framework or another.
            mapping: As in `load_state_dict`.
        """
        self._loop.load(checkpoint_file.read(path), os.fspath(path), mapping)
