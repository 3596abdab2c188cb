"""The core's operations, cells and reports in TensorFlow."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from ampbridge import AmpError, SettingError
from ampbridge.backend import Array, Cell, Ops, Report, Shape, Tensor
from ampbridge_tensorflow import rounding, sessions, strategies

HALF_TYPES = (tf.float16, tf.bfloat16)


class TensorFlowOps(Ops):
    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        return tf.constant(np.asarray(value, dtype))

    def zeros(self, shape: Shape) -> Tensor:
        return tf.zeros(shape)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        # A weight given for each replica is cast once it has reached them.
        return x if strategies.is_per_replica(x) else tf.cast(x, dtype)

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        return rounding.round_values(x, tf.as_dtype(dtype))

    def narrow(self, x: Tensor) -> Tensor:
        return rounding.narrow(x)

    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        return tf.where(condition, yes, no)

    def both(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.logical_and(a, b)

    def either(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.logical_or(a, b)

    def negate(self, a: Tensor) -> Tensor:
        return tf.logical_not(a)

    def isfinite(self, x: Tensor) -> Tensor:
        return tf.math.is_finite(x)

    def abs(self, x: Tensor) -> Tensor:
        return tf.abs(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return tf.sqrt(x)

    def exp(self, x: Tensor) -> Tensor:
        return tf.exp(x)

    def log(self, x: Tensor) -> Tensor:
        return tf.math.log(x)

    def cos(self, x: Tensor) -> Tensor:
        return tf.cos(x)

    def sum(self, x: Tensor) -> Tensor:
        return tf.reduce_sum(x)

    def max(self, x: Tensor) -> Tensor:
        return tf.reduce_max(x)

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)

    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = tf.split(vector, [math.prod(shape) for shape in shapes])
        return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def to_numpy(tensor: Tensor) -> Array | None:
    return None if tf.is_symbolic_tensor(tensor) else np.array(tensor)


class VariableCell(Cell):
    """A variable, which may be stored in a wider type than the cell's.

    Under a strategy a step reads and writes its replica's copy; the host reads the first, and loads all.
    """

    def __init__(self, variable: tf.Variable, dtype: str | None = None) -> None:
        self.variable = variable
        self._dtype: str = dtype or variable.dtype.base_dtype.name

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
        strategies.local(self.variable).assign(tf.cast(value, self.variable.dtype), read_value=False)

    def numpy(self) -> Array:
        variable = strategies.local(self.variable)
        value = sessions.fetch(variable) if self._in_session() else variable.numpy()
        return np.array(value, "float32" if self._dtype in ("float16", "bfloat16") else self._dtype)

    def load(self, value: Array) -> None:
        value = np.array(value, self.variable.dtype.as_numpy_dtype)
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
    """This replica's variable behind one of the plugin's cells."""
    assert isinstance(cell, VariableCell)
    return strategies.local(cell.variable)


def new_cell(shape: Shape, dtype: str, fill: float = 0, strategy: Any = None) -> VariableCell:
    # TensorFlow keeps int32 variables on the host, where a step compiled for a GPU cannot reach them.
    stored = "int64" if dtype == "int32" else dtype
    with tf.init_scope(), strategies.scope_of(strategy):
        start = tf.fill(shape, tf.constant(np.asarray(fill, tf.as_dtype(stored).as_numpy_dtype)))
        return VariableCell(tf.Variable(start, trainable=False, name="ampbridge"), dtype)


def require_current_graph(what: str, variable: tf.Variable) -> None:
    variable = strategies.local(variable)
    with tf.init_scope():
        here = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    if here is not (variable.graph if tf.is_symbolic_tensor(variable.handle) else None):
        raise SettingError(
            f"{what} was made in another graph. Make the model, the optimizer and MixedPrecision all in one "
            "v1 graph, or all outside any."
        )


class GraphReport(Report):
    """A report that `tf.nest` can take apart, so that a `tf.function` can return it."""

    def __tf_flatten__(self) -> tuple[Any, tuple[Any, ...]]:
        return self.reader, (dict(self.fields),)

    @classmethod
    def __tf_unflatten__(cls, reader: Any, components: tuple[Any, ...]) -> Self:
        return cls(components[0], reader)
