"""Models of tf-keras, the package that continues Keras 2, against tf-keras's own float32 training."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

import ampbridge
import ampbridge_tensorflow
from plugins.tensorflow.helpers import assert_same, data, is_half, long, run

X = data(8, 4)


def stack(**settings):
    tf_keras.utils.set_random_seed(0)
    first = layers.Dense(6, "tanh", name="first", **settings)
    return [first, layers.BatchNormalization(**settings), layers.Dense(2, **settings)]


def sequential(**settings):
    return tf_keras.Sequential([tf_keras.Input((4,)), *stack(**settings)])


def functional():
    (first, norm, head), inputs = stack(), tf_keras.Input((4,))
    return tf_keras.Model(inputs, head(norm(first(inputs))))


class Subclassed(tf_keras.Model):
    def __init__(self):
        super().__init__()
        *body, self.head = stack()
        self.body = tf_keras.Sequential(body)
        self(X)

    def call(self, x):
        return self.head(self.body(x))


def loss_of(model):
    return lambda x: tf.reduce_mean(tf.square(model(x, training=True) - X[:, :2]))


@pytest.mark.parametrize(
    ("make", "optimizer", "arithmetic", "mode"),
    [
        (sequential, ampbridge.optim.SGD, "native", "eager"),
        (functional, keras.optimizers.SGD, "exact", "graph"),
        (Subclassed, tf.compat.v1.train.GradientDescentOptimizer, "exact", "eager"),
        long(functional, ampbridge.optim.SGD, "native", "xla"),
    ],
)
def test_every_layer_trains_and_a_skip_rolls_the_statistics_back(make, optimizer, arithmetic, mode):
    model, plain, reference = make(), make(), tf_keras.optimizers.legacy.SGD(0.1)
    step = run(model, optimizer(0.1), level="O2", arithmetic=arithmetic).compile(loss_of(model), mode)
    for _ in range(3):
        assert step(X).applied
        assert step(X * np.nan).skipped
        reference.minimize(lambda: loss_of(plain)(X), plain.trainable_weights)
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_names_follow_the_structure_and_layers_can_be_listed():
    names = ("first.kernel", "first.bias", "2.gamma", "2.beta", "3.kernel", "3.bias")
    assert run(functional()).trainable_names == names
    for denied in ("first", "2"):
        model = sequential()
        with run(model, level="O2", deny_layers=[denied]).autocast():
            assert is_half(model(X)) == (denied == "first")


def test_a_frozen_layer_stays_as_it_is():
    model = sequential()
    model.layers[0].trainable = False
    amp, start = run(model), model.get_weights()
    model.layers[2].trainable = False
    assert amp.step(loss_of(model), X).applied
    moved = [not np.array_equal(*pair) for pair in zip(start, model.get_weights(), strict=True)]
    assert moved == [False] * 2 + [True] * 4 + [False] * 2


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_mixed_policy_trains_as_the_default_one_does(arithmetic):
    ends = []
    for model in (sequential(), sequential(dtype="mixed_float16")):
        amp = run(model, level="O2", arithmetic=arithmetic)
        assert amp.step(loss_of(model), X).applied
        ends.append(amp.master_weights())
    assert_same(*ends)
    assert model(X).dtype == tf.float16


@pytest.mark.parametrize(
    "make",
    [
        tf_keras.optimizers.Adam,
        tf_keras.optimizers.legacy.Adam,
        lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD()),
    ],
)
def test_its_optimizers_are_refused_with_the_cure(make):
    with pytest.raises(ampbridge.SettingError, match=r"tf-keras.*keras\.optimizers"):
        run(sequential(), make())


def test_fit_and_a_model_that_is_not_built_are_refused():
    with pytest.raises(ampbridge.SettingError, match=r"tf-keras.*amp\.step"):
        ampbridge_tensorflow.compile(sequential(), ampbridge.Policy("float16"))
    with pytest.raises(ampbridge.SettingError, match="not built"):
        run(tf_keras.Sequential(stack()))
