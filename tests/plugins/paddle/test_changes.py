"""A model that changes in mid-run, against a plain Paddle loop that makes the same change."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle import optimizer as own

from ampbridge import AmpError, AmpWarning, MixedPrecision, Policy, optim
from ampbridge_paddle.testing import programs
from plugins.paddle.support import Run, long_unless, normal, parameter_values

X, FLOAT32 = normal(8, 4), Policy("float32")


def linear(inputs, outputs, seed):
    return nn.Linear(inputs, outputs, nn.initializer.Assign(normal(inputs, outputs, seed=seed) / 4))


def network():
    model = nn.Sequential(("body", linear(4, 4, 0)), ("head", linear(4, 2, 1)))
    model.body.weight.stop_gradient = True
    return model


def loss_of(model):
    return lambda x: paddle.mean((model(x) - 1) ** 2)


def resize(model):
    model.head.weight.data, model.head.bias.data = paddle.to_tensor(normal(4, 2048)), paddle.zeros([2048])
    return []


def put(name, inputs, outputs):
    return lambda model: model.add_sublayer(name, linear(inputs, outputs, 2)).parameters() * (name != "head")


CHANGES = {
    "unfreeze": lambda model: setattr(model.body.weight, "stop_gradient", False),
    "freeze": lambda model: setattr(model.head.weight, "stop_gradient", True),
    "add": put("extra", 2, 3),
    "replace": put("head", 4, 2),
    "replace by a larger": put("head", 4, 2048),
    "resize": resize,
    "remove": lambda model: delattr(model, "head"),
}
"""Each returns the parameters that the user must give to the optimizer."""


def plain_steps(model, optimizers, scheduler, count):
    """Train with one optimizer for each parameter, so that a new parameter starts from nothing."""
    for _ in range(count):
        loss_of(model)(paddle.to_tensor(X)).backward()
        for t in (t for t in model.parameters() if t.grad is not None):
            key = t.name, tuple(t.shape)
            optimizers.setdefault(
                key, own.AdamW(scheduler, parameters=[t], epsilon=1e-4, weight_decay=0.1)
            ).step()
        model.clear_gradients(False)
        scheduler.step()


@pytest.mark.parametrize(
    ("how", "kind", "name"),
    [
        long_unless(how == "dygraph" or (turn % 3 == 1 and kind == "groups"), how, kind, name)
        for how in ("dygraph", "to_static")
        for kind in ("neutral", "flat", "groups")
        for turn, name in enumerate(CHANGES)
    ],
)
def test_training_goes_on_as_in_plain_paddle(how, kind, name):
    model, scheduler = network(), own.lr.ExponentialDecay(0.1, 0.9)
    if kind == "neutral":
        optimizer, scheduler = optim.AdamW(0.1, eps=1e-4, weight_decay=0.1, variant="paddle"), None
    else:
        held = [{"params": layer.parameters()} for layer in model] if kind == "groups" else model.parameters()
        optimizer = own.AdamW(scheduler, parameters=held, epsilon=1e-4, weight_decay=0.1)
    step = MixedPrecision(model, optimizer, FLOAT32, scheduler=scheduler).compile(loss_of(model), how)
    twin, state = (
        network(),
        ({}, own.lr.LambdaDecay(0.1, lambda step: 1.0 if kind == "neutral" else 0.9**step)),
    )
    for change in (CHANGES[name], None):
        for _ in range(3):
            step(paddle.to_tensor(X))
        plain_steps(twin, *state, 3)
        if change and (change(twin), added := change(model)) and added and kind != "neutral":
            optimizer._add_param_group(
                {"params": added}
            ) if kind == "groups" else optimizer._parameter_list.extend(added)
    found, true = parameter_values(model), parameter_values(twin)
    assert found.keys() == true.keys()
    for key in true:
        np.testing.assert_allclose(found[key], true[key], atol=2e-5)


def test_a_new_layer_that_no_optimizer_holds_is_warned_of():
    model = network()
    amp = MixedPrecision(model, own.SGD(0.1, model.parameters()), FLOAT32)
    CHANGES["add"](model)
    with pytest.warns(AmpWarning, match="extra.weight"):
        amp.step(loss_of(model), paddle.to_tensor(X))


@pytest.mark.parametrize("name", ["unfreeze", "freeze", "replace"])
def test_a_multi_tensor_optimizer_follows(name):
    def trained(**settings):
        model = network()
        amp = MixedPrecision(model, own.Adam(0.1, parameters=model.parameters(), **settings), FLOAT32)
        for change in (CHANGES[name], id):
            amp.step(loss_of(model), paddle.to_tensor(X))
            change(model)
        return np.concatenate([value.ravel() for value in amp.master_weights().values()])

    np.testing.assert_allclose(trained(use_multi_tensor=True), trained(), atol=1e-6)


@pytest.mark.parametrize("how", ["dygraph", "to_static"])
def test_a_replacement_takes_over_its_groups_rate_and_its_decay(how):
    model = nn.Sequential(("head", linear(4, 2, 0)))
    decaying = [model.head.weight.name]
    groups = [{"params": model.parameters(), "learning_rate": 0.5}]
    optimizer = own.AdamW(
        0.2, parameters=groups, weight_decay=1.0, apply_decay_param_fun=decaying.__contains__
    )
    step = MixedPrecision(model, optimizer, FLOAT32).compile(lambda x: model(x).sum() * 0, how)
    model.head = nn.Linear(4, 2, nn.initializer.Constant(1), nn.initializer.Constant(1))
    step(paddle.to_tensor(X))
    assert (model.head.weight[0, 0].item(), model.head.bias[0].item()) == pytest.approx((0.9, 1))


def with_adam(mode, frozen):
    model = network()
    model.body.weight.stop_gradient = frozen
    return Run(mode, model, loss_of(model), FLOAT32, own.Adam(0.1, parameters=model.parameters()))


def test_a_checkpoint_from_before_a_weight_was_unfrozen_loads(mode):
    first, second = with_adam(mode, True), with_adam(mode, False)
    first.step(X)
    for _ in range(2):
        second.step(X)
    second.amp.load_state_dict(first.amp.state_dict())
    second.step(X)
    # Adam's first step is the learning rate, whatever the gradient.
    moved = second.amp.master_weights()["body.weight"] - first.amp.master_weights()["body.weight"]
    np.testing.assert_allclose(abs(moved), 0.1, rtol=1e-4)


def test_a_checkpoint_with_the_moments_of_a_frozen_weight_loads():
    first, second = with_adam("dygraph", False), with_adam("dygraph", True)
    first.step(X)
    second.amp.load_state_dict(first.amp.state_dict())
    second.model.body.weight.stop_gradient = False
    for run in (first, second):
        run.step(X)
    np.testing.assert_array_equal(first.moved(), second.moved())


@pytest.mark.parametrize("early", [False, True])
def test_unfreezing_everything_leaves_running_statistics_what_they_are(early):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4))
    amp = (
        None
        if early
        else MixedPrecision(model, own.SGD(0.1, model.parameters()), Policy("bfloat16", level="O2"))
    )
    for parameter in model.parameters():
        parameter.trainable = True
    amp = amp or MixedPrecision(model, own.SGD(0.1, model.parameters()), Policy("bfloat16", level="O2"))
    assert bool(amp.step(loss_of(model), paddle.to_tensor(X * np.nan)).skipped)
    assert model[1]._mean.tolist() == [0] * 4


def test_a_layer_that_the_forward_pass_builds_trains_at_once():
    model = nn.LayerList([linear(4, 4, 0)])
    amp = MixedPrecision(model, optim.SGD(0.5), Policy("bfloat16", arithmetic="exact"))

    def loss_fn(x):
        model.append(nn.Linear(4, 1))
        return model[1](model[0](x)).mean()

    amp.step(loss_fn, paddle.to_tensor(X))
    assert model[1].bias.tolist() == [-0.5]


@pytest.mark.parametrize("graph", programs.PROGRAM_MODES)
def test_a_program_refuses_a_change_by_name(graph):
    with programs.entered(graph):
        run = with_adam(graph, True)
        run.model.body.weight.stop_gradient = False
        with pytest.raises(AmpError, match=r"'body\.weight' was unfrozen"):
            run.step(X)
