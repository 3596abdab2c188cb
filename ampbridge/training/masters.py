"""Reading and writing the float32 value of each weight, by the storage rule that it follows."""

from collections.abc import Iterable, Sequence

from ampbridge.backend import Array, Backend, Cell, Shape, Storage, Tensor, Weight, bucketed
from ampbridge.backend.storage import ArrayOps, HalfWithMaster, StorageKind, storage_rule
from ampbridge.spec.policy import Policy


class Bucket:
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


def buckets(backend: Backend, weights: Iterable[Weight]) -> list[Bucket]:
    """Group weights, so that the number of operations follows their size rather than their count."""
    return [Bucket(backend, group) for group in bucketed(weights, backend.pack_limit)]


class Masters:
    """The master weights of a run. Without `Policy.master_weights` they are the rounded parameters."""

    def __init__(self, backend: Backend, policy: Policy) -> None:
        self._backend, self._with_master = backend, HalfWithMaster(policy.dtype)
        rules = {w: storage_rule(w, policy) for w in backend.weights}
        shared = {rule: rule(policy.dtype) for rule in rules.values()}
        self.storage: dict[Weight, Storage] = {w: shared[rule] for w, rule in rules.items()}
        self.cells: dict[Weight, Cell] = {w: _Master(backend, w, self.storage[w]) for w in backend.weights}
        self._some_round = any(storage.rounds for storage in shared.values())
        self._kinds = [storage.kind for storage in shared.values()]

    def stored_as(self, kind: StorageKind, weights: Sequence[Weight]) -> Sequence[Weight]:
        """Those of `weights` that are stored in this way."""
        if kind not in self._kinds or len(self._kinds) == 1:
            return weights if kind in self._kinds else []
        return [w for w in weights if self.storage[w].kind == kind]

    def reconcile(self, master: Tensor, stored: Tensor) -> Tensor:
        return self._with_master.decode(self._backend.ops, (master, stored))

    def _columns(self, bucket: Bucket) -> list[Sequence[Cell]]:
        return list(zip(*[self.storage[w].cells(w) for w in bucket.weights], strict=True))

    def read(self, bucket: Bucket) -> Tensor:
        held = [bucket.read(column) for column in self._columns(bucket)]
        return self.storage[bucket.weights[0]].decode(self._backend.ops, held)

    def write(self, bucket: Bucket, value: Tensor) -> None:
        encoded = self.storage[bucket.weights[0]].encode(self._backend.ops, value)
        for column, tensor in zip(self._columns(bucket), encoded, strict=True):
            bucket.write(column, tensor)

    def before_foreign_update(self, weights: Sequence[Weight]) -> None:
        """Put each weight's value into the cell that a framework's own optimizer is about to update."""
        written = self._backend.possibly_written(self.stored_as("half_with_master", weights))
        for bucket in buckets(self._backend, [*written, *self._rounded(weights)]):
            bucket.write(self._columns(bucket)[0], self.read(bucket))

    def after_foreign_update(self, weights: Sequence[Weight]) -> None:
        """Store what that optimizer left in those cells as each weight's value."""
        if masters := {
            w.stored: w.master.read() for w in self.stored_as("half_with_master", weights) if w.master
        }:
            self._backend.write_all(list(masters), list(masters.values()))
        for bucket in buckets(self._backend, self._rounded(weights)):
            self.write(bucket, bucket.read(self._columns(bucket)[0]))

    def _rounded(self, weights: Sequence[Weight]) -> list[Weight]:
        return [w for w in weights if self.storage[w].rounds] if self._some_round else []


class _Master(Cell):
    """One weight's float32 value, as a view of the cells that store it."""

    def __init__(self, backend: Backend, weight: Weight, storage: Storage) -> None:
        self._ops, self._stored, self._storage = backend.ops, weight.stored, storage
        self._cells = storage.cells(weight)

    @property
    def shape(self) -> Shape:
        return self._stored.shape

    @property
    def full_shape(self) -> Shape:
        return self._stored.full_shape

    @property
    def dtype(self) -> str:
        return "float32"

    def read(self) -> Tensor:
        return self._storage.decode(self._ops, [cell.read() for cell in self._cells])

    def write(self, value: Tensor) -> None:
        for cell, tensor in zip(self._cells, self._storage.encode(self._ops, value), strict=True):
            cell.write(tensor)

    def numpy(self) -> Array:
        value: Array = self._storage.decode(ArrayOps(), [cell.numpy() for cell in self._cells])
        return value

    def load(self, value: Array) -> None:
        for cell, array in zip(self._cells, self._storage.encode(ArrayOps(), value), strict=True):
            cell.load(array)
