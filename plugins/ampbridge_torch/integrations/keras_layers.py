"""Keras 3 on its torch backend. There every variable is a parameter, held by each layer around it."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ampbridge.backend import join_names
from ampbridge_torch.private.modules import keras_children, keras_state, keras_weights


class Variable(NamedTuple):
    layer: torch.nn.Module
    """The layer that made it."""
    is_state: bool
    """Whether the forward pass updates it, as it does a running statistic or a generator's state."""
    constraint: Callable[[torch.Tensor], torch.Tensor] | None


def _is_keras(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("keras"), "Layer", ()))


def add_hidden(paths: dict[torch.nn.Module, list[str]]) -> None:
    """Add the Keras layers that are not torch's children of their holders, each under its own name."""
    holders = list(filter(_is_keras, paths))
    for holder in holders:
        for layer in keras_children(holder):
            if layer not in paths:
                paths[layer] = [join_names(paths[holder][0], layer.name)]
                holders.append(layer)


def aliases(module: Any) -> list[str]:
    """Return the name by which a policy's lists may select a Keras layer."""
    return [module.name] if _is_keras(module) else []


def variables(modules: Iterable[torch.nn.Module]) -> dict[torch.Tensor, Variable]:
    """Return what Keras knows about each parameter that is one of its variables."""
    found: dict[torch.Tensor, Variable] = {}
    for layer in filter(_is_keras, modules):
        found |= {v.value: Variable(layer, False, v.constraint) for v in keras_weights(layer)}
        found |= {v.value: Variable(layer, not v.value.requires_grad, None) for v in keras_state(layer)}
    return found
