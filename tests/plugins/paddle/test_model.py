"""The model stays an ordinary one, and its own settings are obeyed or refused."""

import copy
import importlib
import pickle

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.regularizer import L1Decay, L2Decay

from ampbridge import AmpError, MixedPrecision, Policy, SettingError, optim, record
from ampbridge_paddle.testing import programs
from plugins.paddle.support import Run, fits_half, in_modes, normal, parameter_values

X = normal(8, 4)
O2 = Policy("bfloat16", level="O2")


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 4), nn.BatchNorm1D(4)

    def forward(self, x):
        return self.norm(self.first(x))


def test_names_are_the_structured_ones(mode):
    model = Net()
    run = Run(mode, model, model)
    assert list(run.amp.master_weights()) == ["first.weight", "first.bias", "norm.weight", "norm.bias"]
    assert {"buffer/norm._mean", "buffer/norm._variance"} <= run.amp.state_dict().keys()


@pytest.mark.parametrize("how", ["dygraph", "to_static"])
@pytest.mark.parametrize("export", [False, True])
def test_the_model_predicts_copies_saves_and_loads(tmp_path, how, export):
    model, x = Net(), paddle.to_tensor(X)
    run = Run(how, model, lambda x: paddle.mean(model(x) ** 3), O2)
    run.step(X)
    if export:
        run.amp.export()
    twin, fresh = copy.deepcopy(model), Net()
    paddle.save(model.state_dict(), str(tmp_path / "model.pdparams"))
    fresh.set_state_dict(paddle.load(str(tmp_path / "model.pdparams")))
    expected = model(x).numpy()
    model.first.weight.set_value(normal(4, 4))
    np.testing.assert_array_equal(twin(x).numpy(), expected)
    np.testing.assert_array_equal(fresh(x).numpy(), expected)


def test_a_plain_loop_a_decay_between_steps_and_a_dropped_run_all_reach_the_masters():
    model, x = nn.Linear(1, 1, nn.initializer.Constant(1), False), paddle.ones([1, 1])
    optimizer = paddle.optimizer.SGD(1e-4, model.parameters())
    amp, true = MixedPrecision(model, optimizer, O2), 1.0
    for _ in range(10):
        with amp.autocast():
            model(x).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        amp.step(lambda: model(x).sum())
        with paddle.no_grad():
            model.weight.scale_(0.999)
        true = (true - 2e-4) * 0.999
    del amp
    assert model.weight.item() == pytest.approx(true, abs=2e-6)


@pytest.mark.parametrize("mark", ["excluded_layers", "_keep_in_fp32_modules"])
def test_a_layer_that_the_model_keeps_in_float32_is_denied(mode, mark):
    model = nn.LayerDict({name: nn.Linear(4, 4) for name in ("wo", "two")})
    if mark == "excluded_layers":
        importlib.import_module("paddle.amp.auto_cast").set_excluded_layers([model], model["wo"])
    else:
        model._keep_in_fp32_modules = ["wo"]

    def loss_fn(x):
        outputs = {name: layer(x) for name, layer in model.items()}
        return paddle.mean(outputs["wo"] + outputs["two"]), outputs

    run = Run(mode, model, loss_fn, Policy("float16", level="O2"))
    found = run.step(X)
    np.testing.assert_allclose(found["wo"], X @ run.start["wo.weight"] + run.start["wo.bias"], atol=1e-6)
    assert fits_half(found["two"])


def unpickled(layer):
    """Paddle's pickles bring a layer's parameters back as plain tensors."""
    try:
        return pickle.loads(pickle.dumps(layer))
    except TypeError:
        pytest.skip("This Paddle cannot pickle a parameter.")


@pytest.mark.parametrize(
    ("how", "arithmetic", "level", "own"),
    [
        ("dygraph", "exact", "O1", False),
        ("dygraph", "exact", "O2", True),
        ("dygraph", "native", "O2", False),
        ("to_static", "exact", "O2", True),
    ],
)
def test_an_unpickled_model_trains_with_the_same_bits(how, arithmetic, level, own):
    def trained(model):
        def loss_fn(x):
            return paddle.mean((model(x) @ model.first.weight.T + model.first.bias) ** 3)

        optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters()) if own else None
        run = Run(how, model, loss_fn, Policy("bfloat16", level=level, arithmetic=arithmetic), optimizer)
        return [run.step(X)["loss"] for _ in range(2)], run.amp.master_weights()

    np.testing.assert_equal(trained(unpickled(Net())), trained(Net()))


@pytest.mark.parametrize("how", ["dygraph", "to_static"])
def test_an_unpickled_teacher_outside_the_run_gives_the_same_bits(how):
    def loss_with(teacher):
        model, policy = nn.Linear(4, 4), Policy("bfloat16", arithmetic="exact", deny_ops=["matmul"])
        return Run(how, model, lambda x: paddle.mean(model(x) * teacher(x)), policy).step(X)["loss"]

    teacher = nn.Sequential(nn.Linear(4, 4))
    assert loss_with(unpickled(teacher)) == loss_with(teacher)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_that_is_already_half(dtype):
    model = nn.Linear(1, 1, nn.initializer.Constant(1), False)
    model.to(dtype=dtype)
    with pytest.raises(SettingError, match="level='O2'"):
        MixedPrecision(model, optim.SGD(1e-4), Policy(dtype))
    policy = Policy(dtype, level="O2", loss_scale=1)
    amp = MixedPrecision(model, paddle.optimizer.SGD(1e-4, model.parameters()), policy)
    for _ in range(100):
        amp.step(lambda x: model(x).sum(), paddle.ones([1, 1]).astype(dtype))
    assert amp.master_weights()["weight"].item() == pytest.approx(0.99, abs=1e-5)
    amp.export()
    assert model.weight.dtype == getattr(paddle, dtype)
    assert model.weight.astype("float32").item() == pytest.approx(0.99, abs=2e-3)


