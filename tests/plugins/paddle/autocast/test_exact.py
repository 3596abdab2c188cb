"""The operators that `exact` mends are still Paddle's functions, and the same in every mode.

tests/porting/frameworks/layers compares them with torch's.
"""

import functools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn, static

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_paddle.testing import programs
from plugins.paddle.support import long_unless, normal

MAPS = 2 * normal(2, 4, 7, 9)


def given(function, *args, **kwargs):
    return lambda x: function(x, *args, **kwargs)


RESIZING = {
    "down": {"size": [3, 4]},
    "one": {"size": [1, 13]},
    "one-corners": {"size": [1, 13], "align_corners": True},
    "mode-1": {"size": [13, 4], "align_mode": 1},
    "factors": {"scale_factor": [0.6, 1.7], "data_format": "NHWC"},
    "same-size": {"scale_factor": 1.05},
    "same-height": {"scale_factor": [1.05, 2]},
}
POOLING = {
    "same": {"padding": "SAME"},
    "same-counting": {"padding": "SAME", "exclusive": False},
    "valid": {"padding": "VALID", "data_format": "NHWC"},
    "uneven": {"padding": [0, 2, 1, 0], "exclusive": False},
    "ceil": {"padding": [1, 0], "ceil_mode": True},
    "ceil-counting": {"padding": 1, "ceil_mode": True, "exclusive": False},
}
FUNCTIONS = {
    **{
        f"{mode}-{name}": given(F.interpolate, mode=mode, **settings)
        for mode in ("bilinear", "bicubic")
        for name, settings in RESIZING.items()
    },
    "linear": lambda x: F.interpolate(paddle.flatten(x, 1, 2), [5], mode="linear", data_format="NCW"),
    "trilinear": lambda x: F.interpolate(x.unsqueeze(1), [3, 9, 4], mode="trilinear", data_format="NCDHW"),
    "size-tensor": lambda x: F.interpolate(x, paddle.shape(x)[1:3], mode="bilinear"),
    "factor-tensor": lambda x: F.interpolate(x, None, paddle.full([2], 1.5), mode="bilinear"),
    **{f"pool-{name}": given(F.avg_pool2d, [3, 4], 2, **settings) for name, settings in POOLING.items()},
    "pool3d": lambda x: F.avg_pool3d(x.unsqueeze(1), 3, 2, 1),
    "adaptive": given(F.adaptive_avg_pool2d, [3, 11]),
    "global": given(F.adaptive_avg_pool2d, 1),
    "lp": given(F.lp_pool2d, 4, 3, 2, 1),
    "celu": given(F.celu, 0.7),
    "elu": given(F.elu, 0.7),
    "selu": F.selu,
    "relu": F.relu,
    "leaky_relu": given(F.leaky_relu, 0.2),
    "rrelu": given(F.rrelu, 0.1, 0.3, False),
    "hardsigmoid": F.hardsigmoid,
    "hardsigmoid-0.2": given(F.hardsigmoid, 0.2, 0.3),
    "hardtanh": given(F.hardtanh, -0.3, 0.7),
    "hardshrink": given(F.hardshrink, 0.3),
    "softshrink": given(F.softshrink, 0.3),
    "thresholded_relu": given(F.thresholded_relu, 0.7, 0.1),
    "huber": lambda x: F.smooth_l1_loss(x, paddle.zeros_like(x), "none", 0.3),
    "label_smooth": given(F.label_smooth, epsilon=0.3),
    "clip": given(paddle.clip, 0.3),
    "clip-tensor": lambda x: paddle.clip(x, paddle.full([1], 0.5)),
    "pow": lambda x: paddle.pow(x * x, 0.3),
    "norm": given(paddle.linalg.vector_norm, 1.7, 1),
    "norm-whole": given(paddle.linalg.vector_norm, 3),
    "norm-kept": given(paddle.linalg.vector_norm, 3, keepdim=True),
    "layer_norm": lambda x: F.layer_norm(
        paddle.transpose(x, [0, 2, 3, 1]), 4, paddle.full([4], 1.5), paddle.full([4], 0.5), 7e-4
    ),
}
SHORT_PROGRAMS = {"bicubic-factors", "pool-same", "hardsigmoid", "layer_norm"}


def run():
    return MixedPrecision(nn.Linear(1, 1), optim.SGD(), Policy("float32", arithmetic="exact"))


@functools.cache
def in_dygraph(name):
    with run().autocast():
        return FUNCTIONS[name](paddle.to_tensor(MAPS)).numpy()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_mended_operator_computes_paddles_function(name):
    expected = FUNCTIONS[name](paddle.to_tensor(MAPS)).numpy()
    assert (in_dygraph(name).dtype, in_dygraph(name).shape) == (np.float64, expected.shape)
    np.testing.assert_allclose(in_dygraph(name), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        long_unless(name in SHORT_PROGRAMS, name, mode)
        for name in FUNCTIONS
        for mode in programs.PROGRAM_MODES
    ],
)
def test_a_program_with_unknown_sizes_agrees_with_dygraph(name, mode):
    expected = in_dygraph(name)
    with programs.entered(mode):
        x, amp = static.data("x", [None, 4, None, None]), run()
        with amp.autocast():
            result = FUNCTIONS[name](x)
        assert all(size in (-1, real) for size, real in zip(result.shape, expected.shape, strict=True))
        static.Executor().run(static.default_startup_program())
        (found,) = static.Executor().run(feed={"x": MAPS}, fetch_list=[result])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("function", [F.relu, F.leaky_relu, F.selu, F.celu, F.hardsigmoid])
def test_a_mended_activation_passes_nan_on_and_survives_a_large_input(function):
    x = paddle.to_tensor([np.nan, 1e4, -1e4], "float64", stop_gradient=False)
    with run().autocast():
        y = function(x)
    assert np.isnan(y.numpy()).tolist() == [True, False, False]
    assert np.isfinite(paddle.grad(y, x)[0].numpy()[1:]).all()
