"""An input pipeline that is made inside an autocast block runs as it does outside."""

import numpy as np
import pytest
import tensorflow as tf

from plugins.tensorflow.helpers import data, mlp, run

X, W = data(6, 4), data(4, 3, seed=1)
Dataset = tf.data.Dataset


def positive_part(row):
    if tf.reduce_sum(row) > 0:
        return row
    return tf.zeros(4)


def captured(model):
    factor = tf.reduce_max(X)
    return Dataset.from_tensor_slices(X * 2).map(lambda row: row / factor)


PIPELINES = {
    "product": lambda model: Dataset.from_tensor_slices(X).batch(2).map(lambda x: x @ W),
    "arrays": lambda model: Dataset.from_tensor_slices({"x": X.numpy()}).batch(2).map(lambda d: d["x"] @ W),
    "model": lambda model: Dataset.from_tensors(X * 2).map(model),
    "captured": captured,
    "branch": lambda model: Dataset.from_tensor_slices(X).map(positive_part).padded_batch(2, 5, 0.5),
    "float64": lambda model: Dataset.from_tensors(np.float64([0.1])).map(lambda x: x * np.float64(3)),
}


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_is_not_cast(name, arithmetic):
    model = mlp()
    with run(model, level="O2", arithmetic=arithmetic).autocast():
        dataset = PIPELINES[name](model)
        inside = list(dataset)
    plain = PIPELINES[name](model)
    assert dataset.element_spec == plain.element_spec
    np.testing.assert_array_equal(inside, list(plain))
    np.testing.assert_array_equal(list(dataset), list(plain))
