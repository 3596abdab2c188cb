"""Private attributes of modules and their wrappers."""

from typing import Any

import torch


def saved_buffer_names(module: torch.nn.Module) -> list[str]:
    """A module's own buffers that its state dict holds, those that are None for now included."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def own_parts(module: torch.nn.Module, children_only: bool) -> tuple[Any, ...]:
    """A module's children and parameters. FSDP2 swaps the parameters as it gathers them."""
    children = module._modules.values()
    return (*children,) if children_only else (*children, *module._parameters.values())


def unwrap_compiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile(module)`."""
    return getattr(model, "_orig_mod", model)


def expect_every_gradient(ddp: Any, output: torch.Tensor) -> None:
    """Have DDP reduce in the next backward pass, whether or not its own `forward` ran on this replica."""
    ddp.reducer._rebuild_buckets()
    ddp.reducer.prepare_for_backward([output])
