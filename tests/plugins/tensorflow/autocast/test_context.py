"""What an autocast block reaches, and what it leaves alone."""

import concurrent.futures
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.ops import matmul as keras_matmul
from tensorflow import matmul

import ampbridge
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast.interception import PATCHES
from ampbridge_tensorflow.autocast.layers import layer_patches
from plugins.tensorflow.helpers import assert_same, data, gradients, is_half, mlp, run, squares

ARITHMETICS = pytest.mark.parametrize("arithmetic", ["native", "exact"])
X = data(5, 4)


class Plain(tf.Module):
    def __init__(self, w=None):
        self.w = tf.Variable(data(4, 3, seed=1) if w is None else w)

    def __call__(self, x):
        return x @ self.w


PRODUCTS = {
    "operator": lambda x, w: x @ w,
    "array": lambda x, w: x.numpy() @ w,
    "list": lambda x, w: tf.matmul(x.numpy().tolist(), w),
    "imported early": matmul,
    "keras": keras_matmul,
    "raw": lambda x, w: tf.raw_ops.MatMul(a=x, b=w),
    "einsum": lambda x, w: tf.einsum("ab,bc->ac", x, w),
    "tensordot": lambda x, w: tf.tensordot(x, w, 1),
    "view": lambda x, w: tf.matmul(x, tf.transpose(w[:, :]), transpose_b=True),
    "conv": lambda x, w: tf.nn.conv1d(x[None], w[None], 1, "VALID")[0],
    "sparse": lambda x, w: tf.sparse.sparse_dense_matmul(tf.sparse.from_dense(x), w),
    "function": tf.function(lambda x, w: x @ w),
    "vectorized": lambda x, w: tf.vectorized_map(lambda row: (row[None] @ w)[0], x),
    "map_fn": lambda x, w: tf.map_fn(lambda row: tf.linalg.matvec(w, row, transpose_a=True), x),
}


@ARITHMETICS
@pytest.mark.parametrize("name", PRODUCTS)
def test_functional_products_are_cast(name, arithmetic):
    model = Plain()
    before = PRODUCTS[name](X, model.w)
    with run(model, arithmetic=arithmetic).autocast():
        inside = PRODUCTS[name](X, model.w)
    x, w = (t.numpy().astype("float16").astype("float64") for t in (X, model.w))
    np.testing.assert_array_equal(inside, (x @ w).astype("float16"))
    np.testing.assert_array_equal(PRODUCTS[name](X, model.w), before)


def test_a_product_of_activations_is_half_only_under_native():
    for arithmetic in ("native", "exact"):
        with run(Plain(), arithmetic=arithmetic).autocast():
            assert is_half(tf.matmul(X, X, transpose_b=True)) == (arithmetic == "native")


def test_the_half_kernels_agree_with_their_emulation(monkeypatch):
    model = mlp()
    emulated = gradients(run(model), squares(model), X)[1]
    monkeypatch.setattr(devices, "has_half_kernels", lambda dtype: True)
    amp = run(model)
    for name, gradient in gradients(amp, squares(model), X)[1].items():
        np.testing.assert_allclose(gradient, emulated[name], atol=3e-3)
    graph = tf.function(lambda: amp.step(squares(model), X)).get_concrete_function().graph
    assert {op.get_attr("T") for op in graph.get_operations() if op.type == "MatMul"} == {tf.float16}


@ARITHMETICS
@pytest.mark.parametrize("graph", [False, True])
def test_recomputation_gives_the_same_gradients(arithmetic, graph):
    model = mlp()
    block = tf.recompute_grad(model.layers[0])
    amp = run(model, level="O2", arithmetic=arithmetic)
    recomputed = gradients(
        amp, lambda x: tf.reduce_mean(tf.square(model.layers[1](block(x)))), X, graph=graph
    )
    assert_same(recomputed[1], gradients(amp, squares(model), X)[1])


