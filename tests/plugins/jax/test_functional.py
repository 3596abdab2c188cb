"""`Functional`, on Equinox, Linen and plain pytrees. The references are optax by hand, and `MixedPrecision`."""

import doctest
import functools
import gc
import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from safetensors.numpy import load_file

from ampbridge import (
    AmpWarning,
    CheckpointError,
    DynamicScale,
    MixedPrecision,
    Policy,
    SettingError,
    TrainingAborted,
    optim,
)
from ampbridge_jax import Functional, Tree, functional, trees
from support import assert_example_learns

RNG = np.random.default_rng(0)
XS = jnp.asarray(RNG.normal(size=(6, 4, 8)), jnp.float32)
PARAMS = {
    "dense": {"w": RNG.normal(0, 0.3, (8, 8)).astype("f"), "b": np.ones(8, "f")},
    "unused": np.ones(8, "f"),
}
FLOAT32 = Policy("float32")


def loss_fn(params, x):
    y = x @ params["dense"]["w"] + params["dense"]["b"]
    return jnp.mean(jax.nn.sigmoid(y) * y), y.argmax(-1)


def scanned(amp, state, xs=XS, function=loss_fn):
    return jax.jit(lambda state, xs: lax.scan(lambda s, x: amp.step(s, function, x), state, xs))(state, xs)


def assert_close(a, b, tolerance=1e-5):
    for ours, theirs in zip(*(jax.tree.leaves(eqx.filter(t, eqx.is_array)) for t in (a, b)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("module", [functional, trees])
def test_the_docstrings_examples(module):
    result = doctest.testmod(module)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_scan_of_steps_is_mixed_precisions_run_and_their_checkpoints_are_one(arithmetic, tmp_path):
    settings = {"accumulate": 2, "clip_norm": 0.1, "ema_decay": 0.5, "arithmetic": arithmetic}
    policy, xs = Policy("float16", level="O2", loss_scale=DynamicScale(2**14), **settings), XS.at[2].mul(500)
    amp, tree = Functional(optim.AdamW(0.1), policy, scheduler=optim.WarmupCosine(0, 4)), Tree(PARAMS)
    run = MixedPrecision(tree, optim.AdamW(0.1), policy, scheduler=optim.WarmupCosine(0, 4))
    step = run.compile(lambda x: loss_fn(tree.params, x))
    expected = [step(x) for x in xs[:5]]
    state, reports = scanned(amp, first := amp.init(PARAMS), xs[:5])
    assert reports.skipped.tolist() == [False, False, False, True, False]
    assert "dense.w" in reports.overflowed
    np.testing.assert_array_equal(reports.extras, [report.extras for report in expected])
    tolerance = 1e-6 * (arithmetic == "native")
    assert_close(reports.loss, jnp.stack([report.loss for report in expected]), tolerance)
    run.save(tmp_path / "run")
    assert_close(amp.params(amp.load(first, tmp_path / "run")), amp.params(state), tolerance)
    amp.save(state, tmp_path / "run")
    run.load(tmp_path / "run")
    state, report = jax.jit(amp.flush)(state)
    assert report.applied
    assert run.flush().applied
    assert_close(amp.params(state), tree.params, tolerance)
    assert_close(amp.params(state, averaged=True)["dense"]["w"], run.averaged_weights()["dense.w"], tolerance)
    assert_close(amp.params(first), PARAMS, 0)
    assert not jax.config.jax_enable_x64


TRANSFORMATIONS = {
    "adamw": optax.chain(
        optax.clip_by_global_norm(0.1),
        optax.adamw(optax.cosine_decay_schedule(0.1, 5), mask={"w": True, "b": False}),
    ),
    "partition": optax.multi_transform(
        {"a": optax.lion(0.01), "b": optax.sgd(0.1, 0.9)}, {"w": "a", "b": "b"}
    ),
    "multi_steps": optax.MultiSteps(optax.adafactor(0.1, min_dim_size_to_factor=4), 2),
    "noise": optax.noisy_sgd(0.1, key=0),
    "plateau": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1, factor=0.5)),
    "muon": optax.contrib.muon(0.02),
    "schedule_free": optax.contrib.schedule_free_sgd(0.1),
}


