"""Keras's own optimizers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import ampbridge
from plugins.tensorflow.helpers import assert_same, data, long, mlp, run, squares
from support import DATA

X = data(5, 4)


def unnamed():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, kernel_constraint="unit_norm")])


@pytest.mark.parametrize(
    "name",
    [
        "Nadam",
        "Adafactor",
        *{"Muon"} & set(dir(optimizers)),
        *map(long, ["AdamW", "RMSprop", "Lion", "Lamb"]),
    ],
)
def test_it_updates_as_in_keras_across_a_skip_and_a_resume(name):
    def make():
        return getattr(optimizers, name)(optimizers.schedules.CosineDecay(0.05, 4))

    plain, optimizer = unnamed(), make()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = squares(plain)(X)
        optimizer.apply(tape.gradient(loss, plain.weights), plain.weights)

    first, second = unnamed(), unnamed()
    before, after = run(first, make(), "float32"), run(second, make(), "float32")
    assert before.step(squares(first), X).applied
    assert before.step(squares(first), X * np.inf).skipped
    after.load_state_dict(before.state_dict())
    after.step(squares(second), X)
    for ours, theirs in zip(second.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_state_is_keyed_by_weight_whatever_order_it_was_built_in():
    first, second, backwards = mlp(), mlp(), optimizers.Adam()
    backwards.build(second.weights[::-1])
    amps = run(first, optimizers.Adam()), run(second, backwards)
    amps[0].step(squares(first), X)
    amps[1].load_state_dict(amps[0].state_dict())
    for amp, model in zip(amps, (first, second), strict=True):
        amp.step(squares(model), X)
    assert_same(*(amp.master_weights() for amp in amps))


def scalar_model():
    model = tf.Module()
    model.w = tf.Variable(1.0)
    return model


def test_a_checkpoint_of_format_1_still_opens():
    """It was saved after one step of AdamW at learning rate 0.1 with gradient 1."""
    model, optimizer = scalar_model(), optimizers.AdamW()
    run(model, optimizer).load(DATA / "formats" / "checkpoint-1-tensorflow.safetensors")
    assert float(model.w) == pytest.approx(0.8996, abs=1e-5)
    assert [float(v) for v in optimizer.variables] == pytest.approx([1, 0.1, 0.1, 0.001])


def test_a_python_learning_rate_is_asked_again_at_each_eager_step():
    model, lrs = scalar_model(), [0.5]
    amp = run(model, optimizers.SGD(lambda: lrs[-1]))
    amp.step(lambda: model.w * 1)
    lrs.append(0.25)
    amp.step(lambda: model.w * 1)
    assert float(model.w) == 0.25


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_changed_setting_takes_effect(mode):
    model, optimizer = scalar_model(), optimizers.SGD(0.5, weight_decay=0.0)
    step = run(model, optimizer).compile(lambda: model.w * 0, mode)
    step()
    optimizer.weight_decay = 0.5
    step()
    assert float(model.w) == 0.75


def test_several_optimizers_must_be_built():
    models, pair = [scalar_model(), scalar_model()], [optimizers.SGD(0.5), optimizers.SGD(0.25)]
    with pytest.raises(ampbridge.SettingError, match=r"optimizer\.build"):
        run(models, pair)
    for model, optimizer in zip(models, pair, strict=True):
        optimizer.build([model.w])
    run(models, pair).step(lambda: models[0].w + models[1].w)
    assert [float(model.w) for model in models] == [0.5, 0.75]


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: optimizers.Adam(global_clipnorm=1), "clip_norm"),
        (lambda: optimizers.Adam(clipnorm=1), "clip_norm"),
        (lambda: optimizers.Adam(clipvalue=1), "edit_gradients"),
        (lambda: optimizers.Adam(loss_scale_factor=8), "loss_scale="),
        (lambda: optimizers.Adam(gradient_accumulation_steps=2), "accumulate="),
        (lambda: optimizers.LossScaleOptimizer(optimizers.Adam()), "inner_optimizer"),
        (
            lambda: tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer(
                tf.compat.v1.train.AdamOptimizer(), 8.0
            ),
            r"keras\.optimizers",
        ),
    ],
)
def test_one_that_would_do_a_job_twice_is_refused(make, cure):
    with pytest.raises(ampbridge.SettingError, match=cure):
        run(mlp(), make())


def test_a_keras_schedule_belongs_in_its_optimizer():
    optimizer, schedule = optimizers.SGD(), optimizers.schedules.CosineDecay(0.1, 4)
    with pytest.raises(ampbridge.SettingError, match="learning_rate=schedule"):
        ampbridge.MixedPrecision(mlp(), optimizer, ampbridge.Policy("float16"), scheduler=schedule)
    assert not optimizer.built
