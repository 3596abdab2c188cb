"""`copy_weights` between the three frameworks."""

import itertools

import keras
import numpy as np
import paddle
import pytest
import tensorflow as tf
import torch
from keras import layers as kl
from paddle import nn as pn
from torch import nn as tn

from ampbridge import (
    AmpWarning,
    MixedPrecision,
    Policy,
    SettingError,
    copy_weights,
    optim,
)
from porting.frameworks.helpers import RNG, built, normal, scrambled

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")


def output(model, x, attends=False):
    """In evaluation, with channels first."""
    if isinstance(model, keras.Layer):
        image = isinstance(model, Images)
        x = np.moveaxis(x, 1, -1) if image else x
        y = np.array(model(*[tf.constant(x)] * (1 + attends)))
        return np.moveaxis(y, -1, 1) if image else y
    model.eval()
    y = model(*[(torch.tensor if isinstance(model, tn.Module) else paddle.to_tensor)(x)] * (1 + 2 * attends))
    return (y[0] if isinstance(y, tuple) else y).detach().numpy()


class Images(keras.Sequential):
    """Takes and gives its channels last."""


def images(*layers):
    return Images(list(layers))


# Channels and windows are of one size wherever they can be, so that no shape gives a layout away.
LAYERS = {
    "linear": ((2, 3), lambda: (tn.Linear(3, 3), pn.Linear(3, 3), kl.Dense(3))),
    "einsum": (
        (2, 3),
        lambda: (tn.Linear(3, 3), pn.Linear(3, 3), kl.EinsumDense("ab,cb->ac", 3, bias_axes="c")),
    ),
    "conv1d": ((2, 3, 7), lambda: (tn.Conv1d(3, 3, 3, 2), pn.Conv1D(3, 3, 3, 2), images(kl.Conv1D(3, 3, 2)))),
    "conv2d": (
        (2, 3, 5, 5),
        lambda: (tn.Conv2d(3, 3, 3, 1, 1), pn.Conv2D(3, 3, 3, 1, "SAME"), images(kl.Conv2D(3, 3, 1, "same"))),
    ),
    "conv3d": ((1, 2, 3, 3, 3), lambda: (tn.Conv3d(2, 2, 2), pn.Conv3D(2, 2, 2), images(kl.Conv3D(2, 2)))),
    "grouped": (
        (2, 4, 4, 4),
        lambda: (
            tn.Conv2d(4, 4, 2, groups=2),
            pn.Conv2D(4, 4, 2, groups=2),
            images(kl.Conv2D(4, 2, groups=2)),
        ),
    ),
    "depthwise": (
        (2, 2, 4, 4),
        lambda: (
            tn.Conv2d(2, 4, 2, groups=2),
            pn.Conv2D(2, 4, 2, groups=2),
            images(kl.DepthwiseConv2D(2, depth_multiplier=2)),
        ),
    ),
    "separable": (
        (2, 2, 4, 4),
        lambda: (
            tn.Sequential(tn.Conv2d(2, 2, 2, groups=2, bias=False), tn.Conv2d(2, 2, 1)),
            pn.Sequential(pn.Conv2D(2, 2, 2, groups=2, bias_attr=False), pn.Conv2D(2, 2, 1)),
            images(kl.SeparableConv2D(2, 2)),
        ),
    ),
    "transposed": (
        (2, 4, 3, 3),
        lambda: (
            tn.ConvTranspose2d(4, 4, 4, 2, 1),
            pn.Conv2DTranspose(4, 4, 4, 2, 1),
            images(kl.Conv2DTranspose(4, 4, 2, "same")),
        ),
    ),
    "embedding": ((2, 3), lambda: (tn.Embedding(3, 3), pn.Embedding(3, 3), kl.Embedding(3, 3))),
    "attention": (
        (2, 3, 4),
        lambda: (
            tn.MultiheadAttention(4, 2, batch_first=True),
            pn.MultiHeadAttention(4, 2),
            kl.MultiHeadAttention(2, 2),
        ),
    ),
    "layer norm": ((2, 4), lambda: (tn.LayerNorm(4), pn.LayerNorm(4), kl.LayerNormalization(epsilon=1e-5))),
    "rms norm": ((2, 4), lambda: (tn.RMSNorm(4, 1e-6), kl.RMSNormalization(epsilon=1e-6))),
    "group norm": (
        (2, 4, 3, 3),
        lambda: (tn.GroupNorm(2, 4), pn.GroupNorm(2, 4), images(kl.GroupNormalization(2, epsilon=1e-5))),
    ),
    "instance norm": (
        (2, 4, 3, 3),
        lambda: (
            tn.InstanceNorm2d(4, affine=True),
            pn.InstanceNorm2D(4),
            images(kl.GroupNormalization(-1, epsilon=1e-5)),
        ),
    ),
    "batch norm": (
        (2, 3, 3, 3),
        lambda: (tn.BatchNorm2d(3), pn.BatchNorm2D(3), images(kl.BatchNormalization(-1, 0.9, 1e-5))),
    ),
    "gru": (
        (2, 3, 3),
        lambda: (tn.GRU(3, 3, batch_first=True), pn.GRU(3, 3), kl.GRU(3, return_sequences=True)),
    ),
    "two-way grus": (
        (2, 3, 4),
        lambda: (
            tn.GRU(4, 2, 2, batch_first=True, bidirectional=True),
            pn.GRU(4, 2, 2, "bidirect"),
            keras.Sequential([kl.Bidirectional(kl.GRU(2, return_sequences=True)) for _ in range(2)]),
        ),
    ),
    "rnn": ((2, 3, 3), lambda: (tn.RNN(3, 3, batch_first=True), pn.SimpleRNN(3, 3))),
    "lstm": ((2, 3, 8), lambda: (tn.LSTM(8, 2, batch_first=True), pn.LSTM(8, 2))),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_builtin_layer_computes_the_same_after_a_round_trip(layer):
    shape, make = LAYERS[layer]
    x = RNG.integers(0, 3, shape) if layer == "embedding" else normal(*shape)
    models, attends = [*make(), make()[0]], layer == "attention"
    expected = output(scrambled(models[0]), x, attends)
    for source, target in itertools.pairwise(models):
        assert not np.allclose(output(target, x, attends), expected)
        copy_weights(source, target, example=x if layer == "two-way grus" else None)
        np.testing.assert_allclose(output(target, x, attends), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(models[-1].state_dict(), models[0].state_dict(), rtol=0, atol=0)


def test_keras_holds_the_sum_of_an_lstms_two_biases():
    x, ours = normal(2, 3, 8), scrambled(tn.LSTM(8, 2, batch_first=True))
    for source, target in itertools.pairwise([ours, kl.LSTM(2, return_sequences=True), pn.LSTM(8, 2)]):
        output(target, x)
        with pytest.warns(AmpWarning, match="two biases"):
            copy_weights(source, target)
        np.testing.assert_allclose(output(target, x), output(ours, x), atol=1e-5)


def test_a_refusal_lists_both_sides_and_changes_nothing():
    source = tn.ModuleDict({"body": tn.Linear(3, 3), "head": tn.Linear(3, 2)})
    target = built(kl.Dense(3), kl.Dense(5, name="classes"))
    before = target.get_weights()
    with pytest.raises(SettingError, match=r"(?s)source: 'head.weight'.*target: 'classes.kernel'"):
        copy_weights(source, target)
    np.testing.assert_equal(target.get_weights(), before)
    assert len(copy_weights(source, target, {"head": None, "classes": None}).pairs) == 2
    np.testing.assert_equal(target.get_weights()[0], source.body.weight.detach().numpy().T)
    np.testing.assert_equal(target.get_weights()[2:], before[2:])


@pytest.mark.parametrize(
    ("thing", "cause"), [({}, "No plugin knows"), (kl.Dense(3), "not built"), (tn.ReLU(), "no weights")]
)
def test_what_is_no_built_model_is_refused(thing, cause):
    with pytest.raises(SettingError, match=cause):
        copy_weights(tn.Linear(3, 3), thing)


def test_a_bare_square_matrix_is_never_guessed():
    source, target = tn.Linear(3, 3, bias=False), pn.Layer()
    target.w = target.create_parameter([3, 3])
    with pytest.raises(SettingError, match="no partner"):
        copy_weights(source, target)
    copy_weights(source, target, {"weight": ("w", "transposed")})
    np.testing.assert_equal(target.w.numpy(), source.weight.detach().numpy().T)
    with pytest.warns(AmpWarning, match="'w', which is square"):
        copy_weights(target, tn.ParameterDict({"w": torch.zeros(3, 3)}))


def test_a_tie_on_one_side_only():
    tied, apart = (tn.Sequential(tn.Embedding(3, 3), tn.Linear(3, 3)) for _ in range(2))
    tied[1].weight = tied[0].weight
    with pytest.raises(SettingError, match="target ties"):
        copy_weights(apart, tied)
    with pytest.warns(AmpWarning, match="source ties '0.weight'"):
        copy_weights(tied, apart)
    assert torch.equal(apart[1].weight, tied[0].weight)
    assert copy_weights(apart, tied).complete


@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (lambda: (tn.LayerNorm(3), built(kl.LayerNormalization())), "epsilon.*1e-05.*0.001"),
        (lambda: (tn.BatchNorm1d(3, momentum=0.9), pn.BatchNorm1D(3, 0.9)), "momentum.*0.1 .*0.9"),
        (lambda: (tn.Conv2d(3, 3, 3), pn.Conv2D(3, 3, 3, 2)), "stride.*1 .*2"),
        (lambda: (tn.Conv1d(3, 3, 3, 2, 1), built(kl.Conv1D(3, 3, 2, "same"), shape=(8, 3))), "padding"),
        (lambda: (tn.MultiheadAttention(4, 2), pn.MultiHeadAttention(4, 1)), "heads.*2 .*1"),
        (
            lambda: (
                tn.Sequential(tn.Conv2d(3, 2, 3), tn.Flatten(), tn.Linear(8, 1)),
                built(kl.Conv2D(2, 3), kl.Flatten(), kl.Dense(1), shape=(4, 4, 3)),
            ),
            "Flatten.*channels first.*channels last",
        ),
    ],
)
def test_settings_that_differ_are_warned_of(make, warning):
    with pytest.warns(AmpWarning, match=warning):
        copy_weights(*make())


