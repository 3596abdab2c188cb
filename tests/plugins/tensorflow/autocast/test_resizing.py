"""Under `exact`, resizing computes in float64 the function that TensorFlow's float32 kernel computes."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from plugins.tensorflow.helpers import data, long, mlp, run

V1 = tf.compat.v1.image


def translated(antialias):
    settings = {
        "scale": [1.3, 0.6],
        "translation": [1.2, -0.7],
        "kernel_type": "lanczos1",
        "antialias": antialias,
    }
    return lambda x, size: tf.raw_ops.ScaleAndTranslate(images=x, size=size, **settings)


WAYS = {
    **{
        method + " antialias" * antialias: lambda x, size, m=method, a=antialias: tf.image.resize(
            x, size, m, antialias=a
        )
        for method, antialias in itertools.product(("bilinear", "lanczos3", "lanczos5"), (False, True))
    },
    "bicubic antialias": lambda x, size: tf.image.resize(x, size, "bicubic", antialias=True),
    "area": lambda x, size: tf.image.resize(x, size, "area"),
    "v1 bilinear": V1.resize_bilinear,
    "v1 bilinear corners": lambda x, size: V1.resize_bilinear(x, size, align_corners=True),
    "v1 area corners": lambda x, size: V1.resize_area(x, size, align_corners=True),
    "translated": translated(False),
    "translated antialias": translated(True),
}


@pytest.fixture(scope="module")
def amp():
    return run(mlp(), dtype="float32", arithmetic="exact")


@pytest.mark.parametrize("graph", [False, long(True)])
@pytest.mark.parametrize("way", WAYS)
def test_it_is_the_kernels_function_with_more_precision(amp, way, graph):
    def resized(x, size):
        with amp.autocast():
            return WAYS[way](x, size)

    specs = [tf.TensorSpec((None, None, None, 3), tf.float64), tf.TensorSpec((2,), tf.int32)]
    resize = tf.function(resized, input_signature=specs, autograph=False) if graph else resized
    x = tf.cast(data(2, 6, 7, 3), tf.float64)
    for size in map(tf.constant, ((11, 4), (1, 15))):
        found = resize(x, size)
        np.testing.assert_allclose(found, WAYS[way](tf.cast(x, tf.float32), size), atol=2e-5)
        np.testing.assert_allclose(resize(x / 3, size), found / 3, rtol=0, atol=1e-14)


def test_an_image_of_integers_is_resized(amp):
    image = np.arange(36, dtype="uint8").reshape(3, 4, 3)
    with amp.autocast():
        found = tf.image.resize(image, (5, 5))
    np.testing.assert_allclose(found, tf.image.resize(image, (5, 5)), rtol=1e-6)
