"""What users do to gradients around a step, and runs that work side by side."""

import copy
import threading
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from ampbridge import AmpError, AmpWarning, MixedPrecision, Policy, optim
from plugins.paddle.support import fits_half, normal, parameter_values

X = normal(8, 4)
SCALED = Policy("float16", loss_scale=128)

TAMPERING = {
    "clamped": lambda model, _: model.weight.grad.data.clip_(-1, 1),
    "clipped by norm": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1),
    "clipped by value": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1),
    "replaced": lambda model, _: setattr(model.bias, "grad", paddle.zeros([4])),
    "zeroed": lambda _, optimizer: optimizer.clear_grad(),
    "removed": lambda model, _: model.bias.clear_gradient(False),
    "stepped": lambda _, optimizer: optimizer.step(),
    "minimized": lambda _, optimizer: optimizer.minimize(paddle.ones([])),
}


@pytest.mark.parametrize("is_ours", [True, False], ids=["the run's optimizer", "another"])
@pytest.mark.parametrize("name", TAMPERING)
def test_touching_the_scaled_gradients_is_an_error_and_harms_nothing(name, is_ours):
    model, x = nn.Linear(4, 4), paddle.to_tensor(X)
    optimizer, start = paddle.optimizer.AdamW(0.1, parameters=model.parameters()), parameter_values(model)
    amp = MixedPrecision(model, optimizer if is_ours else optim.SGD(0.1), SCALED)
    with amp.autocast():
        amp.backward(model(x).mean())
    with pytest.raises(AmpError, match="scaled"):  # noqa: PT012 - either of the two may notice
        TAMPERING[name](model, optimizer)
        amp.update()
    np.testing.assert_equal(parameter_values(model), start)
    assert bool((amp.update() if amp.awaits_update else amp.step(lambda: model(x).mean())).applied)


def test_a_copy_and_a_dropped_run_leave_optimizers_free():
    model, x = nn.Linear(4, 1, bias_attr=nn.initializer.Constant(0)), paddle.to_tensor(X)
    amp = MixedPrecision(model, optim.SGD(0.1), SCALED)
    amp.backward(model(x).mean())
    twin = copy.deepcopy(model)
    del amp
    for each in (twin, model):
        each.clear_gradients()
        each(x).mean().backward()
        paddle.optimizer.SGD(0.5, each.parameters()).step()
        assert each.bias.item() == -0.5


def test_a_hook_on_a_weight_is_warned_of_once_if_the_loss_is_scaled():
    model, seen = nn.Linear(1, 1), []
    with warnings.catch_warnings():
        warnings.simplefilter("error", AmpWarning)
        early = MixedPrecision(model, optim.SGD(0.1), SCALED)
        early.step(lambda: 2 * model.weight.sum())
        model.weight.register_hook(lambda gradient: seen.append(gradient.item()))
        unscaled = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16", level="O2"))
        unscaled.step(lambda: 2 * model.weight.sum())
    assert seen == [2]
    with pytest.warns(AmpWarning, match="'weight'.*loss scale"):
        MixedPrecision(model, optim.SGD(0.1), SCALED)
    with pytest.warns(AmpWarning, match="'weight'.*loss scale") as caught:
        [early.step(lambda: 2 * model.weight.sum()) for _ in range(2)]
    assert len(caught) == 1
    with pytest.warns(AmpWarning, match="does not call"):
        unscaled.compile(lambda x: model(x).sum())(paddle.ones([1, 1]))


def test_a_loss_through_another_runs_model_leaves_that_runs_gradients_alone():
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1, bias_attr=nn.initializer.Constant(0))
    ours, theirs = (MixedPrecision(model, optim.SGD(0.5), SCALED) for model in (generator, critic))
    theirs.backward(critic(paddle.to_tensor(X)).mean())
    ours.backward(critic(generator(paddle.to_tensor(X))).sum())  # Autocast never saw this one.
    assert bool(ours.update().applied)
    theirs.update()
    assert critic.bias.item() == -0.5


def test_two_runs_on_one_model_keep_their_own_lists():
    model, x = nn.Sequential(nn.Linear(4, 4)), paddle.to_tensor(X)
    first, second = (
        MixedPrecision(model, optim.SGD(0.1), Policy("float16", deny_layers=["0"])) for _ in "12"
    )
    third = MixedPrecision(model, optim.SGD(0.1), Policy("float16", level="O2"))
    first.step(lambda: model(x).mean())
    first.export()
    outputs = [amp.step(lambda: (model(x).mean(), model(x))).extras for amp in (second, third)]
    assert [fits_half(y.numpy()) for y in outputs] == [False, True]


@pytest.mark.parametrize("in_parts", [False, True])
def test_runs_in_two_threads_have_the_bits_that_they_have_alone(in_parts):
    def train(index, meet):
        model = nn.Linear(4, 4, nn.initializer.Assign(normal(4, 4, seed=index)))
        policy = Policy(("float16", "bfloat16")[index], level="O2", arithmetic=("native", "exact")[index])
        optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters()) if index else optim.SGD(0.1)
        amp = MixedPrecision(model, optimizer, policy)

        def loss_fn():
            y = model(paddle.to_tensor(X))
            y.register_hook(
                lambda gradient: (meet(), gradient)[1]
            )  # Both are in their backward passes at once.
            with paddle.amp.auto_cast(enable=bool(index), dtype=policy.dtype):
                meet()
                return (y * model(y)).mean() * 1e-3

        for _ in range(5):
            if in_parts:
                with amp.autocast():
                    amp.backward(loss_fn())
                meet()
                amp.update()
            else:
                amp.step(loss_fn)
        return amp.master_weights()

    barrier, found = threading.Barrier(2, timeout=20), {}
    threads = [threading.Thread(target=lambda i=i: found.update({i: train(i, barrier.wait)})) for i in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_equal(found, {index: train(index, bool) for index in (0, 1)})


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(143), MemoryError("no room")], ids=repr)
@pytest.mark.parametrize("place", ["hook", "recomputed block"])
def test_an_interrupt_in_the_backward_pass_stays_what_it_is(place, error):
    model, calls = nn.Linear(4, 4), []

    def fail(value):
        calls.append(value)
        if place == "hook" or len(calls) == 2:
            raise error
        return value * 2

    def loss_fn(y):
        y = model(y)
        return (y.register_hook(fail) and y if place == "hook" else recompute(fail, y)).mean()

    amp = MixedPrecision(model, optim.SGD(0.1), SCALED)
    with pytest.raises(type(error)) as raised:
        amp.step(loss_fn, paddle.to_tensor(X))
    assert raised.value.args == error.args
    assert bool(amp.step(lambda: model(paddle.to_tensor(X)).mean()).applied)