@ARITHMETICS
@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_a_gradient_penalty(arithmetic, mode):
    model = Plain([[2.0]])

    def penalty(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return tf.reduce_sum((tape.gradient(y, x) - 1) ** 2)

    amp = run(model, level="O2", arithmetic=arithmetic, loss_scale=ampbridge.DynamicScale(1024))
    report = amp.compile(penalty, mode)(tf.ones((1, 1)))
    assert [float(report.loss), float(report.grad_norm), float(report.scale)] == [1, 2, 1024]


@ARITHMETICS
def test_a_mask_of_minus_a_billion(arithmetic):
    model = Plain(tf.zeros((4, 2)))
    with run(model, level="O2", arithmetic=arithmetic).autocast():
        scores = model(X[:1])
        added = scores + tf.cast([0, 1], scores.dtype) * -1e9
        chosen = tf.where([True, False], scores, tf.constant(-1e9))
        assert tf.nn.softmax(added).numpy().tolist() == tf.nn.softmax(chosen).numpy().tolist() == [[1, 0]]


@ARITHMETICS
def test_branches_and_loops_on_tensors(arithmetic):
    def loss_fn(x):
        total, parts = tf.zeros((5, 3)), tf.TensorArray(tf.float32, 3)
        for i in tf.range(3):
            total += model(x)
            parts = parts.write(i, total)
        if tf.reduce_sum(x * x) > 0:
            return tf.reduce_mean(parts.stack()[2] * model(x))
        return tf.ones(())

    ends = []
    for mode in ("eager", "graph"):
        model = Plain()
        amp = run(model, level="O2", arithmetic=arithmetic)
        assert amp.compile(loss_fn, mode)(X).applied
        ends.append(amp.master_weights())
    assert_same(*ends)


@ARITHMETICS
def test_metrics_dropout_regularisers_and_custom_gradients(arithmetic):
    @tf.custom_gradient
    def halved(x):
        return x, lambda gradient: gradient * tf.constant(0.5)

    model = keras.Sequential(
        [mlp(kernel_regularizer="l2", activity_regularizer="l1"), keras.layers.Dropout(0.5)]
    )
    model(X)
    mean, accuracy = keras.metrics.Mean(), keras.metrics.SparseCategoricalAccuracy()

    def loss_fn(x):
        y = halved(model(x, training=True))
        accuracy.update_state(tf.zeros(5, tf.int32), y)
        loss = tf.reduce_mean(y**2) + sum(model.losses)
        mean.update_state(loss)
        return loss

    amp = run(model, arithmetic=arithmetic)
    losses = [float(amp.compile(loss_fn, mode)(X).loss) for mode in ("eager", "graph")]
    assert float(mean.result()) == pytest.approx(np.mean(losses))
    assert float(accuracy.count) == 10


def test_a_tape_that_starts_after_a_forward_pass_sees_the_weights():
    model = Plain()
    amp = run(model, level="O2")
    with tf.GradientTape(), amp.autocast():
        model(X)
        for _ in range(2):
            before = model.w.numpy()
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model.w)
            amp.backward(loss, tape=tape)
            assert amp.update().applied
            np.testing.assert_array_equal(model.w.numpy(), before - 1)
            np.testing.assert_array_equal(model.w + 0, (before - 1).astype("float16"))


def test_a_finished_graph_is_refused():
    model = Plain()
    traced = tf.function(model).get_concrete_function(X)
    with run(model).autocast(), pytest.raises(ampbridge.AmpError, match="finished graph"):
        traced(X)


def test_an_operation_without_float64_is_refused_under_exact():
    with run(Plain(), arithmetic="exact").autocast(), pytest.raises(ampbridge.AmpError, match="AdjustHue"):
        tf.image.adjust_hue(X[None, :, :3], 0.1)


def test_another_thread_is_unaffected():
    model, seen = mlp(), []
    plain = model(X)
    with run(model, level="O2", arithmetic="exact").autocast():
        thread = threading.Thread(target=lambda: seen.append(model(X)))
        thread.start()
        thread.join()
        assert is_half(model(X))
    assert seen[0].dtype == tf.float32
    np.testing.assert_array_equal(seen[0], plain)


def test_runs_in_two_threads_have_the_bits_that_each_has_alone():
    """They take turns in the middle of each forward pass, so that each block opens or ends inside the other's."""
    settings = [{"arithmetic": "exact", "level": "O2"}, {"dtype": "bfloat16", "deny_layers": ["head"]}]

    def train(model, settings, wait=lambda: None):
        def loss_fn():
            hidden = model.layers[0](X)
            wait()
            return tf.reduce_mean(model.layers[1](hidden) ** 2)

        amp = run(model, ampbridge.optim.AdamW(0.01), **settings)
        for _ in range(3):
            assert amp.step(loss_fn).applied
        return amp.master_weights()

    alone, models, barrier = (
        [train(mlp(), s) for s in settings],
        [mlp(), mlp()],
        threading.Barrier(2, timeout=60),
    )
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for ours, wanted in zip(pool.map(train, models, settings, [barrier.wait] * 2), alone, strict=True):
            assert_same(ours, wanted)
    assert not is_half(models[0](X))


