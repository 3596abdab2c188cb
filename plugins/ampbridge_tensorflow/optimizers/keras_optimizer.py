"""Keras's own optimizers. A schedule counts their `iterations`, so a skipped step leaves it alone."""

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import keras
import tensorflow as tf

from ampbridge import SettingError
from ampbridge.backend import Cell, Tensor, Weight
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.optimizers.base import Succession, TensorFlowOptimizer
from ampbridge_tensorflow.private import compilers, keras_slots, optimizer_state
from ampbridge_tensorflow.private.variables import KerasVariable
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import VariableCell, require_current_graph, unwrap

_ALREADY_DONE = {
    "clipnorm": "clips. Remove that, and use Policy(clip_norm=...) or edit_gradients",
    "clipvalue": "clips. Remove that, and use Policy(clip_norm=...) or edit_gradients",
    "global_clipnorm": "clips. Remove that, and use Policy(clip_norm=...)",
    "loss_scale_factor": "unscales. Remove that, and use Policy(loss_scale=...)",
    "gradient_accumulation_steps": "accumulates. Remove that, and use Policy(accumulate=...)",
}


def _check(optimizer: Any, scheduler: object | None) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise SettingError(
            "A LossScaleOptimizer would scale the loss a second time. Pass its inner_optimizer, and set the "
            "scale with Policy(loss_scale=...)."
        )
    if isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ())):
        raise SettingError(
            "A MultiOptimizer has no learning rate of its own to report. Build each of its optimizers for its "
            "variables, and pass them as a list."
        )
    for setting, fault in _ALREADY_DONE.items():
        if getattr(optimizer, setting, None):
            raise SettingError(f"{name} has {setting}={getattr(optimizer, setting)}, so it already {fault}.")
    if scheduler is not None and scheduler is not optimizer_state.lr_setting(optimizer):
        raise SettingError(
            f"scheduler is a {type(scheduler).__name__}, but a Keras schedule belongs in its optimizer: "
            f"{name}(learning_rate=schedule). scheduler= takes the schedules in ampbridge.optim."
        )


