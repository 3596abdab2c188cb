"""bfloat16 products sum in float32 and round to nearest, whichever kernel the machine gives them."""

import numpy as np
import pytest
import tensorflow as tf

from ampbridge.spec.ops import round_array
from ampbridge_tensorflow import devices
from plugins.tensorflow.helpers import run

CASES = {
    "matrices": (tf.matmul, (400, 400), (400, 3)),
    "a batch and a matrix": (tf.matmul, (300, 2, 300), (300, 3)),
    "a batch and a transposed matrix": (lambda x, w: tf.matmul(x, w, adjoint_b=True), (300, 2, 1, 9), (3, 9)),
    "a gather after it": (lambda x, w: tf.gather(x @ w, tf.zeros(600, "int32")), (2, 9), (9, 3)),
    "two batches": (tf.matmul, (2, 300, 300), (2, 300, 3)),
    "a broadcast batch": (tf.matmul, (600, 2, 9), (1, 9, 3)),
    "einsum": (lambda x, w: tf.einsum("abc,cde->abde", x, w), (300, 2, 300), (300, 2, 2)),
    "einsum with a lone index": (lambda x, w: tf.einsum("abc,cd->bd", x, w), (600, 2, 9), (9, 3)),
    "conv": (lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), (2, 16, 16, 40), (3, 3, 40, 2)),
    "strided conv": (lambda x, w: tf.nn.conv2d(x, w, 2, "VALID"), (4, 24, 24, 40), (3, 3, 40, 2)),
    "grouped conv": (lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), (2, 16, 16, 80), (3, 3, 40, 2)),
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
