"""Paddle's own optimizers and schedulers, against the same ones in plain dygraph."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle import optimizer as own

from ampbridge import CheckpointError, MixedPrecision, Policy, SettingError, optim
from ampbridge_paddle.testing import programs
from plugins.paddle.support import MODES, Run, in_modes, normal
from support import DATA

X, BAD = normal(8, 4), np.full((8, 4), np.inf, "float32")


def groups(model):
    return [{"params": [model.weight], "learning_rate": 0.5, "weight_decay": 0.3}, {"params": [model.bias]}]


OPTIMIZERS = {
    "Momentum": lambda m: own.Momentum(0.1, parameters=m.parameters(), use_nesterov=True, weight_decay=0.1),
    "Adam": lambda m: own.Adam(0.1, parameters=m.parameters(), weight_decay=0.1, amsgrad=True),
    "AdamW": lambda m: own.AdamW(
        0.1, parameters=m.parameters(), apply_decay_param_fun=lambda n: n == m.weight.name
    ),
    "groups": lambda m: own.AdamW(0.1, parameters=groups(m)),
    **{
        name: lambda m, name=name: getattr(own, name)(0.1, parameters=m.parameters())
        for name in ("Adagrad", "Adadelta", "Adamax", "RMSProp", "Lamb", "NAdam", "RAdam")
    },
}


def squared(model):
    def loss_fn(x):
        y = model(x)
        return paddle.mean(y * y)

    return loss_fn


@pytest.mark.parametrize(("how", "name"), in_modes(OPTIMIZERS))
def test_updates_are_paddles_own_and_a_skip_changes_nothing(how, name):
    with programs.entered(how):
        model = nn.Linear(4, 2)
        run = Run(how, model, squared(model), Policy("float32"), OPTIMIZERS[name](model))
        assert [bool(run.step(x)["skipped"]) for x in (BAD, X, BAD, X)] == [True, False, True, False]
        found = run.amp.master_weights()
    model = nn.Linear(4, 2)
    model.set_state_dict(run.start)
    optimizer = OPTIMIZERS[name](model)
    for _ in range(2):
        squared(model)(paddle.to_tensor(X)).backward()
        optimizer.step()
        optimizer.clear_grad()
    for key, parameter in model.named_parameters():
        np.testing.assert_allclose(found[key], parameter.numpy(), rtol=1e-5)


@pytest.mark.parametrize("optimizer", ["neutral", pytest.param("own", marks=pytest.mark.long)])
def test_paddles_master_weight_case(optimizer):
    x, found = np.random.RandomState(1).random((100, 100)).astype("float16").astype("float32"), {}
    for how in MODES:
        with programs.entered(how):
            model = nn.Linear(100, 100, nn.initializer.Constant(0.5), nn.initializer.Constant(1))
            adamw = (
                optim.AdamW(0.01)
                if optimizer == "neutral"
                else own.AdamW(0.01, parameters=model.parameters())
            )
            amp = MixedPrecision(model, adamw, Policy("float16", level="O2"))
            if how in programs.PROGRAM_MODES:
                paddle.static.Executor().run(paddle.static.default_startup_program())
            step = amp.compile(lambda x, model=model: paddle.mean(model(x)), how)
            run = programs.function(lambda x, step=step: {"loss": step(x).loss})
            found[how] = [float(run(x)["loss"]) for _ in range(4)]
    assert found["dygraph"] == pytest.approx([25.90, 25.39, 24.88, 24.37], abs=0.01)
    assert all(losses == found["dygraph"] for losses in found.values())


def warmed_up(mode):
    model, scheduler = nn.Linear(4, 2), own.lr.LinearWarmup(own.lr.ExponentialDecay(0.1, 0.5), 2, 0.0, 0.1)
    return Run(
        mode,
        model,
        squared(model),
        None,
        own.Adam(scheduler, parameters=model.parameters()),
        scheduler=scheduler,
    )


def test_a_wrapped_scheduler_resumes_in_a_fresh_copy(mode):
    first, second = warmed_up(mode), warmed_up(mode)
    learning_rates = [float(first.step(x)["lr"]) for x in (X, BAD, X, X)]
    second.amp.load_state_dict(first.amp.state_dict())
    for run in (first, second):
        assert learning_rates + [float(run.step(X)["lr"]) for _ in range(2)] == pytest.approx(
            [0, 0.05, 0.05, 0.1, 0.05, 0.025]
        )
    np.testing.assert_array_equal(first.moved(), second.moved())


def test_version_1_with_paddles_optimizer_still_opens():
    model, scheduler = nn.Linear(3, 2), own.lr.ExponentialDecay(0.1, 0.5)
    amp = MixedPrecision(
        model,
        own.AdamW(scheduler, parameters=model.parameters()),
        Policy("float16", level="O2", loss_scale=8),
        scheduler=scheduler,
    )
    amp.load(DATA / "formats" / "checkpoint-1-paddle.safetensors")
    assert amp.state_dict()["optimizer0/beta1_pow_acc/weight"] == pytest.approx(0.9**4)
    assert float(amp.step(squared(model), paddle.ones([1, 3])).lr) == pytest.approx(0.1 / 8)


def test_a_checkpoint_with_another_scheduler_is_refused():
    model = nn.Linear(4, 2)
    amp = MixedPrecision(model, own.Adam(0.1, parameters=model.parameters()), Policy("bfloat16"))
    with pytest.raises(CheckpointError, match="LinearWarmup of ExponentialDecay"):
        amp.load_state_dict(warmed_up("dygraph").amp.state_dict())


def test_a_scheduler_that_is_not_passed_is_the_users_to_step(mode):
    model, scheduler = nn.Linear(4, 2), own.lr.ExponentialDecay(1.0, 0.5)
    run = Run(mode, model, squared(model), None, own.SGD(scheduler, model.parameters()))
    assert [run.step(X)["lr"] for _ in range(2)] == [1, 1]
    scheduler.step()
    assert run.step(X)["lr"] == 0.5


@pytest.mark.parametrize(
    ("make", "scheduler", "message"),
    [
        (lambda p: own.SGD(0.1, p, grad_clip=nn.ClipGradByGlobalNorm(1.0)), None, "clip_norm"),
        (lambda p: own.SGD(0.1, [{"params": p, "grad_clip": nn.ClipGradByValue(1.0)}]), None, "clip_norm"),
        (lambda p: own.LBFGS(parameters=p), None, "closure"),
        (lambda p: paddle.incubate.LookAhead(own.SGD(0.1, p)), None, "wraps another"),
        (lambda p: own.SGD(0.1, nn.Linear(2, 2).parameters()), None, "not in the model"),
        (lambda p: own.SGD(0.1, p), own.lr.StepDecay(0.1, 1), "does not drive"),
        (lambda p: own.SGD(0.1, p), own.lr.ReduceOnPlateau(0.1), "follows a metric"),
        (lambda p: own.SGD(0.1, p), "cosine", "must be a Paddle LRScheduler"),
    ],
)
def test_refusals(make, scheduler, message):
    model = nn.Linear(4, 2)
    with pytest.raises(SettingError, match=message):
        MixedPrecision(model, make(model.parameters()), Policy("float16"), scheduler=scheduler)


class NonNegative(own.SGD):
    def step(self):
        super().step()
        for parameter in self._parameter_list:
            parameter.set_value(parameter.clip(min=0))


def test_a_subclass_with_its_own_step_is_obeyed_or_refused(mode):
    model = nn.Linear(4, 2)
    arguments = mode, model, squared(model), None, NonNegative(0.1, model.parameters())
    if mode == "dygraph":
        Run(*arguments).step(X)
        assert model.weight.min().item() == 0
    else:
        with pytest.raises(SettingError, match="NonNegative has a step method"):
            Run(*arguments)


@pytest.mark.parametrize("kind", ["neutral", "own"])
def test_a_weight_that_is_not_contiguous_trains_and_resumes_as_any_other(kind):
    def trained(value, is_contiguous):
        model = nn.Linear(64, 128, bias_attr=False)
        model.weight.get_tensor()._share_data_with(value.get_tensor())
        assert model.weight.is_contiguous() == is_contiguous
        optimizer = own.AdamW(0.01, parameters=model.parameters()) if kind == "own" else optim.AdamW(0.01)
        amp = MixedPrecision(model, optimizer, Policy("bfloat16"))
        for seed in range(3):
            amp.step(squared(model), paddle.to_tensor(normal(3, 64, seed=seed)))
            amp.load_state_dict(amp.state_dict())
        return model.weight.numpy()

    strided, dense = paddle.to_tensor(normal(128, 64)).T, paddle.to_tensor(normal(128, 64).T.copy())
    np.testing.assert_allclose(trained(strided, False), trained(dense, True), atol=2e-6)
