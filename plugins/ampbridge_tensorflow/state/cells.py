"""TensorFlow's variables as the core's cells."""

from typing import Any

import numpy as np
import tensorflow as tf

from ampbridge import AmpError, SettingError
from ampbridge.backend import HALF_TYPES, Array, Cell, Shape, Tensor
from ampbridge_tensorflow.private import keras_models, legacy_keras
from ampbridge_tensorflow.private.variables import KerasVariable
from ampbridge_tensorflow.state import sessions, strategies


def unwrap(variable: Any) -> tf.Variable:
    """Return the TensorFlow variable inside a Keras variable. A TensorFlow variable is returned as it is."""
    if isinstance(variable, KerasVariable):
        return keras_models.uncast_value(variable)
    return legacy_keras.stored_variable(variable)


class VariableCell(Cell):
    """A cell that is backed by a variable.

    Under a strategy, a step reads and writes its own replica's copy. The host reads the first copy, and
    loads a value into all of them.

    Args:
        variable: A TensorFlow or Keras variable.
        dtype: The type that the core sees, if the variable is stored in a wider one.
    """

    def __init__(self, variable: Any, dtype: str | None = None) -> None:
        self.variable = unwrap(variable)
        self._dtype: str = dtype or self.variable.dtype.base_dtype.name

    @property
    def shape(self) -> Shape:
        return tuple(self.variable.shape)

    @property
    def dtype(self) -> str:
        return self._dtype

    def read(self) -> Tensor:
        value = strategies.local(self.variable).read_value()
        return tf.cast(tf.stop_gradient(value) if self.variable.trainable else value, self._dtype)

    def write(self, value: Tensor) -> None:
        # The replicas agree on every counter, also one that an autocast block around `strategy.run` advances.
        is_shared = self._dtype == "int32" and not strategies.in_replica()
        for copy in strategies.copies_of(self.variable) if is_shared else (strategies.local(self.variable),):
            copy.assign(tf.cast(value, self.variable.dtype), read_value=False)

    def numpy(self) -> Array:
        variable = strategies.local(self.variable)
        value = sessions.fetch(variable) if self._in_session() else variable.numpy()
        return np.array(value, "float32" if self._dtype in HALF_TYPES else self._dtype)

    def load(self, value: Array) -> None:
        value = np.asarray(value, self.variable.dtype.as_numpy_dtype)
        if self._in_session():
            sessions.store(self.variable, value)
        else:
            for copy in strategies.copies_of(self.variable):
                copy.assign(value)

    def _in_session(self) -> bool:
        symbolic = bool(tf.is_symbolic_tensor(strategies.local(self.variable).handle))
        if not symbolic and not tf.executing_eagerly():
            raise AmpError("Weights and checkpoints are NumPy arrays: use them outside tf.function.")
        return symbolic


def variable_of(cell: Cell) -> tf.Variable:
    """Return this replica's variable behind one of the plugin's cells."""
    assert isinstance(cell, VariableCell)
    return strategies.local(cell.variable)


def new_cell(shape: Shape, dtype: str, fill: float = 0, strategy: Any = None) -> VariableCell:
    """Create a variable outside any function that is being traced, and mirror it if there is a strategy."""
    # TensorFlow keeps int32 variables on the host, where a step compiled for a GPU cannot reach them.
    stored = "int64" if dtype == "int32" else dtype
    with tf.init_scope(), strategies.scope_of(strategy):
        start = tf.fill(shape, tf.constant(np.asarray(fill, tf.as_dtype(stored).as_numpy_dtype)))
        return VariableCell(tf.Variable(start, trainable=False, name="ampbridge"), dtype)


def current_graph() -> tf.Graph | None:
    """Return the graph that operations are being added to, or None under eager execution."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def require_current_graph(what: str, variable: tf.Variable) -> None:
    """Refuse a variable that belongs to another v1 graph than the current one, or to none."""
    variable = strategies.local(variable)
    with tf.init_scope():
        here = current_graph()
    if here is not (variable.graph if tf.is_symbolic_tensor(variable.handle) else None):
        raise SettingError(
            f"{what} was made in another graph. Make the model, the optimizer and MixedPrecision all in one "
            "v1 graph, or all outside any."
        )
