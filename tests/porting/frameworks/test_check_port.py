"""`check_port` on right ports, and on ports with one mistake each."""

import random
import sys
from collections import OrderedDict

import keras
import numpy as np
import paddle
import pytest
import tensorflow as tf
import torch
from keras import layers as kl
from paddle import nn as pn
from torch import nn as tn

from ampbridge import MixedPrecision, Policy, SettingError, check_port, copy_weights, optim
from porting.frameworks.helpers import built, scrambled

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")
RNG = np.random.default_rng(0)
IMAGES = [(RNG.normal(size=(4, 3, 8, 8)), RNG.normal(size=(4, 2))) for _ in range(3)]
ROWS = [(RNG.normal(size=(4, 6)), RNG.normal(size=(4, 6))) for _ in range(3)]


def squared(model, times=1):
    """The model with a mean squared error, in its own framework. Keras is given images with their channels last."""

    def loss(x, y):
        if isinstance(model, keras.Layer):
            x = tf.transpose(x, (0, 2, 3, 1)) if x.ndim == 4 else x
            return tf.reduce_mean((model(x, training=True) - y) ** 2) * times
        return ((model(x) - y) ** 2).mean() * times

    return model, loss


def convnet():
    layers = {"conv": tn.Conv2d(3, 4, 3, 1, 1), "norm": tn.BatchNorm2d(4), "gelu": tn.GELU()}
    layers |= {"pool": tn.MaxPool2d(2), "drop": tn.Dropout(0.25), "down": tn.Conv2d(4, 4, 3, 2, 1)}
    return scrambled(tn.Sequential(OrderedDict(**layers, flat=tn.Flatten(), head=tn.Linear(16, 2))))


def keras_convnet(**changes):
    layers = {
        "conv": kl.Conv2D(4, 3, padding="same"),
        "norm": kl.BatchNormalization(momentum=0.9, epsilon=1e-5),
        "gelu": kl.Activation("gelu"),
        "pool": kl.MaxPooling2D(2),
        "drop": kl.Dropout(0.25),
        "pad": kl.ZeroPadding2D(1),
        "down": kl.Conv2D(4, 3, 2),
        "flat": kl.Flatten(),
        "head": kl.Dense(2),
    }
    return built(*filter(None, (layers | changes).values()), shape=(8, 8, 3))


def paddle_convnet():
    features = pn.Conv2D(3, 4, 3, 1, 1), pn.BatchNorm2D(4), pn.GELU(), pn.MaxPool2D(2), pn.Dropout(0.25)
    return pn.Sequential(*features, pn.Conv2D(4, 4, 3, 2, 1), pn.Flatten(), pn.Linear(16, 2))


def state(model):
    if isinstance(model, keras.Layer):
        return [variable.numpy().tobytes() for variable in model.variables]
    return [tensor.numpy().tobytes() for tensor in model.state_dict().values()]


def generators():
    paddles = paddle.get_rng_state()[0].current_seed()
    return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist(), paddles


@pytest.mark.parametrize("make", [keras_convnet, paddle_convnet])
def test_a_right_port_matches_and_both_end_as_they_began(make, tmp_path):
    original, port = convnet(), make()
    before = state(original), state(port), generators()
    result = check_port(squared(original), squared(port), iter(IMAGES))
    assert (result.match, bool(result), result.first_difference) == (True, True, None)
    assert str(result).startswith("Match: 3 steps agree bit for bit.")
    assert len(set(result.comparison.a.losses)) == 3
    assert (state(original), state(port), generators()) == before
    assert not MixedPrecision.running() or all(run.models[0] is not port for run in MixedPrecision.running())
    result.html(tmp_path / "page.html")
    assert "3 steps agree bit for bit" in (tmp_path / "page.html").read_text()

    copy_weights(original, port, result.pairing)
    x = IMAGES[0][0].astype("float32")
    if make is keras_convnet:
        y = port(np.moveaxis(x, 1, -1))
    else:
        port.eval()
        y = port(paddle.to_tensor(x))
    np.testing.assert_allclose(y.numpy(), original.eval()(torch.tensor(x)).detach(), atol=1e-5)


