"""Functions that lack a half or a float64 kernel, or that fix a type, fed by a projection, against float32."""

import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from plugins.tensorflow.sweeps.projected import assert_close_to_float32, assert_traces_for_a_gpu, sweep

SHAPE = (2, 4, 4)
EYE = np.eye(4, dtype="float32")


def regular(h):
    return h + 5 * EYE


def positive(h):
    return h + tf.linalg.matrix_transpose(h) + 10 * EYE


def as_complex(h):
    return tf.complex(h, h[::-1])


def images(h):
    return tf.stack([h, h * 0.5, h[::-1]], -1)


def with_shape_of(h, result):
    return tf.ensure_shape(result, h.shape)


CASES = {
    "det": lambda h: tf.linalg.det(regular(h) * 30) * 1e-8,
    "slogdet": lambda h: ops.slogdet(regular(h)),
    "logdet": lambda h: tf.linalg.logdet(positive(h)),
    "inv": lambda h: tf.linalg.inv(regular(h)),
    "pinv": lambda h: tf.linalg.pinv(h),
    "solve": lambda h: tf.linalg.solve(regular(h), h),
    "triangular_solve": lambda h: tf.linalg.triangular_solve(regular(h), h),
    "lstsq": lambda h: tf.linalg.lstsq(h, h[::-1]),
    "keras lstsq": lambda h: ops.lstsq(h[0], h[1]),
    "expm": lambda h: tf.linalg.expm(h * 5) * 1e-6,
    "sqrtm": lambda h: tf.linalg.sqrtm(positive(h)),
    "cholesky": lambda h: tf.linalg.cholesky(positive(h)),
    "qr": lambda h: tf.linalg.qr(regular(h)),
    "svd": lambda h: tf.linalg.svd(h, compute_uv=False),
    "eigvalsh": lambda h: tf.linalg.eigvalsh(positive(h)),
    "eigvals": lambda h: tf.reduce_sum(tf.abs(tf.linalg.eigvals(regular(h))), -1),
    "matrix_rank": lambda h: tf.linalg.matrix_rank(h[:, :1] * h[:, :, :1]),
    "norm": lambda h: tf.norm(h * 300),
    "complex": lambda h: tf.abs(as_complex(h) * (1 + 2j)),
    "angle": lambda h: tf.math.angle(as_complex(h)),
    "complex constant": lambda h: tf.math.real(as_complex(h) * tf.constant(1 + 2j, tf.complex64)),
    "complex product": lambda h: tf.math.imag(as_complex(h) @ as_complex(h)),
    "fft": lambda h: tf.math.real(tf.signal.fft(tf.cast(h, tf.complex64)) * as_complex(h)),
    "rfft": lambda h: tf.signal.irfft(tf.signal.rfft(h) ** 2),
    "keras fft": lambda h: ops.fft2((h, h[::-1])),
    "stft": lambda h: tf.abs(tf.signal.stft(tf.reshape(h, [-1]), 8, 4)),
    "dct": lambda h: tf.signal.dct(h),
    "cumsum": lambda h: tf.cumsum(tf.tile(tf.abs(h), [1, 1, 1024]), -1),
    "cumprod": lambda h: tf.math.cumprod(h + 30, -1) * 1e-6,
    "logsumexp": lambda h: tf.math.log(tf.reduce_sum(tf.exp(h * 10))),
    "variance": lambda h: tf.math.reduce_std(h * 1000),
    "special": lambda h: tf.math.lgamma(h**2 + 1) + tf.math.erfinv(tf.tanh(h / 2)) + tf.math.bessel_i0e(h),
    "quantile": lambda h: ops.quantile(h, 0.3, axis=-1),
    "sort": lambda h: tf.sort(h),
    "gather": lambda h: tf.gather(h[0], tf.zeros(4096, tf.int32)),
    "gather_nd": lambda h: tf.gather_nd(h, tf.zeros((4096, 2), tf.int32)),
    "segment_sum": lambda h: tf.math.unsorted_segment_sum(tf.tile(h, [2048, 1, 1]), [0] * 4096, 1),
    "scatter": lambda h: tf.tensor_scatter_nd_add(tf.ones(SHAPE), [[0], [0]], h),
    "ragged": lambda h: tf.reduce_mean(tf.RaggedTensor.from_row_lengths(h[0], [1, 3]), 1),
    "sparse": lambda h: tf.sparse.reduce_sum(tf.sparse.from_dense(tf.nn.relu(h)), 1),
    "resize": lambda h: [tf.image.resize(images(h), (7, 5), method) for method in ("bilinear", "nearest")],
    "bicubic": lambda h: tf.image.resize(images(h), (7, 5), "bicubic"),
    "antialias": lambda h: tf.image.resize(images(h), (3, 2), antialias=True),
    "crop_and_resize": lambda h: tf.image.crop_and_resize(images(h), [[0, 0.1, 0.8, 1]], [1], (3, 3)),
    "local_response_normalization": lambda h: tf.nn.local_response_normalization(images(h)),
    "fused_batch_norm": lambda h: tf.compat.v1.nn.fused_batch_norm(images(h), tf.ones(3), tf.zeros(3)),
    "fused inference": lambda h: tf.compat.v1.nn.fused_batch_norm(
        images(h), h[0, 0, :3], h[0, 1, :3], tf.zeros(3), tf.ones(3), is_training=False
    )[0],
    "ssim": lambda h: tf.image.ssim(tf.sigmoid(images(h)), tf.sigmoid(images(h * 2)), 1.0, 3),
    "fake_quant": lambda h: tf.quantization.fake_quant_with_min_max_args(h),
    "ctc_loss": lambda h: tf.nn.ctc_loss([[1], [2]], h, [1, 1], [4, 4], False, blank_index=0),
    "py_function": lambda h: with_shape_of(h, tf.py_function(lambda v: v * v, [h], tf.float32)),
    "numpy_function": lambda h: with_shape_of(h, tf.numpy_function(np.square, [h], tf.float32)),
    "scan": lambda h: tf.scan(lambda total, row: total * 0.5 + row, h, tf.zeros((4, 4))),
    "map_fn": lambda h: tf.map_fn(tf.tanh, h, fn_output_signature=tf.float32),
}


@sweep(CASES, one_in=4, always=["pinv", "expm", "gather"])
def test_a_function_is_close_to_float32(name, setting):
    assert_close_to_float32(CASES[name], SHAPE, setting)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_a_function_traces_for_a_gpu(name):
    assert_traces_for_a_gpu(CASES[name], SHAPE)
