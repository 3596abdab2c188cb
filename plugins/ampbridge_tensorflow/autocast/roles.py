"""Which calls of Keras's built-in layers are left to Keras's own mixed policy, which knows a GPU's kernels."""

import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ampbridge.backend import HALF_TYPES, word_set, word_table
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast import halves, lineage
from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.private import keras_models


def _classes(**roles: str) -> dict[type, str]:
    """A name that ends in `*` stands for its 1D, 2D and 3D forms, as far as this Keras has them."""
    return {
        cls: role
        for pattern, role in word_table(**roles).items()
        for cls in keras_models.layer_classes(*(pattern.replace("*", f"{rank}D") for rank in (1, 2, 3)))
    }


_ROLES = _classes(
    product="""Dense EinsumDense Conv* Conv*Transpose DepthwiseConv* SeparableConv* MultiHeadAttention
    GroupQueryAttention""",
    norm="BatchNormalization LayerNormalization GroupNormalization RMSNormalization",
    computes="Activation Add Average LeakyReLU Maximum Minimum PReLU ReLU Subtract",
    moves="Concatenate Cropping* Flatten GlobalMaxPooling* Identity MaxPooling* Permute Reshape ZeroPadding*",
)
"""A product layer casts any input. One that computes or moves follows its inputs. A norm computes in float32."""
_GPU_ROLES = _ROLES | _classes(
    product="Bidirectional GRU LSTM SimpleRNN",
    computes="AveragePooling* Dropout GlobalAveragePooling* SpatialDropout* UpSampling*",
)
_KEEP_ZEROS = {cls for cls, role in _GPU_ROLES.items() if role == ("moves" if cls in _ROLES else "computes")}
"""The layers that only move, drop or average values."""
_PARTS = _classes(part="Dropout GRUCell LSTMCell SimpleRNNCell Softmax")
"""The further layers that those may be made of."""
_ACTIVATIONS = {
    getattr(keras.activations, name)
    for name in word_set("gelu hard_silu leaky_relu linear relu relu6 selu silu")
}
"""Not those that give probabilities, variances or bounded values, near whose bounds a loss may take a logarithm."""
_RECURRENT_ACTIVATIONS = _ACTIVATIONS | {keras.activations.elu, keras.activations.tanh}
_RECTIFIERS = (keras.activations.relu, keras.activations.relu6)
_PLAIN = (bool, int, float, str, type(None))


def _is_stock(layer: Any, *, on_gpu: bool) -> bool:
    """Whether a call runs none of the user's code, and none in the backward pass."""
    if not layer.built or layer.activity_regularizer is not None or keras_models.is_adapted(layer):
        return False
    own = vars(layer)
    if layer.variable_dtype not in ("float32", *HALF_TYPES):
        return False
    if "call" in own and not keras_models.is_own_call(layer, inspect.unwrap(own["call"])):
        return False
    if own.get("groups", 1) != 1 and hasattr(layer, "filters") and not on_gpu:
        return False  # Keras would trace and compile it again on every call.
    activation = own.get("activation")
    allowed = _RECURRENT_ACTIVATIONS if hasattr(layer, "state_size") else _ACTIVATIONS
    if activation is not None and inspect.unwrap(activation) not in allowed:
        return False
    gate = own.get("recurrent_activation")
    return gate is None or gate in (keras.activations.sigmoid, keras.activations.hard_sigmoid)


def role_of(layer: Any, parts: list[Any], half: tf.DType) -> str | None:
    """Return what kind of built-in layer it is, or None if it or one of its `parts` may not be left to Keras."""
    on_gpu = devices.has_tensor_cores(half.name)
    roles = _GPU_ROLES if on_gpu else _ROLES
    known = all(type(part) in roles or type(part) in _PARTS for part in parts)
    return roles.get(type(layer)) if known and all(_is_stock(part, on_gpu=on_gpu) for part in parts) else None


def rectifies(layer: Any, arguments: list[Any]) -> bool:
    """Whether the zeros that a layer with a role gives for these flattened arguments are those of a ReLU."""
    if type(layer) is keras.layers.ReLU:
        return not layer.negative_slope
    if type(layer) in _KEEP_ZEROS:
        return all(halves.is_rectified(x) for x in arguments if is_floating(x))
    activation = vars(layer).get("activation")
    return activation is not None and inspect.unwrap(activation) in _RECTIFIERS


def is_builtin(layer: object) -> bool:
    """Whether it has the very class of a layer that may have a role."""
    return type(layer) in _GPU_ROLES


def is_lookup(layer: object, args: Any) -> bool:
    """Whether it is a built-in embedding that is given dense indices."""
    is_dense = bool(args) and isinstance(args[0], tf.Tensor | np.ndarray)
    return type(layer) is keras.layers.Embedding and is_dense and _is_stock(layer, on_gpu=False)


def suits(role: str, arguments: list[Any], half: tf.DType) -> bool:
    """Whether a layer with this role may run under a policy, given its flattened arguments."""
    for value in arguments:
        if isinstance(value, tf.Tensor):
            origin = lineage.origin_of(value)
            if value.dtype.is_complex or value.dtype is tf.float64 or (origin and not origin.has_data):
                return False  # What comes from weights alone may yet be assigned to one.
        elif not isinstance(value, _PLAIN) and not (role == "product" and isinstance(value, np.ndarray)):
            return False
    return role in ("product", "norm") or are_half(arguments, half, equal=role == "moves")


def are_half(arguments: list[Any], half: tf.DType, *, equal: bool) -> bool:
    """Whether there are floating tensors, and all have a half form. With `equal` it must hold the same values."""
    found = False
    for value in arguments:
        if isinstance(value, tf.Tensor) and value.dtype.is_floating:
            twin, found = halves.twin_of(value, half), True
            if value.dtype is not half and (twin is None or (equal and not twin.is_equal)):
                return False
    return found
