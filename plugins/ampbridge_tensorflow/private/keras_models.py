"""The private attributes of Keras's layers and models."""

from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import AutocastScope, get_autocast_scope, masking

TRACKING_LISTS = ("_trainable_variables", "_non_trainable_variables", "_layers", "_seed_generators")
"""The attributes in which a Keras layer lists its variables and its sublayers."""

LIST_RESULTS = "_flatten_metrics_in_order"
"""The method that turns a model's logs into the list that `train_on_batch` returns."""
WARN_OF_FREEZING = "_warn_if_trainable_state_changed"
"""The method that tells the user to compile again after freezing or unfreezing a layer."""


def is_bookkeeping(attribute: str) -> bool:
    """Whether Keras or TensorFlow uses the attribute to list again what other attributes hold."""
    copies = ("_variables", "_tracked", "_functional", "_operations", "_operations_by_depth")
    return attribute in TRACKING_LISTS or attribute in copies or attribute.startswith("_self_")


def all_layers(layer: Any) -> list[Any]:
    """Return a Keras layer and all the layers inside it."""
    return list(layer._flatten_layers())


def is_never_cast(variable: Any) -> bool:
    """Whether it is a Keras variable that was added with `autocast=False`."""
    return isinstance(variable, keras.Variable) and not variable._autocast


def uncast_value(variable: keras.Variable) -> Any:
    """Return a variable's value in its own type. Inside a layer that computes in another, `value` is a cast copy."""
    if get_autocast_scope() is None:
        return variable.value
    with AutocastScope(None):
        return variable.value


def with_mask_of(source: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """Attach the Keras mask of `source` to `tensor`, and return `tensor`."""
    masking.set_keras_mask(tensor, masking.get_keras_mask(source))
    return tensor


def with_logits(probabilities: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Let Keras's cross-entropies use the logits, since a rounded probability may be exactly 0 or 1."""
    probabilities._keras_logits = logits
    return probabilities


def loss_tracker(model: Any) -> Any:
    """Return the metric behind `loss` in a compiled model's logs."""
    return model._loss_tracker


def call_for_training(model: Any, x: Any) -> Any:
    """Call the model with `training=True` if its `call` takes that argument."""
    return model(x, training=True) if model._call_has_training_arg else model(x)


def training_loss(model: Any, x: Any, y: Any, predicted: Any, sample_weight: Any) -> Any:
    """Call `compute_loss`, whether or not the model's override takes `training`."""
    return model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=sample_weight, training=True)
