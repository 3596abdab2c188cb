"""`check_port` between JAX and the other frameworks."""

import collections

import jax
import numpy as np
import pytest
import tensorflow as tf
from flax import nnx
from keras import layers as kl
from torch import nn

from ampbridge import copy_weights
from ampbridge_jax import Tree
from porting.frameworks.helpers import built, scrambled
from porting.frameworks.with_jax.models import (
    BATCHES,
    KEY,
    LONG,
    InEquinox,
    InLinen,
    InNnx,
    Run,
    checked,
    equinox_loss,
    in_torch,
    linen_loss,
    linen_variables,
)

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")


def test_a_right_port_matches_and_is_left_as_it_was():
    port = InNnx()
    before = jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(port, nnx.Not(nnx.RngKey))))
    assert checked(in_torch(), port).match
    np.testing.assert_equal(
        jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(port, nnx.Not(nnx.RngKey)))), before
    )


@pytest.mark.parametrize(
    ("mistake", "stage", "cause"),
    [
        ({"epsilon": 1e-6}, "forward", "norm has epsilon 1e-05 in the original and 1e-06 in the port"),
        (
            {"approximate": True},
            "forward",
            "mix is followed by the exact gelu (erf) in the original and gelu with",
        ),
        ({"momentum": 0.99}, "update", "stats has momentum 0.9 in the original and 0.99 in the port"),
        pytest.param({"rate": 0.5}, "forward", "has the rate 0.25 in the original and 0.5", marks=LONG),
    ],
)
def test_a_default_of_flax_is_located(mistake, stage, cause):
    found = checked(in_torch(), InNnx(**mistake)).first_difference
    assert found.stage == stage
    assert cause in found.cause


@LONG
def test_a_port_in_equinox_is_checked():
    def check(tree):
        return checked(in_torch(stats=False), tree, lambda x, y: equinox_loss(tree.params, x, y))

    assert check(Tree(InEquinox())).match
    assert (
        "norm has epsilon 1e-05 in the original and 0.001"
        in check(Tree(InEquinox(1e-3))).first_difference.cause
    )


@LONG
def test_a_port_in_linen_is_checked():
    def check(model):
        tree = Tree(*linen_variables())

        def loss_fn(x, y):
            loss, tree.model_state = linen_loss(tree.params, tree.model_state, x, y, model)
            return loss

        return checked(in_torch(), tree, loss_fn)

    assert check(InLinen()).match
    assert "mix is followed by the exact gelu (erf)" in check(InLinen(True)).first_difference.cause


@LONG
def test_jax_may_be_the_original_of_a_port_in_keras():
    original = InNnx()
    layers = [
        kl.Dense(4, use_bias=False),
        kl.BatchNormalization(momentum=0.9, epsilon=1e-5),
        kl.Dropout(0.25),
    ]
    port = built(*layers, kl.Dense(4, "gelu"), kl.LayerNormalization(epsilon=1e-5), shape=(4,))
    assert checked(original, port, lambda x, y: tf.reduce_mean((port(x, training=True) - y) ** 2)).match


# Seeded dropout and stacked layers under JAX's transformations


class Block(nnx.Module):
    def __init__(self, rngs):
        self.mix, self.drop = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.norm = nnx.LayerNorm(4, epsilon=1e-5, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.drop(self.mix(x)))


class Scanned(nnx.Module):
    def __init__(self, wrap):
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(KEY, 3))
        self.last, self.wrap = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), wrap

    def __call__(self, x):
        turn = nnx.scan(self.wrap(lambda block, x: block(x)), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return self.last(turn(self.blocks, x))


class Listed(Scanned):
    def __init__(self, wrap):
        self.blocks = nnx.List([Block(nnx.Rngs(place)) for place in range(3)])
        self.last, self.wrap = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), wrap

    def __call__(self, x):
        for block in self.blocks:
            x = self.wrap(lambda block, x: block(x))(block, x)
        return self.last(x)


def blocks_in_torch():
    def block():
        return nn.Sequential(
            collections.OrderedDict(mix=nn.Linear(4, 4), drop=nn.Dropout(0.25), norm=nn.LayerNorm(4))
        )

    layers = collections.OrderedDict(blocks=nn.Sequential(block(), block(), block()), last=nn.Dropout(0.5))
    return scrambled(nn.Sequential(layers))


def over_samples(function):
    return nnx.vmap(function, in_axes=(None, 0))


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (Scanned, nnx.remat),
        *(
            pytest.param(*pair, marks=LONG)
            for pair in (
                (Scanned, lambda f: f),
                (Listed, nnx.remat),
                (Listed, nnx.jit),
                (Listed, over_samples),
            )
        ),
    ],
)
def test_transformed_blocks_train_as_torchs_list_of_them_does(kind, wrap):
    original, port = blocks_in_torch(), kind(wrap)
    assert {pair.by for pair in copy_weights(original, port).pairs} == {"name"}
    ours, theirs = (Run(model) for model in (original, port))
    assert theirs.train(BATCHES[:3]) == ours.train(BATCHES[:3])


@LONG
def test_a_mistake_is_located_in_a_slice_of_stacked_layers():
    original = blocks_in_torch()
    assert checked(original, Scanned(nnx.remat)).match
    original.blocks[1].norm.eps = 0.1
    assert "blocks.1.norm has epsilon 0.1" in checked(original, Scanned(nnx.remat)).first_difference.cause
