"""TensorFlow's Philox kernel and XLA's give the words of the specification."""

import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from ampbridge.backend import host_words
from ampbridge_tensorflow.dropout import drawing


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("shape", [(3, 7, 11), (64, 1024), (), (0, 2)], ids=str)
def test_the_kernel_gives_the_cores_words(shape, jit_compile):
    seed, counter = 2**63 - 5, (3, 2**31 - 1, 70000)
    words = tf.function(
        lambda *parts: drawing.words(tf.constant(shape, tf.int32), seed, *parts),
        jit_compile=jit_compile,
        autograph=False,
    )
    found = words(*map(tf.constant, counter)).numpy()
    assert found.shape == shape
    assert_array_equal(found.ravel(), host_words(found.size, seed, *counter))
