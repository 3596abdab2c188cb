"""Private attributes of tensors, and the `__torch_function__` machinery."""

import operator
from collections.abc import Collection
from typing import Any

import torch

plain_results = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a tensor subclass whose operations give ordinary tensors."""
function_modes = torch.overrides._get_current_function_mode_stack
"""Lists this thread's TorchFunctionModes, innermost last. Autograd carries them into its own threads."""


def version_of(tensor: torch.Tensor) -> int:
    """A count of the in-place changes to a tensor."""
    return int(tensor._version)


def any_gradient_hooks(tensors: Collection[torch.Tensor]) -> bool:
    tables = map(operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks"), tensors)
    return any(map(any, tables))


def has_gradient_hooks(tensor: torch.Tensor, besides: int) -> bool:
    """Whether a hook will see the tensor's gradient, `besides` so many of our own after its accumulation."""
    return bool(tensor._backward_hooks) or len(tensor._post_accumulate_grad_hooks or ()) > besides


def base_of(tensor: torch.Tensor) -> Any:
    """The tensor that this one is a view of, or None."""
    return tensor._base


has_storage = torch._C._has_storage
"""Whether a tensor has memory of its own, as a sparse one or one inside `vmap` has not."""
