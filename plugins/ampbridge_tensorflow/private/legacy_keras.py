"""tf-keras, the package that continues Keras 2. Its layers are `tf.Module`s, and it is never imported here."""

import sys
from typing import Any

TRACKING_LISTS = ("_trainable_weights", "_non_trainable_weights", "_self_tracked_trackables")
"""The attributes in which a layer lists its variables and its sublayers."""
COPIES = ("_input_layers", "_output_layers", "_input_coordinates", "_output_coordinates")
"""The attributes in which a model lists some of its layers again."""
COMPUTE_DTYPE = "_compute_dtype_object"
"""The attribute that holds the type to which a layer casts its inputs and its variables."""
COMPUTE_DTYPE_NAMES = ("compute_dtype", "_compute_dtype")
"""The properties that give that type's name."""


def _classes(module: str, *names: str) -> tuple[type, ...]:
    found = sys.modules.get(f"tf_keras.src.{module}")
    return () if found is None else tuple(getattr(found, name) for name in names)


def layer_classes() -> tuple[type, ...]:
    """Return the base class of layers, or nothing if tf-keras has not been imported."""
    return _classes("engine.base_layer", "Layer")


def attention_classes() -> tuple[type, ...]:
    """Return the classes of attention layers."""
    return (
        *_classes("layers.attention.base_dense_attention", "BaseDenseAttention"),
        *_classes("layers.attention.multi_head_attention", "MultiHeadAttention"),
    )


def alpha_dropout_classes() -> tuple[type, ...]:
    """Return the class of alpha dropout."""
    return _classes("layers.regularization.alpha_dropout", "AlphaDropout")


def generator_classes() -> tuple[type, ...]:
    """Return the class whose method `dropout` all other layers drop with."""
    return _classes("backend", "RandomGenerator")


def in_training(compute: Any, otherwise: Any, training: Any) -> Any:
    """Return `compute()` in training. The flag may be a tensor, or None for the global learning phase."""
    return sys.modules["tf_keras.src.backend"].in_train_phase(compute, otherwise, training=training)


def is_layer(value: object) -> bool:
    """Whether it is a layer or a model of tf-keras."""
    return isinstance(value, layer_classes())


def is_functional(value: object) -> bool:
    """Whether it is a Sequential or a Functional model of tf-keras."""
    return isinstance(value, _classes("engine.functional", "Functional"))


def is_optimizer(value: object) -> bool:
    """Whether it is an optimizer of tf-keras, of the new kind or the legacy one."""
    bases = (
        *_classes("optimizers.optimizer", "_BaseOptimizer"),
        *_classes("optimizers.legacy.optimizer_v2", "OptimizerV2"),
        *_classes("mixed_precision.loss_scale_optimizer", "BaseLossScaleOptimizer"),
    )
    return isinstance(value, bases)


def stored_variable(variable: Any) -> Any:
    """Return the float32 variable inside one that a mixed policy has wrapped. Another is returned as it is."""
    is_wrapped = isinstance(variable, _classes("mixed_precision.autocast_variable", "AutoCastVariable"))
    return variable._variable if is_wrapped else variable
