"""Putting running statistics back after a skipped window.

The forward pass updates them before anyone knows whether the window will count, so a copy is taken when
the window opens. One packed copy per type keeps the cost to a few operations.
"""

import math
from collections.abc import Mapping

import numpy as np

from ampbridge.backend import Array, Backend, Buffer, Cell, Tensor


class Undo:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._copies: dict[str, Cell] = {}
        self._made = 0
        for dtype, buffers in self._groups().items():
            self._copy_for(dtype, buffers)

    def _groups(self) -> dict[str, list[Buffer]]:
        groups: dict[str, list[Buffer]] = {}
        for buffer in self._backend.buffers():
            if buffer.undo:
                groups.setdefault(buffer.cell.dtype, []).append(buffer)
        return groups

    def _fits(self, dtype: str, buffers: list[Buffer]) -> bool:
        return dtype in self._copies and self._copies[dtype].shape == (_size(buffers),)

    def _copy_for(self, dtype: str, buffers: list[Buffer]) -> Cell:
        """The cell for these buffers; a new one if the model has resized any of them."""
        if not self._fits(dtype, buffers):
            self._made += 1
            self._copies[dtype] = self._backend.cell(f"undo/{self._made}", (_size(buffers),), dtype)
        return self._copies[dtype]

    def remember(self, at_start: Tensor | None, *, again: bool = False) -> None:
        """Take the copy if the window is at its start.

        `again` means that a region has already run since the last update. It may have been an evaluation
        or the first of two forward passes, so what it left is taken only where that is finite.
        """
        ops = self._backend.ops
        for dtype, buffers in self._groups().items():
            fits = self._fits(dtype, buffers)
            copy, value = self._copy_for(dtype, buffers), ops.pack([b.cell.read() for b in buffers])
            if fits and again and "float" in dtype:
                value = ops.where(ops.isfinite(value), value, copy.read())
            if fits and at_start is not None:
                value = ops.where(at_start, value, copy.read())
            copy.write(value)

    def put_back(self, gate: Tensor | None) -> None:
        ops = self._backend.ops
        for dtype, buffers in self._groups().items():
            if not self._fits(dtype, buffers):
                continue
            value = self._copies[dtype].read()
            if gate is not None:
                value = ops.where(gate, value, ops.pack([b.cell.read() for b in buffers]))
            for buffer, part in zip(buffers, ops.unpack(value, [b.cell.shape for b in buffers]), strict=True):
                buffer.cell.write(part)

    def cells(self) -> dict[str, Cell]:
        """The buffers that are copied, by name."""
        return {b.name: b.cell for buffers in self._groups().values() for b in buffers}

    def state(self) -> dict[str, Array]:
        arrays = {}
        for dtype, buffers in self._groups().items():
            if not self._fits(dtype, buffers):
                arrays |= {b.name: b.cell.numpy() for b in buffers}
                continue
            ends = np.cumsum([_size([b]) for b in buffers])
            parts = np.split(self._copies[dtype].numpy(), ends[:-1])
            arrays |= {b.name: part.reshape(b.cell.shape) for b, part in zip(buffers, parts, strict=True)}
        return arrays

    def load(self, arrays: Mapping[str, Array]) -> None:
        for dtype, buffers in self._groups().items():
            self._copy_for(dtype, buffers).load(np.concatenate([arrays[b.name].ravel() for b in buffers]))


def _size(buffers: list[Buffer]) -> int:
    return sum([math.prod(buffer.cell.shape) for buffer in buffers])
