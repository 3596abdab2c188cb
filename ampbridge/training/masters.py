"""Masters and working copies, however a backend stores them.

stored float32, not half   the parameter is the master (O1, and normalisation layers at O2)
stored float32, half       the parameter is the master; the forward pass sees its rounding
stored half, with master   a separate master, and the parameter is its rounding
without master_weights     the value is the rounded parameter, and is rounded again after each update
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ampbridge.backend import Array, Backend, Cell, Tensor, Weight
from ampbridge.spec.ops import round_array
from ampbridge.spec.policy import Policy


class Bundle:
    """Weights stored alike, handled as one tensor: several small ones packed, or one large one as it is."""

    def __init__(self, backend: Backend, weights: Sequence[Weight]) -> None:
        self._backend, self._ops = backend, backend.ops
        self.weights = weights

    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0] if len(tensors) == 1 else self._ops.pack(tensors)

    def read(self, cells: Sequence[Cell]) -> Tensor:
        return self.gather([cell.read() for cell in cells])

    def write(self, cells: Sequence[Cell], value: Tensor) -> None:
        parts = [value] if len(cells) == 1 else self._ops.unpack(value, [cell.shape for cell in cells])
        self._backend.write_all(cells, parts)


def bundles(backend: Backend, weights: Iterable[Weight]) -> list[Bundle]:
    """Group weights so that the number of operations follows their size rather than their count."""
    groups: list[list[Weight]] = []
    filling: dict[tuple[str, bool, bool], tuple[list[Weight], int]] = {}
    for weight in weights:
        size = math.prod(weight.stored.shape)
        if size >= backend.pack_limit:
            groups.append([weight])
            continue
        storage = (weight.stored.dtype, weight.half, weight.master is None)
        group, used = filling.get(storage, ([], 0))
        if not group or used + size > backend.pack_limit:
            group, used = [], 0
            groups.append(group)
        group.append(weight)
        filling[storage] = (group, used + size)
    return [Bundle(backend, group) for group in groups]


class Masters:
    """Reads and writes the float32 value of each weight."""

    def __init__(self, backend: Backend, policy: Policy) -> None:
        self._backend = backend
        self._dtype = policy.dtype
        self._dropped = not policy.master_weights

    def _needs_rounding(self, weight: Weight) -> bool:
        return self._dropped and weight.half and weight.trainable and weight.stored.dtype == "float32"

    def reconcile(self, master: Tensor, stored: Tensor) -> Tensor:
        """Where the parameter is no longer its master's rounding, the user has written to it."""
        ops = self._backend.ops
        stored, rounded = ops.cast(stored, "float32"), ops.round_half(master, self._dtype)
        return ops.where(ops.either(rounded < stored, rounded > stored), stored, master)

    def read(self, bundle: Bundle) -> Tensor:
        ops, stored = self._backend.ops, bundle.read([w.stored for w in bundle.weights])
        if bundle.weights[0].master is not None:
            return self.reconcile(
                bundle.read([w.master for w in bundle.weights if w.master is not None]), stored
            )
        stored = ops.cast(stored, "float32")
        return ops.round_half(stored, self._dtype) if self._needs_rounding(bundle.weights[0]) else stored

    def write(self, bundle: Bundle, value: Tensor) -> None:
        if bundle.weights[0].master is not None:
            bundle.write([w.master for w in bundle.weights if w.master is not None], value)
        elif self._needs_rounding(bundle.weights[0]):
            value = self._backend.ops.round_half(value, self._dtype)
        bundle.write([w.stored for w in bundle.weights], value)

    def before_foreign_update(self, weights: Sequence[Weight]) -> None:
        """Bring up to date the cells that a framework's own kernel is about to update."""
        written = self._backend.possibly_written([w for w in weights if w.master is not None])
        for bundle in bundles(self._backend, [*written, *filter(self._needs_rounding, weights)]):
            bundle.write([w.master or w.stored for w in bundle.weights], self.read(bundle))

    def after_foreign_update(self, weights: Sequence[Weight]) -> None:
        """Refresh the working copies from those cells."""
        if masters := {w.stored: w.master.read() for w in weights if w.master is not None}:
            self._backend.write_all(list(masters), list(masters.values()))
        for bundle in bundles(self._backend, filter(self._needs_rounding, weights)):
            bundle.write([w.stored for w in bundle.weights], self.read(bundle))

    def numpy(self, weight: Weight) -> Array:
        """`read`, on the host."""
        stored = weight.stored.numpy()
        if weight.master is not None:
            master = weight.master.numpy()
            rounded = round_array(master, self._dtype)
            return np.where((rounded < stored) | (rounded > stored), stored, master)
        return round_array(stored, self._dtype) if self._needs_rounding(weight) else stored

    def load(self, weight: Weight, value: Array) -> None:
        """`write`, from the host."""
        if weight.master is not None:
            weight.master.load(value)
        weight.stored.load(value)
