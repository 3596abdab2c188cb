"""The private attributes of Keras's optimizers and of v1's."""

import keras
import tensorflow as tf

from ampbridge_tensorflow.private import keras_slots, optimizer_state, variables


def test_a_keras_optimizers_learning_rate_and_variables():
    schedule, variable = keras.optimizers.schedules.CosineDecay(1.0, 4), tf.Variable(1.0)
    optimizer = keras.optimizers.SGD(schedule)
    assert optimizer_state.lr_setting(optimizer) is schedule
    with optimizer_state.using_lr(optimizer, tf.constant(0.25)):
        optimizer.apply([tf.ones(())], [variable])
    assert optimizer_state.lr_setting(optimizer) is schedule
    assert float(variable) == 0.75
    assert keras_slots.State.of(optimizer).built_for[0] is variable


def test_a_keras_optimizer_can_be_shown_one_replicas_copies():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        optimizer, variable = keras.optimizers.SGD(1.0), keras.Variable(1.0)
    mirrored = variable.value
    assert isinstance(mirrored, variables.DistributedVariable)

    def look():
        with optimizer_state.on_one_device(
            optimizer, [(variable, mirrored.values[variables.replica_index()])]
        ):
            return tf.distribute.has_strategy(), variable.value is mirrored.values[0]

    assert strategy.run(look) == (False, True)
    assert variable.value is mirrored


def test_the_state_of_a_v1_optimizer():
    optimizer, variable = tf.compat.v1.train.AdamOptimizer(0.5), tf.Variable(1.0)
    optimizer_state.v1_create_slots(optimizer, [variable])
    assert optimizer_state.lr_setting(optimizer) == 0.5
    assert optimizer_state.lr_setting(tf.compat.v1.train.RMSPropOptimizer(0.25)) == 0.25
    assert optimizer.get_slot(variable, "m") is not None
    assert sorted(optimizer_state.v1_shared_state(optimizer)) == ["beta1_power", "beta2_power"]
