"""The graph that a GPU would get, beside the one that Keras's own mixed policy gives it. Neither is run."""

import collections
import contextlib

import keras
import pytest
import tensorflow as tf
from keras import layers

import ampbridge_tensorflow
from ampbridge import Policy, optim
from ampbridge_tensorflow.autocast import operations
from ampbridge_tensorflow.testing import footprints
from plugins.tensorflow.autocast import models
from plugins.tensorflow.helpers import data, long, run


@pytest.fixture(autouse=True)
def gpu():
    with footprints.as_on_a_gpu():
        yield


@contextlib.contextmanager
def keras_policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def product_types(found):
    return collections.Counter(op.get_attr("T").name for op in found if op.type in operations.PRODUCTS)


QUICK = {("encoder", "O1"), ("own_attention", "O2"), ("residual", "O2")}


@pytest.mark.parametrize(
    ("name", "dtype", "level"),
    [
        (name, dtype, level) if dtype == "float16" and (name, level) in QUICK else long(name, dtype, level)
        for name in models.MODELS
        for dtype, level in (("float16", "O1"), ("float16", "O2"), ("bfloat16", "O1"))
    ],
)
def test_it_saves_and_moves_no_more_bytes_than_keras(name, dtype, level):
    with keras_policy(f"mixed_{dtype}"):
        theirs = footprints.traced(*models.passes(*models.MODELS[name]()))
    model, x = models.MODELS[name]()
    ours = footprints.traced(*models.passes(model, x, run(model, dtype=dtype, level=level)))
    assert 0.9 * theirs.saved < ours.saved <= 1.05 * theirs.saved
    assert 0.9 * theirs.moved < ours.moved <= 1.05 * theirs.moved
    assert list(product_types(ours.operations)) == [dtype]
    assert product_types(ours.operations) == product_types(theirs.operations)


def test_the_bytes_of_one_product_are_counted():
    w, x = tf.Variable(tf.ones((4, 2))), tf.ones((8, 4))

    def forward():
        with tf.GradientTape() as tape:
            y = tf.reshape(tf.exp(x), (8, 4)) @ w
        return tape, y

    found = footprints.traced(forward, lambda tape, y: tape.gradient(y, [w], tf.constant(1.0, shape=(8, 2))))
    assert (found.saved, found.moved) == (4 * 32, 4 * (32 + 32) + 4 * (32 + 16 + 8))


class OwnGRU(layers.GRU):
    """A subclass is the user's code, so autocast sees its operations."""


RECURRENT = {
    "GRU": lambda: layers.GRU(8),
    "LSTM": lambda: layers.LSTM(8, return_sequences=True),
    "bidirectional": lambda: layers.Bidirectional(layers.GRU(8, dropout=0.1)),
    "stateful": lambda: layers.GRU(8, stateful=True),
    "subclass": lambda: OwnGRU(8),
}
RULES = {
    "O1": ({}, "float16"),
    "O2": ({"level": "O2", "dtype": "bfloat16"}, "bfloat16"),
    "operation lists": ({"deny_ops": ["conv"]}, "float16"),
    "denied": ({"deny_layers": ["1"]}, "float32"),
    "float32": ({"dtype": "float32"}, "float32"),
    "exact": ({"arithmetic": "exact"}, "float64"),
}


@pytest.mark.parametrize(
    ("name", "rules"),
    [(n, r) if r == "O1" or (n, r) == ("GRU", "exact") else long(n, r) for n in RECURRENT for r in RULES],
)
def test_a_recurrent_layer_goes_to_cudnn(name, rules):
    tokens, (settings, dtype) = tf.constant([[1, 2, 0], [3, 0, 0]]), RULES[rules]
    inputs = keras.Input(batch_shape=(2, 3), dtype="int32")
    model = keras.Sequential([inputs, layers.Embedding(5, 4, mask_zero=True), RECURRENT[name]()])
    found = footprints.traced(*models.passes(model, tokens, run(model, **settings))).operations
    assert {(op.type, op.get_attr("T").name) for op in found if "Cudnn" in op.type} == {
        ("CudnnRNNV3", dtype),
        ("CudnnRNNBackpropV3", dtype),
    }


def barriers_in_fit(**settings):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(300, "relu"), layers.Dense(300)])
    policy = Policy("float16", clip_norm=1, **settings)
    ampbridge_tensorflow.compile(model, policy, optim.AdamW(), loss="mse", jit_compile=True)
    step = tf.function(lambda batch: model.train_step(batch), jit_compile=True, autograph=False)
    graph = step.get_concrete_function((data(2, 4), data(2, 300))).graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return sum(node.op == "XlaOptimizationBarrier" for node in nodes)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_xla_is_given_no_barrier_under_native(level):
    assert barriers_in_fit(level=level) == 0


def test_xla_is_given_barriers_under_exact():
    assert barriers_in_fit(arithmetic="exact") > 0