class KerasOptimizer(TensorFlowOptimizer):
    """A Keras optimizer.

    Args:
        optimizer: The user's optimizer. If it is already built, it updates only the weights that it knows.
        scheduler: None, or the schedule that is already the optimizer's learning rate.
        variables: The variable of each of the run's trainable weights.
        succession: What it takes over from, if the models have changed.
        may_fuse: Whether XLA may compile the update.
    """

    def __init__(
        self,
        optimizer: Any,
        scheduler: object | None,
        variables: Mapping[Weight, Any],
        succession: Succession | None,
        *,
        may_fuse: bool,
    ) -> None:
        _check(optimizer, scheduler)
        self._may_fuse = may_fuse
        name = type(optimizer).__name__
        self.kind = f"keras.{name}"
        known = {id(unwrap(variable)) for variable in keras_slots.State.of(optimizer).built_for}
        weights = list(variables)
        if succession is not None:
            weights = [w for w in weights if id(unwrap(variables[w])) in known or succession.holds(w)]
        elif optimizer.built:
            weights = [w for w in weights if id(unwrap(variables[w])) in known]
            if not weights:
                raise SettingError(f"{name} was built for another model's variables. Pass a new optimizer.")
            if any(w.stored.dtype != "float32" for w in weights):
                raise SettingError(f"{name} was built with half-precision state. Pass a new optimizer.")
        require_current_graph(name, unwrap(optimizer.iterations))
        strategy = next((strategies.strategy_of(unwrap(v)) for v in variables.values()), None)
        if strategies.strategy_of(unwrap(optimizer.iterations)) is not strategy:
            raise SettingError(f"{name} and the model must be made in the same `with strategy.scope():`.")
        super().__init__(optimizer, variables, weights, strategy, succession)
        self._next_state: keras_slots.State | None = None
        if succession is not None:
            targets = list(self._targets.values())
            ours = {id(unwrap(v)) for v in (*targets, *succession.earlier._targets.values())}
            others = [v for v in keras_slots.State.of(optimizer).built_for if id(unwrap(v)) not in ours]
            self._exempt_masters()
            with strategies.scope_of(strategy):
                self._next_state = keras_slots.rebuilt(optimizer, targets + others, keep=True)

    def _exempt_masters(self) -> None:
        for weight, target in self._targets.items():
            if target is not self.candidates[weight]:
                keras_slots.share_decay_exemption(self.optimizer, self.candidates[weight], target)

    def _build(self) -> None:
        if self._next_state is not None:
            self._next_state.put_into(self.optimizer)
            self._next_state = None
        elif not self.optimizer.built:
            self._exempt_masters()
            self.optimizer.build(list(self._targets.values()))

    def _state(self) -> keras_slots.State:
        return self._next_state or keras_slots.State.of(self.optimizer)

    def settings(self) -> Hashable:
        lr = optimizer_state.lr_setting(self.optimizer)
        schedule = {} if isinstance(lr, KerasVariable) else vars(lr)
        attributes = [*vars(self.optimizer).items(), *schedule.items()]
        return id(lr), *((name, value) for name, value in attributes if isinstance(value, int | float))

    def is_builtin(self) -> bool:
        parts = (self.optimizer, optimizer_state.lr_setting(self.optimizer))
        return all(type(part).__module__.startswith("keras.") for part in parts)

    def rate(self) -> Tensor:
        return tf.cast(tf.convert_to_tensor(self.optimizer.learning_rate), tf.float32)

    def _update(self, gradients: Mapping[Weight, Tensor], factor: Tensor | None) -> None:
        if self._gains_from_xla():
            compilers.xla_function(lambda: self._apply(gradients, factor))()
        else:
            self._apply(gradients, factor)

    def _gains_from_xla(self) -> bool:
        """Whether to compile the update with XLA, which makes one pass over memory instead of one per term.

        An update that holds a user's code, such as a constraint, is left alone, since it may not compile.
        """
        if not self._may_fuse or self._strategy is not None or tf.executing_eagerly() or compilers.in_xla():
            return False
        constrained = any(target.constraint is not None for target in self._targets.values())
        large = any(devices.is_worth_fusing(weight.stored.shape) for weight in self.weights)
        return large and self.is_builtin() and not constrained

    def _apply(self, gradients: Mapping[Weight, Tensor], factor: Tensor | None) -> None:
        optimizer, targets = self.optimizer, [strategies.local(self._targets[w]) for w in gradients]
        with contextlib.ExitStack() as stack:
            if factor is not None:
                stack.enter_context(optimizer_state.using_lr(optimizer, self.rate() * factor))
            if self._strategy is not None:
                held = (*optimizer.variables, *self._targets.values())
                copies = [(v, strategies.local(v.value)) for v in held if isinstance(v, KerasVariable)]
                stack.enter_context(optimizer_state.on_one_device(optimizer, copies))
            optimizer.apply(list(gradients.values()), targets)

    def _slots(self) -> dict[Weight, dict[str, KerasVariable]]:
        return dict(zip(self._targets, self._state().slots(list(self._targets.values())), strict=True))

    def _first_slots(self, targets: list[Any]) -> list[dict[str, Any]]:
        return keras_slots.rebuilt(self.optimizer, targets, keep=False).slots(targets)

    def state_cells(self) -> dict[str, Cell]:
        state = self._state()
        names = {id(value): attribute.lstrip("_") for attribute, value in state.attributes.items()}
        for weight, slots in self._slots().items():
            names |= {id(variable): f"{slot}/{weight.name}" for slot, variable in slots.items()}
        return {
            names.get(id(variable), f"variable/{index}"): VariableCell(variable)
            for index, variable in enumerate(state.variables)
        }
