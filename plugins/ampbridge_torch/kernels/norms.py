"""Norms and largest magnitudes, reading each tensor once.

On an accelerator they need no device sync, and launch the same few kernels however many tensors there are.
"""

import math
from collections.abc import Sequence

import torch

from ampbridge.backend import FORMATS, Tensor
from ampbridge_torch.autocast.rounding import TINY
from ampbridge_torch.kernels.chunks import CHUNK_SIZE, Scratch, chunks, flat
from ampbridge_torch.private import foreach

_SMALL = 2**12
"""On a CPU, copying this many elements costs about as much as a call."""
_HOST = torch.device("cpu")


def _norms(tensors: Sequence[torch.Tensor], order: float, dtype: torch.dtype, home: torch.device) -> Tensor:
    """Return a vector of norms. The kernel takes tensors of one dtype and device at a time, and no empty ones."""
    tensors = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    groups: dict[tuple[torch.dtype, torch.device], dict[int, torch.Tensor]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.dtype, tensor.device), {})[index] = tensor
    if len(groups) == 1:
        return foreach.norms(list(tensors), order, dtype).to(home)
    found: dict[int, torch.Tensor] = {}
    for group in groups.values():
        found |= zip(group, foreach.norms(list(group.values()), order, dtype).to(home).unbind(), strict=True)
    return torch.stack([found[index] for index in range(len(tensors))])


def _joined(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The elements of CPU tensors as few vectors, in no order."""
    small = [tensor for tensor in tensors if tensor.numel() < _SMALL]
    vectors = [flat(tensor) for tensor in tensors if tensor.numel() >= _SMALL]
    count = CHUNK_SIZE // _SMALL
    return [*vectors, *(foreach.flatten_all(small[i : i + count]) for i in range(0, len(small), count))]


def _dot(vector: torch.Tensor, dtype: torch.dtype, scratch: Scratch) -> float:
    """Return the sum of squares of a CPU vector, for which `torch.dot` is the fastest way."""
    if vector.dtype == dtype:
        return float(torch.dot(vector, vector))
    size = 4 * CHUNK_SIZE // dtype.itemsize
    parts = (scratch.copy(column, dtype)[0] for (column,) in chunks([(vector,)], size))
    return sum(float(torch.dot(part, part)) for part in parts)


def on_host(tensors: Sequence[torch.Tensor], divisor: Tensor) -> tuple[Tensor, Tensor] | None:
    """`Backend.global_norm` in the usual case, in which neither a value nor its square has left float32's range."""
    scratch = Scratch(_HOST)
    total = sum(_dot(vector, torch.float32, scratch) for vector in _joined(tensors))
    norm = math.sqrt(total) / float(divisor)
    if not (1e-20 < total < 1e38 and TINY < norm < FORMATS["float32"].largest):
        return None
    each = torch.zeros(len(tensors), dtype=torch.bool, device=_HOST)
    return torch.full((), norm, dtype=torch.float32, device=_HOST), each


def on_device(tensors: Sequence[torch.Tensor], divisor: Tensor) -> tuple[Tensor, Tensor]:
    """`Backend.global_norm`. The squares of scaled gradients may need float64's range."""
    norms = _norms(tensors, 2, torch.float64, divisor.device)
    each = torch.div(norms, divisor, out=divisor.new_empty(len(tensors)))
    total = torch.div(torch.linalg.vector_norm(norms), divisor, out=divisor.new_empty(()))
    return total, torch.logical_not(each < math.inf)


def without_float64(tensors: Sequence[torch.Tensor], divisor: Tensor) -> tuple[Tensor, Tensor]:
    """`Backend.global_norm` in float32. It reads each tensor twice, to divide it by its largest magnitude."""

    def norm(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two factors of the norm, each of which fits float32."""
        x = x.to(divisor.device, torch.float32) if x.numel() else divisor.new_zeros(1)
        peak = torch.linalg.vector_norm(x, math.inf).clamp(min=TINY)
        return peak, torch.linalg.vector_norm(x / peak)

    peaks, shares = (torch.stack(factors) for factors in zip(*map(norm, tensors), strict=True))
    each = peaks / divisor * shares
    return torch.mul(*norm(each)), torch.logical_not(each < math.inf)


def sums_of_squares(tensors: Sequence[torch.Tensor], home: torch.device) -> Tensor:
    return _norms(tensors, 2, torch.float64, home).square()


def wide_sums(tensors: Sequence[torch.Tensor], *, exact: bool) -> Tensor:
    """Return the sums of squares of CPU tensors. Unless `exact`, float64 is used only where the range needs it."""
    scratch, vectors = Scratch(_HOST), [flat(tensor) for tensor in tensors]
    sums = [] if exact else [_dot(vector, torch.float32, scratch) for vector in vectors]
    if not 1e-20 < sum(sums) < 1e38:
        sums = [_dot(vector, torch.float64, scratch) for vector in vectors]
    return torch.tensor(sums, dtype=torch.float64, device=_HOST)


def reaches(tensors: Sequence[torch.Tensor], limit: float, home: torch.device) -> Tensor:
    """`Backend.reaches`. On a CPU one look by `aminmax`, which is faster than a norm, nearly always clears all."""
    if home.type == "cpu":
        ranges = (torch.aminmax(vector) for vector in _joined(tensors) if vector.numel())
        if all(-limit < float(least) and float(most) < limit for least, most in ranges):
            return torch.zeros(len(tensors), dtype=torch.bool, device=home)
    return _norms(tensors, math.inf, torch.float32, home) >= limit
