"""`grouped_mm`, the product of a mixture of experts, for the operands that torch's kernel refuses."""

from typing import Any

import torch

from ampbridge_torch.autocast.arguments import Arguments, Keywords, get

_ALIGNMENT = 16
"""The kernel wants every row and column to start at a multiple of this many bytes."""


def product(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the `kernel` if it takes these operands, and otherwise multiply one group at a time."""
    a, b = _operands(args, kwargs)
    offsets, bias = get(args, kwargs, 2, "offs"), get(args, kwargs, 3, "bias")
    if (offsets is None) != (a.ndim == b.ndim == 3) or _fits_kernel(a, b):
        return kernel(*args, **kwargs)
    result = a @ b if offsets is None else _by_groups(a, b, offsets)
    return result if bias is None else result + bias


def _operands(args: Arguments, kwargs: Keywords) -> tuple[torch.Tensor, torch.Tensor]:
    return get(args, kwargs, 0, "input"), get(args, kwargs, 1, "mat2")


def _fits_kernel(a: torch.Tensor, b: torch.Tensor) -> bool:
    """The sizes count too, because they become the strides of the result and of the gradients."""
    if a.dtype == torch.float64 or (torch.compiler.is_compiling() and a.dtype != torch.bfloat16):
        return False
    steps = [*(step for x in (a, b) for step in x.stride() if step != 1), a.shape[-1], b.shape[-1]]
    if not torch.compiler.is_compiling():  # Dynamo cannot trace these.
        steps += [a.storage_offset(), b.storage_offset()]
    aligned = all(step * a.element_size() % _ALIGNMENT == 0 for step in steps)
    return aligned and all(1 in x.stride()[-2:] for x in (a, b))


def _by_groups(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """What lies beyond the last offset belongs to no group. Its result, which torch leaves unset, is zero."""
    if a.ndim == 3:
        return _by_groups(b.mT, a.mT, offsets).mT
    if b.ndim == 3 and torch.compiler.is_compiling():
        return _by_masks(a, b, offsets)
    ends = offsets.tolist()
    if b.ndim == 2:
        pairs = zip(a.tensor_split(ends, 1)[:-1], b.tensor_split(ends)[:-1], strict=True)
        return torch.stack([left @ right for left, right in pairs])
    *groups, rest = a.tensor_split(ends)
    results = [rows @ matrix for rows, matrix in zip(groups, b.unbind(), strict=True)]
    return torch.cat([*results, rest.new_zeros(len(rest), b.shape[-1])])


def _by_masks(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """A graph cannot slice by the offsets' values, so there every matrix meets all the rows."""
    group = (torch.arange(a.shape[0], device=a.device)[:, None] >= offsets).sum(1, keepdim=True)
    result = a.new_zeros(a.shape[0], b.shape[-1])
    for index, matrix in enumerate(b.unbind()):
        result = torch.where(group == index, torch.where(group == index, a, 0) @ matrix, result)
    return result
