"""`copy_weights` between JAX and torch."""

import json

import equinox as eqx
import jax
import numpy as np
import pytest
import tensorflow as tf
from flax import linen, nnx
from keras import layers as kl
from torch import nn

from ampbridge import (
    AmpWarning,
    MixedPrecision,
    Policy,
    SettingError,
    copy_weights,
    optim,
)
from ampbridge_jax import Tree
from porting.frameworks.helpers import built, normal, scrambled
from porting.frameworks.with_jax.models import (
    BATCHES,
    KEY,
    LONG,
    InEquinox,
    InLinen,
    InNnx,
    assert_same_outputs,
    facts,
    in_torch,
    linen_variables,
    policy,
)

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")


def test_flaxs_defaults_are_warned_of():
    with pytest.warns(AmpWarning) as caught:
        copy_weights(in_torch(), InNnx(epsilon=1e-6, momentum=0.99))
    assert [str(warning.message).split()[2] for warning in caught] == ["momentum", "epsilon"]


@LONG
def test_an_example_reorders_the_weights_after_a_flattened_feature_map():
    original = scrambled(
        nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(18, 2))
    )
    rngs, x = nnx.Rngs(0), normal(2, 2, 4, 5)
    port = nnx.Sequential(
        nnx.Conv(2, 3, (3, 3), padding="VALID", rngs=rngs),
        nnx.BatchNorm(3, momentum=0.9, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(18, 2, rngs=rngs),
    )
    with pytest.warns(AmpWarning, match="seems to follow a Flatten"):
        copy_weights(original, port)
    copy_weights(original, port, example=(x,))
    assert (port.layers[1].use_running_average, port.layers[2].deterministic) == (False, False)
    port.eval()
    assert_same_outputs(original.eval(), lambda x: port(np.moveaxis(x, 1, -1)), x)


def test_an_example_runs_an_equinox_model_sample_by_sample():
    original, tree, x = scrambled(in_torch(stats=False)), Tree(InEquinox()), BATCHES[0][0]
    copy_weights(original, tree, example=(x,))
    assert not tree.params.drop.inference
    assert_same_outputs(original.eval(), jax.jit(jax.vmap(eqx.nn.inference_mode(tree.params))), x)
    with pytest.raises(SettingError, match="norm has epsilon"):
        copy_weights(original, Tree(InEquinox(0.1)), example=(x,))


@LONG
def test_equinoxs_running_statistics_are_copied():
    original, x = scrambled(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).eval(), BATCHES[0][0]
    layers = [eqx.nn.Linear(4, 4, key=KEY), eqx.nn.BatchNorm(4, "batch", mode="ema", momentum=0.9)]
    tree = Tree(*eqx.nn.make_with_state(eqx.nn.Sequential)(layers))
    with pytest.warns(AmpWarning, match="normalises by the running values"):
        copy_weights(original, tree, example=(x,))
    assert_same_outputs(
        original, jax.vmap(lambda x: eqx.nn.inference_mode(tree.params)(x, tree.model_state)[0]), x
    )


@LONG
def test_an_example_needs_a_way_to_call_linens_parameters():
    class Applied(Tree):
        def __call__(self, x):
            return InLinen().apply({"params": self.params, **self.model_state}, x, train=False)

    original, tree, x = scrambled(in_torch()).eval(), Applied(*linen_variables()), BATCHES[0][0]
    with pytest.raises(SettingError, match="subclass of Tree a __call__"):
        copy_weights(original, Tree(*linen_variables()), example=(x,))
    copy_weights(original, tree, example=(x,))
    assert_same_outputs(original, tree, x)


@pytest.mark.parametrize(
    "library", ["nnx", *(pytest.param(name, marks=LONG) for name in ("linen", "equinox"))]
)
def test_torchs_two_biases_are_added_up(library):
    x = normal(2, 8)
    original = scrambled(nn.LSTMCell(8, 6) if library == "nnx" else nn.GRUCell(8, 6))
    zeros = np.zeros((2, 6), np.float32)
    port, call = {
        "nnx": lambda: (nnx.LSTMCell(8, 6, rngs=nnx.Rngs(0)), lambda x: port((zeros, zeros), x)[1]),
        "linen": lambda: (
            Tree(linen.GRUCell(6).init(KEY, zeros, x)),
            lambda x: linen.GRUCell(6).apply(port.params, zeros, x)[1],
        ),
        "equinox": lambda: (Tree(eqx.nn.GRUCell(8, 6, key=KEY)), lambda x: jax.vmap(port.params)(x, zeros)),
    }[library]()
    with pytest.warns(AmpWarning, match="two biases"):
        copy_weights(original, port)
    assert_same_outputs(original, call, x)
    back = scrambled(type(original)(8, 6))
    with pytest.warns(AmpWarning, match="two biases"):
        copy_weights(port, back)
    assert_same_outputs(back, call, x)


def test_a_bias_that_nnxs_gru_lacks_is_refused():
    with pytest.raises(SettingError, match="Only one GRU has a bias inside"):
        copy_weights(nn.GRUCell(8, 6), nnx.GRUCell(8, 6, rngs=nnx.Rngs(0)))


@LONG
def test_a_checkpoint_moves_between_lstms_with_and_without_separate_gates():
    ours, theirs, x = (
        built(kl.LSTM(6), shape=(5, 8)),
        nnx.RNN(nnx.LSTMCell(8, 6, rngs=nnx.Rngs(0))),
        normal(2, 5, 8),
    )
    first, second = (MixedPrecision(model, optim.AdamW(0.01), policy()) for model in (ours, theirs))
    losses = (lambda x: tf.reduce_mean(ours(x) ** 2), lambda x: (theirs(x)[:, -1] ** 2).mean())
    for _ in range(3):
        first.step(losses[0], tf.constant(x))
    second.load_state_dict(first.state_dict())
    for _ in range(3):
        assert repr(facts(second.step(losses[1], x))) == repr(facts(first.step(losses[0], tf.constant(x))))


def test_a_checkpoint_says_that_a_window_is_flipped_only_where_it_is(tmp_path):
    port = nnx.ConvTranspose(2, 2, 3, padding="VALID", rngs=nnx.Rngs(0))
    amp, original = MixedPrecision(port, optim.SGD(0.1), Policy("bfloat16")), nn.ConvTranspose1d(2, 2, 3)
    assert ["flipped" in piece for piece in json.loads(amp.state_dict()["header"])["pieces"]] == [True, False]
    amp.save(tmp_path / "state")
    copy_weights(tmp_path / "state", original)
    assert_same_outputs(original, lambda x: np.moveaxis(port(np.moveaxis(x, 1, -1)), -1, 1), normal(1, 2, 5))


def test_a_kernel_of_linen_whose_layout_is_unknown_is_not_guessed():
    square = {"ConvTranspose_0": {"kernel": normal(3, 2, 2), "bias": normal(2)}}
    with pytest.raises(SettingError, match="no known layout"):
        copy_weights(nn.ConvTranspose1d(2, 2, 3), Tree(square))
