"""A model that changes during a run, with Keras's own optimizers and in `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import ampbridge
import ampbridge_tensorflow
from ampbridge import Policy, optim
from plugins.tensorflow.helpers import assert_same, data, long, mlp, run, squares

X, Y = data(8, 4), data(8, 3, seed=1)


def frozen_base():
    model = mlp()
    model.layers[0].trainable = False
    return model


def dense(units, name):
    return layers.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(1), name=name)


def replace_head(model):
    model.pop()
    model.add(dense(3, "head"))


CHANGES = {
    "unfreeze": lambda model: setattr(model.layers[0], "trainable", True),
    "swap": lambda model: [setattr(layer, "trainable", not layer.trainable) for layer in model.layers],
    "add": lambda model: model.add(dense(3, "late")),
    "replace": replace_head,
    "lora": lambda model: model.layers[1].enable_lora(2, a_initializer=keras.initializers.HeUniform(1)),
}


def plain_training(change, make_optimizer):
    """Two float32 steps on each side of the change. Each variable has an optimizer of its own, which joins at
    the run's count of updates, as a variable does in one optimizer that was built for all."""
    model, own = frozen_base(), {}
    for update in range(4):
        if update == 2:
            CHANGES[change](model)
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(Y, model(X))
        variables = model.trainable_weights
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            optimizer, _ = own.setdefault(id(variable), (make_optimizer(), variable))
            optimizer.iterations.assign(update)
            optimizer.apply([gradient], [variable])
    return model


def assert_near(ours, plain):
    for found, wanted in zip(ours.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def adam():
    return optimizers.Adam(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))


@pytest.mark.parametrize(
    ("change", "mode"),
    [
        ("unfreeze", "eager"),
        ("replace", "graph"),
        long("swap", "graph"),
        long("add", "xla"),
        long("lora", "eager"),
    ],
)
def test_a_keras_optimizer_keeps_its_state_and_takes_the_new_weights(change, mode):
    model, optimizer = frozen_base(), adam()
    amp = run(model, optimizer, "float32", loss_scale=1)
    step = amp.compile(lambda: keras.losses.MeanSquaredError()(Y, model(X)), mode)
    for update in range(4):
        if update == 2:
            CHANGES[change](model)
        assert step().applied
    assert_near(model, plain_training(change, adam))
    assert len(optimizer.variables) == 1 + 2 * len(amp.trainable_names)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("change", ["lora", *(long(name) for name in CHANGES if name != "lora")])
def test_a_callback_may_change_the_model_in_fit(change):
    model = frozen_base()
    ampbridge_tensorflow.compile(model, Policy("float32"), adam(), loss="mse")
    callback = callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch == 1 and CHANGES[change](model))
    model.fit(X, Y, epochs=4, callbacks=[callback], shuffle=False, verbose=0)
    assert_near(model, plain_training(change, adam))


def test_keras_averages_go_to_their_own_weights_after_a_layer_is_frozen():
    model, optimizer = mlp(), optimizers.SGD(0.0, use_ema=True, ema_momentum=0.5)
    ampbridge_tensorflow.compile(model, Policy("bfloat16"), optimizer, loss="mse", run_eagerly=True)
    model.layers[0].trainable = False
    model.fit(X, Y, verbose=0)
    assert_near(model, mlp())


@pytest.mark.parametrize(
    "make",
    [
        optimizers.Nadam,
        long(optimizers.Adagrad),
        long(optimizers.Adafactor),
        long(lambda: tf.compat.v1.train.RMSPropOptimizer(0.1)),
    ],
)
def test_checkpoints_from_before_and_after_an_unfreezing(make):
    """A run in which the base gets no gradient at first is the reference, so its slots are as they begin."""

    def loss_fn(model, stop):
        return tf.reduce_mean(model.layers[1](stop(model.layers[0](X))) ** 2)

    def start(model):
        return model, run(model, make(), "bfloat16")

    (plain, reference), (model, amp) = start(mlp()), start(frozen_base())
    with tf.GradientTape(watch_accessed_variables=False) as tape, reference.autocast():
        tape.watch([variable.value for variable in plain.layers[1].weights])
        loss = loss_fn(plain, tf.identity)
    reference.backward(loss, tape=tape)
    reference.update()
    amp.step(loss_fn, model, tf.identity)
    before = amp.state_dict()
    model.layers[0].trainable = True
    after = amp.state_dict()
    runs = [(plain, reference), (model, amp), start(mlp()), start(frozen_base())]
    runs[2][1].load_state_dict(before)
    runs[3][1].load_state_dict(after)
    runs[3][0].layers[0].trainable = True
    for model, amp in runs:
        amp.step(loss_fn, model, tf.identity)
        assert_same(amp.master_weights(), reference.master_weights())


