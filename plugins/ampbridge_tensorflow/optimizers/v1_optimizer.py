"""The optimizers of `tf.compat.v1.train`, with the global step that their learning rate may follow."""

from collections.abc import Hashable, Mapping
from typing import Any

import tensorflow as tf

from ampbridge import SettingError
from ampbridge.backend import Cell, Tensor, Weight
from ampbridge_tensorflow.optimizers.base import Succession, TensorFlowOptimizer
from ampbridge_tensorflow.private import optimizer_state
from ampbridge_tensorflow.private.variables import ResourceVariable
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import VariableCell, unwrap


class V1Optimizer(TensorFlowOptimizer):
    """An optimizer of `tf.compat.v1.train`.

    Args:
        optimizer: The user's optimizer.
        scheduler: The global step variable, which then advances on each applied update, or None.
        variables: The variable of each of the run's trainable weights.
        succession: What it takes over from, if the models have changed.
    """

    def __init__(
        self,
        optimizer: Any,
        scheduler: object | None,
        variables: Mapping[Weight, Any],
        succession: Succession | None,
    ) -> None:
        name, lr = type(optimizer).__name__, optimizer_state.lr_setting(optimizer)
        if lr is None or any(strategies.strategy_of(unwrap(v)) for v in variables.values()):
            raise SettingError(
                f"{name} cannot be used: only the plain optimizers of tf.compat.v1.train can, and not under a "
                "strategy. Use one from keras.optimizers or ampbridge.optim."
            )
        is_counter = isinstance(scheduler, ResourceVariable) and scheduler.dtype.is_integer
        if scheduler is not None and not is_counter:
            raise SettingError(
                f"With {name}, scheduler= takes the global step variable or a schedule from ampbridge.optim; "
                f"got a {type(scheduler).__name__}."
            )
        super().__init__(
            optimizer, {w: unwrap(v) for w, v in variables.items()}, list(variables), None, succession
        )
        self.kind, self._global_step = f"tf.compat.v1.train.{name}", scheduler
        if succession is not None:  # A checkpoint is checked against the new slots, which harm nothing.
            self._build()

    def _build(self) -> None:
        optimizer_state.v1_create_slots(self.optimizer, list(self._targets.values()))

    def settings(self) -> Hashable:
        lr = optimizer_state.lr_setting(self.optimizer)
        return lr if isinstance(lr, int | float) else id(lr)

    def is_builtin(self) -> bool:
        own = type(self.optimizer).__module__.startswith("tensorflow.")
        return own and not callable(optimizer_state.lr_setting(self.optimizer))

    def rate(self) -> Tensor:
        lr = optimizer_state.lr_setting(self.optimizer)
        return tf.cast(tf.convert_to_tensor(lr() if callable(lr) else lr), tf.float32)

    def _update(self, gradients: Mapping[Weight, Tensor], factor: Tensor | None) -> None:
        pairs = [(gradient, self._targets[w]) for w, gradient in gradients.items()]
        lr = self.rate() if factor is None else self.rate() * factor
        with optimizer_state.using_lr(self.optimizer, lr):
            self.optimizer.apply_gradients(pairs, global_step=self._global_step)

    def _slots(self) -> dict[Weight, dict[str, Any]]:
        names, slot = self.optimizer.get_slot_names(), self.optimizer.get_slot
        return {w: {name: slot(v, name) for name in names} for w, v in self._targets.items()}

    def _first_slots(self, targets: list[Any]) -> list[dict[str, Any]]:
        twin = optimizer_state.v1_without_slots(self.optimizer)
        optimizer_state.v1_create_slots(twin, targets)
        return [{name: twin.get_slot(target, name) for name in twin.get_slot_names()} for target in targets]

    def state_cells(self) -> dict[str, Cell]:
        found = {f"{name}/{w.name}": v for w, slots in self._slots().items() for name, v in slots.items()}
        found |= optimizer_state.v1_shared_state(self.optimizer)
        if self._global_step is not None:
            found["global_step"] = self._global_step
        return {name: VariableCell(variable) for name, variable in found.items()}
