"""Emulated products: what they keep for the backward pass, and that a whole step's shorter way changes nothing."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from ampbridge import AmpError, MixedPrecision, Policy, optim
from plugins.paddle.support import allocated, half, normal


def run_of(model, level="O2"):
    return MixedPrecision(model, optim.SGD(0.0), Policy("float16", level=level, loss_scale=1))


def stack(layer, activation):
    return nn.Sequential(*[make() for make in (layer, activation) * 8])


HELD = {
    "relu": (lambda: stack(lambda: nn.Linear(128, 128), nn.ReLU), (512, 128)),
    "tanh": (lambda: stack(lambda: nn.Linear(128, 128), nn.Tanh), (512, 128)),
    "large weights": (lambda: stack(lambda: nn.Linear(512, 512), nn.GELU), (32, 512)),
    "convolutions": (lambda: stack(lambda: nn.Conv2D(8, 8, 3, padding=1), nn.ReLU), (4, 8, 32, 32)),
    "encoder": (lambda: nn.TransformerEncoderLayer(128, 2, 256, 0.0), (4, 64, 128)),
}


@pytest.mark.parametrize("whole", [True, False], ids=["step", "autocast"])
@pytest.mark.parametrize("name", HELD)
def test_the_backward_pass_holds_little_more_than_in_float32(name, whole):
    make, shape = HELD[name]
    model, x, held = make(), paddle.to_tensor(normal(*shape)), []

    def loss_fn():
        before = allocated()
        loss = model(x * 1).mean()
        held.append(allocated() - before)
        return loss

    loss_fn()
    amp = run_of(model)
    if whole:
        amp.step(loss_fn)
    else:
        with amp.autocast():
            loss_fn()
    assert 2**19 < held[1] <= 1.1 * held[0]


def gradients(model, loss_fn, whole, level="O2"):
    seen = {}
    policy = Policy("float16", level=level, loss_scale=1)
    amp = MixedPrecision(model, optim.SGD(0.0), policy, edit_gradients=seen.update)
    if whole:
        amp.step(loss_fn)
    else:
        with amp.autocast():
            loss = loss_fn()
        amp.backward(loss)
        amp.update()
    return {name: gradient.numpy() for name, gradient in seen.items()}


def eighths(*shape, seed=0):
    """Values that need rounding, and whose rounded products add up exactly in any order."""
    return (np.round(normal(*shape, seed=seed) * 4) / 8 * (1 + 2**-13)).astype("float32")


@pytest.mark.parametrize("whole", [True, False], ids=["step", "autocast"])
@pytest.mark.parametrize("size", [3, 128], ids=["small", "large"])
@pytest.mark.parametrize("written", [False, True])
def test_gradients_are_those_of_the_rounded_operands(size, whole, written):
    x, w, g = (
        eighths(*shape, seed=len(shape)) for shape in ((2, size, size), (size, size), (2, 1, size, size))
    )
    model = nn.Linear(size, size, nn.initializer.Assign(w))
    model.x = model.create_parameter(x.shape, nn.initializer.Assign(x))

    def loss_fn():
        given = (model.x + paddle.zeros([2, 2, size, size]))[0].clone()  # It is an activation now.
        loss = (model(given) * paddle.to_tensor(g[:, 0])).sum()
        if written:
            given.scale_(5)
        return loss

    found, (x, w, g) = gradients(model, loss_fn, whole), map(half, (x, w, g[:, 0]))
    np.testing.assert_array_equal(found["x"], half(g @ w.T))
    np.testing.assert_array_equal(found["weight"], half(np.einsum("bij,bik->jk", x, g)))
    np.testing.assert_array_equal(found["bias"], half(g.sum((0, 1))))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("right", [(2, 4, 4), (4, 4), (1, 4, 4)])
def test_a_product_of_activations_has_the_same_gradients_in_a_whole_step(right, transposed):
    model = nn.LayerList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def loss_fn():
        x, y = (
            layer(paddle.to_tensor(normal(*shape)))
            for layer, shape in zip(model, ((2, 3, 4), right), strict=True)
        )
        return paddle.matmul(x, y, transpose_y=transposed).sin().sum()

    whole, in_parts = (gradients(model, loss_fn, whole) for whole in (True, False))
    for name, gradient in in_parts.items():
        np.testing.assert_allclose(whole[name], gradient, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("size", [3, 128], ids=["small", "large"])
@pytest.mark.parametrize("of", ["input", "last weight", "all but one bias"])
def test_a_penalty_on_some_gradients_is_near_float32(of, size):
    model = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size), nn.Tanh())

    def loss_fn():
        x = paddle.to_tensor(half(normal(size, size)), stop_gradient=False)
        inputs = {"input": [x], "last weight": [model[2].weight]}.get(of, [x, *model.parameters()[:3]])
        return sum(g.square().mean() for g in paddle.grad(model(x).sum(), inputs, create_graph=True)) / size

    found = gradients(model, loss_fn, whole=True, level="O1")
    loss_fn().backward()
    for name, parameter in model.named_parameters():
        true = parameter.grad.numpy()
        assert np.linalg.norm(found[name] - true) < 0.05 * np.linalg.norm(true)


def test_a_large_relu_passes_nan_and_its_result_may_be_written():
    model = nn.Linear(1, 1, nn.initializer.Constant(1), False)
    x = paddle.to_tensor(np.resize(np.float32([1, -1]), (2**14, 1)))
    assert gradients(model, lambda: F.relu(model(x)).scale_(-1).mean(), True)["weight"] == -0.5
    assert run_of(model).step(lambda: F.relu(model(x * np.nan)).mean()).forward_fault


def test_an_operand_that_is_changed_after_the_block_is_refused():
    model, x = nn.Linear(128, 1), paddle.ones([128, 128])
    amp = run_of(model)
    with amp.autocast():
        loss = model(x).mean()
    x.scale_(2)
    with pytest.raises(AmpError, match="changed in place"):
        amp.backward(loss)
