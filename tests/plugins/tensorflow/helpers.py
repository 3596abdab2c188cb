"""What the TensorFlow plugin's tests share."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import ampbridge
from ampbridge.spec.ops import round_array


def long(*values):
    """A case that only the full test run has."""
    return pytest.param(*values, marks=pytest.mark.long)


def data(*shape, seed=0):
    return tf.constant(np.random.default_rng(seed).normal(size=shape).astype("float32"))


def is_half(values, dtype="float16"):
    values = np.asarray(values)
    return np.array_equal(values, round_array(values.astype("float32"), dtype))


def mlp(seed=0, **settings):
    keras.utils.set_random_seed(seed)
    first = keras.layers.Dense(8, "tanh", name="first", **settings)
    return keras.Sequential([keras.Input((4,)), first, keras.layers.Dense(3, name="head", **settings)])


def run(model, optimizer=None, dtype="float16", **settings):
    """Plain SGD at learning rate 1, with a scale that small models do not overflow."""
    policy = ampbridge.Policy(dtype, **{"loss_scale": ampbridge.StaticScale(64), **settings})
    return ampbridge.MixedPrecision(model, optimizer or ampbridge.optim.SGD(1.0), policy)


def squares(model):
    return lambda x: tf.reduce_mean(tf.square(model(x)))


def gradients(amp, loss_fn, *batch, graph=False):
    """The loss and the unscaled gradients by name. The weights are left as they were."""
    state = amp.state_dict()

    def parts():
        with tf.GradientTape() as tape, amp.autocast():
            loss = loss_fn(*batch)
        amp.backward(loss, tape=tape)
        found = dict(amp.gradients())
        return amp.update().loss, found

    loss, found = (tf.function(parts, autograph=False) if graph else parts)()
    amp.load_state_dict(state)
    return float(loss), {name: gradient.numpy() for name, gradient in found.items()}


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], err_msg=name)


def differentiate(function):
    x = tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def traced(function):
    return lambda: tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(()))


def magnitude(x):
    return x if x > 0 else -x


def compiled_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(loss="mse")
    return model
