"""The registry of a run's state.

Every part of the step makes its cells here, and says what they are. Saving, loading, moving to another
framework and rolling back all go over the registry, so new state needs no change in any of them.
"""

from collections.abc import Mapping
from typing import Any

from ampbridge.backend import Arithmetic, Backend, Cell, ExactArithmetic, NativeOptimizer, Shape, Weight
from ampbridge.backend.state import StateEntry
from ampbridge.spec.policy import Policy
from ampbridge.training.masters import Masters


class RunState:
    """The registry, with what every part of the step works with: the backend, the policy and the weights."""

    def __init__(self, backend: Backend, policy: Policy) -> None:
        self.backend, self.policy = backend, policy
        self.f = (ExactArithmetic if policy.arithmetic == "exact" else Arithmetic)(backend.ops)
        self.masters = Masters(backend, policy)
        self.trainable = [w for w in backend.weights if w.trainable]
        self.apart = backend.replicas if policy.reduce_every == "window" else None
        """The replicas, if each keeps its own value of the entries marked `per_replica`."""
        self.native_optimizers: dict[str, NativeOptimizer] = {}
        """By group. They save and load their own state, which cannot move between frameworks."""
        self._entries: dict[str, StateEntry] = {}
        backend.attach_state(self.cells)

    def add(
        self,
        key: str,
        shape: Shape | Weight = (),
        dtype: str = "float32",
        fill: float = 0,
        *,
        label: str | None = None,
        **facts: Any,
    ) -> Cell:
        """Make a cell and register it, in the place of any earlier one under the same key.

        Args:
            key: `group/name`, as checkpoints store it.
            shape: A shape, or the weight that the cell belongs to and is shaped like.
            dtype: Its type.
            fill: Its first value.
            label: The name that the backend is given, if not the key. Paddle names a program's variables
                after it, and users may have saved those.
            **facts: The other fields of `StateEntry`.

        Returns:
            The cell.
        """
        backend, label, weight = self.backend, label or key, shape if isinstance(shape, Weight) else None
        if facts.get("per_replica") and self.apart is not None:
            whole = shape.stored.full_shape if isinstance(shape, Weight) else shape
            cell = self.apart.own_cell(label, whole, dtype)
        elif isinstance(shape, Weight):
            cell = backend.cell_like(label, shape)
        else:
            cell = backend.cell(label, shape, dtype, fill)
        self._entries[key] = StateEntry(key, cell, weight, **facts)
        return cell

    def entries(self) -> list[StateEntry]:
        """Host. The master weights, the models' buffers as they are now, and all that was added."""
        weights = [StateEntry(f"weight/{w.name}", c, w, "like_weight") for w, c in self.masters.cells.items()]
        buffers = [StateEntry(f"buffer/{b.name}", b.cell, transfer="buffer") for b in self.backend.buffers()]
        return [*weights, *buffers, *self._entries.values()]

    def rolled_back(self) -> dict[str, Cell]:
        """Traced. The cells that the forward pass changes and a skipped step must put back, by name."""
        return {buffer.name: buffer.cell for buffer in self.backend.buffers() if buffer.undo}

    def cells(self) -> Mapping[str, Cell]:
        """Host. Every cell on the device. A master weight appears as the cells that store it."""
        cells = {entry.key: entry.cell for entry in self.entries() if entry.group != "weight"}
        for weight, storage in self.masters.storage.items():
            cells |= {f"weight/{weight.name}/{i}": cell for i, cell in enumerate(storage.cells(weight))}
        for group, optimizer in self.native_optimizers.items():
            cells |= {f"{group}/{name}": cell for name, cell in optimizer.state_cells().items()}
        return cells