@pytest.mark.filterwarnings("ignore:A step was skipped")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.long] * (n in ("muon", "schedule_free"))) for n in TRANSFORMATIONS],
)
def test_optax_runs_as_by_hand_and_a_skipped_step_leaves_its_state_alone(name, tmp_path):
    transformation, params = TRANSFORMATIONS[name], PARAMS["dense"]

    def loss(params, x):
        return loss_fn({"dense": params}, x)[0]

    def by_hand(carry, x):
        value, gradients = jax.value_and_grad(loss)(carry[0], x)
        updates, state = optax.with_extra_args_support(transformation).update(
            gradients, carry[1], carry[0], value=value
        )
        return (optax.apply_updates(carry[0], updates), state), None

    amp = Functional(transformation, FLOAT32)
    state, reports = scanned(amp, amp.init(params), jnp.insert(XS, 2, jnp.nan, axis=0), loss)
    assert reports.skipped.sum() == 1
    assert_close(amp.params(state), lax.scan(by_hand, (params, transformation.init(params)), XS)[0][0], 1e-4)
    amp.save(state, tmp_path / "run")
    loaded = amp.load(amp.init(params), tmp_path / "run")
    assert all(
        jnp.array_equal(loaded.arrays[k], x) for k, x in state.arrays.items() if k.startswith("optimizer")
    )


def test_optax_leaves_unused_and_frozen_weights_alone_and_keeps_its_bits_under_exact():
    """The bits are compared eagerly, since LLVM fuses other products and sums in each of two compiled programs."""
    found, had_x64 = [], set()

    def schedule(count):
        had_x64.add(jax.config.jax_enable_x64)
        return optax.cosine_decay_schedule(0.1, 5)(count)

    def loss(params, x):
        return (params["dense"]["w"][:4] * x + params["dense"]["b"]).sum()

    for policy in (FLOAT32, Policy("float32", arithmetic="exact")):
        amp = Functional(optax.adamw(schedule, weight_decay=0.5), policy)
        state = amp.init(PARAMS, frozen="*.b")
        jax.eval_shape(functools.partial(scanned, amp, function=loss), state)
        for x in XS:
            state, _ = amp.step(state, loss, x)
        found.append(amp.params(state))
    assert had_x64 == {False}
    assert_close([found[0]["unused"], found[0]["dense"]["b"]], [np.ones(8)] * 2, 0)
    assert_close(*found, 0)


def test_a_checkpoint_may_have_more_frozen_weights_and_one_with_fewer_is_refused_by_name(tmp_path):
    def kahan(**lists):
        policy = Policy("bfloat16", level="O2", master_weights=False, rounding="kahan", **lists)
        return Functional(optim.Adam(), policy)

    params = {name: {"w": jnp.full((2, 2), 0.3001)} for name in "ab"}
    first, second, path = kahan(deny_layers="a"), kahan(), tmp_path / "run"
    first.save(first.init(params, frozen="a"), path)
    second.save(second.load(second.init(params), path), path)
    saved = load_file(path)
    np.testing.assert_allclose(saved["weight/a.w"] + saved["compensation/a.w"], 0.3001, rtol=2**-15)
    with pytest.raises(CheckpointError, match=r"It trains 'a\.w', which is frozen in this run"):
        second.load(second.init(params, frozen="a"), path)


def test_equinox_with_batch_norm_state():
    class Net(eqx.Module):
        layers: eqx.nn.MLP
        norm: eqx.nn.BatchNorm

        def __call__(self, x, state):
            return self.norm(self.layers(x), state)

    def loss(model, state, x):
        y, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)
        return jnp.mean((y - x) ** 2), state

    model, statistics = eqx.nn.make_with_state(Net)(
        eqx.nn.MLP(8, 8, 8, 1, key=jax.random.key(0)), eqx.nn.BatchNorm(8, "batch", mode="batch")
    )
    (_, expected), gradients = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))(
        model, statistics, XS[0]
    )
    amp = Functional(optax.sgd(0.1), Policy("float16", loss_scale=8, deny_layers="layers"))
    step = eqx.filter_jit(amp.step)
    state, _ = step(amp.init(model, model_state=statistics), loss, XS[0])
    result = step(state, loss, XS[0] * jnp.nan)
    with pytest.warns(AmpWarning, match="not finite"):
        assert result[1].skipped
    assert_close(amp.model_state(result[0]), expected)
    assert_close(amp.params(result[0]), eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)))


