"""A run's models: their weights and buffers, and how they have changed since set-up."""

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from ampbridge import Policy
from ampbridge.backend import Array, Buffer, Classifier, ParameterRecord, Verdict, Weight, refusals
from ampbridge_jax import trees
from ampbridge_jax.inventory import Found, Inventory
from ampbridge_jax.state import Box, Slot


def slot(cell: object) -> Slot:
    assert isinstance(cell, Slot)
    return cell


def inventories_of(roots: Sequence[Any], names: Sequence[str] = ()) -> list[Inventory]:
    named = list(zip(names or ([""] if len(roots) == 1 else map(str, range(len(roots)))), roots, strict=True))
    found = [trees.inventory(name, root) for name, root in named if isinstance(root, trees.Tree)]
    if graphs := [pair for pair in named if not isinstance(pair[1], trees.Tree)]:
        from ampbridge_jax.graphs import inventory

        found.append(inventory(*graphs))
    return found


class _Converted(Slot):
    """A float32 parameter that the run stores in half. The core must know that before it is installed."""

    def __init__(self, cell: Slot, dtype: str) -> None:
        self._cell, self._dtype = cell, dtype

    def get(self) -> Any:
        return self._cell.get()

    def put(self, array: Any) -> None:
        self._cell.put(array)

    @property
    def place(self) -> Hashable:
        return self._cell.place

    @property
    def dtype(self) -> str:
        return self._dtype


class Models:
    """Making one changes nothing. `earlier` is what the models were before a change."""

    def __init__(
        self,
        roots: Sequence[Any],
        policy: Policy,
        earlier: "Models | None" = None,
        trained: Collection[str] = (),
    ) -> None:
        self.roots, self._policy = roots, policy
        self._take(inventories_of(roots))
        self.layers = [layer for inventory in self.inventories for layer in inventory.layers]
        before: Classifier | None = None if earlier is None else earlier.classifier
        self.classifier: Classifier = Classifier(self.layers, policy, "preferred", earlier=before)
        self.weights: list[Weight] = []
        self.inherited: dict[Weight, Weight] = {}
        self.records: dict[Weight, ParameterRecord] = {}
        self.own_types: dict[Weight, Any] = {}
        """The types that the parameters came in, and that the forward pass goes on seeing."""
        self._stored_types: dict[Weight, Any] = {}
        old = {} if earlier is None else {slot(w.stored).place: w for w in earlier.weights}
        for found in self._found.values():
            self._add(found, earlier, old.get(found.cell.place), found.name in trained)
        self._expected = {w: (slot(w.stored).get().shape, slot(w.stored).get().dtype) for w in self.weights}

    def _take(self, inventories: Sequence[Inventory]) -> None:
        self.inventories = inventories
        self._found = {found.name: found for inventory in inventories for found in inventory.parameters}
        self.buffers: list[Buffer] = [buffer for inventory in inventories for buffer in inventory.buffers]
        self.objects = {id(root) for root in self.roots}.union(
            *(inventory.objects for inventory in inventories)
        )
        self.settings: Hashable = tuple(inventory.settings for inventory in inventories)

    def _add(self, found: Found, earlier: "Models | None", old: Weight | None, was_trained: bool) -> None:
        array = found.cell.get()
        if earlier is None or old is None or earlier._expected[old] != (array.shape, array.dtype):
            old, own_type = None, array.dtype
        else:
            own_type = earlier.own_types[old]
        trainable = found.trainable or was_trained or (old is not None and old.trainable)
        record = ParameterRecord(found.name, found.layer, own_type.name, trainable)
        plan, master = self.classifier.plan(record), None if old is None else old.master
        if plan.needs_master and master is None:
            master = Box(jnp.asarray(array, jnp.float32))
        cell = found.cell if plan.dtype == own_type.name else _Converted(found.cell, plan.dtype)
        weight = plan.weight(cell, master)
        self.weights.append(weight)
        self.records[weight], self.own_types[weight] = record, own_type
        self._stored_types[weight] = jnp.dtype(plan.dtype)
        if old is not None:
            self.inherited[weight] = old

    def install(self) -> None:
        for weight, dtype in self._stored_types.items():
            cell = slot(weight.stored)
            cell.put(jnp.asarray(cell.get(), dtype))
            self._expected[weight] = cell.get().shape, dtype

    def restore(self, values: Mapping[Weight, Array]) -> None:
        for weight in (weight for weight in self.weights if weight.trainable):
            cell = slot(weight.stored)
            cell.put(jnp.asarray(cell.get(), self.own_types[weight]))
            cell.load(values[weight])
        for weight in (w for w in self.weights if not w.trainable and w.stored.dtype != "float32"):
            weight.stored.load(values[weight])

    def check(self) -> None:
        if not all(inventory.is_current() for inventory in self.inventories):
            self._look_again()
        for weight, expected in self._expected.items():
            array = weight.stored.get()  # type: ignore[attr-defined]
            if (array.shape, array.dtype) != expected:
                raise refusals.model_changed(weight.name)

    def _look_again(self) -> None:
        """Settings, buffers and what is frozen may change without a new backend."""
        inventories = inventories_of(self.roots)
        now = {found.name: found for inventory in inventories for found in inventory.parameters}
        ours = {weight.name: weight for weight in self.weights}
        for name in sorted(now.keys() ^ ours.keys()):
            raise refusals.model_changed(name)
        for name, found in now.items():
            if found.cell.place != slot(ours[name].stored).place:
                raise refusals.model_changed(name)
            if found.trainable and not ours[name].trainable:
                raise refusals.unfrozen(name)
        buffers = {(b.name, slot(b.cell).place) for inventory in inventories for b in inventory.buffers}
        layers = {
            (layer.paths[0], layer.layer_type) for inventory in inventories for layer in inventory.layers
        }
        if layers != {(layer.paths[0], layer.layer_type) for layer in self.layers}:
            raise refusals.model_changed()
        if buffers != {(buffer.name, slot(buffer.cell).place) for buffer in self.buffers}:
            raise refusals.model_changed()
        kept = self.buffers
        self._take(inventories)
        self.buffers = kept

    def frozen_now(self) -> list[Weight]:
        return [w for w in self.weights if w.trainable and not self._found[w.name].trainable]

    def layer_objects(self) -> dict[str, Any]:
        return {
            name: layer for inventory in self.inventories for name, layer in inventory.layer_objects().items()
        }

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for inventory in self.inventories:
                stack.enter_context(inventory.forward_pass())
            yield


class Plan:
    """What one policy says of each layer and weight. `amp.diagnose` tries others than the run's."""

    def __init__(self, models: Models, policy: Policy | None = None) -> None:
        classifier = models.classifier if policy is None else models.classifier.under(policy)
        self.verdicts: dict[str, Verdict] = {
            path: classifier.verdict(layer) for layer in models.layers for path in layer.paths
        }
        self.weights = {
            weight: (
                weight.half if policy is None else classifier.plan(record).half,
                classifier.verdict(record.layer),
            )
            for weight, record in models.records.items()
        }
