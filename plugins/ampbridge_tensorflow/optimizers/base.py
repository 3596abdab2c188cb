"""What the adapters for Keras's optimizers and for v1 optimizers have in common."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import tensorflow as tf

from ampbridge.backend import Array, Cell, Gradients, NativeOptimizer, Tensor, Weight, cells_loader
from ampbridge_tensorflow.private.keras_slots import AVERAGES
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import VariableCell, new_cell


class Succession(NamedTuple):
    """An optimizer's adapter from before the models changed, and what each surviving weight was then."""

    earlier: "TensorFlowOptimizer"
    inherited: Mapping[Weight, Weight]

    def holds(self, weight: Weight) -> bool:
        """Whether the optimizer is to update this weight. TensorFlow's have no `add_param_group`.

        It keeps its own weights, and takes a replacement under the same name. It takes any other if it had
        all the trainable weights of the nearest layer around that one which had any.
        """
        candidates, own = self.earlier.candidates, set(self.earlier.weights)
        if self.inherited.get(weight) in candidates:
            return self.inherited[weight] in own
        steps = weight.name.split(".")
        for depth in range(len(steps), -1, -1):
            if around := [w for w in candidates if w.name.split(".")[:depth] == steps[:depth]]:
                return own.issuperset(around)
        return False


class TensorFlowOptimizer(NativeOptimizer):
    """One of TensorFlow's own optimizers, which always updates float32 variables.

    A subclass lists all its state in `state_cells`, under names that are the same in a second copy of the model.

    Args:
        optimizer: The user's optimizer.
        variables: The variable of each of the run's trainable weights.
        weights: Those that it updates.
        strategy: The distribution strategy of those variables, or None.
        succession: What it takes over from, if the models have changed.
    """

    def __init__(
        self,
        optimizer: Any,
        variables: Mapping[Weight, Any],
        weights: Sequence[Weight],
        strategy: Any,
        succession: Succession | None,
    ) -> None:
        self.optimizer, self.weights, self.candidates = optimizer, weights, variables
        self._targets, self._strategy = {w: variables[w] for w in weights}, strategy
        self._float32_copies: dict[Weight, Cell] = {}
        kept = succession.earlier._float32_copies if succession else {}
        for weight in (w for w in weights if w.stored.dtype != "float32"):
            if weight.master is None:  # Keras gives the moments their variable's type.
                copy = kept.get(succession.inherited.get(weight, weight)) if succession else None
                self._float32_copies[weight] = copy or new_cell(weight.stored.shape, "float32", 0, strategy)
            self._targets[weight] = cast(VariableCell, weight.master or self._float32_copies[weight]).variable

    @abstractmethod
    def settings(self) -> Hashable:
        """Return the Python values that a trace of `apply` would hold as constants."""

    @abstractmethod
    def is_builtin(self) -> bool:
        """Whether it is all the framework's code. A user's code may read Python state that a trace would freeze."""

    @abstractmethod
    def _build(self) -> None: ...

    @abstractmethod
    def _slots(self) -> dict[Weight, dict[str, Any]]: ...

    @abstractmethod
    def _first_slots(self, targets: list[Any]) -> list[dict[str, Any]]:
        """Return new slots for each of these variables, which the optimizer does not keep."""

    @abstractmethod
    def _update(self, gradients: Mapping[Weight, Tensor], factor: Tensor | None) -> None: ...

    def install(self) -> None:
        with tf.init_scope(), strategies.scope_of(self._strategy):
            self._build()

    def apply(
        self, gradients: Gradients, factor: Tensor | None, gate: Tensor | None, used: Mapping[Weight, Tensor]
    ) -> None:
        if gate is not None:
            tf.cond(gate, lambda: self.apply(gradients, factor, None, used), lambda: None)
            return
        float32_copies = {w: cell for w, cell in self._float32_copies.items() if w in gradients}
        for weight, cell in float32_copies.items():
            cell.write(weight.stored.read())
        slots = self._slots()
        maybe_unused = [
            (flag, VariableCell(variable))
            for weight, flag in used.items()
            for variable in (self._targets[weight], *slots[weight].values())
        ]
        before = [cell.read() for _, cell in maybe_unused]
        self._update(gradients, factor)
        for weight in gradients:  # The optimizer knows only the constraint of the variable that it is given.
            if weight.settings.constraint is not None and self._targets[weight].constraint is None:
                target = VariableCell(self._targets[weight])
                target.write(weight.settings.constraint(target.read()))
        for (flag, cell), value in zip(maybe_unused, before, strict=True):
            cell.write(tf.where(flag, cell.read(), value))
        for weight, cell in float32_copies.items():
            weight.stored.write(cell.read())

    def state(self) -> tuple[dict[str, Array], Any]:
        return {name: cell.numpy() for name, cell in self.state_cells().items()}, None

    def first_state(self, weights: Mapping[Weight, Array | None]) -> dict[str, Array]:
        with strategies.scope_of(self._strategy):
            found = self._first_slots([self._targets[w] for w in weights]) if weights else []
        return {
            f"{name}/{weight.name}": value
            if name == AVERAGES and value is not None
            else VariableCell(variable).numpy()
            for (weight, value), slots in zip(weights.items(), found, strict=True)
            for name, variable in slots.items()
        }

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        return cells_loader(self.state_cells(), arrays, "optimizer state")
