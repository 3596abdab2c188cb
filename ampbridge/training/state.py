"""The registry of a run's state.

Every part of the step makes its cells here, and says what they are. Saving, loading, moving to another
framework and rolling back all go over the registry, so new state needs no change in any of them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import (
    Arithmetic,
    Array,
    Backend,
    Cell,
    ExactArithmetic,
    NativeOptimizer,
    Shape,
    Weight,
)
from ampbridge.backend.state import StateEntry
from ampbridge.spec.policy import Policy
from ampbridge.training.masters import Masters


class RunState:
    """The registry, with what every part of the step works with: the backend, the policy and the weights.

    After the models have changed, a new registry takes over the cells of the `earlier` one that still fit.
    """

    def __init__(self, backend: Backend, policy: Policy, earlier: "RunState | None" = None) -> None:
        self.backend, self.policy = backend, policy
        self.f = (ExactArithmetic if policy.arithmetic == "exact" else Arithmetic)(backend.ops)
        self.masters = Masters(backend, policy)
        self.trainable = [w for w in backend.weights if w.trainable]
        self.apart = backend.replicas if policy.reduce_every == "window" else None
        """The replicas, if each keeps its own value of the entries marked `per_replica`."""
        self.native_optimizers: dict[str, NativeOptimizer] = {}
        """By group. They save and load their own state, which cannot move between frameworks."""
        self.generators: dict[str, Cell] = {}
        """The run's own cells that a forward pass advances, as it does the state of a model's generator."""
        self.compensations: dict[Weight, Cell] = {}
        """Under Kahan rounding: what the updates of each weight, by any optimizer, have lost so far."""
        self._entries: dict[str, StateEntry] = {}
        self._shapes: dict[Weight, Shape] = {w: w.stored.full_shape for w in self.trainable}
        self._earlier = earlier
        self.inherited: dict[Weight, Weight] = {}
        """The trainable weights that go on from one of the earlier registry's. The others start afresh."""
        if earlier is not None:
            pairs = [(w, backend.inherited[w]) for w in self.trainable if w in backend.inherited]
            self.inherited = {w: old for w, old in pairs if earlier._shapes.get(old) == self._shapes[w]}
        self.first_seen: dict[Weight, tuple[str, bool]] = {
            w: (w.name, w.norm_or_bias) for w in backend.weights
        }
        """Each weight's name and `norm_or_bias` when it joined the models, by which optimizers select it."""
        if earlier is not None:
            self.first_seen |= {w: earlier.first_seen[old] for w, old in backend.inherited.items()}
        backend.attach_state(self.cells)

    def add(
        self,
        key: str,
        shape: Shape | Weight = (),
        dtype: str = "float32",
        fill: float = 0,
        *,
        label: str | None = None,
        half: str | None = None,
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
            half: The half type that all its values are of, if it belongs to a weight and there is one.
            **facts: The other fields of `StateEntry`.

        Returns:
            The cell.
        """
        backend, label, weight = self.backend, label or key, shape if isinstance(shape, Weight) else None
        if kept := self._kept(key, shape, facts.get("transfer")):
            cell = kept.cell
        elif facts.get("per_replica") and self.apart is not None:
            whole = shape.stored.full_shape if isinstance(shape, Weight) else shape
            cell = self.apart.own_cell(label, whole, dtype)
        elif isinstance(shape, Weight) and half is not None:
            cell = backend.half_cell_like(label, shape, half)
        elif isinstance(shape, Weight):
            cell = backend.cell_like(label, shape)
        else:
            cell = backend.cell(label, shape, dtype, fill)
        self._entries[key] = StateEntry(key, cell, weight, **facts)
        return cell

    def _kept(self, key: str, shape: Shape | Weight, transfer: str | None) -> StateEntry | None:
        if self._earlier is None or transfer in ("per_weight", "reset"):
            return None
        if not isinstance(shape, Weight):
            entry = self._earlier._entries.get(key)
            return entry if entry is not None and entry.cell.shape == shape else None
        old = self.inherited.get(shape)
        return None if old is None else self._earlier._entries.get(key.removesuffix(shape.name) + old.name)

    def take_over(self) -> None:
        """Host. Fill the cells that could not be kept from the earlier registry, and let go of that one."""
        earlier = self._earlier
        assert earlier is not None
        places = {w: place for place, w in enumerate(earlier.trainable)}
        sources = [places[self.inherited[w]] if w in self.inherited else None for w in self.trainable]
        for key, entry in self._entries.items():
            if entry.transfer == "per_weight":
                self.write(entry, reordered(earlier.read(earlier._entries[key]), sources))
            elif entry.transfer == "like_weight" and entry.weight and entry.weight not in self.inherited:
                entry.cell.load(self.masters.cells[entry.weight].numpy())
        self._earlier = None

    def read(self, entry: StateEntry) -> Array:
        """Host. An entry's value as a checkpoint holds it."""
        if not entry.per_replica:
            return entry.cell.numpy()
        return np.stack(self.apart.collect(entry.cell) if self.apart else [entry.cell.numpy()])

    def write(self, entry: StateEntry, array: Array) -> None:
        """Host. Undo `read`."""
        if not entry.per_replica:
            entry.cell.load(array)
            return
        count = self.apart.count if self.apart else 1
        # Replicas are averaged in the end, so another number of them can each go on from the mean.
        rows = [np.asarray(row) for row in (array if len(array) == count else [array.mean(axis=0)] * count)]
        if self.apart:
            self.apart.distribute(entry.cell, rows)
        else:
            entry.cell.load(rows[0])

    def entries(self) -> list[StateEntry]:
        """Host. The master weights, the models' buffers as they are now, and all that was added."""
        weights = [StateEntry(f"weight/{w.name}", c, w, "like_weight") for w, c in self.masters.cells.items()]
        buffers = [StateEntry(f"buffer/{b.name}", b.cell, transfer="buffer") for b in self.backend.buffers()]
        return [*weights, *buffers, *self._entries.values()]

    def rolled_back(self, *, random: bool = False) -> dict[str, Cell]:
        """Traced. The cells that the forward pass changes and a skipped step must put back, by name."""
        cells = {b.name: b.cell for b in self.backend.buffers() if b.undo or (random and b.random)}
        return {**cells, **self.generators} if random else cells

    def changes_in_forward(self) -> bool:
        """Traced. Whether a forward pass may change any state."""
        return bool(self.generators) or bool(self.backend.buffers())

    def cells(self) -> Mapping[str, Cell]:
        """Host. Every cell on the device. A master weight appears as the cells that store it."""
        cells = {entry.key: entry.cell for entry in self.entries() if entry.group != "weight"}
        for weight, storage in self.masters.storage.items():
            cells |= {f"weight/{weight.name}/{i}": cell for i, cell in enumerate(storage.cells(weight))}
        for group, optimizer in self.native_optimizers.items():
            cells |= {f"{group}/{name}": cell for name, cell in optimizer.state_cells().items()}
        return cells


def reordered(values: Array, sources: Sequence[int | None]) -> Array:
    """Rearrange the last axis, which has one value for each weight. A weight with no source gets 0."""
    padded = np.concatenate([values, np.zeros((*values.shape[:-1], 1), values.dtype)], axis=-1)
    return padded[..., [-1 if source is None else source for source in sources]]