def test_linen_with_batch_statistics_and_a_layer_list():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.SelfAttention(2, name="mix")(nn.BatchNorm(use_running_average=False)(x))

    def loss(params, rest, x):
        y, rest = Net().apply({"params": params, **rest}, x, mutable=["batch_stats"])
        return jnp.mean(y**2), rest

    rest = jax.jit(Net().init)(jax.random.key(0), XS[0])
    with pytest.raises(SettingError, match="model_state"):
        Functional(optim.SGD(), FLOAT32).init(rest)
    params = rest.pop("params")
    expected, losses = jax.jit(loss)(params, rest, XS[0]), []
    for denied in ("mix", "mix.*"):  # The second leaves attention's own products in half.
        amp = Functional(optim.SGD(), Policy("bfloat16", level="O2", deny_layers=denied))
        state, report = jax.jit(amp.step, static_argnums=1)(amp.init(params, model_state=rest), loss, XS[0])
        assert_close(amp.model_state(state), expected[1])
        losses.append(float(report.loss))
    assert losses[0] == pytest.approx(float(expected[0]), rel=1e-6)
    assert losses[1] != pytest.approx(float(expected[0]), rel=1e-5)


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_vmap_trains_an_ensemble_with_a_rate_and_a_decision_for_each(arithmetic):
    amp = Functional(optim.SGD(), Policy("float16", loss_scale=DynamicScale(2**14), arithmetic=arithmetic))

    def train(params, lr, x):
        return amp.step(amp.with_lr(amp.init(params), lr), loss_fn, x)

    xs, rates = XS[:3].at[1].mul(500), jnp.array([0.1, 0.2, 0.3])
    states, reports = jax.jit(jax.vmap(train))(jax.tree.map(lambda w: jnp.stack([w] * 3), PARAMS), rates, xs)
    assert reports.scale.tolist() == [2**14, 2**13, 2**14]
    alone, _ = jax.jit(train)(PARAMS, rates[2], xs[2])
    assert_close(jax.tree.map(lambda w: w[2], amp.params(states)), amp.params(alone))
    assert jax.tree.structure(jax.eval_shape(amp.init, PARAMS)) == jax.tree.structure(alone)


def test_a_rate_is_part_of_the_state(tmp_path):
    optimizer = optim.SGD(0.1)
    amp = Functional(optimizer, FLOAT32)
    amp.save(amp.with_lr(first := amp.init(PARAMS), 0.5), tmp_path / "run")
    assert float(scanned(amp, amp.load(first, tmp_path / "run"))[1].lr[0]) == 0.5
    assert optimizer.lr == 0.1
    with pytest.warns(AmpWarning, match="with_lr"):
        optimizer.lr = 1
    with pytest.raises(SettingError, match="inject_hyperparams"):
        (plain := Functional(optax.sgd(0.1), FLOAT32)).with_lr(plain.init(PARAMS), 1)


def test_an_abort_inside_a_scan_is_raised_when_its_reports_are_read():
    amp = Functional(optim.SGD(), Policy("float16", stuck_after=3, on_stuck="raise"))
    state, reports = scanned(amp, amp.init(PARAMS), XS * jnp.nan)
    for read in (lambda: reports.loss, functools.partial(amp.check, state)):
        with pytest.raises(TrainingAborted, match="stuck"):
            read()


def test_diagnose_and_the_first_weights_are_let_go():
    params = {"a": {"w": jnp.eye(8) * 300}, "b": {"w": jnp.eye(8) * 300}}
    amp, watcher = Functional(optim.SGD(), Policy("float16", loss_scale=1)), weakref.ref(params["a"]["w"])
    state = amp.init(params)
    assert amp.diagnose(state, lambda p, x: (x @ p["a"]["w"] @ p["b"]["w"]).mean(), XS[0]).cause == "overflow"
    state, params = jax.tree.map(jnp.copy, state), None
    gc.collect()
    assert watcher() is None


def test_what_cannot_be_served_is_refused(tmp_path):
    amp = Functional(optim.SGD(), FLOAT32)
    state, with_rest = amp.init(PARAMS), amp.init(PARAMS, model_state={"n": jnp.zeros(())})
    amp.save(state, tmp_path / "run")
    refused = {
        "state that init made": lambda: amp.step(PARAMS, loss_fn, XS[0]),
        "another Functional": lambda: Functional(optim.SGD(), FLOAT32).params(state),
        "init made it float32": lambda: amp.step(
            jax.tree.map(lambda x: x.astype("float16"), state), loss_fn, XS[0]
        ),
        "must return .loss, model_state": lambda: amp.step(with_rest, lambda p, rest: rest["n"]),
        "structure of the old": lambda: amp.step(with_rest, lambda p, rest: (rest["n"], None)),
        "inside jit": lambda: jax.jit(lambda state: amp.save(state, tmp_path / "other"))(state),
        "line search": lambda: Functional(optax.lbfgs(), FLOAT32).init(PARAMS),
        "matches no weight": lambda: amp.init(PARAMS, frozen="dens"),
        "no trainable": lambda: amp.init({"steps": jnp.arange(3)}),
        "complex64": lambda: amp.init({"w": jnp.ones(2, jnp.complex64)}),
        "optax schedule": lambda: Functional(
            optax.sgd(1), FLOAT32, scheduler=optax.constant_schedule(1)
        ).init(PARAMS),
    }
    for cause, attempt in refused.items():
        with pytest.raises(SettingError, match=cause):
            attempt()
    with pytest.raises(CheckpointError, match="model_state.n"):
        amp.load(with_rest, tmp_path / "run")


def test_the_equinox_example_learns():
    assert_example_learns("train_equinox.py")
