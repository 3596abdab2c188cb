"""Running a function on a projection's output, under autocast and in plain float32."""

import zlib

import keras
import numpy as np
import pytest
import tensorflow as tf

from ampbridge_tensorflow.testing import footprints
from plugins.tensorflow.helpers import data, is_half, run

SETTINGS = [
    ("native", "float16", "O1", False),
    ("exact", "bfloat16", "O2", False),
    ("native", "bfloat16", "O2", True),
    ("exact", "float16", "O1", True),
]
"""The arithmetic, the half type, the level, and whether to run as a graph."""


def sweep(names, *, one_in, always=()):
    """Parametrize over every name in every setting. The short run has a fixed sample of the eager ones."""

    def case(name, setting):
        label = "-".join([name, *setting[:3], "graph" if setting[3] else "eager"])
        quick = not setting[3] and (name in always or zlib.crc32(label.encode()) % one_in == 0)
        return pytest.param(name, setting, id=label, marks=[] if quick else pytest.mark.long)

    return pytest.mark.parametrize(("name", "setting"), [case(n, s) for n in names for s in SETTINGS])


def flat(tensors):
    return np.concatenate([np.ravel(tf.convert_to_tensor(t)).astype("float64") for t in tensors])


def distance(ours, plain):
    return np.linalg.norm(ours - plain) / (np.linalg.norm(plain) or 1)


def assert_close_to_float32(function, shape, setting, layer=None):
    """Compare the results of `function(projection(x))`, and the gradients of all weights.

    The float32 run is given the projection's rounded output, so that a function with jumps, such as a maximum,
    takes the same side of each. `layer` holds the function's own variables, if it has any.
    """
    arithmetic, dtype, level, graph = setting
    keras.utils.set_random_seed(0)
    model, x = tf.Module(), data(*shape)
    model.projection, model.layer = keras.layers.Dense(shape[-1], bias_initializer="random_normal"), layer
    function(model.projection(x))
    variables = [*model.projection.variables, *(layer.variables if layer else ())]
    trainable, start = [v for v in variables if v.trainable], [v.numpy() for v in variables]
    amp = run(model, dtype=dtype, level=level, arithmetic=arithmetic)

    def loss_of(h):
        outputs = [tf.cast(y, h.dtype) for y in tf.nest.flatten(function(h))]
        ripples = (tf.reshape(tf.cos(tf.range(tf.size(y), dtype=h.dtype)), tf.shape(y)) for y in outputs)
        terms = (tf.reduce_mean(y * (ripple + 0.5)) for y, ripple in zip(outputs, ripples, strict=True))
        return sum(terms) + 0 * tf.reduce_sum(h), outputs

    def mixed():
        with tf.GradientTape() as tape, amp.autocast():
            h = model.projection(x)
            loss, outputs = loss_of(h)
        amp.backward(loss, tape=tape)
        return h, outputs, list(amp.gradients().values())

    h, outputs, gradients = (tf.function(mixed, autograph=False) if graph else mixed)()
    assert is_half(h, dtype)
    for variable, value in zip(variables, start, strict=True):
        variable.assign(value)
    with tf.GradientTape() as tape:
        unrounded = model.projection(x)
        loss, plain_outputs = loss_of(tf.cast(h, tf.float32) + (unrounded - tf.stop_gradient(unrounded)))
    plain_gradients = [g for g in tape.gradient(loss, trainable) if g is not None]

    rounding = {"float16": 2**-11, "bfloat16": 2**-8}[dtype]
    assert distance(flat(outputs), flat(plain_outputs)) < 4 * rounding
    assert distance(flat(gradients), flat(plain_gradients)) < 8 * rounding


def assert_traces_for_a_gpu(function, shape, layer=None):
    """The graph that a GPU would get has float32's results and a gradient for the same weights."""
    model, x = tf.Module(), data(*shape)
    model.projection, model.layer = keras.layers.Dense(shape[-1]), layer
    with tf.GradientTape() as tape:
        plain = tf.nest.flatten(function(model.projection(x)))
    variables = [*model.projection.trainable_variables, *(layer.trainable_variables if layer else ())]
    amp = run(model)

    def described(tape, outputs):
        found = tape.gradient([y for y in outputs if y.dtype.is_floating], variables)
        return [y.dtype for y in outputs], [gradient is None for gradient in found]

    def mixed():
        with tf.GradientTape() as inner, amp.autocast():
            outputs = tf.nest.flatten(function(model.projection(x)))
        traced.append(described(inner, outputs))

    traced, wanted = [], described(tape, plain)
    with footprints.as_on_a_gpu():
        graph = tf.function(mixed, autograph=False).get_concrete_function().graph
    assert traced == [wanted]
    assert next(op for op in graph.get_operations() if "MatMul" in op.type).get_attr("T") == tf.float16
