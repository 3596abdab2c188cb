"""Each family of `keras.applications`, against float32 and against Keras's own mixed precision."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import ampbridge
from ampbridge_tensorflow.testing import footprints
from plugins.tensorflow.autocast.models import passes
from plugins.tensorflow.helpers import data, run
from plugins.tensorflow.sweeps.projected import distance, flat

MEMBERS = {
    "ConvNeXtTiny": 32,
    "DenseNet121": 32,
    "EfficientNetB0": 32,
    "EfficientNetV2B0": 32,
    "InceptionResNetV2": 75,
    "InceptionV3": 75,
    "MobileNet": 32,
    "MobileNetV2": 32,
    "MobileNetV3Small": 32,
    "NASNetMobile": 32,
    "ResNet50": 32,
    "ResNet50V2": 32,
    "VGG16": 32,
    "VGG19": 32,
    "Xception": 71,
}
"""The smallest member of each family, and the smallest images that it takes."""
RESCALES = ("ConvNeXt", "EfficientNet", "MobileNetV3")
"""These take pixels from 0 to 255."""
BATCH, SCALE = 8, 16
LABELS = np.arange(BATCH) % 5


def test_every_family_is_covered():
    families = {value.__module__ for value in vars(keras.applications).values() if inspect.isfunction(value)}
    assert families == {getattr(keras.applications, name).__module__ for name in MEMBERS}


def build(name):
    keras.utils.set_random_seed(0)
    shape = (MEMBERS[name], MEMBERS[name], 3)
    body = getattr(keras.applications, name)(
        include_top=False, weights=None, input_shape=shape, pooling="avg"
    )
    model = keras.Model(body.input, keras.layers.Dense(5)(body.output))
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout):  # Its draws depend on the type.
            layer.rate = 0
        # At the default of 0 a deep network is chaotic: all half gradients are unrelated to float32's.
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.beta.assign(layer.beta + 2)
    x = data(BATCH, *shape)
    return model, tf.sigmoid(x) * 255 if name.startswith(RESCALES) else x


def forward(model, x):
    logits = tf.cast(model(x, training=True), tf.float32)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, logits)), logits


def by_keras(model, x):
    with tf.GradientTape() as tape:
        loss, logits = forward(model, x)
        scaled = loss * SCALE
    return flat([logits]), flat(tape.gradient(scaled, model.trainable_weights)) / SCALE


def set_policy(layer, name):
    layer.dtype_policy = name
    for inner in getattr(layer, "layers", ()):
        set_policy(inner, name)


@pytest.mark.long
@pytest.mark.parametrize("name", MEMBERS)
def test_it_trains_as_near_to_float32_as_keras_does(name):
    model, x = build(name)
    plain, start = by_keras(model, x), model.get_weights()
    for dtype, level in (("float16", "O2"), ("bfloat16", "O1")):
        set_policy(model, f"mixed_{dtype}")
        theirs = by_keras(model, x)
        set_policy(model, "float32")
        amp = run(model, ampbridge.optim.SGD(1e-3), dtype, level=level, loss_scale=SCALE)
        with tf.GradientTape() as tape, amp.autocast():
            loss, logits = forward(model, x)
        amp.backward(loss, tape=tape)
        ours = flat([logits]), flat(amp.gradients().values())
        for found, bound, wanted in zip(ours, theirs, plain, strict=True):
            assert 0 < distance(found, wanted) <= 4 * distance(bound, wanted)
        assert amp.update().applied
        model.set_weights(start)


@pytest.mark.long
@pytest.mark.parametrize("name", ["ConvNeXtTiny", "EfficientNetB0", "MobileNetV3Small", "ResNet50"])
def test_a_gpus_graph_saves_and_moves_no_more_bytes_than_under_keras(name):
    model, x = build(name)
    with footprints.as_on_a_gpu():
        ours = footprints.traced(*passes(model, x, run(model)))
        set_policy(model, "mixed_float16")
        theirs = footprints.traced(*passes(model, x))
    assert 0.9 * theirs.saved < ours.saved <= 1.05 * theirs.saved
    assert 0.9 * theirs.moved < ours.moved <= 1.05 * theirs.moved
