"""The classes behind `tf.Variable` and `keras.Variable`, on one device and under a distribution strategy."""

from typing import Any

import tensorflow as tf
from keras.src.backend import tensorflow as keras_backend
from tensorflow.python.distribute import values, values_util
from tensorflow.python.ops import resource_variable_ops

KerasVariable: Any = keras_backend.Variable
"""The class of a layer's variables. In older releases `keras.Variable` is only a subclass of it."""
ResourceVariable: Any = resource_variable_ops.BaseResourceVariable
PlainVariable: Any = resource_variable_ops.ResourceVariable
"""The class of a `tf.Variable`. TensorFlow gives it assignment methods that bypass those of its base."""
DistributedVariable: Any = values.DistributedVariable


def read_directly(variable: tf.Variable) -> tf.Tensor:
    """Read a variable now. In some v1 graphs `variable.value()` returns a cached tensor."""
    return variable._read_variable_op()


def replica_index() -> int:
    """Return this replica's index among those of this process, or 0 outside the replicas."""
    return int(values_util.get_current_replica_id_as_int() or 0)
