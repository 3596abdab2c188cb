"""The optimizers of tf.compat.v1.train."""

import numpy as np
import pytest
import tensorflow as tf

import ampbridge
from plugins.tensorflow.helpers import data, mlp, run, squares


@pytest.mark.parametrize("kind", ["AdamOptimizer", "RMSPropOptimizer"])
def test_a_v1_optimizer_does_what_it_does_alone_and_resumes(kind):
    make, x = getattr(tf.compat.v1.train, kind), data(8, 4)
    alone, optimizer = mlp(), make(0.01)
    for _ in range(2):
        optimizer.minimize(lambda: squares(alone)(x), var_list=[v.value for v in alone.weights])
    first, second = mlp(), mlp(seed=1)
    amp, resumed = (run(model, make(0.01), "float32") for model in (first, second))
    amp.step(squares(first), x)
    assert amp.step(squares(first), x * np.nan).skipped
    resumed.load_state_dict(amp.state_dict())
    resumed.step(squares(second), x)
    for ours, theirs in zip(second.get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_in_a_v1_graph_the_global_step_counts_applied_updates():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        model, count, slope = tf.Module(), v1.train.get_or_create_global_step(), v1.placeholder("float32", ())
        model.w = tf.Variable(1.0)
        optimizer = v1.train.MomentumOptimizer(v1.train.exponential_decay(1.0, count, 1, 0.5), 0.5)
        amp = ampbridge.MixedPrecision(model, optimizer, ampbridge.Policy("bfloat16"), scheduler=count)
        report = amp.step(lambda: model.w * slope)
        session.run(v1.global_variables_initializer())
        assert [session.run(report.lr, {slope: value}) for value in (np.inf, 1, 1)] == [1, 1, 0.5]
        state = amp.state_dict()
        assert (state["weight/w"], state["optimizer0/global_step"]) == (-0.75, 2)
