"""Keeps masks such as -1e9 finite in a half type, or a row that is all masked would have a softmax of NaN."""

import torch

from ampbridge_torch.autocast.rounding import LARGEST

_LEAST_MASK = 1e8
"""A term that lowers a score by more than this is a mask. Smaller ones overflow as any activation does."""


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Undo `expand`, because a cast would give every repeated element memory of its own."""
    if tensor.layout != torch.strided or tensor.is_nested or 0 not in tensor.stride():
        return tensor
    return tensor[tuple([slice(None) if step else slice(1) for step in tensor.stride()])]


def fitted_term(term: torch.Tensor, sign: int) -> torch.Tensor:
    """Shrink what masks a float16 score when it is added in place with this sign."""
    if term.dtype == torch.float16:
        return term
    masks = (term < -_LEAST_MASK if sign > 0 else term > _LEAST_MASK) & term.isfinite()
    return term.masked_fill(masks, -sign * LARGEST[torch.float16] / 2)


def for_attention(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert an additive mask. Only what was -inf is -inf afterwards."""
    if mask.dtype == dtype:
        return mask
    # Each element of a mask that trains needs its own gradient.
    small = mask if mask.requires_grad else compact(mask)
    values = small.detach()
    finite = torch.where(values.isinf(), values, values.clamp(min=-LARGEST[dtype]))
    if not mask.requires_grad:
        return finite.to(dtype).expand(mask.shape)
    if torch.compiler.is_compiling():
        return torch.where(values == finite, small, finite).to(dtype)
    converted = small.to(dtype)
    converted.detach().copy_(finite)  # Autograd sees a cast, and so saves nothing.
    return converted
