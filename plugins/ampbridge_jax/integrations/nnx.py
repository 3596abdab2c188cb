"""Flax NNX's layers under autocast."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from flax import nnx

from ampbridge.backend import float32_setting
from ampbridge_jax.autocast.layers import Hooks
from ampbridge_jax.autocast.values import FLOAT32
from ampbridge_jax.integrations import flax_layers
from ampbridge_jax.private.nnx import twin

ALWAYS_HOOKED = (nnx.Dropout,)
_RECURRENT = (nnx.RNN, nnx.Bidirectional, nnx.RNNCellBase)


def owns(layer: object) -> bool:
    return isinstance(layer, nnx.Module)


def is_recurrent(layer: object) -> bool:
    return isinstance(layer, _RECURRENT) and type(layer).__module__.startswith("flax.")


def anchor(layer: Any) -> tuple[str, Sequence[Any]]:
    """The path and the array of one of the layer's parameters."""
    for path, node in nnx.iter_graph(layer):
        if isinstance(node, nnx.Param) and isinstance(node.get_raw_value(), jax.Array):
            return ".".join(map(str, path)), [node.get_raw_value()]
    return "", ()


def patches(hooks: Hooks) -> AbstractContextManager[None]:
    return flax_layers.seeding_attention(hooks, "nnx")


def run(hooks: Hooks, layer: Any, method: Any, args: Any, keywords: Any) -> Any:
    defined_in = getattr(method, "__qualname__", "") if method.__module__.startswith("flax.") else ""
    if hooks.seeded and defined_in == "Dropout.__call__":
        return flax_layers.run_dropout(layer, method, args, keywords)
    if defined_in == "RNN.__call__" and (
        layer.time_major if keywords.get("time_major") is None else keywords["time_major"]
    ):
        hooks.sequence = (args[0] if args else keywords["inputs"]).shape[:2]
    if (
        hooks.exact
        and defined_in == "Linear.__call__"
        and layer.dtype == FLOAT32
        and hooks.is_inside(nnx.SimpleCell)
    ):
        # That cell's default type would make float32 of a float64 carry, which a scan refuses.
        return method.__func__(twin(layer, dtype=None), *args, **keywords)
    if hooks.exact and defined_in == "BatchNorm.__call__":
        return method.__func__(twin(layer, momentum=float32_setting(layer.momentum)), *args, **keywords)
    return method(*args, **keywords)
