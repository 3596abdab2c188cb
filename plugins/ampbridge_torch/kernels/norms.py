"""Sums of squares and largest magnitudes, reading each tensor once.

On an accelerator they need no device sync, and launch the same few kernels however many tensors there are.
"""

from collections.abc import Iterable, Sequence

import torch

from ampbridge.backend import Tensor
from ampbridge_torch.kernels.chunks import CHUNK_SIZE, Scratch, chunks, flat
from ampbridge_torch.private import foreach

_SMALL = 2**14


def _by_dtype(tensors: Sequence[torch.Tensor], indices: Iterable[int]) -> list[dict[int, torch.Tensor]]:
    groups: dict[torch.dtype, dict[int, torch.Tensor]] = {}
    for index in indices:
        groups.setdefault(tensors[index].dtype, {})[index] = tensors[index]
    return list(groups.values())


def _norms(tensors: Sequence[torch.Tensor], order: float, dtype: torch.dtype) -> torch.Tensor:
    """Return a vector of norms. The kernel takes tensors of one dtype at a time, and no empty ones."""
    tensors = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    groups = _by_dtype(tensors, range(len(tensors)))
    if len(groups) == 1:
        return foreach.norms(list(tensors), order, dtype)
    found: dict[int, torch.Tensor] = {}
    for group in groups:
        found |= zip(group, foreach.norms(list(group.values()), order, dtype).unbind(), strict=True)
    return torch.stack([found[index] for index in range(len(tensors))])


def _dot(tensor: torch.Tensor, dtype: torch.dtype, scratch: Scratch) -> float:
    """Return the sum of squares of a CPU tensor, for which `torch.dot` is the fastest way."""
    vector = flat(tensor)
    if vector.dtype == dtype:
        return float(torch.dot(vector, vector))
    size = 4 * CHUNK_SIZE // dtype.itemsize
    parts = (scratch.copy(column, dtype)[0] for (column,) in chunks([(vector,)], size))
    return sum(float(torch.dot(part, part)) for part in parts)


def sums_of_squares(tensors: Sequence[torch.Tensor], on_host: bool) -> Tensor:
    if not on_host:
        return _norms(tensors, 2, torch.float64).square()
    scratch = Scratch()
    sums = [_dot(tensor, torch.float32, scratch) if tensor.numel() > _SMALL else 0.0 for tensor in tensors]
    for group in _by_dtype(tensors, (i for i, tensor in enumerate(tensors) if tensor.numel() <= _SMALL)):
        norms = foreach.norms(list(group.values()), 2, torch.float32)
        for index, norm in zip(group, norms.tolist(), strict=True):
            sums[index] = norm * norm
    if not 1e-20 < sum(sums) < 1e38:  # A square may have left float32's range, though no value has.
        return wide_sums(tensors)
    return torch.tensor(sums, dtype=torch.float64, device="cpu")


def wide_sums(tensors: Sequence[torch.Tensor]) -> Tensor:
    """Return the sums of squares of CPU tensors, computed in float64 throughout."""
    scratch = Scratch()
    return torch.tensor([_dot(t, torch.float64, scratch) for t in tensors], dtype=torch.float64, device="cpu")


def peaks(tensors: Sequence[torch.Tensor], on_host: bool) -> Tensor:
    """Return each largest magnitude. For a large CPU tensor `aminmax` is several times faster than a norm."""
    if on_host:
        tensors = [t if t.numel() < _SMALL // 8 else torch.stack(torch.aminmax(flat(t))) for t in tensors]
    return _norms(tensors, float("inf"), torch.float32)
