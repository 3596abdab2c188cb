"""Loading values into variables."""

import contextlib
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

from ampbridge import optim
from ampbridge_tensorflow.state import sessions
from plugins.tensorflow.helpers import assert_same, run

SIZE = 2**18


@pytest.mark.parametrize("v1", [False, True])
def test_loading_copies_a_few_tensors_at_a_time_and_shares_no_memory_with_the_state(v1, monkeypatch):
    monkeypatch.setattr(sessions, "_MOST_WAITING", 4 * SIZE)
    with tf.compat.v1.Session(graph=tf.Graph()) if v1 else contextlib.nullcontext() as session:
        model = tf.Module()
        model.items = [tf.Variable(tf.zeros(SIZE)) for _ in range(8)]
        amp = run(model, optim.AdamW())
        if v1:
            session.run(tf.compat.v1.global_variables_initializer())
        state = amp.state_dict()
        large = {key: array for key, array in state.items() if np.size(array) == SIZE}
        for index, array in enumerate(large.values()):
            array[:] = index
        wanted = {key: array.copy() for key, array in large.items()}
        tracemalloc.start()
        try:
            amp.load_state_dict(state)
            kept, peak = tracemalloc.get_traced_memory()  # A variable may keep an array as its new memory.
        finally:
            tracemalloc.stop()
        assert peak - kept < 0.3 * sum(array.nbytes for array in large.values())
        for array in large.values():
            array[:] = -1
        loaded = amp.state_dict()
        assert_same({key: loaded[key] for key in large}, wanted)