@pytest.mark.parametrize("settings", [{}, {"promote": False}, {"arithmetic": "exact"}])
@pytest.mark.parametrize(
    "sigmoid", [keras.activations.sigmoid, keras.layers.Activation("sigmoid"), tf.sigmoid]
)
def test_a_saturated_sigmoid_keeps_its_loss_and_its_gradient(sigmoid, settings):
    model = Plain([[10.0]])
    loss, found = gradients(
        run(model, **settings),
        lambda: keras.losses.binary_crossentropy([[0.0]], sigmoid(model(tf.ones((1, 1))))),
    )
    assert [loss, found["w"].item()] == pytest.approx([10, 1], rel=2e-3)


@ARITHMETICS
def test_the_rows_of_a_gathered_activation_are_summed_before_they_are_rounded(arithmetic):
    """Each row's own gradient is 2**-26, which float16 would round to 0."""
    model = Plain([[1.0]])
    amp = run(model, arithmetic=arithmetic, loss_scale=2**-14)

    def loss_fn():
        return tf.reduce_mean(tf.gather(model(tf.ones((2, 1))), tf.zeros(4096, tf.int32)))

    with pytest.warns(ampbridge.AmpWarning, match="below 1"):
        assert gradients(amp, loss_fn)[1]["w"].item() == 1


@ARITHMETICS
def test_forward_mode_and_jacobians(arithmetic):
    model = mlp()

    def derivatives():
        with tf.autodiff.ForwardAccumulator(X, tf.ones_like(X)) as forward, tf.GradientTape() as tape:
            tape.watch(X)
            y = model(X)
        return forward.jvp(y), tape.batch_jacobian(y, X)

    with run(model, level="O2", arithmetic=arithmetic).autocast():
        found = derivatives()
    for ours, plain in zip(found, derivatives(), strict=True):
        np.testing.assert_allclose(ours, plain, atol=3e-3)


def test_nothing_stays_patched_after_an_exception():
    model = Plain()
    amp = run(model, arithmetic="exact", deny_ops=["conv"])
    targets = [*PATCHES, *layer_patches(amp.policy.casting, [("", model)])]

    def present():
        return [vars(owner).get(name) for owner, name in targets]

    def failing():
        assert all(now is not then for now, then in zip(present(), before, strict=True))
        return tf.matmul(model(X), X)

    before = present()
    with pytest.raises(tf.errors.InvalidArgumentError):
        amp.step(failing)
    assert all(now is then for now, then in zip(present(), before, strict=True))
    assert amp.step(squares(model), X).applied


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("softmax", keras.ops.softmax),
        ("activation", tf.tanh),
        ("activation", keras.activations.gelu),
        ("elementwise", lambda x: x * x),
        ("norm", lambda x: keras.layers.LayerNormalization()(x)),
    ],
)
def test_a_kind_is_half_only_if_allowed(kind, function):
    for allowed in ([], [kind]):
        with run(Plain(), allow_ops=allowed).autocast():
            assert is_half(function(X)) == bool(allowed)


def test_without_promotion_mixed_operands_are_half():
    model = Plain()
    for promote in (True, False):
        with run(model, promote=promote).autocast():
            assert is_half(tf.cast(X, tf.float16) + X) != promote


@ARITHMETICS
def test_a_denied_layer_covers_its_children(arithmetic):
    model = tf.Module()
    model.blocks, model.inner, model.other = [mlp()], Plain(), Plain()
    model.bare = tf.Module()
    model.bare.w = tf.Variable(data(4, 3))
    plain = model.blocks[0](X)
    with run(model, level="O2", arithmetic=arithmetic, deny_layers=["blocks", "inner", "bare"]).autocast():
        np.testing.assert_allclose(model.blocks[0](X), plain, atol=1e-6)
        assert [is_half(y) for y in (model.inner(X), X @ model.bare.w, model.other(X))] == [
            False,
            False,
            True,
        ]


def test_a_layer_is_listed_by_its_keras_name_too():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    for name in ("0", model.layers[0].name):
        with run(model, deny_layers=[name]).autocast():
            assert not is_half(model(X))
    with pytest.raises(ampbridge.SettingError, match="matches nothing"):
        run(model, deny_layers=["absent"])


@pytest.mark.parametrize(("denied", "half"), [("first", False), ("second", True)])
def test_a_shared_layer_follows_the_first_layer_that_holds_it(denied, half):
    model, shared = tf.Module(), mlp()
    model.first, model.second = [shared], [shared]
    with run(model, deny_layers=[denied]).autocast():
        assert is_half(shared(X)) == half


def test_a_shared_layer_is_listed_by_any_of_its_paths():
    model = tf.Module()
    model.first = model.second = Plain()
    with run(model, deny_layers=["second"]).autocast():
        assert not is_half(model.first(X))
