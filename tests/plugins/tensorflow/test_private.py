"""One test for each private API that the plugin uses, so that an upgrade fails here first, and by name."""

import os
import subprocess
import sys

import keras
import pytest
import tensorflow as tf

from ampbridge_tensorflow import private
from ampbridge_tensorflow.patching import patched


def differentiate(function):
    x = tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def traced(function):
    return lambda: tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(()))


def custom(x):
    return tf.custom_gradient(lambda x: (x, lambda gradient: gradient))(x)


def magnitude(x):
    return x if x > 0 else -x


def count_to_three(x):
    while x < 3:
        x += 1
    return x


def on_first_use():
    made = []
    tf.function(lambda: made or made.append(tf.Variable(1.0)), autograph=False).get_concrete_function()


def compiled():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(loss="mse")
    return model


ROUTES = [
    (private.CHECK_BRANCHES, lambda: tf.function(magnitude)(tf.ones(()))),
    (private.CHECK_LOOP, lambda: tf.function(count_to_three)(tf.ones(()))),
    (private.VECTORIZE, lambda: tf.vectorized_map(tf.tanh, tf.ones(2))),
    (private.RUN_EAGER_OPERATION, lambda: tf.tanh(1.0)),
    (private.ADD_GRAPH_OPERATION, traced(tf.tanh)),
    (private.RECORD_OPERATION, traced(lambda _: differentiate(tf.tanh))),
    (private.CONVERT, lambda: tf.convert_to_tensor(1.0)),
    (private.NEW_VARIABLE, lambda: tf.Variable(1.0)),
    (private.NEW_VARIABLE_IN_FUNCTION, lambda: on_first_use()),
    (private.READ_VARIABLE, lambda: tf.convert_to_tensor(tf.Variable(1.0))),
    (private.ASSIGN_SLICE, lambda: tf.Variable([1.0])[0].assign(2.0)),
    (private.PUSH_TAPE, lambda: differentiate(tf.tanh)),
    (private.POP_TAPE, lambda: differentiate(tf.tanh)),
    (private.SYMBOLIC_GRADIENTS, traced(lambda x: tf.gradients(x * x, x))),
    (private.CUSTOM_GRADIENTS[0], lambda: custom(1.0)),
    (private.CUSTOM_GRADIENTS[1], traced(custom)),
    (private.CALL_FUNCTION, lambda: tf.function(tf.tanh)(1.0)),
    (private.TRACE_FUNCTION, traced(tf.tanh)),
    (private.CALL_TRACE, lambda: traced(tf.tanh)()(tf.ones(()))),
    (private.RUN_REPLICAS, lambda: tf.distribute.OneDeviceStrategy("CPU:0").run(lambda: None)),
    (private.KERAS_MATMUL, lambda: keras.layers.Dense(1)(tf.ones((1, 1)))),
    (private.KERAS_LOSS_SHARES[0], lambda: keras.losses.MeanSquaredError()(tf.ones((1, 1)), tf.ones((1, 1)))),
    (private.KERAS_LOSS_SHARES[1], lambda: compiled().test_step((tf.ones((1, 1)), tf.ones((1, 1))))),
    (private.COND, traced(lambda x: tf.cond(x > 0, lambda: x, lambda: -x))),
    (private.CASE, traced(lambda x: tf.switch_case(tf.cast(x, tf.int32), [lambda: x, lambda: -x]))),
    (private.WHILE, traced(lambda x: tf.while_loop(lambda x: x < 3, lambda x: [x + 1], [x]))),
]


@pytest.mark.parametrize(("target", "action"), ROUTES, ids=[target[1] for target, _ in ROUTES])
def test_the_public_call_passes_through_the_patched_function(target, action):
    calls = []

    def spy(original):
        return lambda *args, **kwargs: calls.append(target) or original(*args, **kwargs)

    with patched({target: spy}):
        action()
    assert calls


def test_an_operation_is_described_by_its_definition():
    signature = private.signature_of("Sum")
    assert (signature.inputs, signature.parameters) == (("input", "reduction_indices"), ("input", "axis"))
    assert private.signature_of("CropAndResize").single == (False, True, False, False)
    assert private.signature_of("AssignVariableOp") is None


def test_xla_is_seen_and_its_barrier_keeps_a_rounding():
    def rounding(x):
        assert private.in_xla()
        return tf.cast(private.barrier(tf.cast(x, tf.bfloat16)), tf.float32)

    assert not private.in_xla()
    assert tf.function(rounding, jit_compile=True, autograph=False)(tf.constant(1.001)) == 1


