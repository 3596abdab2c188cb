"""TensorFlow's quantizer beside ml_dtypes and the NumPy reference, in plain operations and under XLA."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from ampbridge.equivalence import low_precision
from ampbridge_tensorflow.autocast.quantizing import QuantizingOps, quantized
from plugins.tensorflow.helpers import long

OPS = QuantizingOps(exact=False)
MODES = pytest.mark.parametrize("mode", ["eager", "graph", "xla"])


def in_mode(mode, function, x):
    compiled = tf.function(function, jit_compile=mode == "xla", autograph=False)
    return (function if mode == "eager" else compiled)(tf.constant(x)).numpy()


def with_neighbours(x):
    return np.concatenate([x, np.nextafter(x, np.float32("inf")), np.nextafter(x, np.float32("-inf"))])


@MODES
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_every_code_and_tie_rounds_as_in_ml_dtypes(mode, name):
    dtype = getattr(ml_dtypes, name)
    codes = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    codes = np.sort(codes[np.isfinite(codes)])
    x = with_neighbours(np.concatenate([codes, (codes[1:] + codes[:-1]) / 2]))
    x = x[np.abs(x) <= codes[-1]]
    found = in_mode(mode, lambda x: OPS.round_fp8(x, name), x)
    np.testing.assert_array_equal(found.view(np.int32), x.astype(dtype).astype(np.float32).view(np.int32))


@MODES
def test_the_power_below_is_numpys(mode):
    x = with_neighbours(np.ldexp(np.float32([[1], [1.5]]), np.arange(-125, 128)).ravel())
    np.testing.assert_array_equal(in_mode(mode, OPS.power_below, x), np.ldexp(0.5, np.frexp(x)[1]))


@pytest.mark.parametrize("recipe", ["tensorwise", long("rowwise"), "mx"])
@pytest.mark.parametrize(("axis", "is_gradient"), [(0, True), long(1, False)])
def test_the_fused_and_the_plain_form_have_the_references_bits(recipe, axis, is_gradient):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(260, 270)) * 16 ** rng.normal(size=(260, 1))).astype(ml_dtypes.bfloat16)
    faulty = x.copy()
    faulty[3, 5], faulty[100, 200], faulty[259], faulty[:, 269] = np.nan, -np.inf, 0, 0
    for values in (x, faulty):
        with np.errstate(all="ignore"):
            wanted = low_precision.quantized(values, axis, recipe, is_gradient=is_gradient)
        for is_weight in (True, False):
            found = quantized(tf.constant(values), axis, recipe, is_gradient=is_gradient, is_weight=is_weight)
            np.testing.assert_array_equal(found, wanted)
