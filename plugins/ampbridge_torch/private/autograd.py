"""The state of autograd and of the transforms in `torch.func`."""

from typing import Any

import torch

without_function_modes = torch._C.DisableTorchFunction
"""A block in which no TorchFunctionMode sees the calls."""


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is running."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def allows_saved_tensor_hooks() -> bool:
    """`torch.func.grad` and its relatives forbid them."""
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None


def saved_tensor_hooks() -> Any:
    """The innermost pair of hooks that pack and unpack saved tensors, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)
