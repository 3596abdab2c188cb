"""The conformance tests' models in Keras."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from ampbridge.backend import Array, Kit, Tensor
from ampbridge_tensorflow.state.cells import VariableCell


def _start(value: Array) -> Callable[..., tf.Tensor]:
    return lambda shape, dtype: tf.constant(value, dtype)


class Weights(keras.Layer):
    """A layer that is only these parameters."""

    def __init__(self, values: Mapping[str, Array], frozen: Collection[str]) -> None:
        super().__init__()
        for name, value in values.items():
            self.put(name, value)
            getattr(self, name).trainable = name not in frozen

    def get_config(self) -> dict[str, Any]:
        """Keras copies a layer by making it from this, and then loading the values in their order."""
        names = {id(value): name for name, value in vars(self).items()}
        values = {names[id(weight)]: np.zeros(weight.shape).tolist() for weight in self.weights}
        return {"values": values, "frozen": [name for name in values if not getattr(self, name).trainable]}

    def put(self, name: str, value: Array) -> None:
        """Add a parameter, in the place of any that has the name."""
        if hasattr(self, name):
            delattr(self, name)
        setattr(self, name, self.add_weight(shape=np.shape(value), initializer=_start(value)))


def _dense(state: Mapping[str, Array], name: str) -> keras.Layer:
    kernel, bias = (_start(state[f"{name}.{role}"]) for role in ("weight", "bias"))
    units = len(state[f"{name}.bias"])
    return keras.layers.Dense(units, kernel_initializer=kernel, bias_initializer=bias, name=name)


class TensorFlowKit(Kit):
    """The kit for the modes `eager`, `graph` and `xla`."""

    matmul = staticmethod(tf.matmul)

    def weights(self, values: Mapping[str, Array], frozen: Collection[str] = ()) -> Any:
        return Weights(values, frozen)

    def weight(self, model: Any, name: str) -> Tensor:
        return getattr(model, name)

    def assign(self, model: Any, name: str, value: Array) -> None:
        getattr(model, name).assign(value)

    def network(self, state: Mapping[str, Array]) -> Any:
        norm = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name="norm")
        inputs = keras.Input(state["first.weight"].shape[:1])
        return keras.Sequential([inputs, _dense(state, "first"), norm, _dense(state, "head")])

    def forward(self, network: Any, x: Tensor) -> Tensor:
        return network(x, training=True)

    def statistics(self, network: Any) -> Sequence[Array]:
        norm = network.get_layer("norm")
        return [VariableCell(variable).numpy() for variable in (norm.moving_mean, norm.moving_variance)]

    def total(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.reduce_sum(tf.multiply(a, b))

    def optimizer(self, kind: str, model: Any, lr: float) -> Any:
        if kind == "adamw":
            return keras.optimizers.AdamW(float(lr), weight_decay=0.01, epsilon=1e-8)
        return keras.optimizers.SGD(float(lr), momentum=0.9 if kind == "momentum" else 0.0)

    def halving(self, model: Any, lr: float) -> tuple[Any, Any]:
        return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(float(lr), 1, 0.5)), None

    def set_rate(self, optimizer: Any, lr: float) -> None:
        optimizer.learning_rate = lr

    def set_trainable(self, model: Any, name: str, trainable: bool) -> None:
        getattr(model, name).trainable = trainable

    def put(self, model: Any, name: str, value: Array) -> None:
        model.put(name, value)

    def read(self, model: Any, name: str) -> Array:
        return np.array(getattr(model, name))

    def copy(self, model: Any) -> Any:
        with keras.saving.custom_object_scope({"Weights": Weights}):
            return copy.deepcopy(model)

    def function(self, build: Callable[..., Mapping[str, Any]]) -> Callable[..., dict[str, Any]]:
        def run(*arrays: Array) -> dict[str, Any]:
            results = build(*map(tf.constant, arrays))
            return {name: np.array(v) if tf.is_tensor(v) else v for name, v in results.items()}

        return run

    def recording(self) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], tf.GradientTape(persistent=True))


class SessionKit(TensorFlowKit):
    """The kit for the mode `v1`, which builds in a v1 graph and runs in the default session."""

    # A model in a v1 graph cannot change during a run.
    set_trainable, put, read, copy = Kit.set_trainable, Kit.put, Kit.read, Kit.copy

    def __init__(self, session: Any) -> None:
        super().__init__("v1")
        self._session = session
        self._initialised = 0

    def initialise(self) -> None:
        variables = tf.compat.v1.global_variables()
        self._session.run([variable.initializer for variable in variables[self._initialised :]])
        self._initialised = len(variables)

    def assign(self, model: Any, name: str, value: Array) -> None:
        self._session.run(getattr(model, name).value.assign(value))

    def set_rate(self, optimizer: Any, lr: float) -> None:
        self._session.run(optimizer.learning_rate.value.assign(lr))

    def function(self, build: Callable[..., Mapping[str, Any]]) -> Callable[..., dict[str, Any]]:
        inputs: list[tf.Tensor] = []
        results: dict[str, Any] = {}

        def run(*arrays: Array) -> dict[str, Any]:
            if not results:
                inputs[:] = [tf.compat.v1.placeholder(array.dtype, array.shape) for array in arrays]
                results.update(build(*inputs))
            fetches = {name: tf.convert_to_tensor(v) for name, v in results.items() if tf.is_tensor(v)}
            return {**results, **self._session.run(fetches, dict(zip(inputs, arrays, strict=True)))}

        return run


@contextlib.contextmanager
def open_kit(mode: str) -> Iterator[Kit]:
    """Open the kit for one test or one run. In the mode `v1` it has a new graph and a session of its own."""
    with tf.compat.v1.Session(graph=tf.Graph()) if mode == "v1" else contextlib.nullcontext() as session:
        yield TensorFlowKit(mode) if session is None else SessionKit(session)
