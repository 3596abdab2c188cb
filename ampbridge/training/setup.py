"""From what the user passed to a step that is ready to run. Nothing here changes the models."""

from collections.abc import Sequence
from typing import Any

from ampbridge.backend import Backend, Framework
from ampbridge.backend.discovery import plugins
from ampbridge.files.policy_file import policy_table
from ampbridge.spec import checks
from ampbridge.spec.casting import matching, require_matches
from ampbridge.spec.errors import SettingError
from ampbridge.spec.optim import Optimizer
from ampbridge.spec.policy import Policy
from ampbridge.spec.schedules import Schedule
from ampbridge.training.features import require_features
from ampbridge.training.fp8_layers import warn_if_idle
from ampbridge.training.state import RunState
from ampbridge.training.step import GradientEditor, Step
from ampbridge.training.sync import require_agreement
from ampbridge.training.updaters import NativeUpdater, NeutralUpdater, Updater


class Setup:
    """The arguments of `MixedPrecision`, from which a step is made at first and whenever the models change."""

    def __init__(
        self,
        framework: Framework,
        optimizers: Sequence[Any],
        policy: Policy,
        scheduler: Any,
        editor: GradientEditor | None,
    ) -> None:
        if editor is not None and not callable(editor):
            raise SettingError(f"edit_gradients must be a function; got {checks.shown(editor)}.")
        schedulers = list(scheduler) if isinstance(scheduler, list | tuple) else [scheduler] * len(optimizers)
        if len(schedulers) != len(optimizers):
            raise SettingError("scheduler must list one scheduler, or None, for each optimizer.")
        require_features(framework, policy, optimizers)
        self.framework, self.policy, self._editor = framework, policy, editor
        self._optimizers, self._schedulers = optimizers, schedulers

    def position_of(self, optimizer: object | None) -> int | None:
        """Check the argument `optimizer` of a step, and return its place among the run's."""
        if optimizer is None:
            return None
        for index, own in enumerate(self._optimizers):
            if own is optimizer:
                return index
        raise SettingError(
            f"optimizer must be one of those that MixedPrecision was given; got another "
            f"{type(optimizer).__name__}."
        )

    def step(self, backend: Backend, earlier: Step | None = None) -> Step:
        state = RunState(backend, self.policy, earlier.state if earlier else None)
        if not state.trainable:
            raise SettingError("The model has no trainable weights. Build it first, or unfreeze a layer.")
        if earlier is None:
            self._require_patterns_match([weight.name for weight in backend.weights])
            warn_if_idle(backend, self.policy.casting)
        pairs = zip(self._optimizers, self._schedulers, strict=True)
        updaters = [_updater(self.framework, state, *pair) for pair in pairs]
        if backend.replicas is not None:
            settings = {
                "optimizer": [updater.settings() for updater in updaters],
                "scheduler": [
                    repr(s) if isinstance(s, Schedule) else type(s).__name__ for s in self._schedulers
                ],
                "weight": {w.name: [w.stored.full_shape, w.trainable] for w in backend.weights},
            }
            require_agreement(backend.replicas, policy_table(self.policy) | settings)
        return Step(state, updaters, self._editor, earlier)

    def selects_by_name(self) -> bool:
        """Whether the policy or a neutral optimizer has patterns for layers or weights."""
        has_patterns = any(isinstance(o, Optimizer) and (o.params or o.groups) for o in self._optimizers)
        return bool(
            has_patterns or self.policy.allow_layers or self.policy.deny_layers or self.policy.half_layers
        )

    def unmatched_groups(self, state: RunState) -> set[str]:
        """The patterns in the neutral optimizers' groups that select no weight."""
        names = [name for name, _ in state.first_seen.values()]
        groups = [
            g for optimizer in self._optimizers if isinstance(optimizer, Optimizer) for g in optimizer.groups
        ]
        return {pattern for group in groups for pattern in group.params if not matching(pattern, names)}

    def _require_patterns_match(self, names: Sequence[str]) -> None:
        """A frozen weight counts as a match, since it may be unfrozen later."""
        for optimizer in self._optimizers:
            if isinstance(optimizer, Optimizer):
                require_matches("params", optimizer.params or (), names)
                for group in optimizer.groups:
                    require_matches("Group", group.params, names)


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
