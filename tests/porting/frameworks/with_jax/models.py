"""One model in torch, NNX, Linen and Equinox, and ways to check and train it."""

import collections
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paddle
import pytest
import torch
from flax import linen, nnx
from torch import nn

from ampbridge import DynamicScale, MixedPrecision, Policy, check_port, optim

LONG, KEY = pytest.mark.long, jax.random.key(0)
RNG = np.random.default_rng(0)
BATCHES = [tuple(RNG.normal(size=(2, 8, 4)).astype(np.float32)) for _ in range(12)]
EXACT = {"level": "O2", "arithmetic": "exact", "seed": 3}


def squared(y, target):
    return ((y - target) ** 2).mean()


def assert_same_outputs(original, port, x):
    expected = original(torch.tensor(x))
    expected = expected[0] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose(port(x), expected.detach(), atol=2e-5)


def in_torch(stats=True):
    torch.manual_seed(0)
    layers = {
        "first": nn.Linear(4, 4, bias=not stats),
        "stats": nn.BatchNorm1d(4) if stats else nn.Identity(),
    }
    layers |= {"drop": nn.Dropout(0.25), "mix": nn.Linear(4, 4), "gelu": nn.GELU(), "norm": nn.LayerNorm(4)}
    return nn.Sequential(collections.OrderedDict(layers))


class InNnx(nnx.Module):
    def __init__(self, epsilon=1e-5, momentum=0.9, approximate=False, rate=0.25):
        rngs, self.approximate = nnx.Rngs(1), approximate
        self.first = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.stats = nnx.BatchNorm(4, momentum=momentum, rngs=rngs)
        self.drop, self.mix = nnx.Dropout(rate, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.LayerNorm(4, epsilon=epsilon, rngs=rngs)

    def __call__(self, x):
        return self.norm(jax.nn.gelu(self.mix(self.drop(self.stats(self.first(x)))), self.approximate))


class InLinen(linen.Module):
    approximate: bool = False

    @linen.compact
    def __call__(self, x, train=True):
        x = linen.BatchNorm(not train, momentum=0.9, name="stats")(linen.Dense(4, False, name="first")(x))
        x = linen.Dense(4, name="mix")(linen.Dropout(0.25, deterministic=not train)(x))
        return linen.LayerNorm(1e-5, name="norm")(jax.nn.gelu(x, self.approximate))


def linen_variables():
    shapes = jax.eval_shape(InLinen().init, KEY, BATCHES[0][0])
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    return variables.pop("params"), variables


def linen_loss(params, state, x, y, model=InLinen()):  # noqa: B008
    result, state = model.apply({"params": params, **state}, x, mutable="batch_stats", rngs={"dropout": KEY})
    return squared(result, y), state


class InEquinox(eqx.Module):
    first: eqx.nn.Linear
    drop: eqx.nn.Dropout
    mix: eqx.nn.Linear
    norm: eqx.nn.LayerNorm

    def __init__(self, epsilon=1e-5):
        self.first, self.mix = (eqx.nn.Linear(4, 4, key=key) for key in jax.random.split(KEY))
        self.drop, self.norm = eqx.nn.Dropout(0.25), eqx.nn.LayerNorm(4, epsilon)

    def __call__(self, x, key=None):
        return self.norm(jax.nn.gelu(self.mix(self.drop(self.first(x), key=key)), False))


def equinox_loss(model, x, y):
    return squared(jax.vmap(model)(x, jax.random.split(KEY, len(x))), y)


def checked(original, port, loss_fn=None, **settings):
    return check_port(
        (original, lambda x, y: squared(original(x), y)),
        (port, loss_fn or (lambda x, y: squared(port(x), y))),
        BATCHES[:3],
        **settings,
    )


def policy():
    return Policy(
        "float16", loss_scale=DynamicScale(2.0**8, growth_interval=2), accumulate=2, ema_decay=0.9, **EXACT
    )


def facts(report):
    return float(report.loss), float(report.scale), bool(report.skipped), float(report.grad_norm)


class Run:
    def __init__(self, model, mode="jit"):
        self.amp = MixedPrecision(model, optim.AdamW(0.01), policy())
        self.save, self.load = self.amp.save, self.amp.load
        self.tensor = {"torch": torch.tensor, "paddle": paddle.to_tensor, "jax": jnp.asarray}[
            self.amp.framework
        ]
        self.step = functools.partial(self.amp.step, loss_fn := lambda x, y: squared(model(x), y))
        if self.amp.framework == "jax":
            self.step = self.amp.compile(loss_fn, mode)

    def train(self, batches):
        return [repr(facts(self.step(*map(self.tensor, batch)))) for batch in batches]
