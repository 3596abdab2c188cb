"""Every optimizer of Keras can be built again for other variables, and keeps what it has learnt."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from ampbridge_tensorflow.private import keras_slots
from plugins.tensorflow.helpers import data

CLASSES = {cls for cls in vars(keras.optimizers).values() if inspect.isclass(cls)}
WRAPPERS = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer", "OptimizerMap"}


@pytest.mark.parametrize("name", sorted({cls.__name__ for cls in CLASSES} - WRAPPERS))
def test_an_optimizer_that_is_built_again_is_one_that_was_built_for_all(name, tmp_path):
    ends = []
    for late in (True, False):
        new, old = (keras.Variable(data(2, 3, seed=seed), name=f"w{seed}") for seed in range(2))
        optimizer = getattr(keras.optimizers, name)(0.1)
        optimizer.build([old] if late else [new, old])
        optimizer.apply([data(2, 3)], [old])
        if late:
            keras_slots.rebuilt(optimizer, [new, old], keep=True).put_into(optimizer)
        optimizer.apply([data(2, 3, seed=2)] * 2, [new, old])
        tf.train.Checkpoint(optimizer).write(str(tmp_path / "state"))
        ends.append([variable.numpy() for variable in (new, old, *optimizer.variables)])
    for ours, plain in zip(*ends, strict=True):
        np.testing.assert_array_equal(ours, plain)
