"""Tensors that are large enough for the fast paths give what the core's own code gives."""

import numpy as np
import pytest
import tensorflow as tf

from ampbridge import DynamicScale, optim
from ampbridge_tensorflow import kernels
from tensorflow_plugin.helpers import assert_same, data, run


def module(size=kernels.LARGE):
    model = tf.Module()
    model.w, model.rare = tf.Variable(data(size)), tf.Variable(data(size, seed=1))
    return model


def train(mode, **settings):
    """The second window overflows, and `rare` has no gradient in the third."""
    model = module(2**16)
    amp = run(model, optim.AdamW(0.01), clip_norm=1, loss_scale=DynamicScale(64), accumulate=2, **settings)
    both = amp.compile(lambda g: tf.reduce_sum((model.w + model.rare) * g), mode)
    one = amp.compile(lambda g: tf.reduce_sum(model.w * g), mode)
    for index in range(6):
        (both if index < 4 else one)(data(2**16, seed=index) * (1e5 if index == 2 else 1))
    state = amp.state_dict()
    assert state["counter/updates"] == 2
    return state


@pytest.mark.parametrize("arithmetic", ["exact", "native"])
def test_the_fused_update_is_the_cores_formula(arithmetic, monkeypatch):
    fused = train("graph", arithmetic=arithmetic, level="O2")
    monkeypatch.setattr(kernels, "LARGE", 2**30)
    plain = train("eager", arithmetic=arithmetic, level="O2")
    if arithmetic == "exact":
        assert_same(fused, plain)
    for name in fused.keys() - {"header"}:
        np.testing.assert_allclose(fused[name], plain[name], atol=1e-6 * np.abs(plain[name]).max(), rtol=0)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_norms_beyond_float32s_squares(mode):
    model = module()
    amp = run(model, dtype="float32", loss_scale=1, clip_norm=1)
    step = amp.compile(lambda g: tf.reduce_sum(model.w * g), mode)
    for size in (1e20, 1e-25, 1, 0):
        model.w.assign(tf.zeros_like(model.w))
        report = step(tf.fill(model.w.shape, float(size)))
        assert float(report.grad_norm) == pytest.approx(256 * size, rel=1e-6, abs=0)
        np.testing.assert_allclose(model.w, -min(size, 1 / 256), rtol=1e-6)


def test_the_fused_update_runs_in_a_v1_graph():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        model = tf.Module()
        model.w = tf.Variable(tf.ones(kernels.LARGE))
        report = run(model, optim.SGD(0.25, 0.5)).step(lambda: tf.reduce_sum(model.w))
        session.run(tf.compat.v1.global_variables_initializer())
        assert [session.run(report.grad_norm) for _ in range(2)] == [256, 256]
        np.testing.assert_array_equal(session.run(model.w), 0.375)
