"""Every layer in `keras.layers`, fed by a projection, against float32."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from tensorflow.python.ops import stateless_random_ops

from plugins.tensorflow.sweeps.projected import assert_close_to_float32, assert_traces_for_a_gpu, sweep

ROWS, STEPS, IMAGES, VOLUMES = (4, 4), (2, 6, 4), (4, 8, 8, 3), (2, 4, 4, 4, 2)
BY_RANK = {"1D": STEPS, "2D": IMAGES, "3D": VOLUMES}
CASES = {}
"""For each class, what makes the layer, the shape of the projection's output, and what makes arguments of it."""


def add(names, shape=None, *args, feed=lambda h: (h,), **kwargs):
    """A name that ends in `*` stands for its 1D, 2D and 3D forms. A function among `args` makes the argument."""
    for pattern in names.split():
        for name in [pattern[:-1] + rank for rank in BY_RANK] if pattern.endswith("*") else [pattern]:

            def make(name=name):
                return getattr(layers, name)(*(a() if inspect.isfunction(a) else a for a in args), **kwargs)

            if hasattr(layers, name):  # Older releases lack some.
                CASES[name] = make, shape or BY_RANK[name[-2:]], feed


def pair(h):
    return ([h, ops.flip(h, 0) * 0.5],)


def pixels(h):
    return (ops.sigmoid(h) * 255,)


def ids(h):
    return (ops.argmax(h, -1),)


def words(h):
    return (tf.strings.as_string(*ids(h)),)


def with_state(count):
    return lambda h: (h, [ops.flip(h, 0)] * count)


def with_boxes(h):
    boxes = {"boxes": ops.abs(h[:, 0, :4, :1]) + np.float32([0, 0, 3, 3]), "labels": ops.ones((4, 4))}
    return ({"images": pixels(h)[0], "bounding_boxes": boxes},)


add("ActivityRegularization ELU Flatten Identity LeakyReLU Masking PReLU ReLU Softmax", STEPS)
add("BatchNormalization LayerNormalization RMSNormalization UnitNormalization", STEPS)
add("GroupNormalization", STEPS, 2)
add("Activation", STEPS, "gelu")
add("Lambda", STEPS, function=lambda h: h * ops.tanh(h))
add("Dense TernaryDense", STEPS, 3)
add("EinsumDense", STEPS, "abc,cd->abd", (6, 3), bias_axes="d")
add("Embedding ReversibleEmbedding", STEPS, 4, 3, feed=ids)
add("Permute", STEPS, (2, 1))
add("Reshape", STEPS, (-1, 2))
add("RepeatVector", ROWS, 3)
add("Add Average Concatenate Maximum Minimum Multiply Subtract AdditiveAttention Attention", STEPS, feed=pair)
add("Dot", STEPS, 2, feed=pair)
add("MultiHeadAttention", STEPS, 2, 3, feed=lambda h: (h, h))
add("GroupQueryAttention", STEPS, 3, 2, 1, feed=lambda h: (h, h))
add("AlphaDropout Dropout GaussianDropout GaussianNoise", STEPS, 0.25)
add("SpatialDropout*", None, 0.25)
add("AdaptiveAveragePooling* AdaptiveMaxPooling*", None, 3)
add("AveragePooling* MaxPooling*", None, 2)
add("GlobalAveragePooling* GlobalMaxPooling* UpSampling* ZeroPadding*")
add("Cropping*", None, 1)
add("Conv* SeparableConv1D SeparableConv2D", None, 3, 2)
add("DepthwiseConv1D DepthwiseConv2D", None, 2)
for rank, shape in BY_RANK.items():
    add(f"Conv{rank}Transpose", shape, 3, 2, strides=2)
    add(f"ConvLSTM{rank}", (2, 2, *shape[1:]), 2, 2)
add("GRU LSTM SimpleRNN", STEPS, 3)
add("GRUCell SimpleRNNCell", ROWS, 4, feed=with_state(1))
add("LSTMCell", ROWS, 4, feed=with_state(2))
add("StackedRNNCells", ROWS, lambda: [layers.GRUCell(4), layers.SimpleRNNCell(4)], feed=with_state(2))
add("RNN", STEPS, lambda: [layers.LSTMCell(3), layers.GRUCell(3)])
add("Bidirectional", STEPS, lambda: layers.GRU(3))
add("SpectralNormalization TimeDistributed", STEPS, lambda: layers.Dense(3))

