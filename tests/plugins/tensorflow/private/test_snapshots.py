"""The attributes from which a change in a Keras model is noticed."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from ampbridge_tensorflow.private.snapshots import Snapshot
from plugins.tensorflow.helpers import data, mlp

CHANGES = {
    "a layer is frozen": lambda model: setattr(model.layers[2], "trainable", False),
    "a weight is frozen": lambda model: setattr(model.layers[0].bias, "trainable", False),
    "a constraint": lambda model: setattr(model.layers[0].bias, "constraint", keras.constraints.NonNeg()),
    "a policy": lambda model: setattr(model.layers[2], "dtype_policy", "mixed_float16"),
    "adapters": lambda model: model.layers[0].enable_lora(2),
    "a layer is added": lambda model: model.add(layers.ReLU()),
    "a layer is removed": lambda model: model.pop(),
    "a generator's state": lambda model: setattr(
        model.layers[2].seed_generator, "state", keras.Variable([1.0])
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_a_call_is_not(change):
    model = mlp()
    model.add(layers.Dropout(0.5))
    snapshot = Snapshot([model])
    model(data(2, 4), training=True)
    model.layers[0].bias.assign_add(tf.ones(8))
    assert snapshot.is_current()
    CHANGES[change](model)
    assert not snapshot.is_current()


def test_a_model_that_lists_its_variables_in_its_own_way_is_never_current():
    class Own(keras.Layer):
        variables = property(lambda self: [])

    assert [Snapshot([model]).is_current() for model in (keras.Layer(), Own(), tf.Module())] == [
        True,
        False,
        False,
    ]
