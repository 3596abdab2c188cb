"""Every loss in `keras.losses`, fed by a projection, against float32."""

import inspect

import keras
import numpy as np
import pytest
from keras import losses, ops

from plugins.tensorflow.helpers import data
from plugins.tensorflow.sweeps.projected import assert_close_to_float32, assert_traces_for_a_gpu, sweep

SHAPE = (6, 4)
LABELS = np.array([0, 1, 2, 3, 1, 2])
ONE_HOT, VALUES = np.eye(4, dtype="float32")[LABELS], data(*SHAPE, seed=1).numpy()
GROUPS = [
    (
        "BinaryCrossentropy BinaryFocalCrossentropy Dice Tversky",
        ONE_HOT,
        keras.activations.sigmoid,
    ),
    (
        "CategoricalCrossentropy CategoricalFocalCrossentropy KLDivergence",
        ONE_HOT,
        keras.activations.softmax,
    ),
    (
        "CategoricalGeneralizedCrossEntropy SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy",
        LABELS,
        keras.activations.softmax,
    ),
    ("CategoricalHinge Hinge SquaredHinge", ONE_HOT, ops.copy),
    ("CosineSimilarity Huber LogCosh MeanAbsoluteError MeanSquaredError", VALUES, ops.copy),
    # It divides by the target. Near 0, its gradient would overflow float16 at the sweep's fixed scale.
    ("MeanAbsolutePercentageError", VALUES + np.sign(VALUES), ops.copy),
    ("MeanSquaredLogarithmicError Poisson", abs(VALUES), ops.softplus),
    ("Circle", LABELS, ops.normalize),
    ("CTC", np.array([[1, 2], [3, 0]]), lambda h: ops.reshape(h, (2, 3, 4))),
]
CASES = {
    name: (target, feed) for names, target, feed in GROUPS for name in names.split() if hasattr(losses, name)
}


def test_every_loss_is_covered():
    """Each of the functions, such as `huber`, is what one of the classes calls."""
    public = {name: value for name, value in vars(losses).items() if not name.startswith("_")}
    assert {name for name, value in public.items() if inspect.isclass(value)} == {*CASES, "Loss"}
    functions = {value for value in public.values() if inspect.isfunction(value)}
    called = {getattr(losses, name)().fn for name in CASES}
    assert functions - called == {losses.get, losses.serialize, losses.deserialize}


@sweep(CASES, one_in=4)
def test_a_loss_is_close_to_float32(name, setting):
    (target, feed), loss = CASES[name], getattr(losses, name)()
    shares = np.linspace(0.5, 1, len(target), dtype="float32") if name not in ("Dice", "Tversky") else None
    assert_close_to_float32(lambda h: loss(target, feed(h), shares), SHAPE, setting)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_a_loss_traces_for_a_gpu(name):
    target, feed = CASES[name]
    assert_traces_for_a_gpu(lambda h: getattr(losses, name)()(target, feed(h)), SHAPE)
