"""Float32 adapters on a frozen half base. The reference holds the same base in float32."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from ampbridge import optim
from plugins.tensorflow.helpers import assert_same, data, gradients, long, mlp, run, squares

X = data(5, 4)
LARGE = (264, 256)


def eighths(*shape):
    """Values that both half types hold exactly."""
    return np.round(data(*shape).numpy() * 8) / 8


@pytest.mark.parametrize(
    ("base", "dtype", "level", "arithmetic"),
    [
        ("bfloat16", "bfloat16", "O2", "native"),
        ("bfloat16", "float16", "O1", "exact"),
        long("float16", "float16", "O1", "native"),
        long("float16", "bfloat16", "O2", "native"),
    ],
)
def test_keras_lora_trains_and_leaves_the_base_as_it_is(base, dtype, level, arithmetic):
    def adapted(model):
        model.set_weights([eighths(*weight.shape) / 4 for weight in model.weights])
        model.trainable = False
        for layer in model.layers:
            own, layer.dtype_policy = layer.dtype_policy, "float32"  # Older releases use it for the adapters.
            layer.enable_lora(2)
            layer.dtype_policy = own
            for adapter in (layer.lora_kernel_a, layer.lora_kernel_b):
                adapter.assign(data(*adapter.shape) / 4)
                adapter.trainable = True
        return run(model, optim.AdamW(0.01), dtype, level=level, arithmetic=arithmetic)

    x = tf.constant(eighths(5, 4))  # Older releases put a cast to the first layer's type into the model.
    model, plain = mlp(dtype=base), mlp()
    kernel = model.layers[0].kernel
    amp, start = adapted(model), kernel.numpy()
    ours = gradients(amp, squares(model), x)[1]
    assert list(ours) == [f"{layer}.lora_kernel_{side}" for layer in ("first", "head") for side in "ab"]
    assert_same(ours, gradients(adapted(plain), squares(plain), x)[1])
    assert amp.step(squares(model), x).applied
    assert [key for key in amp.state_dict(frozen=False) if "first." in key and "lora" not in key] == []
    amp.export()
    assert kernel.dtype == base
    np.testing.assert_array_equal(kernel.numpy(), start, strict=True)


def adapted_layer(dtype):
    model = tf.Module()
    model.adapter = tf.Variable(data(4, LARGE[0]) / 16)
    model.base = layers.Dense(LARGE[1], "silu", dtype=dtype, trainable=False)
    model.base.build(LARGE[:1])
    model.base.set_weights([eighths(*LARGE) / 16, eighths(LARGE[1])])
    return model


def copies_of_the_base():
    gc.collect()
    found = (x for x in gc.get_objects() if type(x) is type(X) and x.shape == LARGE)
    return sum(x.dtype != tf.float16 for x in found)


@pytest.mark.parametrize(("level", "arithmetic"), [("O1", "native"), long("O2", "exact")])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_backward_pass_keeps_no_copy_of_a_half_base(dtype, level, arithmetic):
    model = adapted_layer(dtype)
    amp, before = run(model, level=level, arithmetic=arithmetic), copies_of_the_base()
    with tf.GradientTape() as tape, amp.autocast():
        loss = tf.reduce_mean(model.base(X @ model.adapter))
        assert (copies_of_the_base() == before) == (dtype == "float16")
    amp.backward(loss, tape=tape)


def penalty(forward):
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = forward(X)
    return tape.gradient(y, X)


def tangent(forward):
    with tf.autodiff.ForwardAccumulator(X, X) as accumulator:
        y = forward(X)
    return accumulator.jvp(y)


USES = {
    "batch": lambda forward: forward(X[None]),
    "penalty": penalty,
    "tangent": tangent,
    "recomputed": lambda forward: tf.recompute_grad(forward)(X),
}


@pytest.mark.parametrize(
    ("use", "arithmetic", "graph"),
    [
        ("penalty", "exact", False),
        *(long(use, "native", graph) for use in USES for graph in (False, True)),
        *(long(use, "exact", False) for use in USES if use != "penalty"),
    ],
)
def test_gradients_pass_through_a_large_half_base(use, arithmetic, graph):
    def found(model):
        def loss_fn():
            return tf.reduce_mean(USES[use](lambda x: model.base(x @ model.adapter)) ** 2)

        return gradients(run(model, level="O2", arithmetic=arithmetic), loss_fn, graph=graph)[1]

    assert_same(found(adapted_layer("float16")), found(adapted_layer("float32")))
