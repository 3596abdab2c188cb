"""Private attributes of modules and their wrappers."""

import operator
from collections.abc import Collection
from itertools import chain
from typing import Any

import torch

_TABLES = [operator.itemgetter(name) for name in ("_modules", "_parameters", "_buffers")]
_values = operator.methodcaller("values")


def saved_buffer_names(module: torch.nn.Module) -> list[str]:
    """A module's own buffers that its state dict holds, those that are None for now included."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    """A module's own parameters. Unlike `named_parameters`, it never has Keras add a module to track them."""
    return [(name, parameter) for name, parameter in module._parameters.items() if parameter is not None]


def own_buffers(module: torch.nn.Module) -> Any:
    """The dict in which a module keeps its buffers, those that are None included."""
    return module._buffers


def own_tensor(module: torch.nn.Module, name: str) -> Any:
    """A module's buffer or parameter. `getattr` finds a buffer only after a slow miss."""
    buffers = module._buffers
    return buffers[name] if name in buffers else getattr(module, name)


def fingerprint(modules: Collection[torch.nn.Module], is_sharded: bool) -> list[Any]:
    """Which children, parameters and buffers the modules have. FSDP2 swaps the parameters as it gathers them."""
    attributes = list(map(vars, modules))
    children, parameters, buffers = (list(filter(None, map(table, attributes))) for table in _TABLES)
    members = map(_values, children if is_sharded else children + parameters)
    return [*chain(*children, *parameters, *buffers), *map(id, chain.from_iterable(members))]


def reduced_parameters(ddp: Any) -> set[torch.Tensor]:
    """The parameters that DDP's buckets still fit: those that trained, at this size, when it was made."""
    buckets = [(b.parameters(), b.buffer().numel()) for b in ddp.reducer._get_zeros_like_grad_buckets()]
    return {p for members, size in buckets if sum(p.numel() for p in members) == size for p in members}


def keras_children(layer: Any) -> list[Any]:
    """The layers that a Keras layer holds. torch does not see those that are in a list."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def keras_state(layer: Any) -> list[Any]:
    """A Keras layer's own variables that never train, whether or not the layer is frozen."""
    return [*layer._non_trainable_variables, *(generator.state for generator in layer._seed_generators)]


def keras_weights(layer: Any) -> list[Any]:
    """A Keras layer's other own variables."""
    return list(layer._trainable_variables)


def unwrap_compiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile(module)`."""
    return getattr(model, "_orig_mod", model)


def expect_every_gradient(ddp: Any, output: torch.Tensor) -> None:
    """Have DDP reduce in the next backward pass, whether or not its own `forward` ran on this replica."""
    ddp.reducer._rebuild_buckets()
    ddp.reducer.prepare_for_backward([output])
