"""`amp.diagnose` on TensorFlow's kinds of model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from ampbridge import MixedPrecision, Policy, optim

GAINS = {"a": 300, "b": 300, "c": 1 / 300, "d": 1 / 300}
X = tf.constant(np.random.default_rng(0).normal(size=(16, 8)), tf.float32)


def dense_layers(library=keras, **settings):
    make = library.layers.Dense
    return [
        make(8, kernel_initializer=library.initializers.Identity(g), name=n, **settings)
        for n, g in GAINS.items()
    ]


def functional(library=keras, **settings):
    x = h = library.Input((8,))
    for layer in dense_layers(library, **settings):
        h = layer(h)
    return library.Model(x, h + x)


class Product(tf.Module):
    def __init__(self, gain):
        self.kernel = tf.Variable(tf.eye(8) * gain)

    def __call__(self, x):
        return x @ self.kernel


class Modules(tf.Module):
    def __init__(self):
        self.a, self.b, self.c, self.d = map(Product, GAINS.values())

    @tf.function
    def __call__(self, x):
        return self.d(self.c(self.b(self.a(x))))


MODELS = {
    "sequential": lambda: keras.Sequential([keras.Input((8,)), *dense_layers()]),
    "functional": functional,
    "mixed policy": lambda: functional(dtype="mixed_float16"),
    "modules in a tf.function": Modules,
    "tf-keras": pytest.param(lambda: functional(__import__("tf_keras")), marks=pytest.mark.long),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_it_names_the_layers_as_deny_layers_does(make):
    model = make()

    def loss_fn(x):
        return tf.reduce_mean(tf.square(tf.cast(model(x), tf.float32)))

    found = MixedPrecision(model, optim.SGD(0), Policy("float16", loss_scale=8)).diagnose(loss_fn, X)
    assert (found.cause, found.layer, found.policy.deny_layers) == ("overflow", "b", ("b", "c"))
    assert not tf.config.functions_run_eagerly()
    assert MixedPrecision(model, optim.SGD(0), found.policy).step(loss_fn, X).applied


def test_a_mask_still_reaches_the_layers_that_follow():
    layers = [
        keras.layers.Embedding(5, 8, mask_zero=True),
        keras.layers.Dense(8),
        keras.layers.GlobalAveragePooling1D(),
    ]
    model, ids, losses = (
        keras.Sequential([keras.Input((3,), dtype="int32"), *layers]),
        tf.constant([[1, 0, 0]]),
        [],
    )

    def loss_fn():
        losses.append(tf.reduce_sum(model(ids)))
        return losses[-1]

    amp = MixedPrecision(model, optim.SGD(0), Policy("bfloat16"))
    assert amp.diagnose(loss_fn).cause is None
    assert float(losses[0]) == pytest.approx(float(tf.reduce_sum(model(ids[:, :1] * [[1, 1, 1]]))), abs=1e-6)
    assert float(losses[1]) == float(amp.step(loss_fn).loss)
