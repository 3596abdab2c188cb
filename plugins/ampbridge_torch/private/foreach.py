"""Kernels that take whole lists of tensors, so that a list costs one Python call."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

flatten_all = torch._C._nn.flatten_dense_tensors
"""`cat` of flattened tensors, with no Python call for each. Of a single one it is a view."""
unflatten_all = torch._C._nn.unflatten_dense_tensors
"""Views of a vector's parts, shaped as the given tensors are."""
copy_all = torch._foreach_copy_
multiply_all = torch._foreach_mul_
zero_all = torch._foreach_zero_


def norms(tensors: list[torch.Tensor], order: float, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A vector of the norms of tensors of one type, in one kernel on CUDA."""
    return torch.stack(torch._foreach_norm(tensors, order, dtype))


def fused_adam(*tensors: list[torch.Tensor], count: torch.Tensor, decoupled: bool, **settings: Any) -> None:
    """The kernel of `torch.optim.Adam(fused=True)`, on (weights, gradients, m, v), for update number `count`."""
    kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
    kernel(*tensors, [], [count] * len(tensors[0]), amsgrad=False, maximize=False, **settings)


def fused_sgd(
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    velocities: Sequence[torch.Tensor] = (),
    **settings: Any,
) -> None:
    """The kernel of `torch.optim.SGD(fused=True)`. Without `grad_scale` it only reads the gradients."""
    plain = {"weight_decay": 0, "momentum": 0, "nesterov": False, "maximize": False}
    torch._fused_sgd_(weights, gradients, velocities, dampening=0, is_first_step=False, **plain | settings)


def supports_found_inf(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` reads the attribute `found_inf` on the device, as it does for GradScaler."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def is_stock(optimizer: torch.optim.Optimizer) -> bool:
    """Whether no subclass or hook sees the gradients before the optimizer's kernel does."""
    everyones = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    is_torchs = type(optimizer).__module__.startswith("torch.optim")
    return is_torchs and not optimizer._optimizer_step_pre_hooks and not everyones
