"""Keeps converted copies of frozen half weights out of what autograd saves for the backward pass.

A product may need such a weight in float32, or in the other half type. Saving those copies would double or
triple the memory of a LoRA base. So autograd holds the weight itself, and the backward pass converts it again.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ampbridge_torch.autocast import arguments
from ampbridge_torch.autocast.arguments import Arguments, Keywords
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.autocast.weights import is_weight
from ampbridge_torch.private import autograd
from ampbridge_torch.private.tensors import base_of, version_of

_RECIPE = "_ampbridge_recipe"
"""On a copy: the frozen weight, and the types that it went through."""

Restore = Callable[[], torch.Tensor]


def convert(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `tensor.to(dtype)`. A copy of a frozen half weight remembers how it was made."""
    if tensor.dtype == dtype:
        return tensor
    result = tensor.to(dtype)
    if tensor.requires_grad or torch.compiler.is_compiling():
        return result
    if hasattr(tensor, _RECIPE):
        weight, types = getattr(tensor, _RECIPE)
        setattr(result, _RECIPE, (weight, (*types, dtype)))
    elif tensor.dtype in HALF_TYPES and is_weight(tensor):
        setattr(result, _RECIPE, (tensor, (dtype,)))
    return result


def call(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Call `func`. If it saves a copy that `convert` made, the weight is saved in its place."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return func(*args, **kwargs)
    if not any(map(_recipe, arguments.floating(args, kwargs))) or not autograd.allows_saved_tensor_hooks():
        return func(*args, **kwargs)
    # Only the innermost hooks are called, and activation checkpointing or offloading may have set some.
    pack = functools.partial(_pack, autograd.saved_tensor_hooks())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore()):
        return func(*args, **kwargs)


def _recipe(tensor: torch.Tensor) -> Any:
    return getattr(tensor, _RECIPE, None) or getattr(base_of(tensor), _RECIPE, None)


def _pack(outer: Any, tensor: torch.Tensor) -> Restore:
    if recipe := _recipe(tensor):
        view = tensor.size(), tensor.stride(), tensor.storage_offset()
        return functools.partial(_convert_again, _held(recipe[0]), recipe[1], view)
    return functools.partial(outer[1], outer[0](tensor)) if outer else _held(tensor)


def _convert_again(restore: Restore, types: tuple[torch.dtype, ...], view: tuple[Any, ...]) -> torch.Tensor:
    with autograd.without_function_modes():
        return functools.reduce(torch.Tensor.to, types, restore()).as_strided(*view)


def _held(tensor: torch.Tensor) -> Restore:
    """Hold a tensor as autograd would. Under hooks it no longer checks for changes itself."""
    tensor = tensor.detach()
    version = version_of(tensor)

    def restore() -> torch.Tensor:
        if version_of(tensor) != version:
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} that the backward pass needs "
                "has been modified by an inplace operation."
            )
        return tensor

    return restore