def test_a_port_that_pads_and_permutes_by_hand_raises_no_alarm():
    source = tn.Sequential(tn.Conv2d(3, 2, 3, 2, 1), tn.Flatten(), tn.Linear(8, 1))
    layers = kl.ZeroPadding2D(), kl.Conv2D(2, 3, 2), kl.Permute((3, 1, 2)), kl.Flatten(), kl.Dense(1)
    target, x = built(*layers, shape=(4, 4, 3)), normal(2, 3, 4, 4)
    copy_weights(source, target)
    np.testing.assert_allclose(output(target, np.moveaxis(x, 1, -1)), output(source, x), atol=1e-5)


@pytest.mark.parametrize("passing", ["run", "model"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_live_run_gives_and_takes_its_masters(passing, dtype):
    """A float32 model's parameters are the master weights. A half model has separate ones."""
    model, between = tn.Sequential(tn.Linear(3, 3)).to(dtype), pn.Linear(3, 3)
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2"))
    copy_weights(amp if passing == "run" else model, between)
    np.testing.assert_equal(between.weight.numpy(), amp.master_weights()["0.weight"].T)
    between.weight.set_value(np.full((3, 3), 1.001, np.float32))
    copy_weights(between, amp if passing == "run" else model)
    np.testing.assert_equal(amp.master_weights()["0.weight"], np.float32(1.001))
    torch.testing.assert_close(model[0].weight, torch.full((3, 3), 1.001, dtype=dtype), rtol=0, atol=0)
    with pytest.raises(SettingError, match="being trained, you can also pass its MixedPrecision"):
        copy_weights(between, model[0])


def test_models_that_came_in_half_stay_so():
    source, between, target = tn.Linear(3, 3).half(), pn.Linear(3, 3), tn.Linear(3, 3).half()
    between.to(dtype="float16")
    copy_weights(source, between)
    copy_weights(between, target)
    assert between.weight.dtype == paddle.float16
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
