"""Splitting tensors into chunks: large tensors are cut, and small ones are grouped.

On an accelerator that bounds the size of temporaries. On a CPU a chunk also fits the cache, so a
chain of operations on one chunk reads the memory once, and needs only a few reused buffers for temporaries.
On whole tensors every operation would make a pass of its own, and faulting in the pages of its result would
cost more than its arithmetic.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence

import torch

from ampbridge_torch.private import foreach

CHUNK_SIZE = 2**19
_size_in_bytes = operator.attrgetter("nbytes")
Column = list[torch.Tensor]


def chunk_size(device: torch.device) -> int:
    return CHUNK_SIZE if device.type == "cpu" else 2**24


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements in memory order, as a view if the tensor is dense."""
    return (tensor if tensor.is_contiguous() else _in_memory_order(tensor)).reshape(-1)


def same_layout(first: torch.Tensor, *others: torch.Tensor) -> bool:
    """Whether the tensors are dense and alike. If not, a kernel would pair the wrong elements, or overrun one."""
    shape, device = first.shape, first.device
    if any(other.shape != shape or other.device != device for other in others):
        return False
    if first.is_contiguous():
        return bool(first.numel()) and all(map(torch.Tensor.is_contiguous, others))
    return _in_memory_order(first).is_contiguous() and all(o.stride() == first.stride() for o in others)


def _are_apart(tensors: Column) -> bool:
    """The usual case, found without a loop in Python: contiguous tensors, each of which ends before the next."""
    starts = list(map(torch.Tensor.data_ptr, tensors))
    ends = sorted(map(operator.add, starts, map(_size_in_bytes, tensors)))
    return all(map(torch.Tensor.is_contiguous, tensors)) and all(map(operator.le, ends, sorted(starts)[1:]))


def without_aliasing(gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Copy the gradients that share memory, because the update overwrites them.

    The backward pass of `a.t() + b.t()` gives both weights the same storage, and a compiled one may return a
    broadcast view.
    """
    own, end = list(gradients), 0
    if _are_apart([gradient for gradient in gradients if gradient is not None]):
        return own
    present = {index: g for index, g in enumerate(gradients) if g is not None and g.numel()}
    for start, index in sorted((gradient.data_ptr(), index) for index, gradient in present.items()):
        gradient = present[index]
        if start < end or not same_layout(gradient):
            own[index] = gradient.clone()
        else:
            end = start + gradient.nbytes
    return own


def _cut(row: Sequence[torch.Tensor], size: int) -> Iterable[Sequence[torch.Tensor]]:
    count = row[0].numel()
    if count <= size and row[0].is_contiguous():
        return (row,)
    sizes = [min(size, count - start) for start in range(0, count, size)]
    return zip(*[flat(tensor).split_with_sizes(sizes) for tensor in row], strict=True)


def columns(rows: Iterable[Sequence[torch.Tensor]]) -> list[Column]:
    return [list(column) for column in zip(*rows, strict=True)]


def chunks(rows: Iterable[Sequence[torch.Tensor]], size: int = CHUNK_SIZE) -> Iterator[list[Column]]:
    """Regroup rows of tensors with the same layout into columns of views, of at most `size` elements each."""
    held: list[Sequence[torch.Tensor]] = []
    used = 0
    for row in rows:
        for part in _cut(row, size):
            count = part[0].numel()
            if used + count > size:
                yield columns(held)
                held, used = [], 0
            held.append(part)
            used += count
    if held:
        yield columns(held)


class Scratch:
    """A reusable buffer that holds a copy of one chunk at a time."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = self.vector = torch.empty(0, device=device)
        """The latest copy as one vector."""

    def copy(self, column: Column, dtype: torch.dtype = torch.float32) -> Column:
        count = sum(map(torch.Tensor.numel, column))
        if count > self._buffer.numel() or dtype != self._buffer.dtype:
            self._buffer = self._buffer.new_empty(count, dtype=dtype)
        self.vector = self._buffer[:count]
        copies: Column = foreach.unflatten_all(self.vector, column)
        foreach.copy_all(copies, column)
        return copies

    def rounds_to(self, masters: Column, halves: Column) -> bool:
        """Whether the masters round to exactly `halves`. It avoids `torch.equal`, which is not vectorised."""
        self.copy(masters, halves[0].dtype)
        bits = self.vector.view(torch.int16).bitwise_xor_(foreach.flatten_all(halves).view(torch.int16))
        return not bits.view(torch.uint8).max()
