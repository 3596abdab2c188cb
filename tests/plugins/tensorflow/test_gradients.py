"""The backward pass from a user's own tape."""

import pytest
import tensorflow as tf

import ampbridge
from plugins.tensorflow.helpers import data, mlp, run, squares

X = data(5, 4)


def test_backward_needs_a_usable_tape():
    model = mlp()
    amp = run(model)
    with tf.GradientTape() as tape, amp.autocast():
        loss = squares(model)(X)
    with pytest.raises(ampbridge.AmpError, match="tape=tape"):
        amp.backward(loss)
    with pytest.raises(ampbridge.AmpError, match="persistent"):
        amp.backward(loss, tape=tape, retain_graph=True)
    amp.backward(loss, tape=tape)
    with pytest.raises(ampbridge.AmpError, match="persistent"):
        amp.backward(loss, tape=tape)
    assert amp.update().applied
