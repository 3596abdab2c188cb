"""The patches that tell autocast which layer is running. They change classes, never the model itself."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ampbridge.backend import HALF_TYPES, Casting, is_norm, nested
from ampbridge_tensorflow.autocast import builtin, halves, recurrent, roles, scope
from ampbridge_tensorflow.autocast.builtin import map_tensors
from ampbridge_tensorflow.autocast.context import AutocastContext
from ampbridge_tensorflow.autocast.patching import Patches
from ampbridge_tensorflow.autocast.probing import probed
from ampbridge_tensorflow.autocast.rounding import is_floating
from ampbridge_tensorflow.autocast.scope import call_in, under_autocast
from ampbridge_tensorflow.private import Function, Target, functions, keras_models, legacy_keras, targets
from ampbridge_tensorflow.structure import mixed_dtype

_PROJECTION = re.compile(r"(Einsum)?Dense|(Depthwise|Separable)?Conv\dD(Transpose)?")
_RECURRENT = re.compile(r"RNN|(LSTM|GRU|SimpleRNN)Cell")
_COMPOSITES: dict[Target, str | None] = {
    **{(tf.nn, name): "activation" for name in ("gelu", "silu", "swish")},
    (keras.losses.Loss, "__call__"): None,
}
"""The functions that are made of smaller operations, each with the kind by which a list names it."""
_NORMS = ("Batch", "Layer", "Group", "RMS")
_SETTINGS = (
    *((cls, "epsilon") for cls in keras_models.layer_classes(*(f"{n}Normalization" for n in _NORMS))),
    (keras.layers.BatchNormalization, "momentum"),
    (keras.layers.ELU, "alpha"),
)
"""Other frameworks store these settings in float32, so `exact` rounds them to float32 too."""


@cache
def _kind_of(cls: type) -> str | None:
    """Whether a class of layers is a norm, or is derived from one of Keras's projections or recurrent layers."""
    if is_norm(cls):
        return "norm"
    bases = [base.__name__ for base in cls.__mro__ if base.__module__.startswith(("keras.", "tf_keras."))]
    if any(map(_RECURRENT.fullmatch, bases)):
        return "recurrent"
    return "projection" if any(map(_PROJECTION.fullmatch, bases)) else None


