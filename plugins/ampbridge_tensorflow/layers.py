"""The patches through which a region knows what layer it is in. The model itself is never changed."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ampbridge.backend import Casting
from ampbridge_tensorflow import private, scope
from ampbridge_tensorflow.patching import Patches
from ampbridge_tensorflow.private import Function, Target
from ampbridge_tensorflow.region import Region, each
from ampbridge_tensorflow.scope import call_in, in_region

# By name, so that libraries' own layers such as LlamaLayerNorm count, but not the wrappers of other layers.
_NORM = re.compile(r"(?<!Spectral)(?<!Weight)Norm(alization)?(\d[dD])?$")
_PROJECTION = re.compile(r"(Einsum)?Dense|(Depthwise|Separable)?Conv\dD(Transpose)?")
_SETTINGS = (
    (keras.layers.BatchNormalization, "epsilon"),
    (keras.layers.BatchNormalization, "momentum"),
    (keras.layers.LayerNormalization, "epsilon"),
    (keras.layers.GroupNormalization, "epsilon"),
    (keras.layers.RMSNormalization, "epsilon"),
    (keras.layers.ELU, "alpha"),
)
"""Other frameworks hold these in float32, as `exact` therefore does."""


def is_norm(layer: object) -> bool:
    return any(_NORM.search(cls.__name__) for cls in type(layer).__mro__)


def _is_projection(layer: object) -> bool:
    stock = (cls for cls in type(layer).__mro__ if cls.__module__.startswith("keras."))
    return any(_PROJECTION.fullmatch(cls.__name__) for cls in stock)


def _as_one(region: Region, kind: str | None, function: Function, args: Any, kwargs: Any) -> Any:
    """Treat a function that is made of smaller operations as one of this kind."""
    inner = dataclasses.replace(region, within="composite")
    if kind is None or region.within == "composite" or not region.is_half(kind):
        return call_in(inner, function, *args, **kwargs)

    def to_half(tensor: tf.Tensor) -> tf.Tensor:
        return private.with_mask_of(tensor, region.to_half(region.widen(tensor)))

    return each(to_half, call_in(inner, function, *each(to_half, args), **kwargs))


@in_region
def _call_layer(region: Region, original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    verdict = region.verdicts.get(id(layer), region.verdict)
    inner = dataclasses.replace(
        region, verdict=verdict, within="projection" if _is_projection(layer) else None
    )
    if isinstance(layer, tf.Module):
        original = private.with_autograph(original)
    if is_norm(layer):
        return _as_one(inner, "norm", original, (layer, *args), kwargs)
    return call_in(inner, original, layer, *args, **kwargs)


def _call_module(original: Any) -> Any:
    """A module's `__call__` may be a `tf.function`, which has to be bound before it is called."""

    def call(module: tf.Module, /, *args: Any, **kwargs: Any) -> Any:
        return original.__get__(module, type(module))(*args, **kwargs)

    return _call_layer(call)


def _composite(kind: str | None) -> Callable[[Function], Function]:
    return in_region(
        lambda region, original, /, *args, **kwargs: _as_one(region, kind, original, args, kwargs)
    )


def _compute_dtype(original: property) -> property:
    """A layer with a half policy of its own is cast by the region like any other, and not a second time."""

    def get(layer: keras.Layer) -> Any:
        dtype = original.__get__(layer)
        return "float32" if scope.thread.region is not None and dtype in ("float16", "bfloat16") else dtype

    return property(get)


def _float32_setting(name: str) -> Callable[[Any], property]:
    def get(layer: keras.Layer) -> Any:
        if name not in vars(layer):
            raise AttributeError(name)
        region, value = scope.thread.region, vars(layer)[name]
        exact = region is not None and region.casting.exact
        return float(np.float32(value)) if exact and isinstance(value, float) else value

    def set_(layer: keras.Layer, value: Any) -> None:
        vars(layer)[name] = value

    return lambda _: property(get, set_)


def layer_patches(casting: Casting, modules: Iterable[tf.Module]) -> Patches:
    patches: dict[Target, Callable[[Any], Any]] = {
        (keras.Layer, "__call__"): _call_layer,
        (keras.Layer, "compute_dtype"): _compute_dtype,
    }
    if casting.exact:
        patches |= {(cls, name): _float32_setting(name) for cls, name in _SETTINGS}
    if casting.has_lists:
        patches |= {(type(module), "__call__"): _call_module for module in modules if callable(module)}
        patches |= {(tf.nn, name): _composite("activation") for name in ("gelu", "silu", "swish")}
        patches[tf.nn, "batch_normalization"] = _composite("norm")
        patches[keras.losses.Loss, "__call__"] = _composite(None)
    return patches
