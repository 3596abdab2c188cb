"""What a Keras model says about its own training is obeyed: constraints, float32 layers and frozen half weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import constraints, layers, optimizers

from ampbridge import optim
from plugins.tensorflow.helpers import data, gradients, is_half, long, mlp, run, squares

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


@pytest.mark.parametrize(
    ("base", "dtype", "level", "arithmetic"),
    [
        ("bfloat16", "bfloat16", "O2", "native"),
        ("bfloat16", "float16", "O1", "exact"),
        long("float16", "float16", "O1", "native"),
        long("float16", "bfloat16", "O2", "native"),
    ],
)
def test_a_frozen_half_base_with_float32_adapters(base, dtype, level, arithmetic):
    """The reference holds the same base in float32."""

    def adapted(model):
        model.trainable = False
        for layer in model.layers:
            layer.enable_lora(2)
            for adapter in (layer.lora_kernel_a, layer.lora_kernel_b):
                adapter.assign(data(*adapter.shape) / 4)
                adapter.trainable = True
        return run(model, optim.AdamW(0.01), dtype, level=level, arithmetic=arithmetic)

    model, plain = mlp(dtype=base), mlp()
    start, kernel = model.get_weights(), model.layers[0].kernel
    plain.set_weights([weight.astype("float32") for weight in start])
    amp = adapted(model)
    ours, wanted = gradients(amp, squares(model), X)[1], gradients(adapted(plain), squares(plain), X)[1]
    assert list(ours) == [f"{layer}.lora_kernel_{side}" for layer in ("first", "head") for side in "ab"]
    for name in ours:
        assert np.linalg.norm(ours[name] - wanted[name]) < 0.03 * np.linalg.norm(wanted[name])
    assert amp.step(squares(model), X).applied
    assert [key for key in amp.state_dict(frozen=False) if "first." in key and "lora" not in key] == []
    amp.export()
    np.testing.assert_array_equal(kernel.numpy(), start[0], strict=True)
