"""Keras's own optimizers. A schedule counts their `iterations`, so a skipped step leaves it alone."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from ampbridge import SettingError
from ampbridge.backend import Array, Cell, NativeOptimizer, Tensor, Weight, cells_loader
from ampbridge_tensorflow import devices, private, strategies
from ampbridge_tensorflow.structure import stored
from ampbridge_tensorflow.tensors import VariableCell, new_cell, require_current_graph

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
    for setting, fault in _ALREADY_DONE.items():
        if getattr(optimizer, setting, None):
            raise SettingError(f"{name} has {setting}={getattr(optimizer, setting)}, so it already {fault}.")
    if scheduler is not None and scheduler is not private.rate_setting(optimizer):
        raise SettingError(
            f"scheduler is a {type(scheduler).__name__}, but a Keras schedule belongs in its optimizer: "
            f"{name}(learning_rate=schedule). scheduler= takes the schedules in ampbridge.optim."
        )


class TensorFlowOptimizer(NativeOptimizer):
    """What Keras's optimizers and those of v1 have in common."""

    def __init__(self, optimizer: Any, variables: Mapping[Weight, Any], strategy: Any) -> None:
        self.optimizer, self.weights = optimizer, list(variables)
        self._targets, self._strategy = dict(variables), strategy
        self._stand_ins: dict[Weight, Cell] = {}

    @abstractmethod
    def settings(self) -> Hashable:
        """The Python values that a trace of `apply` would hold as constants."""

    @abstractmethod
    def is_stock(self) -> bool:
        """Whether it is all the framework's code. A user's may read Python state that a trace would freeze."""

    @abstractmethod
    def cells(self) -> dict[str, Cell]:
        """All its state, by names that a second copy shares."""

    @abstractmethod
    def _build(self) -> None: ...

    @abstractmethod
    def _slots(self) -> dict[Weight, dict[str, Any]]: ...

    @abstractmethod
    def _update(self, gradients: Mapping[Weight, Tensor], factor: Tensor | None) -> None: ...

    def install(self) -> None:
        for weight in self.weights:
            if weight.stored.dtype == "float32":
                continue
            cell = weight.master
            if not isinstance(cell, VariableCell):  # Keras gives the moments their variable's type.
                cell = self._stand_ins[weight] = new_cell(weight.stored.shape, "float32", 0, self._strategy)
            self._targets[weight] = cell.variable
        with tf.init_scope(), strategies.scope_of(self._strategy):
            self._build()

    def apply(
        self,
        gradients: Mapping[Weight, Tensor],
        factor: Tensor | None,
        gate: Tensor | None,
        used: Mapping[Weight, Tensor],
    ) -> None:
        if gate is not None:
            tf.cond(gate, lambda: self.apply(gradients, factor, None, used), lambda: None)
            return
        stand_ins = {w: cell for w, cell in self._stand_ins.items() if w in gradients}
        for weight, cell in stand_ins.items():
            cell.write(weight.stored.read())
        slots = self._slots()
        doubtful = [
            (flag, VariableCell(stored(variable)))
            for weight, flag in used.items()
            for variable in (self._targets[weight], *slots[weight].values())
        ]
        before = [cell.read() for _, cell in doubtful]
        self._update(gradients, factor)
        for (flag, cell), value in zip(doubtful, before, strict=True):
            cell.write(tf.where(flag, cell.read(), value))
        for weight, cell in stand_ins.items():
            weight.stored.write(cell.read())

    def state(self) -> tuple[dict[str, Array], Any]:
        return {name: cell.numpy() for name, cell in self.cells().items()}, None

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        return cells_loader(self.cells(), arrays, "optimizer state")


