"""What users of plain JAX do as a matter of course. The references are plain JAX and NNX."""

import copy
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

from ampbridge import AmpError, AmpWarning, MixedPrecision, Policy, SettingError, optim
from ampbridge_jax import Functional

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 8)), jnp.float32)
PARAMS = {"w": np.eye(8, dtype="f")}
FLOAT32 = Policy("float32")


def loss_fn(params, x):
    return jnp.mean((x @ params["w"]) ** 2)


def loss_of(model, x):
    return jnp.mean((model(x) - 1) ** 2)


def linear(width=8):
    return nnx.Linear(8, width, rngs=nnx.Rngs(width))


def assert_alike(ours, theirs):
    for a, b in zip(
        *(jax.tree.leaves(nnx.state(m, nnx.Not(nnx.RngKey))) for m in (ours, theirs)), strict=True
    ):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


class Keeper(nnx.Module):
    def __init__(self, write):
        self.layer, self.write, self.count = linear(), write, nnx.Variable(jnp.asarray(0))
        self.empty = nnx.Variable(None)
        self.total, self.plain = nnx.Variable(jnp.zeros(())), nnx.data({"total": nnx.Variable(jnp.zeros(()))})

    def __call__(self, x):
        self.write(self, (y := self.layer(x)).mean())
        return y


def replace(model, mean):
    model.total = nnx.Variable(model.total[...] + mean)
    model.plain["total"] = nnx.Variable(model.plain["total"][...] - mean)


def bridged():
    layers = nn.Sequential([nn.Dense(8, use_bias=False), nn.BatchNorm(use_running_average=False)])
    return nnx.bridge.ToNNX(layers, rngs=nnx.Rngs(0)).lazy_init(X)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize(
    ("make", "keywords"),
    [(lambda: Keeper(replace), {}), (bridged, {"mutable": ["batch_stats"]})],
    ids=["own", "linen"],
)
def test_a_variable_that_the_forward_pass_replaces_is_carried(make, keywords, mode):
    def loss(model, x):
        return jnp.mean((model(x, **keywords) - x) ** 2)

    ours, theirs = make(), make()
    step = MixedPrecision(ours, optim.SGD(0.1), FLOAT32).compile(loss, mode)
    for _ in range(2):
        step(ours, X)
        gradients = nnx.jit(nnx.grad(loss))(theirs, X)
        nnx.update(theirs, jax.tree.map(lambda p, g: p - 0.1 * g, nnx.state(theirs, nnx.Param), gradients))
    assert_alike(ours, theirs)


@pytest.mark.long
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda model, mean: model.count.set_value(mean), "'count', which is int32"),
        (lambda model, mean: model.empty.set_value(mean), "'empty'"),
        (lambda model, mean: model.plain.update(more=mean), "plain list or dict"),
        (lambda model, mean: setattr(model, "total", nnx.Variable(mean[None])), "'total'"),
    ],
)
def test_a_write_that_cannot_be_carried_is_refused_and_changes_nothing(write, message):
    model = Keeper(write)
    with pytest.raises((AmpError, SettingError), match=message):
        MixedPrecision(model, optim.SGD(0.1), FLOAT32).compile(loss_of)(model, X)
    assert_alike(model, Keeper(write))


@pytest.mark.long
def test_each_network_of_a_gan_has_its_own_nnx_optimizer():
    def loss(critic, generator, x):
        return loss_of(critic, generator(x))

    ours, theirs, transformation = [linear(), linear(1)], [linear(), linear(1)], optax.sgd(0.1, 0.9)
    own = [nnx.Optimizer(model, transformation, wrt=nnx.Param) for model in reversed(ours)]
    MixedPrecision(ours, own, FLOAT32).compile(loss)(*reversed(ours), X, optimizer=own[0])
    gradients = nnx.jit(nnx.grad(loss))(*reversed(theirs), X)
    nnx.Optimizer(theirs[1], transformation, wrt=nnx.Param).update(theirs[1], gradients)
    assert_alike(ours, theirs)


@pytest.mark.long
def test_optimizers_whose_network_is_unclear_are_not_taken_in_silence():
    models = [linear(), linear()]
    with pytest.raises(SettingError, match="fits 2 of the models"):
        MixedPrecision(models, [nnx.Optimizer(m, optax.adam(0.1), wrt=nnx.Param) for m in models], FLOAT32)
    with pytest.warns(AmpWarning, match="the same weights"):
        MixedPrecision(models, [optax.sgd(0.1), optax.sgd(0.2)], FLOAT32)


def test_native_runs_in_the_users_own_64_bit_mode():
    expected = jax.jit(jax.grad(loss_fn))(PARAMS, X)["w"]
    with jax.enable_x64(True):
        amp = Functional(optim.SGD(1.0), Policy("float16", loss_scale=128))
        state, report = jax.jit(lambda state: amp.step(state, loss_fn, X))(amp.init(PARAMS))
    assert float(report.grad_norm) == pytest.approx(np.linalg.norm(expected), rel=1e-2)
    np.testing.assert_allclose(PARAMS["w"] - np.asarray(amp.params(state)["w"]), expected, atol=1e-3)


@pytest.mark.long
def test_a_state_and_a_report_can_be_copied_and_pickle_is_told_the_cure():
    amp = Functional(optax.adam(0.1), FLOAT32)
    step = jax.jit(lambda state: amp.step(state, loss_fn, X), donate_argnums=0)
    state, report = step(amp.init(PARAMS))
    best, its_report = copy.deepcopy((state, report))
    with pytest.raises(TypeError, match=r"amp\.save"):
        pickle.dumps(state)
    assert step(state)[1].loss == step(best)[1].loss < its_report.loss == report.loss


def test_parameters_that_would_not_train_as_meant_are_named():
    amp = Functional(optim.SGD(0.1), FLOAT32)
    with pytest.raises(SettingError, match="TrainState"):
        amp.init(TrainState.create(apply_fn=None, params=PARAMS, tx=optax.sgd(0.1)))
    with pytest.warns(AmpWarning, match="'head.temperature' is a Python number"):
        amp.init({**PARAMS, "head": {"temperature": 1.0}})


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        (np.zeros(8, "f"), lambda old: old.sum(), r"in the shape \(\)"),
        (np.int32(0), lambda old: old + 0.5, "which is int32"),
        (0, lambda old: old + 1, "not as a Python number"),
    ],
    ids=["shape", "type", "number"],
)
def test_a_model_state_keeps_its_shapes_and_types(first, then, message):
    amp = Functional(optim.SGD(0.1), FLOAT32)

    def loss(params, kept):
        return loss_fn(params, X), {"seen": then(kept["seen"])}

    with pytest.raises(SettingError, match=message):
        jax.eval_shape(lambda state: amp.step(state, loss), amp.init(PARAMS, model_state={"seen": first}))
