"""What the plugin lists of a model, whichever kind of model it is."""

import contextlib
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ampbridge.backend import Buffer, LayerRecord
from ampbridge_jax.state import Slot


class Found(NamedTuple):
    """A floating-point parameter."""

    name: str
    cell: Slot
    layer: LayerRecord
    trainable: bool


@dataclass(eq=False)
class Inventory:
    layers: list[LayerRecord] = field(default_factory=list)
    parameters: list[Found] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    objects: set[int] = field(default_factory=set)
    """The ids of its modules and variables, which stay themselves where a batch holds them."""
    settings: Hashable = None
    """All else that a traced step depends on, such as whether the layers are in training mode."""
    is_current: Callable[[], bool] = lambda: True
    """Quickly tells that nothing but the values of arrays has changed."""
    layer_objects: Callable[[], dict[str, Any]] = dict
    """The objects that the forward pass is about to call, by name."""
    forward_pass: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
    """A context for a traced forward pass, which may write to the cells and must leave no other trace."""
