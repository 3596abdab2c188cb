"""Walking a CPU's tensors in strips that stay in its cache: a large tensor cut up, small ones together.

A chain of operations on a strip reads the memory once, and its temporaries are a few reused buffers. On whole
tensors each link would make its own pass, and fresh pages for its result cost more than its arithmetic.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch

from ampbridge_torch import private

STRIP = 2**19
Column = list[torch.Tensor]


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in the order that they lie in memory, as a view if they lie densely."""
    return (tensor if tensor.is_contiguous() else _in_memory_order(tensor)).reshape(-1)


def alike(first: torch.Tensor, *others: torch.Tensor) -> bool:
    """Kernels walk memory, and would silently pair the wrong elements of tensors laid out differently."""
    if first.is_contiguous():
        return bool(first.numel()) and all(map(torch.Tensor.is_contiguous, others))
    return _in_memory_order(first).is_contiguous() and all(o.stride() == first.stride() for o in others)


def unshared(gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Copy those that overlap, since an update works in place.

    The backward pass of `a.t() + b.t()` gives both weights one memory, and a graph's may return a broadcast.
    """
    own, end = list(gradients), 0
    present = {index: g for index, g in enumerate(gradients) if g is not None and g.numel()}
    for start, index in sorted((gradient.data_ptr(), index) for index, gradient in present.items()):
        gradient = present[index]
        if start < end or not alike(gradient):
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


def strips(rows: Iterable[Sequence[torch.Tensor]], size: int = STRIP) -> Iterator[list[Column]]:
    """Rows of tensors that are `alike`, as columns of contiguous views with at most `size` elements each."""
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
    """One buffer that takes a copy of one strip after another."""

    def __init__(self) -> None:
        self._buffer = self.vector = torch.empty(0, device="cpu")
        """The latest copy, all in one."""

    def copy(self, column: Column, dtype: torch.dtype = torch.float32) -> Column:
        count = sum(map(torch.Tensor.numel, column))
        if count > self._buffer.numel() or dtype != self._buffer.dtype:
            self._buffer = torch.empty(count, dtype=dtype, device="cpu")
        self.vector = self._buffer[:count]
        copies = private.unflatten_all(self.vector, column)
        private.copy_all(copies, column)
        return copies

    def rounds_to(self, masters: Column, halves: Column) -> bool:
        """Whether the masters' roundings have just the bits of `halves`. `torch.equal` is not vectorised."""
        self.copy(masters, halves[0].dtype)
        bits = self.vector.view(torch.int16).bitwise_xor_(private.flatten_all(halves).view(torch.int16))
        return not bits.view(torch.uint8).max()
