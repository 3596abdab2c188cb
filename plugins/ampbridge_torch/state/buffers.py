"""A model's buffers. A forward pass may bind a new tensor to any of them, so each step looks at them all."""

from collections.abc import Sequence
from typing import cast

import torch

from ampbridge.backend import Buffer, Cell
from ampbridge_torch.autocast.arguments import is_floating
from ampbridge_torch.private.layouts import Layouts
from ampbridge_torch.private.modules import own_tensor
from ampbridge_torch.state.cells import TensorCell


class BufferCell(TensorCell):
    def __init__(self, module: torch.nn.Module, name: str, home: torch.device) -> None:
        self._module, self._name, self._home = module, name, home
        self._floating_type = self.tensor.dtype if is_floating(self.tensor) else torch.float32

    @property
    def tensor(self) -> torch.Tensor:
        return own_tensor(self._module, self._name)

    def keep_type(self) -> None:
        """Restore the buffer's dtype, since a tensor that was bound to it inside autocast may have another."""
        if is_floating(self.tensor) and self.tensor.dtype != self._floating_type:
            setattr(self._module, self._name, self.tensor.to(self._floating_type))


class Buffers:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = buffers
        self._cells = [cast(BufferCell, buffer.cell) for buffer in buffers]
        self._layouts, self._absent = Layouts([]), list[Cell]()
        self._revision, self._typed = 0, -1

    def revision(self) -> int | None:
        """As `Backend.buffers_revision`."""
        if torch.compiler.is_compiling():
            return None
        tensors = [cell.tensor for cell in self._cells]
        present = [tensor for tensor in tensors if tensor is not None]
        absent: list[Cell] = (
            [c for c in self._cells if c.tensor is None] if len(present) < len(tensors) else []
        )
        if absent != self._absent or not self._layouts.match(present):
            self._layouts, self._absent, self._revision = Layouts(present), absent, self._revision + 1
        return self._revision

    def present(self) -> list[Buffer]:
        found = []
        for buffer, cell in zip(self._buffers, self._cells, strict=True):
            tensor = cell.tensor
            if tensor is not None:  # A mask is a constant, so a skipped step has nothing to put back.
                is_mask = buffer.undo and tensor.dtype == torch.bool
                found.append(Buffer(buffer.name, cell, undo=False) if is_mask else buffer)
        return found

    def keep_types(self) -> None:
        revision = self.revision()
        if revision is None or revision != self._typed:
            for cell in self._cells:
                cell.keep_type()
        if revision is not None:
            self._typed = revision
