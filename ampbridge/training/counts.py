"""How many updates each optimizer has applied, and how many each weight has had.

Both are the run's number of updates, less those that were missed. An optimizer misses an update that
`optimizer=` gives to another. A weight misses those before it joined the run, and those while it is frozen.
Weights with the same history form a cohort, so that one kernel call still serves many of them.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ampbridge.backend import Array, Cell, Tensor, Weight
from ampbridge.training.state import RunState


class UpdateCounts:
    def __init__(self, state: RunState, updates: Cell, counts_each_weight: Sequence[bool]) -> None:
        self._ops, self._weights, self._updates = state.backend.ops, state.trainable, updates
        optimizers = range(len(counts_each_weight))
        several = optimizers if len(optimizers) > 1 else ()
        self._idle = {i: state.add(f"counter/idle{i}", (), "int32", saved="unless_zero") for i in several}
        self.streaks = {i: state.add(f"counter/skips{i}", (), "int32", saved="unless_zero") for i in several}
        """For `Alarms`: the skips in a row of each optimizer while it updates alone."""
        shape = (len(self._weights),)
        self._missed = {
            i: state.add(f"counter/missed{i}", shape, "int32", saved="unless_zero", transfer="per_weight")
            for i in optimizers
            if counts_each_weight[i]
        }
        self._cohorts: list[list[int]] = []
        """The positions of each cohort's weights. It is empty while no weight has missed anything."""
        self.frozen: tuple[int, ...] = ()
        """The positions of the weights that are frozen now."""
        self.revision = 0
        """It rises when the cohorts change, which outdates every traced update."""

    # In the step

    def of_optimizer(self, index: int) -> Tensor:
        updates = self._updates.read()
        return updates - self._idle[index].read() if self._idle else updates

    def of_cohorts(self, index: int) -> list[tuple[Collection[Weight], Tensor]]:
        if index not in self._missed or not self._cohorts:
            return []
        updates, missed = self.of_optimizer(index), self._missed[index].read()
        return [
            ({self._weights[p]: None for p in cohort}, updates - self._ops.max(missed * self._mask(cohort)))
            for cohort in self._cohorts
        ]

    def _mask(self, cohort: Sequence[int], dtype: str = "int32") -> Tensor:
        mask = [0] * len(self._weights)
        for place in cohort:
            mask[place] = 1
        return self._ops.constant(mask, dtype)

    def advance(self, applied: Tensor, only: int | None, has_gradient: Tensor) -> None:
        ops = self._ops
        self._updates.write(ops.tally(self._updates.read(), applied))
        for index, idle in self._idle.items():
            if only not in (None, index):
                idle.write(ops.tally(idle.read(), applied))
        for cohort in [cohort for cohort in self._cohorts if cohort[0] in self.frozen]:
            # A weight that was frozen in mid-window still takes this update.
            unused = ops.max(has_gradient * self._mask(cohort, "float32")) <= ops.constant(0, "float32")
            misses = self._mask(cohort) * ops.cast(ops.both(applied, unused), "int32")
            for index, missed in self._missed.items():
                if only in (None, index):
                    missed.write(missed.read() + misses)

    # On the host

    def note_frozen(self, frozen: Collection[Weight]) -> None:
        if frozen or self.frozen:
            members = set(frozen)
            flags = [weight in members for weight in self._weights]
            self.frozen = tuple(place for place, flag in enumerate(flags) if flag)
            self._adopt(self._split([flags] if self._missed else []))

    def join(self, weights: Collection[Weight]) -> None:
        """Start the counts of these weights from the next update."""
        arrays = {f"counter/idle{i}": cell.numpy() for i, cell in self._idle.items()}
        arrays |= {f"counter/missed{i}": cell.numpy() for i, cell in self._missed.items()}
        joined = self.joined({**arrays, "counter/updates": self._updates.numpy()}, weights)
        for missed, values in zip(self._missed.values(), joined.values(), strict=True):
            missed.load(values)
        self.regroup()

    def joined(self, arrays: Mapping[str, Array], weights: Collection[Weight]) -> dict[str, Array]:
        """The entries among a checkpoint's `arrays` that change if these weights join when it was saved."""
        is_new, changed = [weight in weights for weight in self._weights], {}
        for index in self._missed:
            key, updates = f"counter/missed{index}", arrays["counter/updates"]
            updates = updates - arrays[f"counter/idle{index}"] if self._idle else updates
            changed[key] = np.where(is_new, updates, arrays[key]).astype(np.int32)
        return changed

    def regroup(self) -> None:
        """Follow counts that the host has written."""
        self._adopt(self._split([missed.numpy() for missed in self._missed.values()]))

    def would_regroup(self, arrays: Mapping[str, Array]) -> bool:
        """Whether loading a checkpoint's `arrays` would outdate a traced update."""
        return self._split([arrays[f"counter/missed{i}"] for i in self._missed]) != self._cohorts

    def _split(self, rows: Sequence[Sequence[int] | Array]) -> list[list[int]]:
        """Part the cohorts, until no row tells two members of one apart."""
        if not any(any(row) for row in rows):
            return self._cohorts
        parts: dict[tuple[int, ...], list[int]] = {}
        for number, cohort in enumerate(self._cohorts or [list(range(len(self._weights)))]):
            for place in cohort:
                parts.setdefault((number, *(int(row[place]) for row in rows)), []).append(place)
        return list(parts.values())

    def _adopt(self, cohorts: list[list[int]]) -> None:
        if cohorts != self._cohorts:
            self._cohorts, self.revision = cohorts, self.revision + 1
