"""From what the user passed to a step that is ready to run. The models change only after every check."""

from collections.abc import Sequence
from typing import Any

from ampbridge.backend import Framework
from ampbridge.backend.discovery import plugins
from ampbridge.files.policy_file import policy_table
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.spec.optim import Optimizer
from ampbridge.spec.policy import Policy
from ampbridge.spec.schedules import Schedule
from ampbridge.training.state import RunState
from ampbridge.training.step import GradientEditor, Step
from ampbridge.training.sync import require_agreement
from ampbridge.training.updaters import NativeUpdater, NeutralUpdater, Updater


def make_step(
    framework: Framework,
    models: Sequence[Any],
    optimizers: Sequence[Any],
    policy: Policy,
    scheduler: Any,
    editor: GradientEditor | None,
) -> Step:
    """The arguments are those of `MixedPrecision`."""
    if editor is not None and not callable(editor):
        raise SettingError(f"edit_gradients must be a function; got {checks.shown(editor)}.")
    schedulers = list(scheduler) if isinstance(scheduler, list | tuple) else [scheduler] * len(optimizers)
    if len(schedulers) != len(optimizers):
        raise SettingError("scheduler must list one scheduler, or None, for each optimizer.")

    backend = framework.backend(models, policy)
    state = RunState(backend, policy)
    if not state.trainable:
        raise SettingError("The model has no trainable weights. Build it first, or unfreeze a layer.")
    updaters = [_updater(framework, state, *pair) for pair in zip(optimizers, schedulers, strict=True)]
    if backend.replicas is not None:
        settings = {
            "optimizer": [updater.settings() for updater in updaters],
            "scheduler": [repr(s) if isinstance(s, Schedule) else type(s).__name__ for s in schedulers],
            "weight": {w.name: [w.stored.full_shape, w.trainable] for w in backend.weights},
        }
        require_agreement(backend.replicas, policy_table(policy) | settings)
    step = Step(state, updaters, editor)
    backend.install()
    return step


def _updater(framework: Framework, state: RunState, optimizer: object, scheduler: object | None) -> Updater:
    schedule = scheduler if isinstance(scheduler, Schedule) else None
    if isinstance(optimizer, Optimizer):
        if scheduler is not schedule:
            raise SettingError(
                f"A neutral optimizer cannot follow a {type(scheduler).__name__}. Use a schedule from "
                f"ampbridge.optim, or {framework.name}'s own optimizer with its own scheduler."
            )
        return NeutralUpdater(state, schedule, optimizer)
    if not framework.is_optimizer(optimizer):
        owners = [other.name for other in plugins().in_use() if other.is_optimizer(optimizer)]
        what = f"belongs to {owners[0]}" if owners else f"is {checks.shown(optimizer)}"
        raise SettingError(
            f"The model belongs to {framework.name}, but the optimizer {what}. "
            f"Pass one from ampbridge.optim, or one of {framework.name}'s own."
        )
    native = state.backend.native_optimizer(optimizer, None if schedule else scheduler)
    return NativeUpdater(state, schedule, native)
