"""Storing an update's results in half precision: Kahan and stochastic rounding of weights, and bfloat16 moments."""

from collections.abc import Sequence

from ampbridge.backend import Cell, DrawKey, LowPrecision, Tensor, Weight, kahan, stochastic
from ampbridge.backend.storage import StorageKind
from ampbridge.spec.optim import Optimizer
from ampbridge.training.draws import DrawSource
from ampbridge.training.masters import Bucket
from ampbridge.training.state import RunState

_WITHOUT_MASTER = ("half", "rounded")
_FIRST_STREAM = 2**31
"""Dropout has the replica's number in this word of the counter, and so stays below it."""


class Rounder:
    """It serves the run's optimizer number `index`, which updates the `weights`."""

    def __init__(self, state: RunState, optimizer: Optimizer, weights: Sequence[Weight], index: int) -> None:
        self._state, self._index, self._rounding = state, index, state.policy.rounding
        self._small_moments = optimizer.moments != "float32"
        self.needs_change = self._rounding == "kahan"
        """Whether the formula must give what it subtracts, since the new float32 weight has lost digits of that."""
        for weight in weights if self._rounding == "kahan" else ():
            if state.masters.storage[weight].kind in _WITHOUT_MASTER and weight not in state.compensations:
                key, half = f"compensation/{weight.name}", state.policy.dtype
                state.compensations[weight] = state.add(key, weight, half=half, transfer="like_gradient")
        draws = self._small_moments or self._rounding == "stochastic"
        self._source = DrawSource(state.backend, exact=state.policy.arithmetic == "exact") if draws else None

    def _rounding_of(self, kind: StorageKind) -> str:
        return self._rounding if kind in _WITHOUT_MASTER else "nearest"

    def serves(self, kind: StorageKind) -> bool:
        """Whether weights that are stored in this way need any of these roundings."""
        return self._small_moments or self._rounding_of(kind) != "nearest"

    def _key(self, updates: Tensor) -> DrawKey:
        step = updates + self._state.backend.ops.constant(1, "int32")
        return DrawKey(self._state.policy.seed or 0, _FIRST_STREAM + self._index, step)

    def job(self, kind: StorageKind, updates: Tensor) -> LowPrecision:
        key, source = self._key(updates), self._source

        def draws(weight: Weight) -> tuple[Tensor, Tensor]:
            assert source is not None
            return source.of([weight], key)[0]

        sites = {} if source is None else source.sites
        return LowPrecision(
            self._rounding_of(kind), self._state.compensations, self._small_moments, key, sites, draws
        )

    def compensations_of(self, bucket: Bucket) -> list[list[Cell]]:
        """A further column of slots, if the bucket's weights have compensations."""
        cells = self._state.compensations
        return [[cells[w] for w in bucket.weights]] if bucket.weights[0] in cells else []

    def rounded(
        self,
        bucket: Bucket,
        updates: Tensor,
        values: tuple[Tensor, Tensor, Tensor | None],
        slots: Sequence[Tensor],
        old_slots: Sequence[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the weights and the slots to store. `values` has the old weights, the new ones and the change."""
        f, dtype, (old, new, change), slots = self._state.f, self._state.policy.dtype, values, list(slots)
        rounding = self._rounding_of(self._state.masters.storage[bucket.weights[0]].kind)
        is_drawn = self._small_moments or rounding == "stochastic"
        draws = self._source.of(bucket.weights, self._key(updates)) if self._source and is_drawn else []
        if self._small_moments:
            second = stochastic(f, slots[1], bucket.gather([high for _, high in draws]), "bfloat16")
            slots = [f.ops.round_half(slots[0], "bfloat16"), second, *slots[2:]]
        if rounding == "stochastic":
            new = stochastic(f, new, bucket.gather([low for low, _ in draws]), dtype)
        elif rounding == "kahan":
            new, compensation = kahan(f, old, old_slots[-1], change, dtype)
            slots.append(compensation)
        return new, slots
