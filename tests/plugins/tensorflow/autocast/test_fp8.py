"""Which of TensorFlow's products run in FP8, and that each form of one is the same three products."""

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import ampbridge_tensorflow
from ampbridge import Policy, optim
from ampbridge.equivalence import low_precision
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.testing import footprints
from plugins.tensorflow.helpers import assert_same, data, gradients, long, mlp, run, squares

ARITHMETICS = pytest.mark.parametrize("arithmetic", ["native", "exact"])


def nearest(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


X, W, SLOPE = (
    nearest(data(*shape, seed=seed) * 3 ** data(*shape, seed=seed + 3))
    for seed, shape in enumerate([(3, 14, 40), (40, 36), (3, 14, 36)])
)


def three_products(recipe, w=W):
    def product(a, b, gradient=None):
        left = low_precision.quantized(a, 1, recipe, is_gradient=gradient == 0)
        return left @ low_precision.quantized(b, 0, recipe, is_gradient=gradient == 1)

    x, slope = X.reshape(42, 40), SLOPE.reshape(42, 36)
    return nearest(product(x, w)), product(slope, w.T, 0), nearest(product(x.T, slope, 1))


def assert_close(found, wanted):
    """FP8 moves a result by about 1/30, and a rounding to bfloat16 by less than 1/256."""
    assert np.linalg.norm(np.reshape(found, wanted.shape) - wanted) < np.linalg.norm(wanted) * 2**-8


def passes(amp, function, variables, mode, shape=X.shape):
    """The result, and the gradients of the input and of the variables."""

    def both(x):
        with tf.GradientTape() as tape, amp.autocast():
            tape.watch(x)
            y = function(x)
            loss = tf.reduce_sum(y * SLOPE)
        return [y, *tape.gradient(loss, [x, *variables])]

    compiled = tf.function(both, [tf.TensorSpec(shape)], jit_compile=mode == "xla", autograph=False)
    return (both if mode == "eager" else compiled)(tf.constant(X))


def sparse(x, w):
    places = np.argwhere(np.ones((42, 40)))
    return tf.reshape(
        tf.sparse.sparse_dense_matmul(tf.SparseTensor(places, tf.reshape(x, [-1]), (42, 40)), w), SLOPE.shape
    )


FORMS = {
    "matmul": tf.matmul,
    "transposed": lambda x, w: tf.matmul(x, tf.transpose(w), transpose_b=True),
    "on the left": lambda x, w: tf.linalg.matrix_transpose(tf.matmul(w, x, adjoint_a=True, adjoint_b=True)),
    "broadcast": lambda x, w: x @ w[None],
    "matvec": lambda x, w: tf.linalg.matvec(w, x, transpose_a=True),
    "tensordot": lambda x, w: tf.tensordot(x, w, 1),
    "ellipsis": lambda x, w: tf.einsum("...k,kn", x, w),
    "heads out": lambda x, w: tf.reshape(
        tf.einsum("btk,khd->bthd", x, tf.reshape(w, (40, 4, 9))), SLOPE.shape
    ),
    "heads in": lambda x, w: tf.einsum(
        "bthd,hdn->btn", tf.reshape(x, (3, 14, 5, 8)), tf.reshape(w, (5, 8, 36))
    ),
    "reordered": lambda x, w: tf.transpose(
        tf.einsum("kn,bkt->tnb", w, tf.transpose(x, (0, 2, 1))), (2, 0, 1)
    ),
    "sparse": sparse,
    "recomputed": lambda x, w: tf.recompute_grad(lambda x: x @ w)(x),
    "recomputed argument": lambda x, w: tf.recompute_grad(lambda x, w: x @ w)(x, tf.identity(w)),
    "branch": lambda x, w: tf.cond(tf.size(x) > 0, lambda: x @ w, lambda: x[..., :36]),
}


def module(w=W):
    model = tf.Module()
    model.w = tf.Variable(w)
    return model


def assert_is_fp8(form, mode, arithmetic, recipe="mx", shape=X.shape):
    model = module()
    amp = run(model, dtype="bfloat16", fp8=recipe, arithmetic=arithmetic)
    found = passes(amp, lambda x: FORMS[form](x, model.w), [model.w], mode, shape)
    assert found[0].shape == SLOPE.shape
    for ours, wanted in zip(found, three_products(recipe), strict=True):
        assert_close(ours, wanted)


@pytest.mark.parametrize(
    ("mode", "arithmetic"),
    [("eager", "native"), long("eager", "exact"), long("graph", "native"), long("graph", "exact")],
)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_linear_product(form, mode, arithmetic):
    assert_is_fp8(form, mode, arithmetic)


@pytest.mark.parametrize(
    ("form", "shape", "mode", "arithmetic", "recipe"),
    [
        ("matmul", None, "graph", "native", "mx"),
        long("matmul", (None, None, None), "graph", "exact", "mx"),
        long("ellipsis", None, "graph", "native", "rowwise"),
        long("on the left", None, "graph", "exact", "tensorwise"),
        long("reordered", (None, None, 40), "xla", "native", "mx"),
    ],
)
def test_shapes_that_a_trace_does_not_know(form, shape, mode, arithmetic, recipe):
    assert_is_fp8(form, mode, arithmetic, recipe, shape)


class Doubled(layers.Dense):
    def call(self, x):
        return x @ (self.kernel * 2 / 2) + self.bias


def dense(form):
    settings = {"dtype": "bfloat16"} if form == "frozen" else {}
    if form == "einsum":
        layer = layers.EinsumDense("abc,cd->abd", (None, 36), bias_axes="d")
    else:
        layer = (Doubled if form == "computed" else layers.Dense)(36, **settings)
    layer.build(X.shape)
    layer.kernel.assign(tf.cast(W, layer.kernel.dtype))
    layer.trainable = form != "frozen"
    if form == "adapted":
        layer.enable_lora(2)
    return layer


@ARITHMETICS
@pytest.mark.parametrize("level", ["O1", long("O2")])
@pytest.mark.parametrize("form", ["plain", "einsum", "frozen", "adapted", "computed"])
def test_kerass_dense_layers(form, level, arithmetic, monkeypatch):
    monkeypatch.setattr(devices, "LARGE", 2**10 if (form, arithmetic) == ("frozen", "exact") else 2**16)
    layer = dense(form)
    amp = run([layer, module()], dtype="bfloat16", fp8="rowwise", arithmetic=arithmetic, level=level)
    own = [] if form in ("frozen", "adapted") else [layer.bias, layer.kernel]
    y, of_x, *of_own = passes(amp, layer, own, "eager")
    wanted = three_products("rowwise")
    assert_close(y, wanted[0])
    assert_close(of_x, wanted[1])
    if own:
        assert_close(of_own[0], SLOPE.sum((0, 1)))
        assert_close(of_own[1], wanted[2])


@pytest.mark.parametrize("mode", ["eager", long("graph")])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_device_with_half_kernels_quantizes_too(mode, on_gpu, monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: on_gpu)
    monkeypatch.setattr(devices, "has_half_kernels", lambda dtype: True)
    layer = dense("plain")
    amp = run(layer, dtype="bfloat16", fp8="tensorwise", level="O2")
    for ours, wanted in zip(
        passes(amp, layer, [layer.kernel], mode), three_products("tensorwise"), strict=True
    ):
        assert_close(ours, wanted)


@pytest.mark.parametrize(("spared", "count"), [((), 4), (("key_dense",), 3), (("*",), 0)])
def test_a_gpus_graph_quantizes_attentions_projections_alone(spared, count):
    layer, x = layers.MultiHeadAttention(2, 4), data(2, 3, 8)
    layer(x, x)
    with footprints.as_on_a_gpu():
        amp = run(layer, fp8="rowwise", half_layers=spared)

        def forward(x):
            with amp.autocast():
                return layer(x, x)

        graph = tf.function(forward, autograph=False).get_concrete_function(x).graph
    assert sum(operation.type == "Rint" for operation in graph.get_operations()) == 2 * count
    assert sum(row.is_fp8 for row in amp.fp8_layers()) == count


def outcome(model, loss_fn, x, **settings):
    loss, found = gradients(run(model, dtype="bfloat16", **settings), loss_fn, x)
    return {"loss": loss, **found}


OTHERS = {
    "lstm": lambda: layers.LSTM(4),
    "gru": lambda: layers.Bidirectional(layers.GRU(4)),
    "cells": lambda: layers.RNN([layers.SimpleRNNCell(4), layers.LSTMCell(4)]),
    "conv": lambda: layers.Conv1D(4, 1),
}


@pytest.mark.parametrize("arithmetic", ["native", long("exact")])
@pytest.mark.parametrize("name", ["lstm", long("gru"), long("cells"), "conv"])
def test_convolutions_and_recurrent_layers_stay_out(name, arithmetic):
    layer, x = OTHERS[name](), data(2, 2, 5)
    layer(x)
    assert_same(*(outcome(layer, squares(layer), x, arithmetic=arithmetic, fp8=fp8) for fp8 in ("mx", None)))


def test_two_weights_and_a_vector_stay_out():
    model, x = module(data(5, 5)), data(3, 5)
    loss_fn = squares(
        lambda x: tf.einsum("bk,k->b", x, (model.w @ model.w)[0]) + tf.einsum("bk,k->b", x, model.w[0])
    )
    assert_same(outcome(model, loss_fn, x, fp8="mx"), outcome(model, loss_fn, x))


def test_a_stack_of_matrices_stays_out_with_a_warning():
    model, x = module(data(2, 5, 4)), data(2, 3, 5)
    loss_fn = squares(lambda x: x @ model.w)
    with pytest.warns(UserWarning, match=r"shape \(2, 5, 4\) as a stack.*half_layers"):
        found = outcome(model, loss_fn, x, fp8="mx")
    assert_same(found, outcome(model, loss_fn, x))


def test_half_layers_leaves_a_layer_as_it_is_without_fp8():
    model, x = mlp(), data(6, 4)
    plain = outcome(model, squares(model), x)
    assert_same(outcome(model, squares(model), x, fp8="mx", half_layers="*"), plain)
    assert outcome(model, squares(model), x, fp8="mx", half_layers="head")["loss"] != plain["loss"]

    def tied(x):
        return tf.reduce_sum(x @ model.get_layer("first").kernel)

    assert_same(outcome(model, tied, x, fp8="mx", half_layers="first"), outcome(model, tied, x))


def test_half_layers_takes_no_layer_out_of_float32():
    inner, x = layers.Dense(3, name="inner"), data(6, 4)
    inner(x)
    outer = layers.Lambda(lambda x: inner(x), name="outer")
    outer(x)
    amp = run([inner, outer], fp8="mx", deny_layers="outer", half_layers="inner")
    with amp.autocast():
        found = outer(x)
    np.testing.assert_array_equal(found, inner(x))

    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(3, dtype="mixed_bfloat16"), layers.Dense(2, name="island")]
    )
    assert_same(*(outcome(model, squares(model), x, fp8="mx", half_layers=own) for own in ("island", ())))