def test_an_unbuilt_model_is_refused():
    with paddle.LazyGuard():
        model = nn.Linear(4, 4)
    with pytest.raises(SettingError, match="not built"):
        MixedPrecision(model, optim.SGD(0.1), O2)


def with_attributes():
    attributes = [
        {"learning_rate": 0.0},
        {"learning_rate": 0.5, "regularizer": L2Decay(0.3)},
        {"regularizer": L1Decay(0.2)},
        {},
    ]
    return nn.Sequential(*(nn.Linear(4, 4, paddle.ParamAttr(**given), False) for given in attributes))


RULES = {
    "SGD": (
        lambda: optim.SGD(0.1, momentum=0.9, weight_decay=0.05),
        lambda held: paddle.optimizer.Momentum(0.1, parameters=held, weight_decay=0.05),
    ),
    "AdamW": (
        lambda: optim.AdamW(0.1, weight_decay=0.05, variant="paddle"),
        lambda held: paddle.optimizer.AdamW(0.1, parameters=held, weight_decay=0.05),
    ),
}


@pytest.mark.parametrize(("how", "rule"), in_modes(RULES))
def test_a_neutral_optimizer_obeys_param_attr_as_paddles_own_does(how, rule):
    neutral, own = RULES[rule]
    with programs.entered(how):
        model = with_attributes()
        run = Run(how, model, lambda x: paddle.mean(model(x)), Policy("float32"), neutral())
        for _ in range(3):
            run.step(X)
        found = run.amp.master_weights()
    plain = with_attributes()
    plain.set_state_dict(run.start)
    optimizer = own(plain.parameters())
    for _ in range(3):
        plain(paddle.to_tensor(X)).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    np.testing.assert_array_equal(found["0.weight"], run.start["0.weight"])
    for name, value in parameter_values(plain).items():
        np.testing.assert_allclose(found[name], value, atol=1e-5)


def test_a_parameters_rate_may_change_in_mid_run():
    model = nn.Linear(4, 1)
    amp = MixedPrecision(model, optim.SGD(1.0), O2)
    for factor in (1.0, 0.25):
        model.bias.optimize_attr["learning_rate"] = factor
        amp.step(lambda: model.bias.sum())
    assert model.bias.item() == -1.25


def test_param_attr_that_cannot_be_obeyed_is_refused():
    class Squared(L2Decay):
        def __call__(self, parameter, gradient, block):
            return parameter * parameter

    model = nn.Linear(4, 4, paddle.ParamAttr(regularizer=Squared()), paddle.ParamAttr(need_clip=False))
    with pytest.raises(SettingError, match="'weight' has a regularizer"):
        MixedPrecision(model, optim.SGD(0.1), O2)
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    with pytest.raises(SettingError, match="'bias' has need_clip=False"):
        MixedPrecision(model, optimizer, Policy("bfloat16", clip_norm=1.0))
    assert MixedPrecision(model, optimizer, O2).is_running


@pytest.mark.parametrize("how", ["dygraph", "to_static"])
def test_a_buffer_that_is_bound_anew_keeps_its_type_and_is_put_back(how):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("total", paddle.zeros([4]))

        def forward(self, x):
            self.total = self.total + x.sum(0)
            return paddle.mean(x @ self.weight + self.total.reshape([1, 4]))

    model = Counting()
    run = Run(how, model, model, Policy("bfloat16", arithmetic="exact"))
    run.step(np.ones((2, 4), "float32"))
    assert run.step(np.full((2, 4), np.inf, "float32"))["skipped"]
    assert model.total.dtype == paddle.float32
    assert model.total.tolist() == [2] * 4


def test_gradients_that_were_never_scaled_or_were_changed_are_refused():
    model, x = nn.Linear(4, 4), paddle.to_tensor(X)
    amp, start = MixedPrecision(model, optim.SGD(0.1), O2), parameter_values(model)
    model(x).mean().backward()
    with pytest.raises(AmpError, match="never scaled"):
        amp.step(lambda: model(x).mean())
    with amp.autocast():
        amp.backward(model(x).mean())
    model(x).mean().backward()
    with pytest.raises(AmpError, match="was changed"):
        amp.update()
    np.testing.assert_equal(parameter_values(model), start)
    assert bool(amp.step(lambda: model(x).mean()).applied)


@pytest.mark.parametrize("how", ["dygraph", "to_static"])
def test_two_runs_whose_losses_share_a_model(how):
    generator, discriminator = nn.Linear(4, 4), nn.Linear(4, 1)
    runs = [
        Run(how, model, lambda x: discriminator(generator(x)).mean(), O2)
        for model in (generator, discriminator)
    ]
    for run in runs * 2:
        assert not run.step(X)["skipped"]
    assert all(run.moved().all() for run in runs)


def test_recording_outputs_does_not_change_how_a_tied_weight_is_rounded(tmp_path):
    ids, ends = paddle.to_tensor(np.arange(20).reshape(4, 5) % 11), []
    for outputs in ((), [1]):
        model = nn.Embedding(11, 8)
        model.weight.set_value(normal(11, 8))
        amp = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16", level="O2", arithmetic="exact"))
        with record(amp, tmp_path / "run", outputs=outputs):
            amp.step(lambda model=model: ((model(ids) @ model.weight.T) ** 2).mean())
        ends.append(amp.master_weights()["weight"])
    np.testing.assert_array_equal(*ends)
