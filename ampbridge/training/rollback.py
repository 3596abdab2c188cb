"""Rolling back running statistics after a skipped window, a failed step or a micro-batch of weight 0.

The forward pass updates them before anyone knows whether it will count, so a copy is taken beforehand.
One packed copy per type keeps the cost to a few operations.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ampbridge.backend import Array, Cell, Shape, Tensor
from ampbridge.backend.state import StateEntry
from ampbridge.training.state import RunState


class _Copy(NamedTuple):
    cell: Cell
    shapes: dict[str, Shape]


class BufferCopy:
    """The buffers as they were at one moment. It holds the states of generators too if `random`."""

    def __init__(
        self, state: RunState, name: str, earlier: "BufferCopy | None" = None, *, random: bool = False
    ) -> None:
        self._state, self._backend, self._name, self._random = state, state.backend, name, random
        self._copies: dict[str, _Copy] = {}
        self._made = 0
        self._revision: int | None = None
        self._grouped: dict[str, dict[str, Cell]] = {}
        self._shapes: dict[str, dict[str, Shape]] = {}
        """These three spare a step from measuring each buffer, while the backend says that none has changed."""
        if earlier is not None:
            for dtype, (cell, shapes) in earlier._copies.items():
                self._copies[dtype] = _Copy(self._new_cell(dtype, cell.shape), shapes)
            return
        for dtype, cells in self._groups().items():
            self._copy_for(dtype, cells)

    def _new_cell(self, dtype: str, shape: Shape) -> Cell:
        self._made += 1
        key, label = f"copy/{self._name}/{dtype}", f"{self._name}/{self._made}"
        return self._state.add(key, shape, dtype, label=label, saved="never")

    def _groups(self) -> dict[str, dict[str, Cell]]:
        revision = self._backend.buffers_revision()
        if revision is not None and revision == self._revision:
            return self._grouped
        groups: dict[str, dict[str, Cell]] = {}
        for name, cell in self._state.rolled_back(random=self._random).items():
            groups.setdefault(cell.dtype, {})[name] = cell
        if revision is not None:
            self._revision, self._grouped = revision, groups
            self._shapes = {dtype: _shapes(cells) for dtype, cells in groups.items()}
        return groups

    def _fits(self, dtype: str, cells: Mapping[str, Cell]) -> bool:
        is_known = not self._backend.tracing() and cells is self._grouped.get(dtype)
        shapes = self._shapes[dtype] if is_known else _shapes(cells)
        return dtype in self._copies and self._copies[dtype].shapes == shapes

    def _copy_for(self, dtype: str, cells: Mapping[str, Cell]) -> Cell:
        """The place for these buffers' copy; a new one if the model has made or resized any of them."""
        if not self._fits(dtype, cells):
            size = sum([math.prod(cell.shape) for cell in cells.values()])
            self._copies[dtype] = _Copy(self._new_cell(dtype, (size,)), _shapes(cells))
        return self._copies[dtype].cell

    def remember(self, at_start: Tensor | None, *, again: bool = False) -> None:
        """Take the copy if the window is at its start.

        `again` means that an autocast block has already run since the last update. It may have been an evaluation
        or the first of two forward passes, so what it left is taken only where that is finite.
        """
        ops = self._backend.ops
        for dtype, cells in self._groups().items():
            fits = self._fits(dtype, cells)
            if not fits and at_start is not None and self._backend.peek(at_start) is False:
                continue
            copy, value = self._copy_for(dtype, cells), ops.pack([cell.read() for cell in cells.values()])
            if fits and again and "float" in dtype:
                value = ops.where(ops.isfinite(value), value, copy.read())
            if fits and at_start is not None:
                value = ops.where(at_start, value, copy.read())
            copy.write(value)

    def put_back(self, gate: Tensor | None) -> None:
        ops = self._backend.ops
        for dtype, cells in self._groups().items():
            if self._fits(dtype, cells):
                value = self._copies[dtype].cell.read()
                if gate is not None:
                    value = ops.where(gate, value, ops.pack([cell.read() for cell in cells.values()]))
                shapes = list(self._copies[dtype].shapes.values())
                self._backend.write_all(list(cells.values()), ops.unpack(value, shapes))
            else:
                self._put_back_each(dtype, cells, gate)

    def _put_back_each(self, dtype: str, cells: Mapping[str, Cell], gate: Tensor | None) -> None:
        ops = self._backend.ops
        kept: dict[str, Tensor] = {}
        shapes: dict[str, Shape] = {}
        if dtype in self._copies:
            copy, shapes = self._copies[dtype].cell.read(), self._copies[dtype].shapes
            kept = dict(zip(shapes, ops.unpack(copy, list(shapes.values())), strict=True))
        for name, cell in cells.items():
            now = cell.read()
            if shapes.get(name) == cell.shape:
                value = kept[name]
            elif "float" in dtype:  # Made or resized in this window: it only loses what is not finite.
                value = ops.where(ops.isfinite(now), now, ops.constant(0, dtype))
            else:
                continue
            cell.write(value if gate is None else ops.where(gate, value, now))

    def entries(self) -> list[StateEntry]:
        """What `saved` returns, one entry for each buffer. Only `load` writes them, into the packed copies."""
        cells = self._state.rolled_back()
        return [StateEntry(f"undo/{n}", cell, transfer="buffer", saved="never") for n, cell in cells.items()]

    def saved(self) -> dict[str, Array]:
        """Host. Each buffer as it was when the window opened, for a checkpoint in mid-window."""
        arrays = {name: cell.numpy() for name, cell in self._state.rolled_back().items()}
        for cell, shapes in self._copies.values():
            ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
            for (name, shape), part in zip(shapes.items(), np.split(cell.numpy(), ends[:-1]), strict=True):
                if name in arrays and arrays[name].shape == shape:
                    arrays[name] = part.reshape(shape)
        return {f"undo/{name}": array for name, array in arrays.items()}

    def load(self, arrays: Mapping[str, Array]) -> None:
        for dtype, cells in self._groups().items():
            self._copy_for(dtype, cells).load(np.concatenate([arrays[f"undo/{n}"].ravel() for n in cells]))