add("CategoryEncoding", STEPS, 4, "count", feed=ids)
add("Hashing", STEPS, 3, feed=ids)
add("HashedCrossing", ROWS, 3, feed=lambda h: (ids(h) + ids(-h),))
add("IntegerLookup", STEPS, vocabulary=[1, 2], output_mode="tf_idf", idf_weights=[0.3, 0.7], feed=ids)
add("StringLookup", STEPS, vocabulary=["1", "2"], output_mode="multi_hot", feed=words)
add("TextVectorization", ROWS, vocabulary=["1", "2"], output_mode="count", feed=words)
add("Discretization", STEPS, [-0.5, 0.1], output_mode="one_hot")
add("Normalization", STEPS, mean=0.1, variance=2.0)
add("Rescaling", STEPS, 0.1, 0.3)
add("MelSpectrogram", (2, 64), 16, 8, num_mel_bins=4)
add("STFTSpectrogram", (2, 64, 1), "magnitude", 16, 8)
add("CenterCrop RandomCrop Resizing", IMAGES, 5, 6)
add("Pipeline", IMAGES, lambda: [layers.Rescaling(0.5), layers.RandomFlip()])
add("MaxNumBoundingBoxes", IMAGES, 6, bounding_box_format="xyxy", feed=with_boxes)
add(
    """AutoContrast ContrastLimitedAdaptiveHistogramEqualization CutMix Equalization MixUp Mosaic
    RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomInvert
    RandomPerspective""",
    IMAGES,
    feed=pixels,
)
add(
    """RandomBrightness RandomColorDegeneration RandomContrast RandomHue RandomRotation RandomSaturation
    RandomSharpness RandomZoom""",
    IMAGES,
    0.3,
    feed=pixels,
)
add("RandomShear RandomTranslation Solarization", IMAGES, 0.3, 0.2, feed=pixels)
add("RandomColorJitter", IMAGES, (0, 255), 0.2, 0.2, 0.2, 0.2, feed=pixels)
add("AugMix", IMAGES, num_chains=1, chain_depth=1, all_ops=False, feed=pixels)
add("RandAugment", IMAGES, num_ops=1, feed=pixels)
add("RandomPosterization", IMAGES, 4, feed=pixels)

NOT_RUN = {
    **dict.fromkeys(["InputLayer", "Layer", "Wrapper"], "It computes nothing"),
    **dict.fromkeys(["FlaxLayer", "JaxLayer", "TorchModuleWrapper"], "It runs another framework"),
    "TFSMLayer": "It runs a finished graph, which autocast refuses",
}


def test_every_layer_is_covered():
    found = {cls for cls in vars(layers).values() if inspect.isclass(cls) and issubclass(cls, keras.Layer)}
    assert found == {getattr(layers, name) for name in (*CASES, *NOT_RUN) if hasattr(layers, name)}


@pytest.fixture
def float32_draws(monkeypatch):
    """A seed gives other numbers in float64, so `exact` would drop other units than float32 does."""

    def in_float32(draw):
        def replacement(*args, **kwargs):
            arguments = inspect.signature(draw).bind(*args, **kwargs).arguments
            if arguments.get("dtype") != tf.float64:
                return draw(**arguments)
            return tf.cast(draw(**arguments | {"dtype": tf.float32}), tf.float64)

        return replacement

    for kind in ("uniform", "normal"):
        draw = in_float32(getattr(tf.random, f"stateless_{kind}"))
        monkeypatch.setattr(tf.random, f"stateless_{kind}", draw)
        monkeypatch.setattr(stateless_random_ops, f"stateless_random_{kind}", draw)


@sweep(CASES, one_in=8)
@pytest.mark.usefixtures("float32_draws")
def test_a_layer_is_close_to_float32(name, setting):
    make, shape, feed = CASES[name]
    keras.utils.set_random_seed(0)
    layer = make()
    assert_close_to_float32(lambda h: layer(*feed(h), training=True), shape, setting, layer)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_a_layer_traces_for_a_gpu(name):
    make, shape, feed = CASES[name]
    layer = make()
    assert_traces_for_a_gpu(lambda h: layer(*feed(h), training=True), shape, layer)
