"""Keras's BackupAndRestore, against a run that was never interrupted."""

import h5py
import keras
import numpy as np
import pytest
from keras import callbacks, layers

import ampbridge
import ampbridge_tensorflow
from ampbridge import DynamicScale, Policy, optim
from plugins.tensorflow.helpers import assert_same, data, long

X, Y = data(24, 4).numpy(), data(24, 3, seed=1).numpy()
FIT = {"epochs": 4, "batch_size": 8, "shuffle": False, "verbose": 0}


class Crash(callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        if (len(self.model.history.epoch), batch) == (3, 1):
            raise InterruptedError


def make_model():
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3)])


def start(optimizer):
    """The first window overflows, and the third epoch ends in the middle of one."""
    model, policy = (
        make_model(),
        Policy("float16", loss_scale=DynamicScale(2**16, growth_interval=3), accumulate=2),
    )
    return model, ampbridge_tensorflow.compile(model, policy, optimizer(0.01), loss="mse", run_eagerly=True)


@pytest.mark.parametrize("optimizer", [optim.AdamW, long(keras.optimizers.AdamW)])
def test_a_resumed_fit_is_the_unbroken_one(optimizer, tmp_path):
    model, unbroken = start(optimizer)
    wanted = model.fit(X, Y, **FIT).history
    assert 0 < wanted["skipped_steps"][2] < 4
    with pytest.raises(InterruptedError):
        start(optimizer)[0].fit(X, Y, callbacks=[callbacks.BackupAndRestore(tmp_path / "b"), Crash()], **FIT)
    model, resumed = start(optimizer)
    found = model.fit(X, Y, callbacks=[callbacks.BackupAndRestore(tmp_path / "b")], **FIT).history
    assert found == {name: values[3:] for name, values in wanted.items()}
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_other_weights_files_stay_plain_and_a_plain_backup_warns(tmp_path):
    plain, path = make_model(), tmp_path / "best.weights.h5"
    plain.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(InterruptedError):
        plain.fit(X, Y, callbacks=[callbacks.BackupAndRestore(tmp_path / "b"), Crash()], **FIT)
    used = [
        callbacks.BackupAndRestore(tmp_path / "b"),
        callbacks.ModelCheckpoint(path, save_weights_only=True),
    ]
    model, _ = start(optim.SGD)
    with pytest.warns(ampbridge.AmpWarning, match="no ampbridge state"):
        assert model.fit(X, Y, callbacks=used, **FIT).epoch == [3]
    with h5py.File(path) as file:
        assert "ampbridge" not in file
    plain.load_weights(path)
    np.testing.assert_array_equal(plain(X), model(X))
