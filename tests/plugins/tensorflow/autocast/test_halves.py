"""Activations are half tensors under `native`, and code that was written for float32 runs on them unchanged."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast import following
from ampbridge_tensorflow.testing import footprints
from plugins.tensorflow.autocast import models
from plugins.tensorflow.helpers import assert_same, data, gradients, is_half, long, mlp, run, squares
from plugins.tensorflow.sweeps.projected import distance, flat

X = data(6, 4)
GRAPHS = pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])


@pytest.fixture(params=["cpu", "gpu"])
def device(request, monkeypatch):
    """A GPU's operations and types, with the CPU's half kernels."""
    if request.param == "gpu":
        monkeypatch.setattr(devices, "has_gpu", lambda: True)
        monkeypatch.setattr(devices, "has_half_kernels", lambda dtype: True)


class Between(keras.Model):
    """The user's function between two built-in layers."""

    def __init__(self, function):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.first, self.last, self.function = layers.Dense(4), layers.Dense(3), function
        self(X)

    def call(self, x):
        return self.last(self.function(self.first(x)))


def assert_trains_as_in_float32(model, loss_fn, *, graph, **settings):
    with tf.GradientTape() as tape:
        loss = loss_fn(X)
    wanted = flat(tape.gradient(loss, model.trainable_weights))
    found, found_gradients = gradients(run(model, **settings), loss_fn, X, graph=graph)
    assert found == pytest.approx(float(loss), rel=5e-3)
    assert 0 < distance(flat(found_gradients.values()), wanted) < 5e-3


MASK = np.float32([0, 1, 0, 1])
FLOAT32_CODE = {
    "a tensor": lambda h: h * tf.constant([0.5, 1, 2, 3]) + tf.ones((6, 4)),
    "an array": lambda h: tf.concat([h[:, :2], np.ones((6, 2), "float32")], 1) - MASK,
    "a mask that is added": lambda h: tf.nn.softmax(h + MASK * -1e9),
    "a mask in the input's type": lambda h: ops.softmax(h + ops.cast(MASK, h.dtype) * -1e9),
    "a constant in the input's type": lambda h: tf.nn.softmax(h + MASK * tf.constant(-1e9, h.dtype)),
    "a mask that selects": lambda h: tf.nn.softmax(tf.where(MASK > 0, h, -1e9)),
    "a mask of every key": lambda h: tf.nn.softmax(tf.where(MASK > 1, h, -1e9)) + h,
    "a mask of the least number": lambda h: tf.nn.softmax(tf.where(MASK > 0, h, h.dtype.min)),
    "a mask in a merging layer": lambda h: layers.Softmax()(layers.Add()([h, tf.ones((6, 1)) * MASK * -1e9])),
    "an epsilon": lambda h: tf.nn.relu(h) / (tf.nn.relu(h) + 1e-12) * h,
    "a least value": lambda h: tf.math.log(tf.maximum(tf.nn.relu(h - 100), 1e-12)) * 0.1 + h,
    "squares": lambda h: (g := h * 30 * 30) * tf.math.rsqrt(tf.reduce_mean(g * g, -1, keepdims=True)),
    "a large factor": lambda h: h * 1e6 / 1e6,
    "the logarithm of a probability": lambda h: tf.math.log(1 - tf.sigmoid(h + tf.abs(h))) * 0.5,
    "a long sum": lambda h: tf.reduce_sum(tf.tile(tf.abs(h)[None], [4096, 1, 1]), 0) / 4096,
    "a branch": lambda h: tf.cond(tf.reduce_sum(h) < 1e9, lambda: tf.tanh(h), lambda: tf.zeros((6, 4))) + h,
    "a loop": lambda h: tf.scan(lambda total, row: tf.tanh(total * 0.5 + row) + h[0], h, tf.zeros(4)),
}


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("graph", [False, long(True)])
@pytest.mark.parametrize("name", FLOAT32_CODE)
def test_a_layer_may_mix_float32_with_its_activations(name, graph):
    model, y = Between(FLOAT32_CODE[name]), data(6, 3, seed=1)
    assert_trains_as_in_float32(model, lambda x: tf.reduce_mean((model(x) - y) ** 2), graph=graph, level="O2")


class Halves(keras.Model):
    """The user's function of two projections that need no rounding."""

    def __init__(self, function, size):
        super().__init__()
        self.function, self.x = function, tf.constant([[size]], tf.float32)
        self.a, self.b = (
            layers.Dense(4, use_bias=False, kernel_initializer=keras.initializers.Constant([row]))
            for row in ([1, -0.75, 0.5, 1.25], [0.75, 1, -1.5, 1])
        )
        self(self.x)

    def call(self, x):
        return self.function(self.a(x), self.b(x))


