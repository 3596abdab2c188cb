"""The patches that tell autocast which layer is running. They change classes, never the model itself."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ampbridge.backend import HALF_TYPES, Casting, is_norm
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast import scope
from ampbridge_tensorflow.autocast.context import AutocastContext
from ampbridge_tensorflow.autocast.patching import Patches
from ampbridge_tensorflow.autocast.rounding import map_floating
from ampbridge_tensorflow.autocast.scope import call_in, under_autocast
from ampbridge_tensorflow.private import Function, Target, functions, keras_models, legacy_keras
from ampbridge_tensorflow.structure import mixed_dtype

_PROJECTION = re.compile(r"(Einsum)?Dense|(Depthwise|Separable)?Conv\dD(Transpose)?")
_COMPOSITES: dict[Target, str | None] = {
    **{(tf.nn, name): "activation" for name in ("gelu", "silu", "swish")},
    (tf.nn, "batch_normalization"): "norm",
    (keras.losses.Loss, "__call__"): None,
}
"""The functions that are made of smaller operations, each with the kind by which a list names it."""
_SETTINGS = (
    *((getattr(keras.layers, f"{n}Normalization"), "epsilon") for n in ("Batch", "Layer", "Group", "RMS")),
    (keras.layers.BatchNormalization, "momentum"),
    (keras.layers.ELU, "alpha"),
)
"""Other frameworks store these settings in float32, so `exact` rounds them to float32 too."""


def _is_projection(layer: object) -> bool:
    builtin = (cls for cls in type(layer).__mro__ if cls.__module__.startswith(("keras.", "tf_keras.")))
    return any(_PROJECTION.fullmatch(cls.__name__) for cls in builtin)


def _as_one(kind: str | None, context: AutocastContext, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that is made of smaller operations, and cast it as one operation of this kind."""
    inner = replace(context, within="composite")
    if kind is None or context.within == "composite" or not context.is_half(kind):
        return call_in(inner, call, *args, **kwargs)

    def to_half(tensor: tf.Tensor) -> tf.Tensor:
        return keras_models.with_mask_of(tensor, context.to_half(context.widen(tensor)))

    return map_floating(to_half, call_in(inner, call, *map_floating(to_half, args), **kwargs))


@under_autocast
def _call_layer(
    context: AutocastContext, original: Function, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    verdict = context.verdicts.get(id(layer), context.verdict)
    in_island = verdict == "deny" and (context.in_island or id(layer) in context.islands)
    inner = replace(
        context, verdict=verdict, in_island=in_island, within="projection" if _is_projection(layer) else None
    )
    own = mixed_dtype(layer)
    if own is not None and context.casting.dtype in HALF_TYPES and own != context.casting.dtype:
        # A layer from outside the run's models, such as a perceptual loss's, may ask for the other half type.
        casting = replace(context.casting, dtype=own)
        inner = replace(inner, casting=casting, has_half_kernels=devices.has_half_kernels(own))
    if isinstance(layer, tf.Module) and not legacy_keras.is_layer(layer):
        original = functions.with_autograph(original)
    if is_norm(type(layer)):
        return _as_one("norm", inner, original, layer, *args, **kwargs)
    return call_in(inner, original, layer, *args, **kwargs)


def _call_module(original: Any) -> Any:
    """A module's `__call__` may be a `tf.function`, which has to be bound before it is called."""

    def call(module: tf.Module, /, *args: Any, **kwargs: Any) -> Any:
        return original.__get__(module, type(module))(*args, **kwargs)

    return _call_layer(call)


def _compute_dtype(original: property) -> property:
    """Hide a layer's own mixed Keras policy under autocast, so that its inputs are not cast twice."""

    def get(layer: keras.Layer) -> Any:
        dtype = original.__get__(layer)
        return "float32" if scope.thread.context is not None and dtype in HALF_TYPES else dtype

    return property(get)


def _seen_as(name: str, convert: Callable[[AutocastContext, Any], Any]) -> Callable[[Any], property]:
    """Return the patch by which an instance's attribute reads as `convert` gives it, under autocast."""

    def get(layer: Any) -> Any:
        if name not in vars(layer):
            raise AttributeError(name)
        context, value = scope.thread.context, vars(layer)[name]
        return value if context is None else convert(context, value)

    def set_(layer: Any, value: Any) -> None:
        vars(layer)[name] = value

    def delete(layer: Any) -> None:
        if name not in vars(layer):
            raise AttributeError(name)
        del vars(layer)[name]

    return lambda _: property(get, set_, delete)


def _float32_setting(context: AutocastContext, value: Any) -> Any:
    return float(np.float32(value)) if context.casting.exact and isinstance(value, float) else value


def _never_half(context: AutocastContext, dtype: tf.DType | None) -> tf.DType | None:
    return tf.float32 if dtype is not None and dtype.name in HALF_TYPES else dtype


def layer_patches(casting: Casting, layers: Iterable[tuple[str, object]]) -> Patches:
    """Return the layer patches that these casting rules need. `layers` are the run's, with their names."""
    patches: dict[Target, Callable[[Any], Any]] = {
        (keras.Layer, "__call__"): _call_layer,
        (keras.Layer, "compute_dtype"): _compute_dtype,
    }
    for base in legacy_keras.layer_classes():
        patches[base, "__call__"] = _call_layer
        patches[base, legacy_keras.COMPUTE_DTYPE] = _seen_as(legacy_keras.COMPUTE_DTYPE, _never_half)
        patches |= {(base, name): _compute_dtype for name in legacy_keras.COMPUTE_DTYPE_NAMES}
    if casting.exact:
        patches |= {(cls, name): _seen_as(name, _float32_setting) for cls, name in _SETTINGS}
    if casting.has_lists:
        modules = {type(layer) for _, layer in layers if isinstance(layer, tf.Module) and callable(layer)}
        modules = {module for module in modules if not issubclass(module, legacy_keras.layer_classes())}
        patches |= {(module, "__call__"): _call_module for module in modules}
        patches |= {target: under_autocast(partial(_as_one, kind)) for target, kind in _COMPOSITES.items()}
    return patches
