"""Writes to variables inside the loss function, against the same code in plain float32."""

import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import ampbridge
from ampbridge.spec.ops import round_array
from plugins.tensorflow.helpers import data, is_half, long, run

X = data(3, 4, seed=3)
ROUNDED_TEACHER = round_array(data(4, 4, seed=1).numpy(), "bfloat16")
SETTINGS = pytest.mark.parametrize(
    ("arithmetic", "level", "mode"),
    [
        ("native", "O2", "eager"),
        long("exact", "O2", "graph"),
        long("native", "O1", "eager"),
        long("exact", "O1", "eager"),
        long("native", "O2", "xla"),
    ],
)


def swap(m):
    old = m.teacher * 1
    m.teacher.assign(m.buffer)
    m.buffer.assign(old)


def in_a_branch(m):
    if tf.reduce_sum(X) < 100:
        m.teacher.assign(0.999 * m.teacher + 0.001 * m.student)


def rows(m):
    moved = 0.999 * tf.gather(m.teacher, [0, 2, 3]) + 0.001 * X
    m.teacher.value.scatter_update(tf.IndexedSlices(moved, tf.constant([0, 2, 3])))


WRITES = {
    "average": lambda m: m.teacher.assign(0.999 * m.teacher + 0.001 * m.student),
    "difference": lambda m: m.teacher.assign_sub((m.teacher - m.student) * 0.001),
    "tf.Variable": lambda m: m.teacher.value.assign_add(0.001 * (m.student - m.teacher)),
    "buffer": lambda m: m.buffer.assign(ops.add(0.5 * m.buffer, 0.5 * m.student)),
    "with data": lambda m: m.teacher.assign(0.999 * m.teacher + 0.001 * tf.reduce_mean(X, 0)),
    "clip": lambda m: m.student.assign(ops.clip(m.student, -1, 1)),
    "prune": lambda m: m.student.assign(tf.where(tf.abs(m.student) > 0.5, m.student, 0)),
    "normalise": lambda m: m.student.assign(m.student / tf.norm(m.student, axis=0)),
    "product": lambda m: m.teacher.assign(
        m.teacher - 0.01 * m.teacher @ ops.transpose(m.teacher) @ m.teacher
    ),
    "slice": lambda m: m.teacher.value[0].assign(m.student[1] * 0.5),
    "constant": lambda m: m.teacher.assign(tf.constant(ROUNDED_TEACHER)),
    "out of a branch": lambda m: m.teacher.assign(
        tf.cond(tf.reduce_sum(X) < 100, lambda: m.teacher * 0.999, lambda: tf.zeros((4, 4)))
    ),
    "in a branch": in_a_branch,
    "rows": rows,
    "swap": swap,
}


class Pair(keras.Layer):
    def __init__(self):
        super().__init__()
        self.student = self.add_weight((4, 4), lambda shape, dtype: data(4, 4))
        self.teacher = self.add_weight((4, 4), lambda shape, dtype: data(4, 4, seed=1))
        self.buffer = self.add_weight((4, 4), lambda shape, dtype: data(4, 4, seed=2), trainable=False)
        self.teacher.trainable = False


@SETTINGS
def test_a_write_inside_the_loss_counts_at_float32s_precision(arithmetic, level, mode):
    ours, plain = ({name: Pair() for name in WRITES} for _ in range(2))

    def loss_fn():
        for name, write in WRITES.items():
            write(ours[name])
        return sum(tf.reduce_mean(X @ pair.student) for pair in ours.values())

    amp = run(list(ours.values()), ampbridge.optim.SGD(0), "bfloat16", level=level, arithmetic=arithmetic)
    step = amp.compile(loss_fn, mode)
    for _ in range(3):
        assert step().applied
        for name, write in WRITES.items():
            write(plain[name])
    for name in WRITES:
        np.testing.assert_allclose(
            ours[name].get_weights(), plain[name].get_weights(), atol=1e-6, err_msg=name
        )


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_the_forward_pass_sees_a_written_weight_rounded(arithmetic):
    model = Pair()
    with run(model, level="O2", arithmetic=arithmetic).autocast():
        WRITES["average"](model)
        seen = model.teacher + 0
    assert not is_half(model.teacher)
    np.testing.assert_array_equal(seen, model.teacher.numpy().astype("float16"))


@pytest.mark.parametrize(
    ("dtype", "arithmetic", "mode"),
    [("float16", "native", "graph"), long("bfloat16", "exact", "xla")],
)
def test_spectral_normalization_keeps_small_updates(dtype, arithmetic, mode):
    model = layers.SpectralNormalization(layers.Dense(1, use_bias=False))
    model.build((1, 2))
    model.kernel.assign([[0.6], [0.8]])
    amp = run(model, ampbridge.optim.SGD(1e-4), dtype, level="O2", arithmetic=arithmetic)
    step = amp.compile(lambda x: tf.reduce_sum(model(x, training=True)), mode)
    for _ in range(500):
        step(tf.constant([[0.8, -0.6]]))
    np.testing.assert_allclose(model.kernel.numpy().ravel(), [0.559, 0.829], atol=1e-3)


def test_a_lineage_keeps_neither_activations_nor_old_weights_alive():
    model = Pair()
    with run(model).autocast():
        batch, weight = X + 1, tf.convert_to_tensor(model.student)
        kept = [batch @ weight + model.teacher[0], tf.reduce_sum(weight**2)]
        references = [weakref.ref(batch), weakref.ref(weight)]
        del batch, weight
    assert kept
    assert [reference() for reference in references] == [None, None]
