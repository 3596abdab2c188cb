"""Flax NNX models under `MixedPrecision`. The reference is NNX's own training step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from ampbridge import AmpError, AmpWarning, MixedPrecision, Policy, SettingError, optim

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 8)), jnp.float32)
FLOAT32 = Policy("float32")
modes = pytest.mark.parametrize("mode", ["eager", "jit"])


class Net(nnx.Module):
    def __init__(self, **settings):
        rngs = nnx.Rngs(0)
        self.first, self.norm = nnx.Linear(8, 8, rngs=rngs, **settings), nnx.BatchNorm(8, rngs=rngs)
        self.drop, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 8, rngs=rngs, **settings)
        self.table = jnp.arange(8.0)

    def __call__(self, x, rngs=None):
        return self.head(self.drop(self.norm(self.first(x)), rngs=rngs)) + self.table


class Stack(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2))

    def __call__(self, x):
        return nnx.scan(nnx.remat(lambda x, block: (block(x), None)))(x, self.blocks)[0]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.inner, self.drop = nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.inner(self.drop(x))


def loss_of(model, x, *rest):
    return jnp.mean(model(x, *rest) ** 2)


def values(model):
    leaves = jax.tree.leaves(nnx.state(model))
    return [np.array(jax.random.key_data(x) if x.dtype.name.startswith("key") else x, "d") for x in leaves]


def assert_alike(a, b, tolerance=1e-5):
    for ours, theirs in zip(values(a), values(b), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@nnx.jit
def their_step(model, optimizer, x, *rest):
    loss, gradients = nnx.value_and_grad(loss_of)(model, x, *rest)
    optimizer.update(model, gradients)
    return loss


@modes
@pytest.mark.parametrize("make", [Net, Stack])
def test_weights_statistics_and_generators_move_as_under_nnx(make, mode):
    ours, theirs, transformation = make(), make(), optax.sgd(0.1, momentum=0.9)
    optimizers = [nnx.Optimizer(model, transformation, wrt=nnx.Param) for model in (ours, theirs)]
    step = MixedPrecision(ours, optimizers[0], FLOAT32).compile(lambda x: loss_of(ours, x), mode)
    for _ in range(3):
        assert float(step(X).loss) == pytest.approx(float(their_step(theirs, optimizers[1], X)), rel=1e-5)
    assert_alike(ours, theirs)
    assert_alike(*optimizers)


@modes
def test_the_model_and_its_rngs_may_be_arguments(mode):
    ours, theirs, own, other = Net(), Net(), nnx.Rngs(1), nnx.Rngs(1)
    step, optimizer = (
        MixedPrecision(ours, optim.SGD(0.1), FLOAT32).compile(loss_of, mode),
        nnx.Optimizer(theirs, optax.sgd(0.1), wrt=nnx.Param),
    )
    for _ in range(3):
        step(ours, X, own)
        their_step(theirs, optimizer, X, other)
    assert_alike(ours, theirs)
    assert_alike(own, other)


def test_a_jitted_closure_that_ran_before_does_not_freeze_the_weights():
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    closure = jax.jit(lambda x: loss_of(model, x))
    first = float(closure(X))
    step = MixedPrecision(model, optim.SGD(0.1), FLOAT32).compile(closure)
    assert float(step(X).loss) == pytest.approx(first)
    assert float(step(X).loss) < 0.95 * first


def test_a_skipped_step_puts_statistics_back_and_lets_dropout_go_on():
    model = Net()
    step = MixedPrecision(model, optim.SGD(0.1), Policy("float16")).compile(lambda x: loss_of(model, x))
    count = int(model.drop.rngs.count[...])
    with pytest.warns(AmpWarning, match="not finite"):
        assert step(X * 1e6).skipped
    assert (int(model.drop.rngs.count[...]), float(abs(model.norm.mean[...]).max())) == (count + 1, 0)


@pytest.mark.parametrize("how", ["plain", "around jit", "inside jit", "view"])
def test_evaluation_follows_the_layer_lists(how):
    model = Net()
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2", deny_layers=["head", "norm"]))
    layers = jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(model, nnx.Param)))
    inner = (X.astype(jnp.bfloat16) @ layers["first"]["kernel"].astype(jnp.bfloat16)).astype(jnp.float32)
    expected = inner / np.sqrt(1 + 1e-5) @ layers["head"]["kernel"] + np.arange(8)

    def evaluate(model, x):
        with amp.autocast():
            return (nnx.jit(lambda m, x: m(x)) if how == "around jit" else lambda m, x: m(x))(model, x)

    if how == "view":
        model = nnx.view(model, deterministic=True, use_running_average=True)
    model.eval()
    for _ in range(2):
        output = (nnx.jit(evaluate) if how == "inside jit" else evaluate)(model, X)
        np.testing.assert_allclose(output, expected, rtol=1e-5, atol=1e-6)
    assert amp.step(lambda x: loss_of(amp.models[0], x), X).applied


def test_a_list_reaches_a_layer_that_nnx_has_copied_for_a_scan():
    losses = []
    for policy in (
        FLOAT32,
        Policy("bfloat16", deny_layers="blocks.inner"),
        Policy("bfloat16", deny_layers="*.drop"),
    ):
        model = Stack()
        losses.append(float(MixedPrecision(model, optim.SGD(), policy).compile(loss_of)(model, X).loss))
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)
    assert losses[2] != pytest.approx(losses[0], rel=1e-5)


def test_a_copy_that_the_lists_cannot_reach_is_warned_of():
    model = Net()
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", deny_layers="head"))
    with pytest.warns(AmpWarning, match="copied before"):
        nnx.jit(amp.autocast()(lambda head: head(X)))(model.head)


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_block_in_training_mode_leaves_an_ordinary_model(arithmetic):
    model, reference, call = Net(), Net(), nnx.Linear.__call__
    amp = MixedPrecision(model, optim.SGD(), Policy("float16", arithmetic=arithmetic))
    with amp.autocast():
        model(X)
        made = nnx.Variable(jnp.zeros(()))
    made[...] += 1
    reference(X)
    assert_alike(model, reference, 1e-4)
    assert (model.norm.mean.dtype, nnx.Linear.__call__) == (jnp.float32, call)


@modes
def test_what_is_sown_can_be_popped_and_is_otherwise_dropped(mode):
    class Sowing(Net):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "size", jnp.abs(x).sum())
            return super().__call__(x)

    model = Sowing()
    amp = MixedPrecision(model, optim.SGD(0.1), FLOAT32)
    amp.compile(loss_of, mode)(model, X)
    assert not hasattr(model, "size")
    report = amp.compile(lambda x: (loss_of(model, x), nnx.pop(model, nnx.Intermediate)), mode)(X)
    assert jax.tree.leaves(report.extras) == [pytest.approx(float(jnp.abs(X).sum()))]


def test_weights_outside_wrt_are_frozen():
    model = nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(0))
    before = np.array(model.kernel[...])
    expected = nnx.grad(loss_of, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, X)
    amp = MixedPrecision(model, nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.LoRAParam), FLOAT32)
    assert float(amp.compile(loss_of)(model, X).grad_norm) == pytest.approx(
        float(optax.global_norm(expected))
    )
    assert np.array_equal(model.kernel[...], before)
    assert model.lora.lora_b[...].any()


@pytest.mark.parametrize("own", [False, True], ids=["neutral", "nnx"])
def test_a_model_in_half_trains_beside_masters(own):
    model = Net(param_dtype=jnp.bfloat16)
    before = np.array(model.head.kernel[...], "f")
    optimizer = nnx.Optimizer(model, optax.adam(1e-5), wrt=nnx.Param) if own else optim.Adam(1e-5)
    amp = MixedPrecision(model, optimizer, Policy("bfloat16", level="O2"))
    amp.compile(loss_of)(model, X)
    assert model.head.kernel.dtype == jnp.bfloat16
    assert np.abs(amp.master_weights()["head.kernel"] - before).max() == pytest.approx(1e-5, rel=0.01)


def test_without_masters_the_weights_are_half_until_export():
    model = Stack()
    amp = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16", level="O2", master_weights=False))
    assert amp.compile(loss_of)(model, X).applied
    assert model.blocks.inner.kernel.dtype == jnp.bfloat16
    amp.export()
    assert model.blocks.inner.kernel.dtype == jnp.float32


def test_what_cannot_be_served_is_refused_and_changes_nothing():
    model = Net()
    before, amp = values(model), MixedPrecision(model, optim.SGD(0.1), FLOAT32)

    def growing(x):
        model.late = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        return loss_of(model, x)

    with pytest.raises(AmpError, match="inside a jit.*Functional"):
        jax.jit(lambda x: amp.step(loss_of, model, x).loss)(X)
    with pytest.raises(AmpError, match="gave the model 'late'"):
        amp.step(growing, X)
    with pytest.raises(SettingError, match="one element"):
        amp.compile(model)(X)
    with pytest.raises(SettingError, match="floating-point"):
        amp.compile(lambda x: model(x).argmax())(X)
    with pytest.raises(SettingError, match="static_argnums"):
        amp.compile(loss_of, static_argnums=0)
    with pytest.raises(AmpError, match="enable_x64"):
        jax.jit(
            MixedPrecision(Net(), optim.SGD(), Policy("float16", arithmetic="exact")).autocast()(jnp.sin)
        )(X)
    with pytest.raises(SettingError, match="not built"):
        MixedPrecision(nnx.eval_shape(Net), optim.SGD(), FLOAT32)
    with pytest.raises(SettingError, match="made for another model"):
        MixedPrecision(model, nnx.Optimizer(Stack(), optax.adam(0.1), wrt=nnx.Param), FLOAT32)
    with pytest.raises(SettingError, match="Functional"):
        MixedPrecision({"w": X}, optim.SGD(), FLOAT32)
    for ours, theirs in zip(values(model), before, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert amp.step(loss_of, model, X).applied
