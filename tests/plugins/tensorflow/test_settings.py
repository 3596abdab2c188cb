"""What a Keras model says about its own training is obeyed: constraints, float32 layers and mixed policies."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import constraints, layers, optimizers

import ampbridge_tensorflow
from ampbridge import Policy, SettingError, optim
from plugins.tensorflow.helpers import data, is_half, long, mlp, run, squares

X = data(5, 4)
ARITHMETICS = pytest.mark.parametrize("arithmetic", ["native", "exact"])


@pytest.mark.parametrize(
    ("optimizer", "dtype", "arithmetic", "mode"),
    [
        (optim.SGD, "float32", "native", "eager"),
        (optim.SGD, "float32", "exact", "xla"),
        (optimizers.SGD, "float16", "native", "eager"),
        long(optim.SGD, "float16", "native", "graph"),
        long(tf.compat.v1.train.GradientDescentOptimizer, "float32", "native", "graph"),
    ],
)
def test_constraints_follow_each_update(optimizer, dtype, arithmetic, mode):
    model = layers.Dense(
        2, kernel_constraint=constraints.UnitNorm(axis=0), bias_constraint=constraints.NonNeg(), dtype=dtype
    )
    model.build((1, 2))
    model.set_weights([np.array([[3.1, 0.1], [4.1, 2.1]]), np.array([0.05, 0.6])])
    amp = run(model, optimizer(0.1), level="O2", arithmetic=arithmetic)
    amp.compile(lambda: tf.reduce_sum(model(tf.ones((1, 2)))), mode)()
    np.testing.assert_allclose(model.kernel, [[0.6, 0], [0.8, 1]], atol=1e-3)
    np.testing.assert_allclose(model.bias, [0, 0.5], atol=1e-3)


def test_a_constraint_that_is_set_later_counts():
    model = mlp()
    amp = run(model)
    model.layers[1].kernel.constraint = constraints.NonNeg()
    amp.step(squares(model), X)
    assert model.layers[1].kernel.numpy().min() == 0


def test_a_half_weight_stays_exempt_from_a_keras_optimizers_decay():
    model, optimizer = (
        layers.Dense(1, bias_initializer="ones", dtype="float16"),
        optimizers.SGD(1.0, weight_decay=0.5),
    )
    model.build((1, 1))
    model.kernel.assign([[1]])
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    run(model, optimizer, level="O2").step(lambda: 0 * model(tf.ones((1, 1))))
    assert [weight.item() for weight in model.get_weights()] == [0.5, 1]


class TiedHead(keras.Layer):
    def __init__(self, first):
        super().__init__(dtype="float32")
        self.kernel = lambda: first.kernel

    def call(self, x):
        return x @ tf.transpose(self.kernel())


@ARITHMETICS
def test_a_float32_layer_of_a_mixed_model_sees_the_masters(arithmetic):
    first = layers.Dense(3, dtype="mixed_float16")
    head, tied = layers.Dense(3, dtype="float32"), TiedHead(first)
    model = keras.Sequential([keras.Input((4,)), first, head, tied])
    with run(model, level="O2", arithmetic=arithmetic).autocast():
        hidden = first(X)
        found = [head(hidden), tied(hidden)]
    assert is_half(hidden)
    for ours, layer in zip(found, (head, tied), strict=True):
        np.testing.assert_allclose(ours, layer(tf.cast(hidden, tf.float32)), rtol=1e-5)


class Router(keras.Layer):
    def __init__(self):
        super().__init__()
        self.kept, self.cast = (self.add_weight((4, 3), autocast=flag) for flag in (False, True))


@ARITHMETICS
def test_a_weight_without_autocast_stays_in_float32(arithmetic):
    model = Router()
    with run(model, level="O2", arithmetic=arithmetic).autocast():
        kept, cast = X @ model.kept, X @ model.cast
    np.testing.assert_allclose(kept, X @ model.kept, rtol=1e-5)
    assert is_half(cast)


@ARITHMETICS
def test_a_layer_from_outside_keeps_its_own_mixed_policy(arithmetic):
    """The product is 360000, which is beyond float16 and is 360448 in bfloat16."""
    critic = layers.Dense(1, kernel_initializer=keras.initializers.Constant(600), dtype="mixed_bfloat16")
    critic.build((1, 1))
    x = tf.constant([[600.0]])
    with run(mlp(), arithmetic=arithmetic).autocast():
        inside, after = critic(x), x @ critic.kernel
    assert (inside.numpy().item(), after.numpy().item()) == (360448, np.inf)


@pytest.mark.parametrize("in_fit", [False, long(True)])
def test_a_layer_that_is_given_float32_in_mid_run_computes_in_it(in_fit):
    model, y = mlp(dtype="mixed_float16"), np.zeros((5, 3), "float32")
    policy = Policy("float16", loss_scale=8)
    amp = ampbridge_tensorflow.compile(model, policy, optim.SGD(0.0), loss="mse")

    def loss():
        model.reset_metrics()
        return float(model.train_on_batch(X, y) if in_fit else amp.step(squares(model), X).loss)

    model.layers[1].bias.assign([1e5, 1e5, 1e5])
    assert loss() == np.inf
    model.layers[1].dtype_policy = "float32"
    assert loss() == pytest.approx(1e10, rel=1e-3)


def test_a_weight_that_its_gradient_overwrites_is_refused():
    model = mlp()
    model.layers[0].bias.overwrite_with_gradient = True
    with pytest.raises(SettingError, match=r"'first\.bias' has overwrite_with_gradient"):
        run(model)
