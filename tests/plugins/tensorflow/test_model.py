"""Which models are accepted, how their weights are named, and that they stay ordinary models."""

import copy
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import ampbridge
from plugins.tensorflow.helpers import assert_same, data, is_half, mlp, run, squares

X = data(5, 4)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [layers.Dense(4), keras.Sequential([layers.Dropout(0.1), layers.Dense(4, name="out")])]
        self.norm = layers.BatchNormalization()

    def call(self, x):
        return self.norm(self.blocks[1](self.blocks[0](x)))


def test_names_follow_the_structure_and_the_order_follows_the_model():
    for _ in range(2):
        model = Subclassed()
        model(X)
        amp = run(model)
        masters = amp.master_weights()
        assert list(masters) == [
            *("blocks.0.kernel", "blocks.0.bias", "blocks.1.out.kernel", "blocks.1.out.bias"),
            *("norm.gamma", "norm.beta"),
        ]
        assert all(map(np.array_equal, masters.values(), model.get_weights()))
        assert {key for key in amp.state_dict() if key.startswith("buffer/")} == {
            *("buffer/norm.moving_mean", "buffer/norm.moving_variance"),
            "buffer/blocks.1.0.seed_generator.state",
        }


def test_a_functional_model_is_named_by_given_names_and_places():
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Dense(2, name="head")(layers.Dense(3, use_bias=False)(inputs)))
    assert run(model).trainable_names == ("1.kernel", "head.kernel", "head.bias")


def test_the_model_predicts_copies_and_saves_during_the_run_and_after(tmp_path):
    model = mlp()
    amp = run(model, ampbridge.optim.SGD(0.1), level="O2", arithmetic="exact")
    with amp.autocast():
        assert is_half(model.predict(X, verbose=0))
    amp.step(squares(model), X)
    twin, then = copy.deepcopy(model), model(X)
    amp.step(squares(model), X)
    np.testing.assert_array_equal(twin(X), then)
    for _ in range(2):
        w = amp.master_weights()
        expected = (
            np.tanh(X.numpy() @ w["first.kernel"] + w["first.bias"]) @ w["head.kernel"] + w["head.bias"]
        )
        model.save(tmp_path / "model.keras")
        for outputs in (model.predict(X, verbose=0), keras.models.load_model(tmp_path / "model.keras")(X)):
            np.testing.assert_allclose(outputs, expected, atol=1e-6)
        amp.export()


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_mixed_keras_policy_trains_as_the_default_one_does(arithmetic):
    ends = []
    for model in (mlp(), mlp(dtype="mixed_float16")):
        amp = run(model, arithmetic=arithmetic)
        assert amp.step(squares(model), X).applied
        ends.append(amp.master_weights())
    assert_same(*ends)
    assert model(X).dtype == tf.float16


@pytest.mark.parametrize("optimizer", [ampbridge.optim.SGD, keras.optimizers.SGD])
@pytest.mark.parametrize(("masters", "end"), [(True, 0.995), (False, 1)])
def test_a_half_model_trains_at_o2(optimizer, masters, end):
    model = layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="bfloat16")
    model.build((1, 1))
    amp = run(model, optimizer(0.001), "bfloat16", level="O2", master_weights=masters)
    for _ in range(5):
        amp.step(model, tf.ones((1, 1)))
    assert amp.master_weights()["kernel"].item() == pytest.approx(end)
    assert model.kernel.dtype == "bfloat16"


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_half_model_computes_as_a_float32_one_with_its_values_does(arithmetic):
    half, plain = mlp(dtype="float16", bias_initializer="random_normal"), mlp()
    plain.set_weights(half.get_weights())
    found = []
    for model in (half, plain):
        with run(model, level="O2", arithmetic=arithmetic).autocast():
            found.append(model(X))
    np.testing.assert_array_equal(*found, strict=True)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: keras.Sequential([layers.Dense(2)]), "not built"),
        (Subclassed, "not built"),
        (lambda: mlp(dtype="float16"), "level='O2'"),
        (lambda: mlp(dtype="float64"), "to float32"),
        (lambda: mlp(dtype="mixed_bfloat16"), "mixed_bfloat16"),
    ],
)
def test_a_model_that_cannot_train_is_refused(make, cause):
    with pytest.raises(ampbridge.SettingError, match=cause):
        run(make())


def test_a_variable_in_a_container_that_is_not_searched_still_trains():
    model = tf.Module()
    model.deep = functools.reduce(lambda inner, _: [inner], range(10), tf.Variable(1.0))
    run(model).step(lambda: model.variables[0] * 0.5)
    assert float(model.variables[0]) == 0.5


def test_a_resumed_run_draws_the_same_dropout_masks():
    first, second = Subclassed(), Subclassed()
    first(X), second(X)
    amps = [run(model, ampbridge.optim.SGD(0.1)) for model in (first, second)]
    amps[0].step(lambda: tf.reduce_mean(first(X, training=True) ** 3))
    amps[1].load_state_dict(amps[0].state_dict())
    np.testing.assert_array_equal(first(X, training=True), second(X, training=True))
