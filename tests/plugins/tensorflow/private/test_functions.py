"""The insides of tf.function and AutoGraph."""

import functools

import pytest
import tensorflow as tf

from ampbridge_tensorflow.private import functions
from plugins.tensorflow.helpers import magnitude, traced


def test_a_branch_is_within_its_graph_and_a_function_is_not():
    seen = []

    def outer(x):
        graph = tf.compat.v1.get_default_graph()

        def look():
            seen.append(functions.is_within(tf.compat.v1.get_default_graph(), graph))

        tf.cond(x > 0, look, lambda: None)
        tf.function(look, autograph=False)()

    traced(outer)()
    assert seen == [True, False]


def test_an_action_runs_once_before_each_call_and_causes_no_trace():
    calls = []
    action = functools.partial(calls.append, None)
    inner = tf.function(lambda: [functions.before_each_call(action) for _ in range(2)], autograph=False)
    outer = tf.function(lambda flag: tf.cond(flag, inner, inner), autograph=False)
    inner(), inner(), outer(tf.constant(True))
    assert (len(calls), inner.experimental_get_tracing_count()) == (3, 1)


def test_a_functions_source_and_settings():
    function = tf.function(magnitude, jit_compile=True)
    assert functions.is_jit_compiled(function)
    assert functions.source_of(function) is magnitude
    assert traced(lambda x: functions.source_of(function)(x))()(tf.constant(-2.0)) == 2


def test_a_function_can_be_hidden_from_autograph():
    def hidden(x):
        return x if x > 0 else -x

    functions.hide_from_autograph(hidden)
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(hidden)(tf.constant(1.0))


def test_a_wrapper_shows_the_signature_of_its_original():
    wrapper = functions.with_signature_of(magnitude, lambda *args: args)
    assert tf.__internal__.decorator.unwrap(wrapper)[1] is magnitude


@pytest.mark.parametrize("jit", [False, True])
def test_quick_calls_find_the_trace_for_each_shape_and_type(jit):
    total, traced_for = tf.Variable(0.0), []

    def add(batch, factor):
        traced_for.append(batch[0].shape)
        total.assign_add(
            tf.cast(tf.reduce_sum(batch[0] - 2 * batch[1]), tf.float32) * (1 if factor is None else factor)
        )
        return {"total": total + 0}

    function = tf.function(add, jit_compile=jit, autograph=False)
    call, one, two = functions.with_quick_calls(function), tf.ones(1), tf.ones(2, tf.float64)
    calls = [((one, one), None), ((two, two * 0), None), ((one, one * 0), tf.constant(10.0))]
    assert [float(call(*arguments)["total"]) for arguments in calls * 2] == [-1, 1, 11, 10, 12, 22]
    assert traced_for == [(1,), (2,), (1,)]
