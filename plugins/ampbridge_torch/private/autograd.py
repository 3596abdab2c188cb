"""The state of autograd and of the transforms in `torch.func`."""

from typing import Any, cast

import torch

without_function_modes = torch._C.DisableTorchFunction
"""A block in which no TorchFunctionMode sees the calls."""


def names_saved_tensor_hooks() -> bool:
    """Old releases do not tell which hooks are in force, so ours cannot go inside them."""
    return hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is running."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def allows_saved_tensor_hooks() -> bool:
    """`torch.func.grad` and its relatives forbid them. Nor may they hide hooks that cannot be called."""
    if torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is not None:
        return False
    if names_saved_tensor_hooks():
        return True
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # It raises an error if there are any.
            return True
    except RuntimeError:
        return False


def saved_tensor_hooks() -> Any:
    """The innermost pair of hooks that pack and unpack saved tensors, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) if names_saved_tensor_hooks() else None


def forget_shape(parameter: torch.Tensor) -> None:
    """Part a resized parameter from its node in older graphs, which would go on expecting the old shape.

    Autograd makes a new node when `.data` changes its type.
    """
    data = parameter.data
    parameter.data = data.new_empty(0, dtype=torch.float16 if data.dtype == torch.float32 else torch.float32)
    parameter.data = data


def leaves(loss: torch.Tensor) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward pass from `loss` would set."""
    seen, waiting = {None}, [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [cast(Any, node).variable for node in seen if type(node).__name__ == "AccumulateGrad"]


def may_run_in_backward() -> bool:
    """Whether the code that is running may run again in the backward pass, or have a backward of its own.

    That is so under activation checkpointing, which sets hooks, and in the `forward` of an autograd function.
    """
    if not torch._C._is_fwd_grad_enabled():
        return not torch.is_inference_mode_enabled()
    return not allows_saved_tensor_hooks() or saved_tensor_hooks() is not None
