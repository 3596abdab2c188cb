"""Keeps converted copies of half tensors out of what autograd saves for the backward pass.

An emulated product, or a function that runs in float32, would save its operands at twice their size, and beside
the half ones that other functions have saved. A copy of a frozen weight would double or triple the memory of a LoRA
base. So autograd holds the half tensor itself, and the backward pass converts it again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ampbridge_torch.autocast import arguments
from ampbridge_torch.autocast.arguments import Arguments, Keywords
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.autocast.weights import is_of_weight
from ampbridge_torch.private import autograd, dispatcher
from ampbridge_torch.private.tensors import base_of, version_of

_RECIPE = "_ampbridge_recipe"
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SMALL = 2**12
"""For an activation with fewer elements, the hooks would take longer than the function itself."""

Restore = Callable[[], torch.Tensor]


class _Recipe(NamedTuple):
    """How a copy was made."""

    source: torch.Tensor
    types: tuple[torch.dtype, ...]


class Rounding(NamedTuple):
    """Has a function's other saved tensors held in a half type too, as its half kernel would hold them."""

    dtype: torch.dtype
    least_ndim: int = 0
    """Tensors with fewer axes are statistics, and stay float32."""


def convert(tensor: torch.Tensor, dtype: torch.dtype, for_one_call: bool = False) -> torch.Tensor:
    """Return `tensor.to(dtype)`. A copy of a half tensor remembers how it was made.

    That keeps the source alive, so it is done only for a frozen weight or if the copy is `for_one_call`.
    """
    if tensor.dtype == dtype:
        return tensor
    result = tensor.to(dtype)
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or type(tensor) not in _PLAIN:
        return result
    if (recipe := getattr(tensor, _RECIPE, None)) is not None:
        setattr(result, _RECIPE, _Recipe(recipe.source, (*recipe.types, dtype)))
    elif tensor.dtype in HALF_TYPES:
        is_worth_it = (for_one_call and tensor.numel() >= _SMALL) or _is_frozen(tensor)
        if is_worth_it and _is_ordinary(tensor):
            setattr(result, _RECIPE, _Recipe(tensor, (dtype,)))
    return result


def _is_frozen(tensor: torch.Tensor) -> bool:
    return not tensor.requires_grad and is_of_weight(tensor)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_inference()


def call(func: Any, args: Arguments, kwargs: Keywords, rounding: Rounding | None = None) -> Any:
    """Call `func`. If it saves a copy that `convert` made, the source is saved in its place."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return func(*args, **kwargs)
    operands = arguments.floating(args, kwargs)
    if not any(map(_recipe, operands)) or not any(tensor.requires_grad for tensor in operands):
        return func(*args, **kwargs)
    if not autograd.allows_saved_tensor_hooks():
        return func(*args, **kwargs)
    # Only the innermost hooks are called, and activation checkpointing or offloading may have set some.
    pack = functools.partial(_pack, autograd.saved_tensor_hooks(), rounding)
    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        return func(*args, **kwargs)


def _recipe(tensor: torch.Tensor) -> Any:
    return getattr(tensor, _RECIPE, None) or getattr(base_of(tensor), _RECIPE, None)


def _pack(outer: Any, rounding: Rounding | None, tensor: torch.Tensor) -> Restore:
    recipe = _recipe(tensor)
    if recipe is None or version_of(tensor):
        rounds = rounding and tensor.dtype == torch.float32 and tensor.ndim >= rounding.least_ndim
        if rounding is None or not rounds or not _is_ordinary(tensor):
            return _held(outer, tensor)
        return functools.partial(_converted, _held(outer, tensor.to(rounding.dtype)), (tensor.dtype,), None)
    source, types = recipe
    copy = tensor if base_of(tensor) is None else base_of(tensor)
    # Other hooks may give the source back with other strides, and a slice would keep the whole alive.
    if (outer or source.stride() != copy.stride()) and not _is_frozen(source):
        return functools.partial(_converted, _held(outer, tensor.to(source.dtype)), types[-1:], None)
    view = None if copy is tensor else (tensor.size(), tensor.stride(), tensor.storage_offset())
    return functools.partial(_converted, _held(None, source), types, view)


def _unpack(restore: Restore) -> torch.Tensor:
    return restore()


def _converted(
    restore: Restore, types: tuple[torch.dtype, ...], view: tuple[Any, ...] | None
) -> torch.Tensor:
    source = restore()
    with autograd.without_function_modes(), dispatcher.without_autocast():
        copy = functools.reduce(torch.Tensor.to, types, source)
        return copy if view is None else copy.as_strided(*view)


def _held(outer: Any, tensor: torch.Tensor) -> Restore:
    """Hold a tensor as autograd would. Under hooks it no longer checks for changes itself."""
    if outer:
        return functools.partial(outer[1], outer[0](tensor))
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