def assert_has_float32s_gradients(model, loss_fn, dtype, *, graph):
    with tf.GradientTape() as tape:
        loss = loss_fn()
    wanted = flat(tape.gradient(loss, model.trainable_weights, unconnected_gradients="zero"))
    found, found_gradients = gradients(run(model, dtype=dtype), loss_fn, graph=graph)
    rounding = {"float16": 2**-11, "bfloat16": 2**-8}[dtype]
    assert found == pytest.approx(float(loss), rel=2 * rounding)
    assert distance(flat(found_gradients.values()), wanted) < 4 * rounding


def small_steps(a, b):
    end = a
    for _ in range(8):
        end += tf.maximum(tf.tanh(b), -0.5) / 128
    return end - a


BEYOND_HALF = {
    "a factor": ("float16", 2048, lambda a, b: (a * 50 + b) / 1e5),
    "a divisor": ("float16", 2048, lambda a, b: tf.nn.softmax(a / 0.02) * b / 1e3 + a / 1e3),
    "a dot product": ("float16", 512, lambda a, b: tf.reduce_sum(a * b, -1) / 1e5),
    "a small dot product": ("float16", 2**-12, lambda a, b: tf.reduce_sum(a * b, -1) * 1e4),
    "a distance": ("float16", 512, lambda a, b: tf.norm((a - b) * (a - b) + a * a[:, ::-1]) / 1e5),
    "a product that is rearranged": (
        "float16",
        512,
        lambda a, b: tf.squeeze(tf.transpose(tf.reshape(tf.expand_dims(a * b, 0), (2, 1, 2)))) / 1e5,
    ),
    "three factors": ("float16", 512, lambda a, b: a * b * a / 1e8),
    "a product that is scaled back": ("float16", 512, lambda a, b: a * b / 64 @ tf.eye(4) / 1e3),
    "a merging layer": ("float16", 512, lambda a, b: layers.Multiply()([a, b]) / 1e5),
    "the approximate gelu": ("float16", 512, lambda a, b: (ops.gelu(a) + ops.gelu(b / 256)) / 512),
    "a joint probability": ("float16", 16, lambda a, b: tf.math.log(tf.sigmoid(-a) * tf.sigmoid(-b))),
    "a mixture": ("float16", 16, lambda a, b: tf.math.log(tf.nn.softmax(a) + tf.nn.softmax(b))),
    "a masked probability": (
        "float16",
        16,
        lambda a, b: tf.math.log(tf.where(MASK > 0, tf.nn.softmax(a + b), 1.0)),
    ),
    "tanh": ("bfloat16", 2, lambda a, b: tf.atanh(tf.tanh(a + b))),
    "elu": ("bfloat16", 8, lambda a, b: tf.math.log(tf.nn.elu(a + b) + 1)),
    "small steps": ("bfloat16", 64, lambda a, b: small_steps(a, b / 64)),
}


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("graph", [False, long(True)])
@pytest.mark.parametrize("name", BEYOND_HALF)
def test_float32_code_gets_what_a_half_tensor_cannot_hold(name, graph):
    dtype, size, function = BEYOND_HALF[name]
    model = Halves(function, size)
    assert_has_float32s_gradients(model, lambda: tf.reduce_sum(model(model.x)), dtype, graph=graph)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    "head",
    [
        lambda: [layers.Dense(1, "tanh")],
        lambda: [layers.Dense(1, "elu")],
        lambda: [layers.Dense(1), layers.Activation("tanh")],
        lambda: [layers.Dense(1), layers.ELU()],
    ],
    ids=["tanh", "elu", "Activation", "ELU"],
)
def test_a_built_in_activation_does_not_round_to_its_bound(head):
    model = keras.Sequential([keras.Input((1,)), *head()])
    model.set_weights([np.float32([[-6.5]]), np.zeros(1)])
    x = tf.ones((1, 1))
    assert_has_float32s_gradients(model, lambda: tf.math.log(model(x) + 1)[0, 0], "bfloat16", graph=False)


def test_a_sum_beyond_float16_needs_elementwise_operations_denied():
    model = Halves(lambda a, b: a + b, 2**15)
    for denied, last in (([], np.inf), (["elementwise"], 2.25 * 2**15)):
        with run(model, deny_ops=denied).autocast():
            assert model(model.x)[0, -1] == last


