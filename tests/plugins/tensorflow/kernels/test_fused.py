"""Tensors that are large enough for the fast paths give what the core's own code gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from ampbridge import DynamicScale, optim
from ampbridge_tensorflow import devices
from plugins.tensorflow.helpers import assert_same, data, gradients, is_half, long, run


def module(size=devices.LARGE):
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
    monkeypatch.setattr(devices, "LARGE", 2**30)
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
        model.w = tf.Variable(tf.ones(devices.LARGE))
        report = run(model, optim.SGD(0.25, 0.5)).step(lambda: tf.reduce_sum(model.w))
        session.run(tf.compat.v1.global_variables_initializer())
        assert [session.run(report.grad_norm) for _ in range(2)] == [256, 256]
        np.testing.assert_array_equal(session.run(model.w), 0.375)


@pytest.mark.parametrize("name", ["AdamW", long("SGD")])
def test_kerass_optimizer_under_xla_takes_its_own_steps(name):
    ours, theirs = module(), module()
    plain = getattr(keras.optimizers, name)(0.01)
    amp = run(ours, getattr(keras.optimizers, name)(0.01), "float32", loss_scale=64)
    for size in (1, 1e38, -2):
        slope = data(devices.LARGE, seed=2) * size
        if amp.step(lambda slope=slope: tf.reduce_sum((ours.w + ours.rare) * slope)).applied:
            plain.apply([slope, slope], [theirs.w, theirs.rare])
    assert plain.iterations == 2
    np.testing.assert_allclose(ours.w, theirs.w, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_exact_rounds_a_large_tensor_in_a_graph_as_it_does_eagerly(dtype):
    """The values reach from float32's subnormals to beyond float16."""
    model = module()
    model.w.assign(model.w * 10 ** np.linspace(-45, 4, devices.LARGE))
    amp = run(model, dtype=dtype, arithmetic="exact", level="O2", loss_scale=1)
    slope = data(devices.LARGE, seed=2) * 10 ** np.linspace(2, -25, devices.LARGE)
    eager, graph = (
        gradients(amp, lambda: tf.reduce_sum(model.w * slope * slope), graph=graph) for graph in (False, True)
    )
    assert eager[0] == graph[0]
    assert_same(eager[1], graph[1])
    assert is_half(graph[1]["w"], dtype)


def test_exact_differentiates_a_vectorized_map_over_large_tensors():
    model = tf.Module()
    model.w, x = tf.Variable(data(256, 256) / 16), data(2, 256, 256, seed=1)
    amp = run(model, arithmetic="exact")
    mapped, plain = (
        gradients(amp, lambda product=product: tf.reduce_mean(tf.square(product())), graph=True)[1]["w"]
        for product in (lambda: tf.vectorized_map(lambda one: one @ model.w, x), lambda: x @ model.w)
    )
    np.testing.assert_allclose(mapped, plain, atol=2**-9 * np.abs(plain).max(), rtol=0)
