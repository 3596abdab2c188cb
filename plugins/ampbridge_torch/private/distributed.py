"""What the data-parallel engines of some releases lack."""

import torch


def allow_float32_gradient(parameter: torch.Tensor) -> None:
    """Let a half parameter hold a float32 gradient. Without `grad_dtype` it keeps one of its own type."""
    if hasattr(torch.Tensor, "grad_dtype"):
        parameter.grad_dtype = torch.float32
