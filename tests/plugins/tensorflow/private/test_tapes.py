"""The state of gradient tapes."""

import tensorflow as tf

from ampbridge_tensorflow.private import tapes, variables
from plugins.tensorflow.helpers import differentiate


def test_the_state_of_a_tape():
    variable = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        with tapes.not_recording():
            assert not tapes.is_recording()
        assert tapes.is_recording()
        tapes.note_access(variable)
        assert len(tape.watched_variables()) == 1
        value = variables.read_directly(variable)
    assert not tapes.has_gradients(tape, repeatedly=True)
    assert tapes.has_gradients(tape, repeatedly=False)
    assert tape.gradient(value, variable) == 1
    assert not tapes.has_gradients(tape, repeatedly=False)


def test_a_gradient_of_ones_own():
    assert differentiate(lambda x: tapes.with_gradient(tf.round, lambda gradient: gradient * 3, x)) == 3


def test_recording_an_operation_by_hand():
    def doubled(x):
        y = tapes.unrecorded(tf.add, x, x)
        assert (tapes.is_differentiated(x), tapes.is_differentiated(y)) == (True, False)
        tapes.record([y], [x], lambda gradient: [gradient * 5])
        return y

    assert differentiate(doubled) == tf.function(lambda: differentiate(doubled), autograph=False)() == 5


def test_an_operations_gradient_function_is_called_without_the_operation():
    a, b = tf.constant([[2.0]]), tf.constant([[3.0]])
    settings = {"transpose_a": False, "transpose_b": False}
    assert tapes.gradients_of("MatMul", settings, [a, b], None, tf.ones((1, 1))) == [3, 2]