@pytest.mark.usefixtures("device")
def test_a_functional_model_may_add_a_mask_of_minus_a_billion():
    x, mask = keras.Input((4,)), keras.Input((4,))
    scores = layers.Dense(4)(x)
    model = keras.Model([x, mask], ops.softmax(scores + mask * -1e9 + ops.ones_like(scores) * -1e6))
    with run(model).autocast():
        found = model([X[:1], tf.constant([[0.0, 1, 1, 1]])])
    assert (found.dtype, found.numpy().tolist()) == (tf.float32, [[1, 0, 0, 0]])


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    "head",
    [
        lambda: [layers.Dense(2, "relu")],
        lambda: [layers.Dense(2), layers.ReLU(), layers.Flatten(), layers.Dropout(0.5)],
        lambda: [layers.Dense(2), layers.Lambda(lambda h: tf.reshape(tf.nn.relu6(h), (-1, 2)))],
    ],
    ids=["activation", "layers", "function"],
)
def test_a_logarithm_of_a_relus_zero_gives_no_gradient(head):
    """Poisson's gradient there is 1e7, which float16 does not hold."""
    model = keras.Sequential([keras.Input((1,)), *head()])
    model.set_weights([np.float32([[2, -2]]), np.zeros(2)])
    _, found = gradients(run(model), lambda: keras.losses.poisson([[1.0, 1]], model(tf.ones((1, 1)))))
    assert found["0.bias"].tolist() == [0.25, 0]


def by_tape(forward):
    with tf.GradientTape() as tape:
        hidden, output = forward()
    return tape.gradient(output, hidden)


def symbolically(forward):
    hidden, output = forward()
    return tf.gradients(output, hidden)[0]


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize(
    ("derivative", "graph"), [(by_tape, False), long(by_tape, True), (symbolically, True)]
)
def test_an_activation_has_its_whole_gradient(derivative, graph, functional):
    first, left, right = layers.Dense(4), layers.Dense(3, "tanh"), layers.Dense(3)

    def connect(x):
        hidden = first(x)
        return hidden, left(hidden) + right(hidden) + ops.sum(hidden, -1, keepdims=True)

    x = keras.Input((4,))
    model = keras.Model(x, connect(x))

    def loss_fn(x):
        return tf.reduce_mean(derivative(lambda: (model if functional else connect)(x)) ** 2)

    if derivative is symbolically:  # A tape does not record what tf.gradients adds.
        amp, wanted = run(model), by_tape(lambda: model(X))
        found = tf.function(lambda: amp.step(loss_fn, X).loss, autograph=False)()
        assert float(found) == pytest.approx(float(tf.reduce_mean(wanted**2)), rel=5e-3)
    else:
        right.bias.trainable = False  # The penalty does not depend on it.
        assert_trains_as_in_float32(model, loss_fn, graph=graph)


@pytest.mark.usefixtures("device")
@GRAPHS
@pytest.mark.parametrize(
    "before", [layers.Dense, lambda _: layers.LayerNormalization()], ids=["half", "norm"]
)
def test_recomputing_a_later_block_changes_nothing(before, graph):
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(4, "relu")

        def call(self, x):
            return x + self.dense(x)

    first, block, last = before(4), Block(), Block()
    last(block(first(X)))
    amp = run([first, block, last], level="O2")
    plain, recomputed = (
        gradients(amp, squares(lambda x, inner=inner: last(inner(first(x)))), X, graph=graph)
        for inner in (block, tf.recompute_grad(block))
    )
    assert plain[0] == recomputed[0]
    assert_same(plain[1], recomputed[1])


@pytest.mark.usefixtures("device")
def test_a_custom_gradient_is_not_asked_for_earlier_layers_variables():
    @tf.custom_gradient
    def clipped(h):
        return tf.nn.relu(h), lambda gradient: gradient * tf.cast(h > 0, tf.float32)

    model = Between(clipped)
    assert_trains_as_in_float32(model, squares(model), graph=True)


def test_an_activation_from_eager_execution_enters_a_graph():
    model = mlp()
    amp = run(model)
    with amp.autocast():
        hidden = model.layers[0](X)
    assert amp.compile(lambda: tf.reduce_mean(model.layers[1](hidden)))().applied


def test_the_gradients_of_many_uses_are_not_summed_in_the_half_type():
    """In bfloat16 a sum of ones stops at 256."""
    model = tf.Module()
    model.w = tf.Variable([[1.0]])

    def loss_fn():
        h = tf.ones((1, 1)) @ model.w
        return sum(tf.reduce_sum(tf.nn.relu(h)) for _ in range(400))

    assert gradients(run(model, dtype="bfloat16"), loss_fn)[1]["w"].item() == 400


def test_a_float64_layer_keeps_its_type():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.ReLU(dtype="float64")])
    with run(model).autocast():
        assert model(X).dtype == tf.float64


def raw(name, *inputs, **attributes):
    return lambda h: getattr(tf.raw_ops, name)(**dict(zip(inputs, [h, h[::-1]], strict=False)), **attributes)


