"""Keras's own compile and fit."""

import doctest
import inspect
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import ampbridge
import ampbridge_tensorflow
from ampbridge import DynamicScale, Policy, optim
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.integrations import keras_fit
from ampbridge_tensorflow.state.cells import VariableCell
from plugins.tensorflow.helpers import assert_same, data, mlp
from support import python_blocks

X, Y = data(32, 4).numpy(), data(32, 3, seed=1).numpy()
QUIET = {"batch_size": 8, "shuffle": False, "verbose": 0}


def policy(**settings):
    """The first steps overflow."""
    return Policy("float16", loss_scale=DynamicScale(2**20, growth_interval=2), clip_norm=1, **settings)


@pytest.mark.parametrize(
    ("make", "options", "settings"),
    [
        (lambda: optim.AdamW(0.01), {"run_eagerly": True}, {}),
        (lambda: optim.AdamW(0.01), {"jit_compile": True}, {"level": "O2"}),
        (lambda: optimizers.SGD(0.1), {}, {"accumulate": 2}),
    ],
)
def test_fit_has_the_skips_scales_and_losses_of_a_loop(make, options, settings):
    shares, settings = np.linspace(0, 2, 32, dtype="float32"), policy(arithmetic="exact", **settings)
    in_loop, model, seen = mlp(), mlp(), []
    amp = ampbridge.MixedPrecision(in_loop, make(), settings)

    def loss_fn(x, y, share):
        return keras.losses.MeanSquaredError()(y, in_loop(x), share)

    batches = list(tf.data.Dataset.from_tensor_slices((X, Y, shares)).batch(8))
    reports = [amp.step(loss_fn, *batch) for batch in batches * 4]

    run = ampbridge_tensorflow.compile(model, settings, make(), loss="mse", **options)
    keep = callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    history = model.fit(X, Y, sample_weight=shares, epochs=4, callbacks=[keep], **QUIET).history
    skips = np.cumsum([bool(report.skipped) for report in reports]).tolist()
    assert 0 < skips[-1] < 8
    assert [entry["skipped_steps"] for entry in seen] == skips
    assert [entry["loss_scale"] for entry in seen] == [float(report.scale) for report in reports]
    losses = np.reshape([float(report.loss) for report in reports], (4, 4))
    assert history["loss"] == pytest.approx(losses.mean(1), rel=1e-6)
    assert_same(run.master_weights(), amp.master_weights())


@pytest.mark.parametrize(("make", "together"), [(optimizers.SGD, 2), (optim.SGD, 1)])
def test_callbacks_validation_and_saving(make, together, tmp_path):
    model, path, seen = mlp(), tmp_path / "best.keras", []
    settings = {"loss": "mse", "metrics": ["mae"], "steps_per_execution": together}
    ampbridge_tensorflow.compile(model, Policy("bfloat16"), make(0.01), **settings)
    used = [
        callbacks.LearningRateScheduler(lambda epoch: 0.01 if epoch < 2 else 0.0),
        callbacks.ModelCheckpoint(path, save_best_only=True),
        callbacks.EarlyStopping(patience=1),
        callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()[0])),
    ]
    history = model.fit(X, Y, validation_data=(X, Y), epochs=9, callbacks=used, **QUIET).history
    assert history["val_mae"][2] == history["val_mae"][1] < history["val_mae"][0]
    assert (len(seen), history["loss_scale"]) == (3, [1, 1, 1])
    np.testing.assert_array_equal(seen[1], seen[2])
    loaded = keras.saving.load_model(path)
    assert type(loaded) is keras.Sequential
    np.testing.assert_array_equal(loaded(X), model(X))
    assert "loss_scale" not in loaded.fit(X, Y, **QUIET).history


def test_several_outputs_masks_and_penalties_are_logged_as_keras_does():
    def make():
        keras.utils.set_random_seed(0)
        tokens = keras.Input((3,), dtype="int32")
        x = layers.Embedding(5, 4, mask_zero=True)(tokens)
        outputs = {name: layers.Dense(1, kernel_regularizer="l2", name=name)(x) for name in "ab"}
        return keras.Model(tokens, outputs)

    tokens, targets = np.array([[1, 2, 0], [3, 0, 0]]), dict.fromkeys("ab", data(2, 3, 1).numpy())
    settings = {"loss": {"a": "mse", "b": "mae"}, "weighted_metrics": {"a": ["mae"]}}
    ours, plain = make(), make()
    ampbridge_tensorflow.compile(ours, Policy("float32", arithmetic="exact"), "sgd", **settings)
    plain.compile("sgd", **settings)
    found, wanted = (model.train_on_batch(tokens, targets, return_dict=True) for model in (ours, plain))
    found, wanted = ({name: float(value) for name, value in logs.items()} for logs in (found, wanted))
    assert found == pytest.approx({**wanted, "loss_scale": 1, "skipped_steps": 0}, rel=1e-5)


def test_a_mixed_policy_gets_no_second_scaler_and_an_abort_stops_fit():
    model, optimizer = mlp(), optimizers.SGD()
    model.dtype_policy = "mixed_float16"
    ampbridge_tensorflow.compile(model, policy(stuck_after=2, on_stuck="raise"), optimizer, loss="mse")
    assert model.optimizer is optimizer
    with pytest.raises(ampbridge.AmpError, match="stuck"):
        model.fit(X * np.nan, Y, **QUIET)


