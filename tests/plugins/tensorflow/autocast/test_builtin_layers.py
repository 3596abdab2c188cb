"""Users' own models of built-in layers, against the same models in plain float32."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from plugins.tensorflow.helpers import assert_same, data, gradients, is_half, long, mlp, run, squares

TOKENS = tf.constant([[1, 1, 3, 0], [2, 1, 0, 0]])


class SelfAttention(keras.Layer):
    def __init__(self, attention, **arguments):
        super().__init__()
        self.attention, self.arguments = attention, arguments

    def call(self, x):
        return self.attention(x, x, **self.arguments)


class Tied(keras.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.mix = (
            layers.Embedding(5, 4),
            layers.EinsumDense("abc,cd->abd", (4, 4), bias_axes="d"),
        )

    def call(self, tokens):
        return tf.einsum("btd,vd->btv", self.mix(self.words(tokens)), self.words.embeddings)


VISIBLE = np.tril(np.ones((2, 3, 3), bool))
CASES = {
    "dense": (lambda: [layers.Dense(5, "gelu"), layers.LeakyReLU(), layers.PReLU()], data(2, 3, 4)),
    "conv1d": (lambda: [layers.Conv1D(3, 2, padding="causal", dilation_rate=2)], data(2, 6, 2)),
    "conv2d": (
        lambda: [layers.Conv2D(3, 2, activation="silu"), layers.AveragePooling2D(2)],
        data(2, 5, 5, 2),
    ),
    "conv3d": (
        lambda: [layers.Conv3D(2, 2), layers.MaxPooling3D(), layers.AveragePooling3D(2, padding="same")],
        data(2, 7, 5, 5, 2),
    ),
    "grouped": (lambda: [layers.Conv2D(4, 2, groups=2)], data(2, 4, 4, 4)),
    "transposed": (
        lambda: [layers.Conv2DTranspose(2, 2, strides=2), layers.UpSampling2D()],
        data(2, 3, 3, 2),
    ),
    "depthwise": (lambda: [layers.DepthwiseConv2D(2), layers.SeparableConv2D(3, 2)], data(2, 4, 4, 2)),
    "embedding": (lambda: [layers.Embedding(5, 4, mask_zero=True), layers.GlobalAveragePooling1D()], TOKENS),
    "tied": (lambda: [Tied()], TOKENS),
    "attention": (
        lambda: [SelfAttention(layers.MultiHeadAttention(2, 3), attention_mask=VISIBLE)],
        data(2, 3, 4),
    ),
    "grouped attention": (
        lambda: [SelfAttention(layers.GroupQueryAttention(2, 2, 1), use_causal_mask=True)],
        data(2, 3, 4),
    ),
    "norms": (
        lambda: [
            *(
                layers.Dense(6),
                layers.BatchNormalization(),
                layers.Dense(6, "tanh"),
                layers.GroupNormalization(2),
            ),
            *(layers.LayerNormalization(), getattr(layers, "RMSNormalization", layers.UnitNormalization)()),
        ],
        data(4, 3, 4),
    ),
    "lstm": (lambda: [layers.Embedding(5, 4, mask_zero=True), layers.Bidirectional(layers.LSTM(3))], TOKENS),
    "gru": (lambda: [layers.GRU(3, return_sequences=True), layers.SimpleRNN(3)], data(2, 3, 4)),
}


def build(case):
    make, x = CASES[case]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *make(), layers.Dense(2)])
    target = data(*model(x).shape, seed=1)
    return model, lambda x: tf.reduce_mean(tf.square(model(x, training=True) - target)), x


def settings_of_each_case():
    """The short run has every case in both arithmetics, one at each level, and the levels take turns."""
    for turn, case in enumerate(CASES):
        one, other = ("O1", "O2") if turn % 2 else ("O2", "O1")
        yield from [(case, "native", one), (case, "exact", other)]
        yield from [long(case, "native", other), long(case, "exact", one)]


@pytest.mark.parametrize(("case", "arithmetic", "level"), list(settings_of_each_case()))
def test_gradients_are_rounded_but_close_to_float32(case, arithmetic, level):
    model, loss_fn, x = build(case)
    with tf.GradientTape() as tape:
        plain_loss = loss_fn(x)
    plain = np.concatenate(
        [np.ravel(tf.convert_to_tensor(g)) for g in tape.gradient(plain_loss, model.trainable_weights)]
    )
    amp = run(model, level=level, arithmetic=arithmetic)
    with tf.GradientTape() as tape, amp.autocast():
        assert is_half(model(x))
        loss = loss_fn(x)
    amp.backward(loss, tape=tape)
    ours = np.concatenate([gradient.numpy().ravel() for gradient in amp.gradients().values()])
    assert float(loss) == pytest.approx(float(plain_loss), rel=5e-3)
    assert 1e-5 < np.linalg.norm(ours - plain) / np.linalg.norm(plain) < 1e-2


@pytest.mark.parametrize("case", ["conv3d", *map(long, ["grouped", "tied", "grouped attention", "lstm"])])
def test_a_graph_has_the_bits_of_eager_execution(case):
    model, loss_fn, x = build(case)
    amp = run(model, level="O2", arithmetic="exact")
    eager, graph = (gradients(amp, loss_fn, x, graph=graph) for graph in (False, True))
    assert eager[0] == graph[0]
    assert_same(eager[1], graph[1])


@pytest.mark.parametrize("case", ["conv1d", "transposed", "grouped", "attention"])
def test_an_output_is_rounded_once_after_its_bias(case):
    """Each output is 2048 + 1 + 1 or 2048 + 1, and float16 holds 2050 but rounds 2049 down."""
    layer, x = {
        "conv1d": (layers.Conv1D(1, 2, dilation_rate=2), [[[2048], [0], [1]]]),
        "transposed": (layers.Conv2DTranspose(1, 1), [[[[2048, 1]]]]),
        "grouped": (layers.Conv2D(2, 1, groups=2), [[[[2048, 1, 2048, 1]]]]),
        "attention": (layers.EinsumDense("abc,cde->abde", (1, 2, 2), bias_axes="de"), [[[2048, 1]]]),
    }[case]
    x = tf.constant(x, tf.float32)
    layer(x)
    layer.set_weights([np.ones_like(weight) for weight in layer.get_weights()])
    with run(layer, arithmetic="exact").autocast():
        assert set(np.ravel(layer(x))) == {2050}


@pytest.mark.parametrize(
    ("arithmetic", "mode"), [("native", "eager"), long("native", "xla"), ("exact", "graph")]
)
def test_a_stateful_layer_carries_its_state_and_a_skip_puts_it_back(arithmetic, mode):
    lstm, x = layers.LSTM(3, stateful=True), data(2, 3, 4)
    model = keras.Sequential([keras.Input(batch_shape=x.shape), lstm])
    model(x)
    expected = lstm.states[0].numpy()
    lstm.reset_state()
    step = run(model, arithmetic=arithmetic).compile(lambda x: tf.reduce_mean(model(x, training=True)), mode)
    assert step(x).applied
    assert step(x * np.nan).skipped
    np.testing.assert_allclose(lstm.states[0].numpy(), expected, atol=3e-3)


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("look_up", [tf.gather, tf.nn.embedding_lookup])
def test_repeated_rows_are_summed_before_they_are_rounded(arithmetic, look_up):
    model = tf.Module()
    model.table = tf.Variable(tf.ones((2, 1)))
    amp = run(model, dtype="bfloat16", level="O2", arithmetic=arithmetic)
    _, found = gradients(amp, lambda: tf.reduce_sum(look_up(model.table, tf.zeros(1001, tf.int32))))
    assert found["table"].tolist() == [[1000], [0]]


LOSSES = {
    "MeanSquaredError": lambda y, z: np.mean((y - z) ** 2),
    "MeanAbsoluteError": lambda y, z: np.mean(abs(y - z)),
    "Huber": lambda y, z: np.mean(np.where(abs(y - z) < 1, (y - z) ** 2 / 2, abs(y - z) - 0.5)),
    "BinaryCrossentropy": lambda y, z: np.mean(np.logaddexp(0, z) - y * z),
    "CategoricalCrossentropy": lambda y, z: np.mean(np.log(np.exp(z).sum(1)) - (y * z).sum(1)),
    "SparseCategoricalCrossentropy": lambda y, z: np.mean(np.log(np.exp(z).sum(1)) - (y * z).sum(1)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_builtin_losses_stay_in_float64_under_exact(name):
    loss = getattr(keras.losses, name)(**({"from_logits": True} if "entropy" in name else {}))
    model, x, y = layers.Dense(3), data(3, 4), np.eye(3, dtype="float32")
    model(x)
    with run(model, arithmetic="exact").autocast():
        logits = model(x)
        value = loss(np.arange(3) if "Sparse" in name else y, logits)
    assert float(value) == pytest.approx(LOSSES[name](y, logits.numpy()), rel=1e-13)


@pytest.mark.parametrize(
    ("arithmetic", "graph"), [("native", True), ("exact", False), long("native", False), long("exact", True)]
)
def test_a_sparse_input_is_cast_as_a_dense_one_is(arithmetic, graph):
    model, x = mlp(bias_initializer="random_normal"), tf.nn.relu(data(8, 4))
    amp = run(model, arithmetic=arithmetic)
    sparse, dense = (gradients(amp, squares(model), v, graph=graph) for v in (tf.sparse.from_dense(x), x))
    assert sparse[0] == dense[0]
    assert_same(sparse[1], dense[1])
