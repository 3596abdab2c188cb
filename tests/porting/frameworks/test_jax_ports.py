"""Weights, checkpoints and checks between JAX and the other frameworks. torch is the reference."""

import collections
import functools
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paddle
import pytest
import tensorflow as tf
import torch
from flax import linen, nnx
from keras import layers as kl
from torch import nn

import ampbridge
from ampbridge import (
    AmpWarning,
    DynamicScale,
    MixedPrecision,
    Policy,
    SettingError,
    check_port,
    copy_weights,
    optim,
)
from ampbridge.comparison.compare import compare_files
from ampbridge.conformance.harness import assert_same_state
from ampbridge_jax import Functional, Tree
from porting.frameworks.helpers import built, normal, scrambled

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")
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


# One model, in each library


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


# check_port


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


# Checkpoints and recordings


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


class PureRun:
    def __init__(self, loss_fn, params, model_state=None):
        self.amp = Functional(optim.AdamW(0.01), policy())
        self.state = self.amp.init(params, model_state=model_state)
        self.step = jax.jit(lambda state, *batch: self.amp.step(state, loss_fn, *batch))

    def save(self, path):
        self.amp.save(self.state, path)

    def load(self, path):
        self.state = self.amp.load(self.state, path, mapping={})

    def train(self, batches):
        found = []
        for batch in batches:
            self.state, report = self.step(self.state, *batch)
            found.append(repr(facts(report)))
        return found


def in_paddle():
    pn = paddle.nn
    layers = [
        ("first", pn.Linear(4, 4, bias_attr=False)),
        ("stats", pn.BatchNorm1D(4)),
        ("drop", pn.Dropout(0.25)),
    ]
    return pn.Sequential(*layers, ("mix", pn.Linear(4, 4)), ("gelu", pn.GELU()), ("norm", pn.LayerNorm(4)))


LEGS = {
    "nnx": lambda: Run(InNnx()),
    "nnx eagerly": lambda: Run(InNnx(), "eager"),
    "linen": lambda: PureRun(linen_loss, *linen_variables()),
    "equinox": lambda: PureRun(equinox_loss, InEquinox()),
    "paddle": lambda: Run(in_paddle()),
}


@pytest.mark.parametrize(
    "legs",
    [
        ("nnx", "linen"),
        pytest.param(("equinox", "equinox"), marks=LONG),
        pytest.param(("paddle", "nnx eagerly"), marks=LONG),
        pytest.param(("linen", "paddle"), marks=LONG),
    ],
    ids=" to ".join,
)
def test_a_run_moves_from_torch_and_back_with_dropout_and_in_mid_window(legs, tmp_path):
    batches = [*BATCHES[:2], (BATCHES[2][0], BATCHES[2][1] * 1e6), *BATCHES[3:]]  # The next leg must skip.
    straight, first, last = (Run(in_torch(stats="equinox" not in legs)) for _ in range(3))
    expected, got, path = straight.train(batches), [], tmp_path / "state"
    for leg, run in enumerate([first, *(LEGS[name]() for name in legs), last]):
        if leg:
            run.load(path)
        got += run.train(batches[3 * leg : 3 * leg + 3])
        run.save(path)
    assert got == expected
    assert ["True" in step for step in got].index(True) == 3
    ends = (
        {k: v for k, v in run.amp.state_dict().items() if "num_batches" not in k} for run in (straight, last)
    )
    assert_same_state(*ends)


def recorded(model, path, mode):
    run = Run(model, mode)
    with ampbridge.record(run.amp, path, outputs=[1] * (mode == "eager")):
        run.train(BATCHES[:4])
    return str(path)


@pytest.mark.parametrize("mode", ["eager", pytest.param("jit", marks=LONG)])
def test_recordings_are_compared(mode, tmp_path):
    right, wrong = InNnx(), InNnx(approximate=True)
    for port in (right, wrong):
        copy_weights(in_torch(), port)
    original = recorded(in_torch(), tmp_path / "original", "eager")
    assert compare_files(original, recorded(right, tmp_path / "right", mode)).matches
    found = compare_files(original, recorded(wrong, tmp_path / "wrong", mode)).difference
    assert (found.step, found.stage) == (1, "forward")
    assert mode != "eager" or found.tensor == "norm"


# copy_weights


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