@pytest.mark.parametrize(("method", "options"), [("fit", QUIET), ("train_on_batch", {})])
def test_being_stuck_warns(method, options):
    model = mlp()
    ampbridge_tensorflow.compile(model, policy(stuck_after=1), "sgd", loss="mse", run_eagerly=True)
    with pytest.warns(ampbridge.AmpWarning, match="stuck"):
        getattr(model, method)(X * np.nan, Y, **options)


@pytest.fixture
def reads(monkeypatch):
    """The cells that the host reads."""
    found, numpy = [], VariableCell.numpy
    monkeypatch.setattr(VariableCell, "numpy", lambda cell: found.append(cell) or numpy(cell))
    return found


def test_fit_reads_no_cell_and_aborts_at_the_batch_that_caused_it(reads):
    model, seen, x = mlp(), [], X.copy()
    x[24:] = np.nan
    settings = Policy("bfloat16", stuck_after=2, on_stuck="raise")
    ampbridge_tensorflow.compile(model, settings, optim.SGD(0.1), loss="mse")
    keep = callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append((sorted(logs), len(reads)))
    )
    with pytest.raises(ampbridge.TrainingAborted, match="stuck"):
        model.fit(x, Y, callbacks=[keep], **QUIET | {"batch_size": 2})
    assert seen == [(["loss", "loss_scale", "skipped_steps"], 0)] * 13


def test_on_a_gpu_fit_aborts_before_a_callback_sees_the_epoch_end(reads, monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(devices, "has_half_kernels", lambda dtype: True)
    model, seen = mlp(), []
    settings = Policy("float16", stuck_after=2, on_stuck="raise")
    ampbridge_tensorflow.compile(model, settings, optim.SGD(0.1), loss="mse")
    keep = callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(len(reads)),
        on_epoch_end=lambda *_: seen.append("saved"),
    )
    with pytest.raises(ampbridge.TrainingAborted, match="stuck"):
        model.fit(X * np.nan, Y, callbacks=[keep], **QUIET | {"batch_size": 2})
    assert seen == [0] * 16


@pytest.mark.parametrize("metrics", [None, ["mae"]])
def test_train_on_batch_returns_what_keras_returns(metrics):
    ours, plain, settings = mlp(), mlp(), {"loss": "mse", "metrics": metrics, "run_eagerly": True}
    ampbridge_tensorflow.compile(ours, Policy("float32"), "sgd", **settings)
    plain.compile("sgd", **settings)
    found, wanted = ours.train_on_batch(X, Y), plain.train_on_batch(X, Y)
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


@pytest.mark.parametrize("end", [lambda model, _: model.compile("sgd", "mse"), lambda _, run: run.export()])
def test_compiling_again_or_exporting_ends_the_run(end):
    model = mlp()
    run = ampbridge_tensorflow.compile(model, policy(), "sgd", loss="mse", run_eagerly=True)
    assert "loss_scale" in model.train_on_batch(X, Y, return_dict=True)
    end(model, run)
    assert list(model.train_on_batch(X, Y, return_dict=True)) == ["loss"]


class OwnStep(keras.Sequential):
    def train_step(self, batch):
        return {}


@pytest.mark.parametrize(
    ("make", "settings", "cure"),
    [
        (mlp, {"optimizer": optimizers.SGD(global_clipnorm=1)}, "clip_norm"),
        (mlp, {"optimizer": optimizers.SGD(gradient_accumulation_steps=2)}, "accumulate="),
        (mlp, {"optimizer": optimizers.LossScaleOptimizer(optimizers.SGD())}, "inner_optimizer"),
        *(
            [(mlp, {"optimizer": optimizers.MultiOptimizer(lambda _: optimizers.SGD())}, "as a list")]
            if hasattr(optimizers, "MultiOptimizer")
            else []
        ),
        (mlp, {"auto_scale_loss": True}, "loss_scale="),
        (lambda: OwnStep([keras.Input((4,)), layers.Dense(1)]), {}, "compute_loss"),
    ],
)
def test_a_job_that_would_be_done_twice_is_refused(make, settings, cure):
    model = make()
    with pytest.raises(ampbridge.SettingError, match=cure):
        ampbridge_tensorflow.compile(model, policy(), loss="mse", **settings)
    assert not model.compiled


def test_the_adapter_shares_no_private_attribute_with_the_run():
    used = set(re.findall(r"self\.(_[a-z]\w*)", inspect.getsource(keras_fit)))
    assert used
    assert used.isdisjoint(dir(ampbridge.MixedPrecision(mlp(), optim.SGD(), policy())))


def test_the_docstrings_example_runs():
    results = doctest.testmod(keras_fit)
    assert results.attempted
    assert not results.failed


def test_the_readmes_fit_runs():
    exec(python_blocks("README.md")[1], names := {})
    assert np.isfinite(names["model"].history.history["loss"]).all()
    assert "loss_scale" in names["model"].history.history
