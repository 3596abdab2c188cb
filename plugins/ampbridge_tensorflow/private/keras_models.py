"""The private attributes of Keras's layers and models."""

import contextlib
import inspect
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import AutocastScope, get_autocast_scope, masking
from keras.src.models import Functional
from keras.src.ops.numpy import Add

from ampbridge_tensorflow.private import swapped
from ampbridge_tensorflow.private.variables import DistributedVariable, KerasVariable

TRACKING_LISTS = ("_trainable_variables", "_non_trainable_variables", "_layers", "_seed_generators")
"""The attributes in which a Keras layer lists its variables and its sublayers."""

LIST_RESULTS = "_flatten_metrics_in_order"
"""The method that turns a model's logs into the list that `train_on_batch` returns."""
EPOCH_RESULTS = "_get_metrics_result_or_logs"
"""The method that `fit` calls after an epoch's last batch, before validation and the callbacks."""
WARN_OF_FREEZING = "_warn_if_trainable_state_changed"
"""The method that tells the user to compile again after freezing or unfreezing a layer."""


def is_bookkeeping(attribute: str) -> bool:
    """Whether Keras or TensorFlow uses the attribute to list again what other attributes hold."""
    copies = ("_variables", "_tracked", "_functional", "_operations", "_operations_by_depth")
    return attribute in TRACKING_LISTS or attribute in copies or attribute.startswith("_self_")


def layer_classes(*names: str) -> tuple[Any, ...]:
    """Return those of these classes in `keras.layers` that this release has."""
    return tuple(getattr(keras.layers, name) for name in names if hasattr(keras.layers, name))


def all_layers(layer: Any) -> list[Any]:
    """Return a Keras layer and all the layers inside it."""
    return list(layer._flatten_layers())


def is_adapted(layer: Any) -> bool:
    """Whether Keras runs a layer in a special way: with adapters, quantized, or again in the backward pass."""
    own = vars(layer)
    return bool(
        own.get("lora_enabled") or own.get("_remat_mode") or getattr(layer, "quantization_mode", None)
    )


def is_own_call(layer: Any, call: Any) -> bool:
    """Whether a layer's attribute `call`, without its wrappers, is the method of its class."""
    return getattr(call, "__func__", call) is inspect.unwrap(type(layer).call)


def only_connects(layer: Any) -> bool:
    """Whether it is a Sequential or a Functional model whose inner results nobody but its operations sees.

    Of several outputs, one may be an inner result, by which the user then differentiates another.
    """
    if not isinstance(layer, keras.Model) or "call" in vars(layer) or layer.activity_regularizer is not None:
        return False
    call = type(layer).call
    return call is keras.Sequential.call or (call is Functional.call and len(layer.outputs) == 1)


def is_addition(operation: Any) -> bool:
    """Whether it is what `x + y` puts into a Functional model."""
    return type(operation) is Add


def is_never_cast(variable: Any) -> bool:
    """Whether it is a Keras variable that was added with `autocast=False`."""
    return isinstance(variable, KerasVariable) and not variable._autocast


def uncast_value(variable: KerasVariable) -> Any:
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


def results_of_all_replicas(model: Any) -> Any:
    """Return the metrics' results under a strategy. Older releases would read only the first replica's sums."""
    with contextlib.ExitStack() as stack:
        for variable in model.metrics_variables:
            copies = variable._value
            is_apart = isinstance(copies, DistributedVariable) and copies.synchronization.name != "ON_READ"
            if is_apart and variable.aggregation == "sum" and copies.aggregation.name == "NONE":
                stack.enter_context(swapped(variable, "_value", tf.add_n(list(copies.values))))
        return model.get_metrics_result()


def call_for_training(model: Any, x: Any) -> Any:
    """Call the model with `training=True` if its `call` takes that argument."""
    return model(x, training=True) if model._call_has_training_arg else model(x)


def training_loss(model: Any, x: Any, y: Any, predicted: Any, sample_weight: Any) -> Any:
    """Call `compute_loss`, whether or not the model's override takes `training`."""
    return model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=sample_weight, training=True)