class Rollback:
    """The copies from before the window and from before the micro-batch, which are often one and the same."""

    def __init__(self, state: RunState, window: BufferCopy, earlier: "Rollback | None") -> None:
        self._state, self._backend, self.window, self.micro_batch = state, state.backend, window, window
        before = None if earlier is None or earlier.micro_batch is earlier.window else earlier.micro_batch
        draws = state.generators or any(b.random for b in state.backend.buffers())
        if before or state.policy.accumulate > 1 or draws:
            self.micro_batch = BufferCopy(state, "redo", before, random=True)
        self._unfinished = state.add("copy/unfinished", (), "int32", label="redo/unfinished", saved="never")
        self.compiled: bool = earlier is not None and earlier.compiled
        """Whether steps run as compiled functions, of which only the device knows how far they came."""

    def remember(self, at_start: Tensor | None, *, again: bool = False) -> None:
        self.window.remember(at_start, again=again)
        if self.micro_batch is not self.window:
            self.micro_batch.remember(None, again=again)

    def _is_marked(self) -> bool:
        return self.compiled and self._state.changes_in_forward()

    def mark_begun(self) -> None:
        """Traced. Note on the device that a compiled step has begun."""
        if self._is_marked():
            self._unfinished.write(self._backend.ops.constant(1, "int32"))

    def mark_ended(self, applied: Tensor, skipped: Tensor) -> None:
        """Traced. The 0 is computed from the step's outcome, or a graph could write it before the step fails."""
        if self._is_marked():
            ops = self._backend.ops
            self._unfinished.write(ops.cast(ops.both(applied, skipped), "int32"))

    def forget(self) -> None:
        """Host. The buffers have been loaded, so a step that failed before has left nothing to undo."""
        if self._is_marked():
            self._unfinished.load(np.zeros((), np.int32))

    def after_compiled_failure(self, *, waits: bool = True) -> None:
        """Host. Undo the forward pass of a compiled step that stopped on its way, if the host `waits` or need not."""
        ops = self._backend.ops
        if self._is_marked() and (
            int(self._unfinished.numpy())
            if waits
            else self._backend.peek(self._unfinished.read() > ops.constant(0, "int32"))
        ):
            self.micro_batch.put_back(None)
            self._unfinished.write(ops.constant(0, "int32"))


def _shapes(cells: Mapping[str, Cell]) -> dict[str, Shape]:
    return {name: cell.shape for name, cell in cells.items()}
