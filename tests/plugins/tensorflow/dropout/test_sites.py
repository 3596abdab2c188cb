"""Loops, branches and recomputed blocks take the same sites in a graph as they do eagerly."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_array_equal

from ampbridge import AmpError
from ampbridge_tensorflow.dropout import seeding
from plugins.tensorflow.dropout.masks import mask, stepping
from plugins.tensorflow.helpers import long

SHAPE = (4, 9)
GRAPHS = ["graph", long("eager"), long("xla"), long("v1")]


def drop(x):
    return tf.nn.dropout(x, 0.5)


def factor(step, site):
    return 2 * mask(SHAPE, step, site)


def looped(x, turns):
    def turn(i, total):
        return i + 1, total + tf.cond(i % 2 < 1, lambda: drop(x), lambda: drop(drop(x)))

    total = tf.while_loop(lambda i, _: i < turns, turn, (0, drop(x)), maximum_iterations=4)[1]
    return total + drop(x)


@pytest.mark.parametrize("mode", GRAPHS)
def test_each_turn_takes_the_sites_of_its_branch(mode):
    with stepping(mode, SHAPE, lambda: [looped]) as (_, step):
        assert_array_equal(step(np.int32(0)), factor(1, 0) + factor(1, 1))
        expected = sum(factor(2, site) for site in (0, 1, 4, 5)) + factor(2, 2) * factor(2, 3)
        assert_array_equal(step(np.int32(3)), expected)


@pytest.mark.parametrize("mode", GRAPHS)
def test_a_pass_that_draws_nothing_is_not_counted(mode):
    def function(x, rate, is_on):
        return tf.cond(is_on, lambda: drop(x), lambda: x) + tf.nn.dropout(x, rate)

    with stepping(mode, SHAPE, lambda: [function]) as (_, step):
        assert_array_equal(step(np.float32(0), False), 2)
        assert_array_equal(step(np.float32(0.5), False), 1 + factor(1, 0))
        assert_array_equal(step(np.float32(0), True), factor(2, 0) + 1)
        assert_array_equal(step(np.float32(0.5), True), factor(3, 0) + factor(3, 1))


def converted(x):
    for _ in tf.range(2):
        last = drop(x)  # AutoGraph traces the body once more, to learn what this is.
    return last


@pytest.mark.long
def test_loops_of_autograph_and_of_the_v1_interface():
    def function(x):
        shapes = [tf.TensorShape(()), tf.TensorShape((None, 9))]
        grown = tf.while_loop(
            lambda i, _: i < 1, lambda i, y: [i + 1, tf.concat([y, drop(x)], 0)], [0, x], shapes
        )
        alone = tf.compat.v1.while_loop(lambda y: tf.reduce_max(y) < 2, drop, [x])
        return tf.concat([grown[1], alone, converted(x)], 0)

    with stepping("graph", SHAPE, lambda: [function]) as (_, step):
        assert_array_equal(step(), np.concatenate([np.ones(SHAPE), *(factor(1, site) for site in (0, 1, 3))]))


@pytest.mark.parametrize("mode", ["eager", "graph", long("xla"), long("v1")])
@pytest.mark.parametrize("arithmetic", ["native", long("exact")])
def test_a_recomputed_block_gets_its_masks_again(mode, arithmetic):
    def build():
        layer = layers.Dropout(0.5)
        inner = tf.recompute_grad(lambda x: layer(x, training=True))
        block = tf.recompute_grad(lambda x: drop(x) + inner(x))

        def function(x):
            before = drop(x) + block(x)
            total = tf.while_loop(
                lambda i, _: i < 2, lambda i, y: (i + 1, y + inner(x)), (0, before), maximum_iterations=2
            )
            return total[1] + drop(x)

        return function, layer

    with stepping(mode, SHAPE, build, lr=1, arithmetic=arithmetic) as (amp, step):
        expected = sum(factor(1, site) for site in range(6))
        assert_array_equal(step(), expected)
        assert_array_equal(amp.master_weights()["w"], 1 - expected)


@pytest.mark.parametrize(
    ("mode", "function", "place"),
    [
        ("eager", lambda x: tf.vectorized_map(drop, x), "vectorized_map"),
        ("graph", lambda x: tf.vectorized_map(drop, x), "vectorized_map"),
        ("graph", lambda x: tf.while_loop(lambda y: drop(y)[0, 0] > 9, lambda y: [y], [x])[0], "condition"),
    ],
)
def test_a_place_whose_masks_would_repeat_is_refused(mode, function, place):
    with stepping(mode, SHAPE, lambda: [function]) as (_, step), pytest.raises(AmpError, match=place):
        step()
    assert seeding.thread.seeding is None