@pytest.mark.parametrize("graph", [long(False), long(True)])
def test_a_gradient_penalty_is_differentiated(graph):
    model = mlp()

    def penalty(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return tf.reduce_mean(tf.square(tape.gradient(y, x)))

    found, wanted = (
        gradients(run(model, dtype=dtype, fp8=fp8), penalty, data(64, 4), graph=graph)[1]["first.kernel"]
        for dtype, fp8 in (("bfloat16", "rowwise"), ("float32", None))
    )
    assert 0.01 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 0.15


@pytest.mark.long
@ARITHMETICS
def test_tf_keras(arithmetic):
    tf_keras = pytest.importorskip("tf_keras")
    layer = tf_keras.layers.Dense(36)
    layer(X)
    layer.kernel.assign(W)
    amp = run(layer, dtype="bfloat16", fp8="mx", arithmetic=arithmetic)
    for ours, wanted in zip(passes(amp, layer, [layer.kernel], "graph"), three_products("mx"), strict=True):
        assert_close(ours, wanted)
    layer, x = tf_keras.layers.LSTM(4), data(2, 2, 5)
    layer(x)
    assert_same(*(outcome(layer, squares(layer), x, arithmetic=arithmetic, fp8=fp8) for fp8 in ("mx", None)))


@pytest.mark.long
@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_takes_the_steps_of_a_loop_with_a_short_last_batch(jit_compile):
    settings = {"level": "O2", "master_weights": False, "rounding": "stochastic", "arithmetic": "exact"}
    x, y, fitted, stepped = data(40, 4), data(40, 3, seed=1), mlp(), mlp()
    policy = Policy("bfloat16", fp8="mx", **settings)
    first = ampbridge_tensorflow.compile(
        fitted, policy, optim.AdamW(0.01, moments="bfloat16"), loss="mse", jit_compile=jit_compile
    )
    fitted.fit(x, y, batch_size=16, shuffle=False, verbose=0)
    amp = run(stepped, optim.AdamW(0.01, moments="bfloat16"), "bfloat16", fp8="mx", loss_scale=1, **settings)
    for start in range(0, 40, 16):
        amp.step(lambda x, y: keras.losses.MeanSquaredError()(y, stepped(x)), x[start:][:16], y[start:][:16])
    assert_same(first.master_weights(), amp.master_weights())