BLOCKS = {"block_shape": [2, 2]}
FOLLOWERS = {
    **{name: raw(name, "x", "y") for name in ("Add", "AddV2", "Maximum", "Minimum", "Mul", "Sub")},
    **{name: raw(name, "x") for name in ("Neg", "Sigmoid", "Tanh")},
    **{name: raw(name, "features") for name in ("Elu", "LeakyRelu", "Relu", "Relu6", "Selu")},
    **{name: raw(name, "input") for name in ("Identity", "Squeeze")},
    **{name: raw(name, "input", block_size=2) for name in ("DepthToSpace", "SpaceToDepth")},
    "BatchToSpaceND": raw("BatchToSpaceND", "input", crops=[[0, 0]] * 2, **BLOCKS),
    "BiasAdd": lambda h: tf.nn.bias_add(h, h[0, 0, 0]),
    "ConcatV2": lambda h: tf.concat([h, h], 0),
    "EnsureShape": lambda h: tf.ensure_shape(h, h.shape),
    "ExpandDims": lambda h: tf.expand_dims(h, 0),
    "MaxPool": lambda h: tf.nn.max_pool2d(h, 2, 2, "VALID"),
    "Pack": lambda h: tf.stack([h, h], 1),
    "Pad": lambda h: tf.pad(h, [[0, 1]] * 3 + [[0, 0]]),
    "RealDiv": lambda h: h / 8,
    "Reshape": lambda h: tf.reshape(h, (-1, 4)),
    "ReverseV2": lambda h: tf.reverse(h, [1]),
    "SelectV2": lambda h: tf.where(MASK > 0, h, -2.0),
    "Slice": lambda h: tf.slice(h, [1, 0, 0, 0], [2, 2, 2, 4]),
    "Softmax": tf.nn.softmax,
    "SpaceToBatchND": raw("SpaceToBatchND", "input", paddings=[[0, 0]] * 2, **BLOCKS),
    "Split": lambda h: tf.split(h, 2)[1],
    "SplitV": lambda h: tf.split(h, [1, 3])[1],
    "StopGradient": lambda h: tf.stop_gradient(h) + h,
    "StridedSlice": lambda h: h[::2],
    "Transpose": tf.transpose,
    "Unpack": lambda h: tf.unstack(h)[1],
}


class Follower(tf.Module):
    def __init__(self, function):
        self.w, self.function = tf.Variable(np.eye(4, dtype="float32")), function

    def __call__(self, x):
        h = x @ self.w
        with tf.name_scope("follower"):
            y = self.function(h)
        return (y if y.shape[-1] == 4 else tf.reshape(y, (-1, 4))) @ self.w


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", sorted(following.OPERATIONS))
def test_an_operation_that_follows_half_operands_is_right_on_a_cpu(name, dtype):
    model, x = Follower(FOLLOWERS[name]), tf.round(data(4, 2, 2, 4) * 64) / 64
    with tf.GradientTape() as tape:
        plain = squares(model)(x)
    amp, wanted = run(model, dtype=dtype), flat([tape.gradient(plain, model.w)])
    with tf.GradientTape() as tape, amp.autocast():
        loss = squares(model)(x)
    rounding = {"float16": 2**-11, "bfloat16": 2**-8}[dtype]
    assert distance(flat([tape.gradient(loss, model.w)]), wanted) < 4 * rounding
    with footprints.as_on_a_gpu():
        found = footprints.traced(*models.passes(model, x, amp)).operations
    assert {op.outputs[0].dtype for op in found if op.name.startswith("follower/")} - {tf.bool, tf.int32} == {
        tf.as_dtype(dtype)
    }


def test_denying_the_kinds_between_products_keeps_them_in_float32():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, "gelu"), layers.Activation("silu")])
    for denied in ([], ["elementwise", "activation", "softmax", "norm"]):
        with run(model, deny_ops=denied).autocast():
            assert is_half(model(X)) == (not denied)


def test_arithmetic_outside_the_layers_stays_in_float32():
    model = mlp()
    with run(model).autocast():
        a, b = model(X), model(X + 1)
        assert (is_half(a), is_half(a * b), is_half(tf.tanh(a))) == (True, False, False)


def gated():
    class Gate(keras.Layer):
        def __init__(self):
            super().__init__()
            self.a, self.b = layers.Dense(64), layers.Dense(64)

        def call(self, x):
            return tf.nn.relu(self.a(x)) * self.b(x)

    return models.subclassed(data(2048, 64), *(Gate() for _ in range(8)), layers.Dense(1))


@pytest.mark.parametrize("make", [models.dense, gated])
def test_eager_execution_holds_little_more_than_half_of_float32s_memory(make):
    model, x = make()
    plain, ours = (
        footprints.held_eagerly(models.passes(model, x, amp)[0], model.variables)
        for amp in (None, run(model, level="O2"))
    )
    assert 0.4 * plain < ours <= 0.65 * plain