def test_a_branch_is_within_its_graph_and_a_function_is_not():
    seen = []

    def outer(x):
        graph = tf.compat.v1.get_default_graph()

        def look():
            seen.append(private.is_within(tf.compat.v1.get_default_graph(), graph))

        tf.cond(x > 0, look, lambda: None)
        tf.function(look, autograph=False)()

    traced(outer)()
    assert seen == [True, False]


def test_a_functions_source_and_settings():
    function = tf.function(magnitude, jit_compile=True)
    assert private.is_jit_compiled(function)
    assert private.source_of(function) is magnitude
    assert traced(lambda x: private.source_of(function)(x))()(tf.constant(-2.0)) == 2


def test_a_function_can_be_hidden_from_autograph():
    def hidden(x):
        return x if x > 0 else -x

    private.hide_from_autograph(hidden)
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(hidden)(tf.constant(1.0))


def test_a_wrapper_shows_the_signature_of_its_original():
    wrapper = private.like(magnitude, lambda *args: args)
    assert tf.__internal__.decorator.unwrap(wrapper)[1] is magnitude


def test_the_state_of_a_tape():
    variable = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        with private.not_recording():
            assert not private.is_recording()
        assert private.is_recording()
        private.note_access(variable)
        assert len(tape.watched_variables()) == 1
        value = private.read_directly(variable)
    assert not private.is_persistent(tape)
    assert not private.is_spent(tape)
    assert tape.gradient(value, variable) == 1
    assert private.is_spent(tape)


def test_a_gradient_of_ones_own():
    assert differentiate(lambda x: private.with_gradient(tf.round, lambda gradient: gradient * 3, x)) == 3


def test_keras_keeps_its_lists_and_masks_where_they_are_looked_for():
    layer = keras.layers.Masking()
    assert sum(map(private.is_tracking_list, vars(layer))) == 4
    carried = private.with_mask_of(layer(tf.constant([[[2.0], [0.0]]])), tf.constant([[[2.0], [8.0]]]))
    assert keras.layers.GlobalAveragePooling1D()(carried) == 2


def test_a_keras_optimizers_rate_and_variables():
    schedule, variable = keras.optimizers.schedules.CosineDecay(1.0, 4), tf.Variable(1.0)
    optimizer = keras.optimizers.SGD(schedule)
    assert private.rate_setting(optimizer) is schedule
    private.set_rate_setting(optimizer, tf.constant(0.25))
    optimizer.apply([tf.ones(())], [variable])
    assert float(variable) == 0.75
    assert private.built_for(optimizer)[0] is variable


def test_the_parts_of_a_keras_training_step():
    model, x = compiled(), tf.ones((1, 1))
    assert private.training_loss(model, x, 3 * x, private.call_for_training(model, x), None) == 4
    assert private.loss_tracker(model) is model.metrics[0]


def test_a_keras_optimizer_can_be_shown_one_replicas_copies():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        optimizer, variable = keras.optimizers.SGD(1.0), keras.Variable(1.0)
    mirrored = variable.value
    assert isinstance(mirrored, private.DistributedVariable)

    def look():
        with private.on_one_device(optimizer, [(variable, mirrored.values[private.replica_index()])]):
            return tf.distribute.has_strategy(), variable.value is mirrored.values[0]

    assert strategy.run(look) == (False, True)
    assert variable.value is mirrored


def test_the_state_of_a_v1_optimizer():
    optimizer, variable = tf.compat.v1.train.AdamOptimizer(0.5), tf.Variable(1.0)
    private.v1_create_slots(optimizer, [variable])
    assert getattr(optimizer, private.v1_rate_attribute(optimizer)) == 0.5
    assert optimizer.get_slot(variable, "m") is not None
    assert sorted(private.v1_shared_state(optimizer)) == ["beta1_power", "beta2_power"]


def test_a_fused_function_takes_many_shapes_without_a_warning(caplog):
    size = private.fused(lambda x: tf.size(x) if private.is_compiled_by_xla() else None)
    assert [int(size(tf.ones(count))) for count in range(7)] == list(range(7))
    assert "retracing" not in caplog.text


def test_onednn_is_known_to_be_off():
    """Then bfloat16 products would truncate. TensorFlow reads the setting once, so it takes a new process."""
    code = "from ampbridge_tensorflow import private; print(private.uses_onednn())"
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "0"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == "False"
    )