def test_a_new_weight_joins_the_optimizer_of_its_own_model():
    models, own = [frozen_base(), mlp()], [optimizers.SGD(0.1), optimizers.SGD(0.0)]
    for model, optimizer in zip(models, own, strict=True):
        optimizer.build(model.trainable_weights)
    amp = run(models, own)
    models[0].layers[0].trainable = True
    models[1].add(dense(3, "late"))
    start = amp.master_weights()
    amp.step(lambda: squares(models[0])(X) + squares(models[1])(X))
    moved = {name for name, value in amp.master_weights().items() if not np.array_equal(value, start[name])}
    assert moved == {"0.first.kernel", "0.first.bias", "0.head.kernel", "0.head.bias"}


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_layer_that_builds_during_the_step_trains(mode):
    model = tf.Module()
    model.body, model.late = mlp(), layers.Dense(2)
    run(model).compile(lambda: tf.reduce_mean(model.late(model.body(X))), mode)()
    np.testing.assert_array_equal(model.late.bias, [-0.5, -0.5])


def test_statistics_that_come_without_weights_are_rolled_back():
    model = mlp()
    amp = run(model)
    model.add(layers.BatchNormalization(center=False, scale=False))
    assert amp.step(lambda: tf.reduce_mean(model(X * np.nan, training=True))).skipped
    np.testing.assert_array_equal(model.layers[-1].moving_mean, [0, 0, 0])


def test_a_new_trace_of_the_users_own_function_takes_a_change_in():
    model = frozen_base()
    amp, start = run(model, optimizers.SGD(0.1, momentum=0.9)), model.get_weights()[0]
    model.layers[0].trainable = True
    assert tf.function(lambda: amp.step(squares(model), X))().applied
    assert not np.array_equal(model.get_weights()[0], start)


def test_a_change_in_a_v1_graph_is_refused():
    with tf.Graph().as_default():
        model = frozen_base()
        amp = run(model, optim.SGD(0.1))
        model.layers[0].trainable = True
        with pytest.raises(ampbridge.AmpError, match=r"'first\.kernel' was unfrozen"):
            amp.step(squares(model), tf.ones((1, 4)))


@pytest.mark.parametrize("resumes", [False, True])
def test_keras_averages_an_unfrozen_layer_from_its_value(resumes):
    def started(model):
        optimizer = optimizers.SGD(0.0, use_ema=True)
        return ampbridge_tensorflow.compile(model, Policy("bfloat16"), optimizer, loss="mse")

    amp = started(model := frozen_base())
    model.fit(X, Y, verbose=0)
    before, state = model.get_weights(), amp.state_dict()
    if resumes:
        model = mlp()
        model.set_weights([weight + 1 for weight in before])
        started(model).load_state_dict(state)
    model.layers[0].trainable = True
    model.fit(X, Y, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], before[0], rtol=1e-6)


def compiled(way, model, policy):
    """A run, and a function that trains on one batch of labels in a graph and returns the loss."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if way == "fit":
        amp = ampbridge_tensorflow.compile(model, policy, optim.SGD(0), loss=loss)
        return amp, lambda x, y: model.fit(x, y, verbose=0).history["loss"][0]

    def loss_fn(x, y):
        return loss(y, model(x, training=True))

    amp = ampbridge.MixedPrecision(model, optim.SGD(0), policy)
    step = amp.compile(loss_fn) if way == "compile" else tf.function(lambda x, y: amp.step(loss_fn, x, y))
    return amp, lambda x, y: float(step(x, y).loss)


def normalised():
    norm = layers.BatchNormalization(center=False, scale=False)
    return keras.Sequential([keras.Input((4,)), keras.Sequential([dense(3, "only"), norm])]), norm


LABELS = np.zeros(8, "int32")


@pytest.mark.parametrize("way", ["compile", "fit"])
def test_a_change_to_a_layer_without_trainable_weights_is_traced_again(way):
    model, norm = normalised()
    _, step = compiled(way, model, Policy("float32"))
    for change in (
        lambda: None,
        lambda: setattr(norm, "trainable", False),
        lambda: model.layers[0].add(layers.Rescaling(9)),
    ):
        change()
        expected = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(
            LABELS, model(X, training=True)
        )
        assert float(step(X, LABELS)) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("way", ["compile", "fit", "own function"])
def test_an_error_in_a_graph_is_undone_and_the_average_is_not_trained(way):
    model, norm = normalised()
    amp, step = compiled(way, model, Policy("bfloat16", ema_decay=0.5))
    step(X, LABELS)
    before = amp.state_dict()
    for saves in (True, False):
        with pytest.raises(tf.errors.InvalidArgumentError):
            step(X * np.nan, LABELS + 7)
        if saves:
            np.testing.assert_equal(amp.state_dict(), before)
    step(X, LABELS)
    assert np.isfinite(norm.moving_mean.numpy()).all()
    with amp.averaged(), pytest.raises(ampbridge.AmpError, match="holds the moving average"):
        step(X, LABELS)
