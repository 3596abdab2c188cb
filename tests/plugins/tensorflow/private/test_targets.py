"""The public calls still pass through the private functions that autocast replaces."""

import inspect

import keras
import pytest
import tensorflow as tf
from keras.src.losses import loss as keras_loss

from ampbridge_tensorflow.private import targets
from plugins.tensorflow.helpers import compiled_model, differentiate, magnitude, traced


def custom(x):
    return tf.custom_gradient(lambda x: (x, lambda gradient: gradient))(x)


def count_to_three(x):
    while x < 3:
        x += 1
    return x


def on_first_use():
    made = []
    tf.function(lambda: made or made.append(tf.Variable(1.0)), autograph=False).get_concrete_function()


ROUTES = [
    (targets.CHECK_BRANCHES, lambda: tf.function(magnitude)(tf.ones(()))),
    (targets.CHECK_LOOP, lambda: tf.function(count_to_three)(tf.ones(()))),
    (targets.VECTORIZE, lambda: tf.vectorized_map(tf.tanh, tf.ones(2))),
    (targets.WRAP_DATASET_FUNCTION, lambda: tf.data.Dataset.range(1).map(tf.square)),
    (targets.RUN_EAGER_OPERATION, lambda: tf.tanh(1.0)),
    (targets.ADD_GRAPH_OPERATION, traced(tf.tanh)),
    (targets.RECORD_OPERATION, traced(lambda _: differentiate(tf.tanh))),
    (targets.CONVERT, lambda: tf.convert_to_tensor(1.0)),
    (targets.NEW_VARIABLE, lambda: tf.Variable(1.0)),
    (targets.NEW_VARIABLE_IN_FUNCTION, lambda: on_first_use()),
    (targets.READ_VARIABLE, lambda: tf.convert_to_tensor(tf.Variable(1.0))),
    (targets.ASSIGN_SLICE, lambda: tf.Variable([1.0])[0].assign(2.0)),
    (targets.PUSH_TAPE, lambda: differentiate(tf.tanh)),
    (targets.POP_TAPE, lambda: differentiate(tf.tanh)),
    (targets.WATCH_TANGENTS, lambda: tf.autodiff.ForwardAccumulator(tf.ones(()), tf.ones(()))),
    (targets.SYMBOLIC_GRADIENTS, traced(lambda x: tf.gradients(x * x, x))),
    (targets.CUSTOM_GRADIENTS[0], lambda: custom(1.0)),
    (targets.CUSTOM_GRADIENTS[1], traced(custom)),
    (targets.CALL_FUNCTION, lambda: tf.function(tf.tanh)(1.0)),
    (targets.TRACE_FUNCTION, traced(tf.tanh)),
    (targets.CALL_TRACE, lambda: traced(tf.tanh)()(tf.ones(()))),
    (targets.RUN_REPLICAS, lambda: tf.distribute.OneDeviceStrategy("CPU:0").run(lambda: None)),
    (targets.KERAS_MATMUL, lambda: keras.layers.Dense(1)(tf.ones((1, 1)))),
    *(
        (target, lambda: compiled_model().test_step((tf.ones((1, 1)), tf.ones((1, 1)))))
        for target in targets.KERAS_LOSS_SCALING
    ),
    (targets.DROPOUT, lambda: tf.nn.dropout(tf.ones(2), 0.5)),
    (targets.KERAS_DROPOUT, lambda: keras.layers.Dropout(0.5)(tf.ones(2), training=True)),
    *((target, lambda: keras.layers.GRU(1)(tf.ones((1, 1, 1)))) for target in targets.KERAS_CELL_MASKS),
    (targets.TRACE_TO_VECTORIZE, lambda: tf.vectorized_map(tf.tanh, tf.ones(2))),
    *(
        (target, lambda name=target[1]: getattr(keras.ops, name.lstrip("_"))(tf.ones(2)))
        for target in targets.KERAS_SETTINGS
    ),
    (targets.COND, traced(lambda x: tf.cond(x > 0, lambda: x, lambda: -x))),
    (targets.CASE, traced(lambda x: tf.switch_case(tf.cast(x, tf.int32), [lambda: x, lambda: -x]))),
    (targets.WHILE, traced(lambda x: tf.while_loop(lambda x: x < 3, lambda x: [x + 1], [x]))),
]


@pytest.mark.parametrize(("target", "action"), ROUTES, ids=[target[1] for target, _ in ROUTES])
def test_the_public_call_passes_through_the_patched_function(target, action, monkeypatch):
    calls, original = [], getattr(*target)
    monkeypatch.setattr(*target, lambda *args, **kwargs: calls.append(target) or original(*args, **kwargs))
    action()
    assert calls


def test_every_function_by_which_keras_divides_a_loss_among_replicas_is_known():
    functions = {name: f for name, f in vars(keras_loss).items() if inspect.isfunction(f)}
    dividing = {name for name, f in functions.items() if "num_replicas" in inspect.getsource(f)}
    assert dividing == {name for _, name in targets.KERAS_LOSS_SCALING}


def test_the_functions_with_a_setting_are_all_found_and_take_it_where_expected():
    offered = [
        name for name in ("elu", "layer_normalization", "rms_normalization") if hasattr(keras.ops, name)
    ]
    assert [name.lstrip("_") for _, name in targets.KERAS_SETTINGS] == offered
    for target, (name, position) in targets.KERAS_SETTINGS.items():
        assert list(inspect.signature(getattr(*target)).parameters)[position] == name
