"""The conformance tests' models in Flax NNX."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ampbridge.backend import Array, Kit, Tensor
from ampbridge_jax.state import to_numpy


class _Weights(nnx.Module):
    """It has only the parameters that it is given."""


class _Network(nnx.Module):
    def __init__(self, state: Mapping[str, Array]) -> None:
        self.first = _linear(state, "first")
        self.norm = nnx.BatchNorm(len(state["first.bias"]), momentum=0.9, epsilon=1e-5, rngs=nnx.Rngs(0))
        self.head = _linear(state, "head")

    def __call__(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.first(x)))


def _linear(state: Mapping[str, Array], name: str) -> Any:
    weight, bias = jnp.array(state[f"{name}.weight"]), jnp.array(state[f"{name}.bias"])
    return nnx.Linear(
        *weight.shape, kernel_init=lambda *_: weight, bias_init=lambda *_: bias, rngs=nnx.Rngs(0)
    )


class JaxKit(Kit):
    def weights(self, values: Mapping[str, Array], frozen: Collection[str] = ()) -> Any:
        model = _Weights()
        for name, value in values.items():
            setattr(model, name, nnx.Param(jnp.array(value), trainable=name not in frozen))
        return model

    def weight(self, model: Any, name: str) -> Tensor:
        return getattr(model, name)[...]

    def assign(self, model: Any, name: str, value: Array) -> None:
        getattr(model, name)[...] = jnp.array(value)

    def network(self, state: Mapping[str, Array]) -> Any:
        return _Network(state)

    def forward(self, network: Any, x: Tensor) -> Tensor:
        return network(x)

    def statistics(self, network: Any) -> Sequence[Array]:
        return np.array(network.norm.mean[...]), np.array(network.norm.var[...])

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def total(self, a: Tensor, b: Tensor) -> Tensor:
        """`a` is read as an embedding is, which sees a weight rounded at O2 and unrounded at O1."""
        return jnp.sum(jnp.take(a.reshape(1, -1), jnp.zeros(1, jnp.int32), axis=0).reshape(a.shape) * b)

    def optimizer(self, kind: str, model: Any, lr: float) -> Any:
        if kind == "sgd":
            return nnx.Optimizer(model, optax.inject_hyperparams(optax.sgd)(lr), wrt=nnx.Param)
        make = optax.inject_hyperparams(optax.adamw if kind == "adamw" else optax.sgd)
        return make(lr, weight_decay=0.01) if kind == "adamw" else make(lr, momentum=0.9)

    def halving(self, model: Any, lr: float) -> tuple[Any, Any]:
        return optax.inject_hyperparams(optax.sgd)(optax.exponential_decay(lr, 1, 0.5)), None

    def set_rate(self, optimizer: Any, lr: float) -> None:
        optimizer.opt_state.hyperparams["learning_rate"][...] = jnp.float32(lr)

    def set_trainable(self, model: Any, name: str, trainable: bool) -> None:
        getattr(model, name).set_metadata(trainable=trainable)

    def put(self, model: Any, name: str, value: Array) -> None:
        setattr(model, name, nnx.Param(jnp.array(value)))

    def read(self, model: Any, name: str) -> Array:
        return np.array(getattr(model, name)[...], np.float32)

    def copy(self, model: Any) -> Any:
        return nnx.clone(model)

    def clear_caches(self) -> None:
        """JAX keys its dispatch cache by the trace, so each eager gradient adds an entry, up to 8192 of them."""
        clear_caches: Callable[[], None] = jax.clear_caches
        clear_caches()

    def function(self, build: Callable[..., Mapping[str, Any]]) -> Callable[..., dict[str, Any]]:
        def run(*arrays: Array) -> dict[str, Any]:
            results = build(*map(jnp.array, arrays))
            return {name: to_numpy(v) if isinstance(v, jax.Array) else v for name, v in results.items()}

        return run
