"""Flax Linen's layers under autocast. Linen makes them anew in each call, and has a public hook on their methods."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import linen

from ampbridge.backend import float32_setting
from ampbridge_jax.autocast.layers import THREAD, Hooks
from ampbridge_jax.integrations import flax_layers
from ampbridge_jax.pytrees import walk

ALWAYS_HOOKED = ()
_RECURRENT = (linen.RNN, linen.Bidirectional, linen.RNNCellBase)


def owns(layer: object) -> bool:
    return False


def is_recurrent(layer: object) -> bool:
    return isinstance(layer, _RECURRENT) and type(layer).__module__.startswith("flax.")


def anchor(layer: Any) -> tuple[str, Sequence[Any]]:
    """The path and the array of one of the layer's parameters."""
    params = {} if layer.scope is None else layer.variables.get("params", {})
    return next(((name, [leaf]) for name, leaf, _ in walk(params) if isinstance(leaf, jax.Array)), ("", ()))


@contextlib.contextmanager
def patches(hooks: Hooks) -> Iterator[None]:
    def intercept(method: Callable[..., Any], args: Any, keywords: Any, context: Any) -> Any:
        if context.method_name != "__call__" or THREAD.hooks is not hooks:
            return method(*args, **keywords)
        return hooks.call(sys.modules[__name__], context.module, method, args, keywords)

    with linen.intercept_methods(intercept), flax_layers.seeding_attention(hooks, "linen"):
        yield


def run(hooks: Hooks, layer: Any, method: Callable[..., Any], args: Any, keywords: Any) -> Any:
    if hooks.seeded and type(layer).__call__ is linen.Dropout.__call__:
        return flax_layers.run_dropout(layer, method, args, keywords)
    if hooks.exact and isinstance(layer, linen.BatchNorm):  # It is this call's own copy.
        object.__setattr__(layer, "momentum", float32_setting(layer.momentum))
    return method(*args, **keywords)
