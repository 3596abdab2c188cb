"""Each kind of stock dropout takes the masks that the specification defines."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import ampbridge_tensorflow
from ampbridge import AmpError, MixedPrecision, optim
from ampbridge_tensorflow.dropout import patches, seeding
from plugins.tensorflow.dropout.masks import Gain, mask, policy, stepping
from plugins.tensorflow.helpers import data, long

SHAPE = (3, 5, 7)


def half_of(x):
    return tf.nn.dropout(x, 0.5)


def seeded(model=None, dtype="float32", **settings):
    return MixedPrecision(model or Gain(()), optim.SGD(0), policy(dtype, **settings))


def plain_kinds():
    ours, legacy = layers.Dropout(0.3), tf_keras.layers.Dropout(0.3)

    def function(x):
        return tf.stack(
            [
                tf.nn.dropout(x, 0.3),
                tf.nn.dropout(ours(tf.compat.v1.nn.dropout(x, rate=0.3), training=False), 0.0),
                keras.random.dropout(x, 0.3, seed=1),
                ours(x, training=True),
                legacy(x, training=True),
            ]
        )

    return function, ours


@pytest.mark.parametrize(
    ("mode", "arithmetic"),
    [
        ("eager", "native"),
        long("xla", "exact"),
        ("v1", "native"),
        long("eager", "exact"),
        long("graph", "native"),
        long("graph", "exact"),
        long("xla", "native"),
        long("v1", "exact"),
    ],
)
def test_each_micro_batch_and_site_has_its_own_mask(mode, arithmetic):
    with stepping(mode, SHAPE, plain_kinds, arithmetic=arithmetic, accumulate=2) as (_, step):
        for number in (1, 2, 3):
            kept = np.stack([mask(SHAPE, number, site, 0.3) for site in range(5)])
            scale = 1 / (1 - float(np.float32(0.3)))
            assert_array_equal(step(), kept * (scale if arithmetic == "exact" else np.float32(scale)))


@pytest.mark.parametrize("package", [keras, tf_keras], ids=["keras", "tf-keras"])
def test_channel_dropout_alpha_dropout_and_noise_shapes(package):
    x, kl = data(3, 5, 4, 6), package.layers
    with seeded().autocast():
        last = kl.SpatialDropout2D(0.5)(x, training=True)
        first = kl.SpatialDropout2D(0.5, data_format="channels_first")(x, training=True)
        shared = kl.Dropout(0.5, (None, 1, 4, None))(x, training=True)
        assert_array_equal(kl.AlphaDropout(0.25)(x), x)
        alpha = kl.AlphaDropout(0.25)(x, training=True)
    assert_array_equal(last, x * 2 * mask((3, 1, 1, 6), 1, 0))
    assert_array_equal(first, x * 2 * mask((3, 5, 1, 1), 1, 1))
    assert_array_equal(shared, x * 2 * mask((3, 1, 4, 6), 1, 2))
    floor = -1.6732632423543772 * 1.0507009873554805
    expected = (np.where(mask(x.shape, 1, 3, 0.25), x, floor) - floor / 4) / (0.75 + 0.1875 * floor**2) ** 0.5
    assert_allclose(alpha, expected, atol=1e-6)


def test_a_rate_of_one_takes_a_site_and_a_rate_may_be_a_tensor():
    x = tf.fill(SHAPE, np.inf)
    with seeded().autocast():
        assert_array_equal(layers.Dropout(1.0)(x, training=True), 0)
        with pytest.raises(ValueError, match="rate"):
            tf.nn.dropout(x, 1.0)
        assert_array_equal(tf.nn.dropout(x, tf.constant(0.5)) > 0, mask(SHAPE, 1, 1))


@pytest.mark.parametrize("mode", ["eager", long("graph")])
def test_channels_come_last_except_in_attention(mode):
    """There are as many heads as channels."""
    convolution = layers.Conv2D(2, 1, data_format="channels_first")
    convolution.build((None, 2, 5, 7))
    attention = layers.MultiHeadAttention(
        2, 4, dropout=0.5, kernel_initializer="zeros", use_bias=False, output_shape=8
    )
    x = tf.broadcast_to(tf.eye(4), (3, 4, 4))
    attention(x, x)
    attention.value_dense.kernel.assign(tf.stack([tf.eye(4)] * 2, 1))
    attention.output_dense.kernel.assign(tf.reshape(tf.eye(8), (2, 4, 8)))
    amp = seeded(Gain((), convolution, attention), "float16")

    def forward(images):
        with amp.autocast():
            return half_of(images), attention(x, x, training=True)

    spec = [tf.TensorSpec((None, 2, None, 7))]
    run = forward if mode == "eager" else tf.function(forward, input_signature=spec)
    images, weights = run(tf.ones((3, 2, 5, 7)))
    assert_array_equal(images, 2 * mask((3, 5, 7, 2), 1, 0).transpose(0, 3, 1, 2))
    assert_array_equal(weights, mask((3, 2, 4, 4), 1, 1).transpose(0, 2, 1, 3).reshape(3, 4, 8) / 2)


def test_a_recurrent_layers_own_dropout_is_seeded_in_training_only():
    start = {"kernel_initializer": "identity", "recurrent_initializer": "identity"}
    rnn, x = layers.SimpleRNN(7, None, dropout=0.5, recurrent_dropout=0.5, **start), tf.ones((3, 2, 7))
    rnn(x)
    amp = seeded(rnn)
    with amp.autocast():
        assert_array_equal(rnn(x), 2)
    with amp.autocast():
        assert_array_equal(rnn(x, training=True), 2 * mask((3, 7), 1, 0) * (1 + 2 * mask((3, 7), 1, 1)))


def test_what_has_its_own_seed_or_runs_outside_the_pass_is_left_alone():
    x, originals = tf.ones(SHAPE), [vars(owner).get(name) for owner, name in patches.patches()]
    own = tf.nn.experimental.stateless_dropout(x, 0.5, (1, 2))
    with seeded().autocast():
        assert_array_equal(tf.nn.experimental.stateless_dropout(x, 0.5, (1, 2)), own)
    with seeded(arithmetic="exact").autocast():
        piped = [item.numpy() for item in tf.data.Dataset.from_tensors(x).repeat(2).map(half_of)]
        assert_array_equal(half_of(x), 2 * mask(SHAPE, 1, 0))
    assert not np.array_equal(*piped)
    assert [vars(owner).get(name) for owner, name in patches.patches()] == originals
    assert seeding.thread.seeding is None


def test_without_a_seed_dropout_is_the_frameworks_own():
    x = tf.ones(SHAPE)
    own = layers.Dropout(0.5, seed=3)(x, training=True)
    with seeded(seed=None).autocast():
        assert_array_equal(layers.Dropout(0.5, seed=3)(x, training=True), own)


@pytest.mark.parametrize("jit_compile", [False, long(True)])
def test_fit_draws_the_masks_and_a_resumed_run_goes_on(jit_compile):
    def compiled():
        head = layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((16,)), layers.Dropout(0.5), head])
        settings = {"loss": "mae", "jit_compile": jit_compile}
        return model, ampbridge_tensorflow.compile(model, policy(), optim.SGD(0), **settings)

    x, y = np.ones((4, 16)), np.zeros((4, 1))
    model, amp = compiled()
    logs = model.fit(x, y, epochs=2, validation_data=(x, y), verbose=0).history
    model, resumed = compiled()
    resumed.load_state_dict(amp.state_dict())
    losses = logs["loss"] + model.fit(x, y, verbose=0).history["loss"]
    assert losses == [mask((4, 16), step, 0).sum() / 2 for step in (1, 2, 3)]
    assert logs["val_loss"] == [16, 16]


@pytest.mark.long
def test_a_step_in_the_users_own_function_is_counted_unless_it_has_no_weight():
    model = Gain(SHAPE)
    amp = seeded(model)

    def loss_fn():
        dropped = half_of(model.w)
        return tf.reduce_sum(dropped), dropped

    step = tf.function(lambda weight: amp.step(loss_fn, weight=weight).extras)
    for weight, number in ((1.0, 1), (0.0, 2), (1.0, 2), (1.0, 3)):
        assert_array_equal(step(tf.constant(weight)), 2 * mask(SHAPE, number, 0))


@pytest.mark.long
def test_diagnosing_leaves_the_next_masks_as_they_were():
    model = Gain(SHAPE)
    amp = seeded(model, "float16")
    amp.diagnose(lambda: tf.reduce_sum(half_of(model.w)))
    with amp.autocast():
        assert_array_equal(half_of(model.w), 2 * mask(SHAPE, 1, 0))


def test_a_bare_v1_graph_is_refused():
    with (
        tf.Graph().as_default(),
        seeded().autocast(),
        pytest.raises(AmpError, match="same masks in every run"),
    ):
        half_of(tf.ones(3))
