"""The private attributes of Keras's layers and models."""

import keras
import tensorflow as tf

from ampbridge_tensorflow.private import keras_models
from plugins.tensorflow.helpers import compiled_model


def test_keras_keeps_its_lists_and_masks_where_they_are_looked_for():
    layer = keras.layers.Masking()
    assert len(vars(layer).keys() & keras_models.TRACKING_LISTS) == 4
    carried = keras_models.with_mask_of(layer(tf.constant([[[2.0], [0.0]]])), tf.constant([[[2.0], [8.0]]]))
    assert keras.layers.GlobalAveragePooling1D()(carried) == 2


def test_the_parts_of_a_keras_training_step():
    model, x = compiled_model(), tf.ones((1, 1))
    assert keras_models.training_loss(model, x, 3 * x, keras_models.call_for_training(model, x), None) == 4
    assert keras_models.loss_tracker(model) is model.metrics[0]


def test_the_models_that_only_connect_their_layers():
    x = keras.Input((2,))
    y = keras.layers.Dense(2)(x) + x
    models = [keras.Sequential([x]), keras.Model(x, y), keras.Model(x, [y, y * 2]), keras.Model()]
    assert [keras_models.only_connects(model) for model in models] == [True, True, False, False]
    assert [keras_models.is_addition(operation) for operation in models[1].operations] == [False, False, True]


def test_a_layer_with_adapters_is_told_from_a_plain_one():
    layer = compiled_model().layers[0]
    assert not keras_models.is_adapted(layer)
    layer.enable_lora(1)
    assert keras_models.is_adapted(layer)
