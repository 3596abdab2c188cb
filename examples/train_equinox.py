"""Train an unmodified Equinox model in float16 with optax, fifty steps to each call of a jitted scan."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import ampbridge
from ampbridge_jax import Functional, State


def loss_fn(model: eqx.nn.MLP, x: jax.Array) -> jax.Array:
    return jnp.mean((jax.vmap(model)(x) - jnp.sin(x[:, :2] + x[:, 2:])) ** 2)


amp = Functional(optax.adamw(optax.cosine_decay_schedule(1e-2, 300)), ampbridge.Policy("float16"))


@functools.partial(jax.jit, donate_argnums=0)
def train(state: State, batches: jax.Array) -> tuple[State, ampbridge.Report]:
    return jax.lax.scan(lambda state, x: amp.step(state, loss_fn, x), state, batches)


state = amp.init(eqx.nn.MLP(4, 2, width_size=64, depth=2, key=jax.random.key(0)))
for turn in range(1, 7):
    state, reports = train(state, jax.random.normal(jax.random.key(turn), (50, 128, 4)))
    print(f"step {50 * turn}  loss {reports.loss.mean():.4f}  skipped {reports.skipped.sum()}")

held_out = jax.random.normal(jax.random.key(100), (1024, 4))
print(f"the trained float32 model's error is {loss_fn(amp.params(state), held_out):.4f}")
