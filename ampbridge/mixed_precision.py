"""The public face of a run."""

import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ampbridge.backend import Array, Backend, Fields, Report, Tensor
from ampbridge.backend.discovery import plugins
from ampbridge.diagnosis.gradient_table import GradientTable, measure_gradients
from ampbridge.files import checkpoint_file
from ampbridge.files.policy_file import policy_table
from ampbridge.spec import checks
from ampbridge.spec.arithmetic import Arithmetic, ExactArithmetic
from ampbridge.spec.errors import AmpError, SettingError
from ampbridge.spec.policy import Policy
from ampbridge.spec.schedules import Schedule
from ampbridge.training import arguments, checkpoint
from ampbridge.training.masters import Masters
from ampbridge.training.passes import Observer, Passes
from ampbridge.training.pending import Pending
from ampbridge.training.step import GradientEditor, Step
from ampbridge.training.sync import require_agreement
from ampbridge.training.updaters import Updater, make_updater

P = ParamSpec("P")
T = TypeVar("T")
RUNS: "weakref.WeakSet[MixedPrecision]" = weakref.WeakSet()
"""Those not yet exported, so that `copy_weights` finds the masters of a model that one holds."""


def _outside(
    method: "Callable[Concatenate[MixedPrecision, P], T]",
) -> "Callable[Concatenate[MixedPrecision, P], T]":
    """Keep a method's own arithmetic out of any autocast region that it is called in."""

    @functools.wraps(method)
    def call(self: "MixedPrecision", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._backend.outside():
            return method(self, *args, **kwargs)

    return call


class MixedPrecision:
    """Trains unmodified models of one framework under a policy.

    `model` and `optimizer` may be lists; `scheduler` is then one for each optimizer, or one neutral
    schedule for all. `edit_gradients` is given each window's unscaled gradients by name, before clipping.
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
        if edit_gradients is not None and not callable(edit_gradients):
            raise SettingError(f"edit_gradients must be a function; got {checks.shown(edit_gradients)}.")
        models, optimizers = arguments.several("model", model), arguments.several("optimizer", optimizer)
        schedulers = list(scheduler) if isinstance(scheduler, list | tuple) else [scheduler] * len(optimizers)
        if len(schedulers) != len(optimizers):
            raise SettingError("scheduler must list one scheduler, or None, for each optimizer.")

        self._framework = plugins().for_models(models)
        self._backend = backend = self._framework.backend(models, policy)
        if not any(weight.trainable for weight in backend.weights):
            raise SettingError("The model has no trainable weights. Build it first, or unfreeze a layer.")
        f = (ExactArithmetic if policy.arithmetic == "exact" else Arithmetic)(backend.ops)
        masters = Masters(backend, policy)
        updaters = [
            make_updater(self._framework, backend, f, masters, *pair)
            for pair in zip(optimizers, schedulers, strict=True)
        ]
        if backend.replicas is not None:
            require_agreement(
                backend.replicas,
                {
                    **policy_table(policy),
                    "optimizer": [updater.settings() for updater in updaters],
                    "scheduler": [
                        repr(s) if isinstance(s, Schedule) else type(s).__name__ for s in schedulers
                    ],
                    "weight": {w.name: [w.stored.full_shape, w.trainable] for w in backend.weights},
                },
            )
        self._step = Step(backend, policy, f, masters, updaters, edit_gradients)
        backend.install()

        self._casting = policy.casting
        self._passes = Passes(self._step)
        self._pending: Pending | None = None
        self._region_has_run = False
        self._exported = False
        self._models = models
        RUNS.add(self)

    @property
    def policy(self) -> Policy:
        return self._step.policy

    @property
    def trainable_names(self) -> tuple[str, ...]:
        """The names of the weights that train, in the model's own order."""
        return tuple(self._step.alarms.names)

    # A whole step

    @_outside
    def step(self, loss_fn: Callable[..., Any], *batch: Any, weight: Any = 1, scale: Any = None) -> Report:
        """One micro-batch, and the update when its window is full.

        `loss_fn(*batch)` returns a loss, or (loss, extras). `weight` is the micro-batch's share of the
        window's mean. `scale` replaces the policy's loss scale for this step, and leaves its rule alone.
        """
        arguments.require_function(loss_fn)
        self._ready("step")

        def work(batch: tuple[Any, ...], weight: Any, scale: Any) -> Fields:
            return self._passes.whole(loss_fn, batch, self._passes.weight(weight), self._passes.scale(scale))

        return self._report(self._backend.run_step(work, batch, weight, scale))

    def compile(
        self, loss_fn: Callable[..., Any], mode: str | None = None, **options: Any
    ) -> Callable[..., Report]:
        """`step` for this loss, as a compiled function of the batch. `options` go to the compiler."""
        arguments.require_function(loss_fn)
        self._require_running()
        if mode == self._framework.modes[0] and not options:
            return lambda *batch, **keywords: self.step(loss_fn, *batch, **keywords)
        # An observer's step returns more, so it is a graph of its own.
        variants = {
            self._step.shows_gradients: self._backend.compile(self._passes.whole, loss_fn, mode, options)
        }

        def step(*batch: Any, weight: Any = 1, scale: Any = None) -> Report:
            with self._backend.outside():
                self._ready("step")
                shows = self._step.shows_gradients
                if shows not in variants:
                    variants[shows] = self._backend.compile(self._passes.whole, loss_fn, mode, options)
                return self._report(
                    variants[shows](batch, self._passes.weight(weight), self._passes.scale(scale))
                )

        return step

    @_outside
    def flush(self) -> Report:
        """End a short window: update from the micro-batches held so far, if there are any."""
        self._ready("flush")
        return self._report(self._backend.run(self._step.flush), flushed=True)

    # The parts of a step

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """A region that computes in the policy's precision. On its own it changes no scale and no weight."""
        self._require_running()
        if self._pending is None:
            with self._backend.outside():
                self._step.undo.remember(self._step.at_start(), again=self._region_has_run)
            self._region_has_run = True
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
        """Scale a loss and take its gradients. Several losses before one `update` add up.

        Losses that share a forward pass need `retain_graph` on all but the last, or a persistent tape.
        `weight` (1 by default) and `scale` are as in `step`; the weight goes with the first loss.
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
            self._pending = Pending(self._step, micro_batch)
        else:
            self._pending.add(micro_batch)

    @_outside
    def gradients(self) -> dict[str, Tensor]:
        """Between `backward` and `update`: the unscaled float32 gradients by name, to read or replace."""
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
        """Finish the micro-batch that `backward` began, and clear its gradients."""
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
        """Let `observer` follow the steps taken in this block. `ampbridge.record` is built on it."""
        if self._passes.observer is not None:
            raise AmpError("This run is already being recorded. End that recording first.")
        self._passes.observer, self._step.shows_gradients = observer, True
        try:
            yield
        finally:
            self._passes.observer, self._step.shows_gradients = None, False

    def check(self) -> None:
        """Raise the aborts and warnings latched so far. For graphs whose reports are only fetched."""
        self._step.alarms.check()

    @_outside
    def inspect_gradients(self, loss_fn: Callable[..., Any], *batch: Any) -> GradientTable:
        """How much of each layer's gradient underflows, and how near it is to overflow. Trains nothing."""
        self._require_running()
        self._require_no_pending("inspect_gradients")
        return measure_gradients(self._step, lambda: arguments.split_loss(loss_fn(*batch))[0])

    @_outside
    def master_weights(self) -> dict[str, Array]:
        """Every weight as a float32 array, in the model's own order and layout."""
        return {w.name: self._step.masters.numpy(w) for w in self._backend.weights}

    @_outside
    def averaged_weights(self) -> dict[str, Array]:
        """Like `master_weights`, for the moving average that `Policy(ema_decay=...)` keeps."""
        average = self._step.average
        if average is None:
            raise SettingError("This run keeps no moving average. Set Policy(ema_decay=...), such as 0.999.")
        started = int(self._step.updates.numpy()) > 0
        return self.master_weights() | {w.name: cell.numpy() for w, cell in average.cells.items() if started}

    # Ending and resuming

    @_outside
    def export(self, *, averaged: bool = False) -> None:
        """End the run, and leave the model as it came, holding the masters or their moving average."""
        if self._exported and not averaged:
            return
        self._require_running()
        self._require_no_pending("export")
        values = self.averaged_weights() if averaged else self.master_weights()
        self._backend.restore({w: values[w.name] for w in self._backend.weights})
        self._exported = True
        RUNS.discard(self)

    @_outside
    def state_dict(self) -> dict[str, Any]:
        """All that is needed to resume: NumPy arrays by name, and JSON text under `header`."""
        self._require_running()
        self._require_no_pending("saving")
        return checkpoint.collect(self._step, self._framework.name)

    def load_state_dict(self, state: Mapping[str, Any], *, mapping: Any = None) -> None:
        """Resume from a `state_dict`. One that does not fit is refused, and nothing is loaded."""
        self._load(state, "the state", mapping)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict` as a safetensors file, atomically. An aborted run raises instead.

        Every replica must call it. The first writes the file, and all return once it is there.
        """
        state = self.state_dict()
        self.check()
        replicas = self._backend.replicas
        if replicas is None:
            checkpoint_file.write(path, state)
        else:
            checkpoint_file.write_once(path, state, replicas)

    def load(self, path: str | os.PathLike[str], *, mapping: Any = None) -> None:
        """Resume from a file that `save` wrote. For another framework's, `mapping` is as in `copy_weights`."""
        self._load(checkpoint_file.read(path), os.fspath(path), mapping)

    @_outside
    def _load(self, state: Mapping[str, Any], source: str, mapping: Any) -> None:
        self._require_running()
        self._require_no_pending("loading")
        checkpoint.restore(self._step, state, source, self._framework.name, mapping)
        self._region_has_run = False

    # Guards

    def _ready(self, action: str) -> None:
        self._require_running()
        self._require_no_pending(action)
        self._backend.check_models()
        if not self._backend.tracing():
            self._step.alarms.poll()

    def _report(self, fields: Fields, *, flushed: bool = False) -> Report:
        self._region_has_run = False
        report = self._backend.report(fields, self._step.alarms)
        if self._step.window is not None:
            self._step.window.count(flushed=flushed)
        if not self._backend.tracing():
            self._step.alarms.remember(fields["alarms"])
            if self._passes.observer is not None:
                self._passes.observer.stepped(report)
        return report

    def _require_running(self) -> None:
        if self._exported:
            raise AmpError("export() has ended this run. Make a new MixedPrecision to train further.")

    def _require_no_pending(self, action: str) -> None:
        if self._pending is not None:
            raise AmpError(f"amp.backward() was not followed by amp.update(). Call that before {action}.")

    def _require_pending(self, action: str) -> Pending:
        self._require_running()
        if self._pending is None:
            raise AmpError(
                f"amp.{action}() needs amp.backward(loss) first. The framework's own backward pass does not "
                "scale the loss, so its gradients cannot be used."
            )
        return self._pending


class Parts(NamedTuple):
    """What the recorder and `copy_weights` may use of a run. Not public."""

    framework: str
    models: Sequence[Any]
    backend: Backend
    masters: Masters
    updaters: Sequence[Updater]


def parts_of(amp: MixedPrecision, *, before: str | None = None) -> Parts:
    """`before` names an action that must not come between `backward` and `update`."""
    if before is not None:
        amp._require_no_pending(before)
    return Parts(amp._framework.name, amp._models, amp._backend, amp._step.masters, amp._step.updaters)