def _as_one(kind: str | None, context: AutocastContext, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that is made of smaller operations, and cast it as one operation of this kind."""
    inner = context.entered(within="composite")
    if kind is not None and context.within != "composite" and context.is_half(kind):

        def to_half(tensor: tf.Tensor) -> tf.Tensor:
            return context.to_half(context.widen(tensor))

        return map_tensors(to_half, call_in(inner, call, *map_tensors(to_half, args), **kwargs))
    if kind == "activation" and context.follows(kind) and halves.twin_of(args and args[0], context.half):
        flat = tf.nest.flatten((args, kwargs))
        if roles.suits("computes", flat, context.half):
            call = partial(builtin.gelu, call) if call.__name__ == "gelu" else call
            return context.widen(builtin.in_half(context, call, args, kwargs))
    result = call_in(inner, call, *args, **kwargs)
    if kind == "norm" and context.follows(kind):
        return map_tensors(lambda x: halves.offered(x, context.half) if x.dtype is tf.float32 else x, result)
    return result


@under_autocast
def _cast_layer(
    context: AutocastContext, original: Function, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    verdict, kind = nested(context.verdict, context.verdicts.get(id(layer))), _kind_of(layer.__class__)
    inner = context.entered(
        verdict=verdict,
        in_island=verdict == "deny" and (context.in_island or id(layer) in context.islands),
        in_layer=True,
        is_recurrent=kind == "recurrent",
        connects=context.keeps_halves and keras_models.only_connects(layer),
        within="projection" if kind == "projection" else None,
    )
    own = mixed_dtype(layer)
    if own is not None and context.casting.dtype in HALF_TYPES and own != context.casting.dtype:
        # A layer from outside the run's models, such as a perceptual loss's, may ask for the other half type.
        inner = replace(inner, casting=replace(context.casting, dtype=own))
    if role := builtin.role_in(inner, layer, args, kwargs):
        result = builtin.call(inner, role, original, layer, args, kwargs)
        return result if context.connects else map_tensors(inner.widen, result)
    if context.connects:
        args, kwargs = map_tensors(context.widen, (args, kwargs))
    if isinstance(layer, tf.Module) and not legacy_keras.is_layer(layer):
        original = functions.with_autograph(original)
    if kind == "norm":
        return _as_one("norm", inner, original, layer, *args, **kwargs)
    if inner.casting.exact and inner.is_half("linear") and recurrent.is_projection(layer):
        return recurrent.call(inner, original, layer, args, kwargs)
    if inner.keeps_halves and verdict != "deny" and roles.is_lookup(layer, args):
        return builtin.look_up(inner, original, layer, args, kwargs)
    result = call_in(inner, original, layer, *args, **kwargs)
    return map_tensors(inner.widen, result) if inner.connects and not context.connects else result


def _call_layer(original: Function) -> Function:
    return probed(_cast_layer(original))


@under_autocast
def _call_operation(
    context: AutocastContext, original: Function, operation: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Give a Functional model's operations, such as `x * 1e9`, the float32 tensors that the user's code gets."""
    if not context.connects or isinstance(operation, keras.Layer):
        return call_in(context, original, operation, *args, **kwargs)
    adds = keras_models.is_addition(operation) and not kwargs and all(map(is_floating, args))
    if adds and context.follows("elementwise") and roles.suits("computes", list(args), context.half):
        return builtin.in_half(context, partial(original, operation), args, kwargs)
    args, kwargs = map_tensors(context.widen, (args, kwargs))
    return call_in(context.entered(connects=False), original, operation, *args, **kwargs)


def _call_module(original: Any) -> Any:
    """A module's `__call__` may be a `tf.function`, which has to be bound before it is called."""

    def call(module: tf.Module, /, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(module, type(module)) if hasattr(original, "__get__") else original
        return bound(*args, **kwargs)

    return _call_layer(call)


def _compute_dtype(original: property) -> property:
    """Under autocast a layer computes in the type of the policy that it was given, or else sees float32."""

    def get(layer: keras.Layer) -> Any:
        if (policy := scope.thread.policy) is not None:
            return policy.dtype.name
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


def _with_setting(name: str, position: int, original: Function) -> Function:
    """Return a function that rounds this argument to float32 under `exact`."""

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (context := scope.thread.context) is not None:
            if name in kwargs:
                kwargs[name] = _float32_setting(context, kwargs[name])
            elif position < len(args):
                args = (*args[:position], _float32_setting(context, args[position]), *args[position + 1 :])
        return original(*args, **kwargs)

    functions.hide_from_autograph(call)
    return call


def _batch_normalization(original: Function) -> Function:
    """It is a composite that takes a setting."""
    return _with_setting("variance_epsilon", 5, under_autocast(partial(_as_one, "norm"))(original))


def _never_half(context: AutocastContext, dtype: tf.DType | None) -> tf.DType | None:
    return tf.float32 if dtype is not None and dtype.name in HALF_TYPES else dtype


def module_patches(layers: Iterable[tuple[str, object]]) -> Patches:
    """Return the patches for the classes of the `tf.Module`s among these layers."""
    modules = {type(layer) for _, layer in layers if isinstance(layer, tf.Module) and callable(layer)}
    return {
        (cls, "__call__"): _call_module
        for cls in modules
        if not issubclass(cls, legacy_keras.layer_classes())
    }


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
        patches |= {target: partial(_with_setting, *at) for target, at in targets.KERAS_SETTINGS.items()}
    if halves.are_kept(casting):
        patches[keras.Operation, "__call__"] = _call_operation
    if casting.has_lists or halves.are_kept(casting):
        patches |= module_patches(layers)
        patches |= {target: under_autocast(partial(_as_one, kind)) for target, kind in _COMPOSITES.items()}
    if casting.exact or casting.has_lists or halves.are_kept(casting):
        patches[tf.nn, "batch_normalization"] = _batch_normalization
    return patches
