"""The Flax NNX models of JAX's benchmarks. With a `dtype` each is cast by hand, and without one it is unmodified."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx


class Mlp(nnx.Module):
    def __init__(self, layers: int, width: int, **settings: Any) -> None:
        self.layers = nnx.List(nnx.Linear(width, width, **settings) for _ in range(layers))

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return self.layers[-1](x)


def attend(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
    """The arithmetic of `jax.nn.dot_product_attention`, which cannot be compiled for a CPU in float16."""
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(logits * query.shape[-1] ** -0.5).astype(value.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


class Block(nnx.Module):
    def __init__(self, width: int, **settings: Any) -> None:
        self.attention = nnx.MultiHeadAttention(
            max(width // 64, 2), width, decode=False, attention_fn=attend, **settings
        )
        self.up, self.down = (
            nnx.Linear(width, 4 * width, **settings),
            nnx.Linear(4 * width, width, **settings),
        )
        self.first, self.second = nnx.LayerNorm(width, **settings), nnx.LayerNorm(width, **settings)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.first(x))
        return x + self.down(nnx.gelu(self.up(self.second(x))))


class Transformer(nnx.Module):
    def __init__(self, layers: int, width: int, **settings: Any) -> None:
        self.entry = nnx.Linear(width, width, **settings)
        self.blocks = nnx.List(Block(width, **settings) for _ in range(layers))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.entry(x)
        for block in self.blocks:
            x = block(x)
        return x


class Scanned(nnx.Module):
    """A transformer whose layers are stacked, and are computed again in the backward pass."""

    def __init__(self, layers: int, width: int, *, rngs: nnx.Rngs, dtype: Any) -> None:
        self.entry = nnx.Linear(width, width, rngs=rngs, dtype=dtype)
        blocks = [Block(width, rngs=rngs, dtype=dtype) for _ in range(layers)]
        self.blocks = jax.tree.map(lambda *arrays: jnp.stack(arrays), *blocks)

    def __call__(self, x: jax.Array) -> jax.Array:
        turn = nnx.scan(nnx.remat(lambda x, block: block(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return turn(self.entry(x), self.blocks)


class Convnet(nnx.Module):
    def __init__(self, layers: int, width: int, **settings: Any) -> None:
        self.convs = nnx.List(
            nnx.Conv(width, width, (3, 3), use_bias=False, **settings) for _ in range(layers)
        )
        self.norms = nnx.List(nnx.BatchNorm(width, **settings) for _ in range(layers))
        self.head = nnx.Linear(width, width, **settings)

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.relu(norm(conv(x)))
        return self.head(x)


class Model(NamedTuple):
    kind: Callable[..., Any]
    layers: int
    batch: tuple[int, ...]
    """The shape of the input and of the target. Its last axis is the model's width."""

    def build(self, dtype: Any = None) -> Any:
        return _builder(self, dtype)()


@functools.cache
def _builder(model: Model, dtype: Any) -> Callable[[], Any]:
    built = model.kind(model.layers, model.batch[-1], rngs=nnx.Rngs(0), dtype=dtype)
    return lambda: jax.tree.map(jnp.copy, built)


MODELS = {
    "MLP": Model(Mlp, 4, (512, 1024)),
    "transformer": Model(Transformer, 2, (4, 128, 384)),
    "scanned transformer": Model(Scanned, 4, (2, 128, 384)),
    "convnet": Model(Convnet, 4, (8, 32, 32, 32)),
}
TINY = Model(Transformer, 2, (2, 8, 16))
