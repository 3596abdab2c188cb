"""A case's layer as a model of Flax NNX, Equinox or Flax Linen."""

import functools

import equinox
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from ampbridge_jax import Tree
from porting.frameworks.layers.cases import first, scaled


class InJax:
    tensor, total = staticmethod(jnp.asarray), staticmethod(jnp.sum)
    is_built = True


class InNnx(InJax, nnx.Module):
    def __init__(self, layer, x):
        self.layer, self.gain, self.is_float = layer, nnx.Param(jnp.ones(1)), x.dtype.kind == "f"

    def __call__(self, *inputs):
        return first(self.layer(*scaled(self.gain[...], inputs, self.is_float)))


class InEquinox(InJax, Tree):
    """The layer takes one sample. The batch's axis is called `batch`."""

    def __init__(self, layer, x):
        layer, state = (
            equinox.nn.make_with_state(lambda: layer)() if hasattr(layer, "is_stateful") else (layer, None)
        )
        super().__init__({"layer": layer, "gain": jnp.ones(1)}, state)

    def __call__(self, *inputs):
        layer, inputs = self.params["layer"], scaled(self.params["gain"], inputs, inputs[0].dtype.kind == "f")
        if self.model_state is None:
            return first(jax.vmap(functools.partial(layer, key=jax.random.key(0)))(*inputs))
        y, self.model_state = jax.vmap(layer, (0, None), (0, None), axis_name="batch")(
            *inputs, self.model_state
        )
        return y


class InLinen(InJax, Tree):
    """The layer's variables have the name that Linen would give them."""

    def __init__(self, layer, x):
        x = np.moveaxis(x, 1, -1) if isinstance(layer, IMAGE_LAYERS) else x
        self.layer, self.key = layer, f"{type(layer).__name__}_0"
        variables = jax.tree.map(
            lambda a: np.ones(a.shape, a.dtype), jax.eval_shape(layer.init, jax.random.key(0), x)
        )
        state = {self.key: variables["batch_stats"]} if "batch_stats" in variables else None
        super().__init__({self.key: variables.get("params", {}), "gain": jnp.ones(1)}, state)

    def __call__(self, *inputs):
        variables, inputs = (
            {"params": self.params[self.key]},
            scaled(self.params["gain"], inputs, inputs[0].dtype.kind == "f"),
        )
        variables |= {"batch_stats": self.model_state[self.key]} if self.model_state else {}
        y, new = self.layer.apply(
            variables, *inputs, mutable="batch_stats", rngs={"dropout": jax.random.key(0)}
        )
        if new:
            self.model_state = {self.key: new["batch_stats"]}
        return first(y)


IMAGE_LAYERS = (linen.Conv, linen.ConvTranspose, linen.BatchNorm, linen.GroupNorm, linen.InstanceNorm)