MISTAKES = {
    "epsilon": (
        {"norm": lambda: kl.BatchNormalization(momentum=0.9)},
        "forward",
        "norm",
        "epsilon 1e-05 in the original and 0.001",
    ),
    "momentum": (
        {"norm": lambda: kl.BatchNormalization(epsilon=1e-5)},
        "update",
        "norm.mean",
        "momentum 0.9 in the original and 0.99",
    ),
    "gelu": (
        {"gelu": lambda: kl.Activation(lambda x: keras.activations.gelu(x, True))},
        "forward",
        "gelu",
        "(erf) in the original and gelu with the tanh",
    ),
    "pooling": (
        {"pool": lambda: kl.AveragePooling2D(2)},
        "forward",
        "pool",
        "AveragePooling2D(pool_size=(2, 2)",
    ),
    "padding": (
        {"pad": lambda: None, "down": lambda: kl.Conv2D(4, 3, 2, "same")},
        "forward",
        "down",
        "padding 1 in the original and same",
    ),
    "rate": ({"drop": lambda: kl.Dropout(0.5)}, "forward", "down", "rate 0.25 in the original and 0.5"),
    "no dropout": (
        {"drop": lambda: None},
        "forward",
        "down",
        "dropout runs in the original and not in the port",
    ),
    "softmax": (
        {"head": lambda: kl.Dense(2, "softmax")},
        "forward",
        "head",
        "no activation in the original and softmax",
    ),
    "frozen": (
        {"down": lambda: kl.Conv2D(4, 3, 2, trainable=False)},
        "gradient",
        "down.bias",
        "frozen in the port only",
    ),
    "frozen norm": (
        {"norm": lambda: kl.BatchNormalization(-1, 0.9, 1e-5, trainable=False)},
        "forward",
        "norm",
        "training mode only in the original",
    ),
    "stopped": (
        {"pool": lambda: keras.Sequential([kl.MaxPooling2D(2), kl.Lambda(tf.stop_gradient)])},
        "gradient",
        "norm.bias",
        "no gradient reaches norm.bias in the port",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_located_and_its_cause_comes_first(mistake):
    changes, stage, layer, cause = MISTAKES[mistake]
    original, port = convnet(), keras_convnet(**{name: make() for name, make in changes.items()})
    before = state(original), state(port)
    result = check_port(squared(original), squared(port), IMAGES)
    found = result.first_difference
    assert not result
    assert cause in found.cause, result
    assert (found.step, found.stage, found.tensor) == (1, stage, layer), result
    assert str(result).splitlines()[0] == f"Likely cause: {found.cause}."
    assert (state(original), state(port)) == before


def linears():
    return scrambled(tn.Sequential(tn.Linear(6, 6), tn.Tanh(), tn.Linear(6, 6)))


def paddle_linears():
    return pn.Sequential(pn.Linear(6, 6), pn.Tanh(), pn.Linear(6, 6))


@pytest.mark.parametrize(
    ("times", "cause"), [(24, "a sum where the other is a mean"), (1.25, "the loss functions differ")]
)
def test_another_loss(times, cause):
    found = check_port(squared(linears()), squared(paddle_linears(), times), ROWS).first_difference
    assert (found.stage, found.tensor) == ("forward", None)
    assert cause in found.cause


def test_a_mistake_that_only_a_later_batch_meets():
    port = paddle_linears()
    batches = [*ROWS, (ROWS[0][0] * 100, ROWS[0][1]), *ROWS]
    result = check_port(
        squared(linears()), (port, lambda x, y: ((port(x.clip(-9, 9)) - y) ** 2).mean()), batches
    )
    assert (result.first_difference.step, result.first_difference.tensor) == (4, "0")
    assert "different inputs" in result.first_difference.cause


def test_a_custom_gradient_is_traced_to_its_place():
    port = paddle_linears()

    def loss(x, y):
        hidden = port[0](x)
        return ((port[2](hidden + (hidden.tanh() - hidden).detach()) - y) ** 2).mean()

    found = check_port(squared(linears()), (port, loss), ROWS).first_difference
    assert (found.stage, found.tensor) == ("gradient", "0.bias")
    assert "differs in layer 0 or between it and layer 2" in found.cause


def test_heads_that_are_merged_in_the_wrong_order():
    port = paddle_linears()

    def loss(x, y):
        return (
            (port[2](port[0](x).tanh().reshape([4, 2, 3]).transpose([0, 2, 1]).flatten(1)) - y) ** 2
        ).mean()

    found = check_port(squared(linears()), (port, loss), ROWS).first_difference
    assert (found.tensor, "same values in another order" in found.cause) == ("2", True)


def test_keras_has_one_bias_in_an_lstm():
    original, port = (
        scrambled(tn.LSTM(3, 3, batch_first=True)),
        built(kl.LSTM(3, return_sequences=True), shape=(5, 3)),
    )
    sides = (original, lambda x: original(x)[0].sum()), (port, lambda x: tf.reduce_sum(port(x)))
    assert (
        "two biases in the original"
        in check_port(*sides, [RNG.normal(size=(2, 5, 3))]).first_difference.cause
    )


def test_a_recurrent_stack_against_separate_layers():
    original = scrambled(tn.GRU(3, 3, 2, batch_first=True))
    port = built(*(kl.GRU(3, return_sequences=True) for _ in range(2)), shape=(2, 3))
    sides = (original, lambda x: original(x)[0].sum()), (port, lambda x: tf.reduce_sum(port(x)))
    batches = [RNG.normal(size=(2, 2, 3))]
    assert check_port(*sides, batches).match
    assert (
        "Policy('float32')" in check_port(*sides, batches, policy=Policy("bfloat16")).first_difference.cause
    )


def test_the_running_mean_of_a_small_batch_in_many_channels():
    torch.manual_seed(0)
    original = tn.Sequential(tn.Linear(6, 2048), tn.BatchNorm1d(2048), tn.Linear(2048, 6))
    port = pn.Sequential(pn.Linear(6, 2048), pn.BatchNorm1D(2048), pn.Linear(2048, 6))
    assert check_port(squared(original), squared(port), ROWS).match


def test_a_norm_that_runs_too_early():
    original, port = (
        scrambled(tn.Sequential(tn.Linear(6, 6), tn.LayerNorm(6))),
        pn.Sequential(pn.LayerNorm(6), pn.Linear(6, 6)),
    )
    cause = check_port(squared(original), squared(port), ROWS).first_difference.cause
    assert cause == "layer 1 runs after layer 0 in the original and before it in the port"


def test_gradients_that_the_models_held_are_kept():
    sides = squared(linears()), squared(paddle_linears())
    for (_, loss), tensor in zip(sides, (torch.tensor, paddle.to_tensor), strict=True):
        loss(*(tensor(x.astype("float32")) for x in ROWS[0])).backward()
    before = [model[0].weight.grad.numpy().copy() for model, _ in sides]
    assert check_port(*sides, ROWS).match
    np.testing.assert_array_equal([model[0].weight.grad.numpy() for model, _ in sides], before)


def test_a_padding_row_and_a_tie_that_only_the_original_has():
    def check(padding_idx, ties):
        original = tn.Sequential(tn.Embedding(5, 4, padding_idx), tn.Linear(4, 5, bias=False))
        original[1].weight = original[0].weight if ties else original[1].weight
        port = pn.Sequential(pn.Embedding(5, 4), pn.Linear(4, 5, bias_attr=False))
        sides = [(model, lambda ids, model=model: model(ids).exp().mean()) for model in (original, port)]
        return check_port(*sides, [{"ids": np.arange(5)}]).first_difference.cause

    assert "padding_idx 0 in the original and None in the port" in check(0, False)
    assert "only the original ties 0.weight to 1.weight" in check(None, True)


def test_a_policy_is_made_exact_and_a_run_that_skips_all_proves_nothing():
    sides = squared(linears()), squared(paddle_linears())
    policy = Policy("float16", accumulate=2, loss_scale=64)
    assert check_port(*sides, ROWS * 2, policy=policy, optimizer=optim.AdamW(0.01)).match
    result = check_port(*sides, ROWS, policy=Policy("float16", loss_scale=2.0**40))
    assert (result.match, result.first_difference) == (False, None)
    assert str(result).startswith("No match: every step was skipped.")


def test_models_that_came_in_half_stay_so():
    original, port = linears().bfloat16(), linears().bfloat16()
    before = [p.clone() for p in port.parameters()]
    assert check_port(squared(original), squared(port), ROWS).match
    assert all(
        p.dtype == torch.bfloat16 and p.equal(old) for p, old in zip(port.parameters(), before, strict=True)
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_leaves_both_as_they_began(error):
    original, port, calls = linears(), paddle_linears(), []
    before = state(original), state(port)

    def loss(x, y):
        calls.append(x)
        if len(calls) == 4:
            raise error
        return squared(port)[1](x, y)

    with pytest.raises(error):
        check_port(squared(original), (port, loss), ROWS)
    assert (state(original), state(port)) == before
    assert check_port(squared(original), squared(port), ROWS).match


def test_it_shows_progress_on_a_terminal(capsys, monkeypatch):
    sides = squared(linears()), squared(linears())
    check_port(*sides, ROWS)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    check_port(*sides, ROWS)
    assert "step 3 of 3" in capsys.readouterr().err


def test_bad_arguments_are_refused_by_name():
    a, b = squared(linears()), squared(linears())
    for arguments, keywords, message in [
        ((a[0], b, ROWS), {}, r"the original as \(model, loss_fn\)"),
        ((a, a, ROWS), {}, "the same model"),
        ((a, b, []), {}, "no batch"),
        ((a, b, ROWS[0]), {}, "a list of batches"),
        ((a, b, 3), {}, "a list of batches"),
        ((a, b, ROWS), {"policy": "float16"}, "must be a Policy"),
        ((a, b, ROWS), {"optimizer": torch.optim.SGD(a[0].parameters())}, "ampbridge.optim"),
        ((a, squared(tn.Linear(6, 6)), ROWS), {}, "no partner"),
    ]:
        with pytest.raises(SettingError, match=message):
            check_port(*arguments, **keywords)
    amp = MixedPrecision(b[0], optim.SGD(0.1), Policy("bfloat16"))
    with pytest.raises(SettingError, match="is training the port"):
        check_port(a, b, ROWS)
    amp.export()
