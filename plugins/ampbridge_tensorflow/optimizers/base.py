"""What the adapters for Keras's optimizers and for v1 optimizers have in common."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import tensorflow as tf

from ampbridge.backend import Array, Cell, Gradients, NativeOptimizer, Tensor, Weight, cells_loader
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import VariableCell, new_cell


class TensorFlowOptimizer(NativeOptimizer):
    """One of TensorFlow's own optimizers, which always updates float32 variables.

    A subclass lists all its state in `state_cells`, under names that are the same in a second copy of the model.

    Args:
        optimizer: The user's optimizer.
        variables: The variable of each weight that it updates.
        strategy: The distribution strategy of those variables, or None.
    """

    def __init__(self, optimizer: Any, variables: Mapping[Weight, Any], strategy: Any) -> None:
        self.optimizer, self.weights = optimizer, list(variables)
        self._targets, self._strategy = dict(variables), strategy
        self._float32_copies: dict[Weight, Cell] = {}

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
    def _update(self, gradients: Mapping[Weight, Tensor], factor: Tensor | None) -> None: ...

    def install(self) -> None:
        for weight in self.weights:
            if weight.stored.dtype == "float32":
                continue
            if weight.master is None:  # Keras gives the moments their variable's type.
                self._float32_copies[weight] = new_cell(weight.stored.shape, "float32", 0, self._strategy)
            self._targets[weight] = cast(VariableCell, weight.master or self._float32_copies[weight]).variable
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
        for (flag, cell), value in zip(maybe_unused, before, strict=True):
            cell.write(tf.where(flag, cell.read(), value))
        for weight, cell in float32_copies.items():
            weight.stored.write(cell.read())

    def state(self) -> tuple[dict[str, Array], Any]:
        return {name: cell.numpy() for name, cell in self.state_cells().items()}, None

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        return cells_loader(self.state_cells(), arrays, "optimizer state")
