"""What NNX's and Linen's layers have in common."""

import functools
import importlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ampbridge_jax.autocast.layers import THREAD, Hooks
from ampbridge_jax.autocast.patching import patched
from ampbridge_jax.dropout import dropped
from ampbridge_jax.private import sources


def run_dropout(layer: Any, method: Callable[..., Any], args: Any, keywords: Any) -> Any:
    """The stock layer decides whether it is in training, and returns its very input if it is not."""
    x, own = args[0] if args else keywords["inputs"], method(*args, **keywords)
    return own if own is x else dropped(x, own, layer.rate, layer.broadcast_dims)


def seeding_attention(hooks: Hooks, library: str) -> AbstractContextManager[None]:
    if not hooks.seeded:
        return nullcontext()
    return patched(
        importlib.import_module(sources.ATTENTION_MODULES[library]), sources.ATTENTION_WEIGHTS, _seeded
    )


def _seeded(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def weights(*args: Any, **keywords: Any) -> Any:
        bound = signature.bind(*args, **keywords)
        bound.apply_defaults()
        given, hooks = bound.arguments, THREAD.hooks
        if hooks is None or not hooks.seeded or given["deterministic"] or not given["dropout_rate"]:
            return original(*args, **keywords)
        whole = original(**{**given, "deterministic": True})
        shared = range(whole.ndim - 2) if given["broadcast_dropout"] else ()
        return dropped(whole, whole, given["dropout_rate"], shared, in_order=True)

    return weights
