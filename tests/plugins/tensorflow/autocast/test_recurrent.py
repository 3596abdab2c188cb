"""Under `exact`, a call of a built-in recurrent layer is one projection."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from ampbridge.spec.ops import round_array
from plugins.tensorflow.helpers import data, gradients, is_half, long, run

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
X = data(3, 4, 5)


def half(values):
    return round_array(np.asarray(values, "float32"), "float16").astype("float64")


@pytest.mark.parametrize(
    ("package", "name", "graph"),
    [
        (keras, "LSTM", False),
        long(keras, "GRU", True),
        long(keras, "SimpleRNN", True),
        *(long(tf_keras, name, graph) for name in ("LSTM", "GRU", "SimpleRNN") for graph in (False, True)),
    ],
)
def test_only_its_operands_and_its_result_are_rounded(package, name, graph):
    """The reference is the same layer in float64, without autocast."""
    mask = tf.sequence_mask([4, 2, 3])
    layer, wide = (
        getattr(package.layers, name)(6, return_sequences=True, dtype=t) for t in ("float32", "float64")
    )
    layer(X), wide(half(X))
    wide.set_weights([half(weight) for weight in layer.get_weights()])
    with tf.GradientTape() as tape:
        outputs = wide(tf.constant(half(X)), mask=mask)
    expected = tape.gradient(outputs, wide.trainable_weights)

    amp = run(layer, level="O1", arithmetic="exact")
    loss, found = gradients(amp, lambda: tf.reduce_sum(layer(X, mask=mask)), graph=graph)
    assert loss == np.float32(half(outputs).sum())
    for ours, theirs in zip(found.values(), expected, strict=True):
        np.testing.assert_array_equal(ours, half(theirs * 64) / 64)


def test_a_stateful_layer_goes_on_as_if_given_its_last_state():
    stateful, plain = (keras.layers.GRU(6, stateful=keeps) for keeps in (True, False))
    stateful.build(X.shape), plain.build(X.shape)
    plain.set_weights(stateful.get_weights())
    with run([stateful, plain], arithmetic="exact").autocast():
        np.testing.assert_array_equal(plain(X, initial_state=stateful(X)), stateful(X))


def test_an_array_is_rounded_and_an_attached_mask_is_kept():
    layer, x = keras.layers.GRU(6), np.random.default_rng(0).normal(size=X.shape)
    masked = keras.layers.Masking()(np.pad(x, ((0, 0), (0, 2), (0, 0))))
    layer(X)
    with run(layer, arithmetic="exact").autocast():
        expected = layer(tf.constant(half(x)))
        np.testing.assert_array_equal(layer(x), expected)
        np.testing.assert_array_equal(layer(masked), expected)


def test_a_denied_layer_and_a_cell_of_ones_own_are_not_one_projection():
    class Doubling(keras.layers.SimpleRNNCell):
        def call(self, inputs, states):
            output, states = super().call(inputs, states)
            return output * 2, states

    denied, own = keras.layers.GRU(6, name="denied"), keras.layers.RNN(Doubling(6))
    denied(X), own(X)
    with run([denied, own], arithmetic="exact", deny_layers=["denied"]).autocast():
        outputs = denied(X), own(X)
    np.testing.assert_allclose(outputs[0], denied(X), atol=1e-6)
    assert not any(map(is_half, outputs))
