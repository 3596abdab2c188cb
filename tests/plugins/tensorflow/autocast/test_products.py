"""bfloat16 products sum in float32 and round to nearest, whichever kernel the machine gives them."""

import contextlib
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from ampbridge import optim
from ampbridge.backend import round_array
from ampbridge_tensorflow import devices
from plugins.tensorflow.helpers import assert_same, run

CASES = {
    "matrices": (tf.matmul, (400, 400), (400, 3)),
    "a batch and a matrix": (tf.matmul, (300, 2, 300), (300, 3)),
    "a batch and a transposed matrix": (lambda x, w: tf.matmul(x, w, adjoint_b=True), (300, 2, 1, 9), (3, 9)),
    "a gather after it": (lambda x, w: tf.gather(x @ w, tf.zeros(600, "int32")), (2, 9), (9, 3)),
    "two batches": (tf.matmul, (2, 300, 300), (2, 300, 3)),
    "a broadcast batch": (tf.matmul, (600, 2, 9), (1, 9, 3)),
    "einsum": (lambda x, w: tf.einsum("abc,cde->abde", x, w), (300, 2, 300), (300, 2, 2)),
    "a small einsum": (lambda x, w: tf.einsum("abc,cd->abd", x, w), (2, 2, 400), (400, 2)),
    "einsum with a lone index": (lambda x, w: tf.einsum("abc,cd->bd", x, w), (600, 2, 9), (9, 3)),
    "conv": (lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), (2, 16, 16, 40), (3, 3, 40, 2)),
    "strided conv": (lambda x, w: tf.nn.conv2d(x, w, 2, "VALID"), (4, 24, 24, 40), (3, 3, 40, 2)),
    # Without oneDNN, TensorFlow differentiates a grouped convolution only under XLA, which Keras asks for.
    "grouped conv": (lambda x, w: keras.ops.conv(x, w, 1, "same"), (2, 16, 16, 80), (3, 3, 40, 2)),
}


def product_and_gradients(product, x, w):
    with tf.GradientTape() as tape:
        tape.watch([x, w])
        y = product(x, w)
    return y, *tape.gradient(y, [x, w])


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_long_sums_are_rounded_once(case, graph):
    """Sums of small integers are exact in float32, in any order. In bfloat16 they stall at 256."""
    product, *shapes = CASES[case]
    rng, model = np.random.default_rng(0), tf.Module()
    x, w = (tf.constant(rng.integers(0, 4, shape), "float32") for shape in shapes)
    model.w = tf.Variable(0.0)
    amp = run(model, dtype="bfloat16")

    def inside(x, w):
        with amp.autocast():
            return product_and_gradients(product, x, w)

    found = (tf.function(inside, autograph=False) if graph else inside)(x, w)
    for ours, full in zip(found, product_and_gradients(product, x, w), strict=True):
        np.testing.assert_array_equal(ours, round_array(full.numpy(), "bfloat16"))


@pytest.mark.parametrize("has_kernels", [False, True])
def test_a_batch_of_unknown_size_times_a_matrix(has_kernels, monkeypatch):
    monkeypatch.setattr(devices, "has_half_kernels", lambda dtype: has_kernels)
    model = tf.Module()
    model.w = tf.Variable(tf.ones((4, 3)))
    amp = run(model, dtype="bfloat16")

    @tf.function(input_signature=[tf.TensorSpec((None, 2, 4))], autograph=False)
    def forward(x):
        with amp.autocast():
            y = tf.matmul(x, model.w)
        assert y.shape.as_list() == [None, 2, 3]
        return y

    for size in (0, 5):
        np.testing.assert_array_equal(forward(tf.ones((size, 2, 4))), np.full((size, 2, 3), 4), strict=False)
    products = [op for op in forward.get_concrete_function().graph.get_operations() if "MatMul" in op.type]
    assert [(op.type, op.get_attr("T")) for op in products] == [
        ("MatMul", "bfloat16" if has_kernels else "float32")
    ]


@pytest.mark.parametrize(
    ("channels", "settings", "dtype"),
    [
        (4, {}, "bfloat16"),
        (8, {}, "float32"),
        (4, {"dilations": 2}, "float32"),
        (4, {"padding": [[0, 0], [1, 1], [1, 1], [0, 0]]}, "float32"),
        (4, {"data_format": "NCHW"}, "float32"),
    ],
    ids=["plain", "grouped", "dilated", "explicit padding", "channels first"],
)
def test_a_cpus_bfloat16_kernels_get_only_plain_convolutions(channels, settings, dtype, monkeypatch):
    """The graph is built and not run, so this needs neither oneDNN nor bfloat16 instructions."""
    monkeypatch.setattr(devices, "has_half_kernels", lambda dtype: True)
    monkeypatch.setattr(devices, "has_gpu", lambda: False)
    model = tf.Module()
    model.w = tf.Variable(tf.ones((2, 2, 4, 2)))
    amp = run(model, dtype="bfloat16")

    @tf.function(autograph=False)
    def forward():
        with amp.autocast():
            return tf.nn.conv2d(tf.ones((1, 4, 4, channels)), model.w, 1, **{"padding": "SAME", **settings})

    operations = forward.get_concrete_function().graph.get_operations()
    assert [op.get_attr("T") for op in operations if op.type == "Conv2D"] == [dtype]


GROUPED = {
    "1d": (keras.layers.Conv1D, 1, {}),
    "2d": (keras.layers.Conv2D, 2, {}),
    "3d": (keras.layers.Conv3D, 3, {}),
    "1d dilated": (keras.layers.Conv1D, 1, {"dilation_rate": 2}),
    "2d dilated": (keras.layers.Conv2D, 2, {"dilation_rate": 2}),
    "2d channels first": (keras.layers.Conv2D, 2, {"data_format": "channels_first"}),
}
QUICK = {
    *(("1d dilated", "eager", "native"), ("2d dilated", "eager", "exact"), ("3d", "graph", "exact")),
    *(("2d", "xla", "native"), ("1d", "v1", "exact"), ("2d channels first", "eager", "native")),
}


@pytest.mark.parametrize(
    ("case", "mode", "arithmetic"),
    [
        pytest.param(*each, marks=() if each in QUICK else pytest.mark.long)
        for each in itertools.product(GROUPED, ["eager", "graph", "xla", "v1"], ["native", "exact"])
    ],
)
def test_a_grouped_keras_convolution_trains(case, mode, arithmetic):
    """The window covers the input once, so the gradient of a kernel's entry is the input that it meets."""
    layer_class, rank, settings = GROUPED[case]
    gap = settings.get("dilation_rate", 1)
    x = np.random.default_rng(0).integers(1, 9, (1, *[gap + 1] * rank, 4)).astype("float32")
    met = x[0][(slice(None, None, gap),) * rank]
    expected = np.stack([met[..., :2], met[..., 2:]], -1)
    if "data_format" in settings:
        x = np.moveaxis(x, -1, 1)
    with tf.compat.v1.Session(graph=tf.Graph()) if mode == "v1" else contextlib.nullcontext() as session:
        layer = layer_class(2, 2, groups=2, kernel_initializer="ones", **settings)
        layer.build(x.shape)
        amp = run(layer, optim.SGD(1.0), arithmetic=arithmetic)
        loss = amp.compile(lambda x: tf.reduce_sum(layer(x)), mode)(tf.constant(x)).loss
        if session is not None:
            session.run(tf.compat.v1.global_variables_initializer())
            loss = session.run(loss)
        assert float(loss) == expected.sum()
        assert_same(amp.master_weights(), {"kernel": 1 - expected, "bias": [-1, -1]})