class KerasOptimizer(TensorFlowOptimizer):
    def __init__(
        self, optimizer: Any, scheduler: object | None, variables: Mapping[Weight, Any], *, may_fuse: bool
    ) -> None:
        _check(optimizer, scheduler)
        self._may_fuse = may_fuse
        self.kind = f"keras.{type(optimizer).__name__}"
        name = type(optimizer).__name__
        weights = [w for w in variables if w.trainable]
        if optimizer.built:
            known = {id(stored(variable)) for variable in private.built_for(optimizer)}
            weights = [w for w in weights if id(stored(variables[w])) in known]
            if not weights:
                raise SettingError(f"{name} was built for another model's variables. Pass a new optimizer.")
            if any(w.stored.dtype != "float32" for w in weights):
                raise SettingError(f"{name} was built with half-precision state. Pass a new optimizer.")
        require_current_graph(name, stored(optimizer.iterations))
        strategy = strategies.strategy_of(stored(variables[weights[0]])) if weights else None
        if strategies.strategy_of(stored(optimizer.iterations)) is not strategy:
            raise SettingError(f"{name} and the model must be made in the same `with strategy.scope():`.")
        super().__init__(optimizer, {w: variables[w] for w in weights}, strategy)

    def _build(self) -> None:
        if not self.optimizer.built:
            self.optimizer.build(list(self._targets.values()))

    def settings(self) -> Hashable:
        rate = private.rate_setting(self.optimizer)
        attributes = [*vars(self.optimizer).items(), *([] if self._has_variable() else vars(rate).items())]
        return id(rate), *((name, value) for name, value in attributes if isinstance(value, int | float))

    def _has_variable(self) -> bool:
        return isinstance(private.rate_setting(self.optimizer), keras.Variable)

    def is_stock(self) -> bool:
        parts = (self.optimizer, private.rate_setting(self.optimizer))
        return all(type(part).__module__.startswith("keras.") for part in parts)

    def rate(self) -> Tensor:
        return tf.cast(tf.convert_to_tensor(self.optimizer.learning_rate), tf.float32)

    def _update(self, gradients: Mapping[Weight, Tensor], factor: Tensor | None) -> None:
        if self._gains_from_xla():
            private.fused(lambda: self._apply(gradients, factor))()
        else:
            self._apply(gradients, factor)

    def _gains_from_xla(self) -> bool:
        """In a graph each term of the formula is a pass over the memory. XLA makes them one.

        A user's own code, such as a constraint, may not compile.
        """
        if not self._may_fuse or self._strategy is not None or tf.executing_eagerly() or private.in_xla():
            return False
        constrained = any(target.constraint is not None for target in self._targets.values())
        large = any(devices.is_worth_fusing(weight.stored.shape) for weight in self.weights)
        return large and self.is_stock() and not constrained

    def _apply(self, gradients: Mapping[Weight, Tensor], factor: Tensor | None) -> None:
        setting = private.rate_setting(self.optimizer)
        try:
            if factor is not None:
                private.set_rate_setting(self.optimizer, self.rate() * factor)
            values, targets = (
                list(gradients.values()),
                [strategies.local(self._targets[w]) for w in gradients],
            )
            with self._in_this_replica():
                self.optimizer.apply(values, targets)
        finally:
            private.set_rate_setting(self.optimizer, setting)

    def _in_this_replica(self) -> AbstractContextManager[None]:
        if self._strategy is None:
            return contextlib.nullcontext()
        held = [
            v for v in (*self.optimizer.variables, *self._targets.values()) if isinstance(v, keras.Variable)
        ]
        return private.on_one_device(self.optimizer, [(v, strategies.local(v.value)) for v in held])

    def _slots(self) -> dict[Weight, dict[str, keras.Variable]]:
        """Keras keeps slots in lists, in the order of the variables. Their own names hold generated ones."""
        places = {id(stored(v)): place for place, v in enumerate(private.built_for(self.optimizer))}
        lists = {
            attribute.lstrip("_"): value
            for attribute, value in vars(self.optimizer).items()
            if isinstance(value, list) and len(value) == len(places) and not private.is_bookkeeping(attribute)
        }
        slots = {}
        for weight, target in self._targets.items():
            found = {slot: column[places[id(stored(target))]] for slot, column in lists.items()}
            slots[weight] = {slot: v for slot, v in found.items() if isinstance(v, keras.Variable)}
        return slots

    def cells(self) -> dict[str, Cell]:
        names = {id(value): attribute.lstrip("_") for attribute, value in vars(self.optimizer).items()}
        for weight, slots in self._slots().items():
            names |= {id(variable): f"{slot}/{weight.name}" for slot, variable in slots.items()}
        return {
            names.get(id(variable), f"variable/{index}"): VariableCell(stored(variable))
            for index, variable in enumerate(self.optimizer.variables)
        }
