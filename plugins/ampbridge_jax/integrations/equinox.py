"""Equinox's layers under autocast."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import equinox
import jax

from ampbridge.backend import float32_setting
from ampbridge_jax.autocast.layers import Hooks
from ampbridge_jax.autocast.values import FLOAT32, FLOAT64
from ampbridge_jax.dropout import dropped
from ampbridge_jax.pytrees import walk

ALWAYS_HOOKED = (equinox.nn.Dropout,)


def owns(layer: object) -> bool:
    return isinstance(layer, equinox.Module)


def is_recurrent(layer: object) -> bool:
    return isinstance(layer, equinox.nn.GRUCell | equinox.nn.LSTMCell)


def anchor(layer: Any) -> tuple[str, Sequence[Any]]:
    """The path and the array of one of the layer's parameters."""
    return next(((name, [leaf]) for name, leaf, _ in walk(layer) if equinox.is_inexact_array(leaf)), ("", ()))


def patches(hooks: Hooks) -> AbstractContextManager[None]:
    return nullcontext()


def run(hooks: Hooks, layer: Any, method: Any, args: Any, keywords: Any) -> Any:
    if hooks.exact and type(layer).__call__ is equinox.nn.BatchNorm.__call__:
        object.__setattr__(twin := copy.copy(layer), "momentum", float32_setting(layer.momentum))
        args, keywords = jax.tree.map(_as_it_is_updated, (args, keywords))
        return method.__func__(twin, *args, **keywords)
    result = method(*args, **keywords)
    if hooks.seeded and type(layer).__call__ is equinox.nn.Dropout.__call__:
        x = args[0] if args else keywords["x"]
        in_order = hooks.is_inside(equinox.nn.MultiheadAttention)
        return result if result is x else dropped(x, result, layer.p, in_order=in_order)
    return result


def _as_it_is_updated(leaf: Any) -> Any:
    """A `State` refuses a value of another type, and 64-bit mode widens statistics and a weakly typed counter."""
    if not isinstance(leaf, jax.Array) or not jax.config.jax_enable_x64:
        return leaf
    if leaf.dtype == FLOAT32:
        return leaf.astype(FLOAT64)
    return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf
