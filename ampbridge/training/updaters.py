"""Optimizers bound to a run's weights: the neutral ones with their state, and the frameworks' own."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampbridge.backend import (
    Arithmetic,
    Array,
    Cell,
    Gradients,
    KernelUpdate,
    NativeOptimizer,
    Ops,
    Shape,
    Tensor,
    Weight,
    check_arrays,
)
from ampbridge.spec import checks
from ampbridge.spec.casting import matching
from ampbridge.spec.errors import CheckpointError, SettingError
from ampbridge.spec.optim import SGD, Formula, Optimizer, change_of
from ampbridge.spec.schedules import Schedule, WarmupCosine, WarmupPolynomial
from ampbridge.training.masters import Bucket, buckets
from ampbridge.training.rounder import Rounder
from ampbridge.training.state import RunState


@dataclass(eq=False)
class Update:
    """One update as the optimizers receive it. The true gradient is `gradients[w] * multiplier`."""

    gradients: Mapping[Weight, Tensor]
    multiplier: Tensor
    doubtful: Sequence[tuple[Sequence[Weight], Tensor]]
    """Sets of weights whose gradients count only if the set's flag holds."""
    lr: Tensor
    updates: Tensor
    """How many this optimizer has applied before this one."""
    cohorts: Sequence[tuple[Collection[Weight], Tensor]]
    """If some weights have had fewer than that: sets of weights, each with how many updates it has had."""
    gate: Tensor | None
    """If it is given and false, nothing may change."""
    disposable: bool

    def flags(self) -> dict[Weight, Tensor]:
        return {w: flag for members, flag in self.doubtful for w in members}

    def of(self, weights: Sequence[Weight], f: Arithmetic) -> Gradients:
        scaled = {w: self.gradients[w] for w in weights}
        return Gradients(
            scaled, self.multiplier, lambda g: f.mul(f.take(g), self.multiplier), disposable=self.disposable
        )


class Updater(ABC):
    """An optimizer with its learning-rate schedule. Making one changes nothing."""

    kind: str
    weights: Sequence[Weight]
    counts_each_weight = False
    """Whether it needs to be told how many updates each weight has had."""

    def __init__(self, state: RunState, schedule: Schedule | None) -> None:
        self._state, self._f, self._schedule = state, state.f, schedule
        self._table: Callable[[Tensor], Tensor] | None = None
        # A user's own schedule is promised a scalar, and may never become constant.
        if type(schedule) in (WarmupCosine, WarmupPolynomial) and state.policy.arithmetic != "exact":
            self._table = state.backend.tabulated(self._scheduled, vars(schedule)["total_steps"])

    def _scheduled(self, ops: Ops, updates: Tensor) -> Tensor:
        assert self._schedule is not None
        return ops.narrow(self._schedule.factor(ops, updates))

    def _factor(self, updates: Tensor) -> Tensor | None:
        if self._schedule is None:
            return None
        if self._table is not None and not self._state.backend.tracing():
            return self._table(updates)
        return self._scheduled(self._f.ops, self._f.ops.cast(updates, "float64"))

    def lr(self, updates: Tensor) -> Tensor:
        """The learning rate of the update that follows this many."""
        factor = self._factor(updates)
        return self._f.mul(self._base_lr(), self._f.number(1) if factor is None else factor)

    @abstractmethod
    def register(self, index: int) -> None:
        """Enter the state of the run's optimizer number `index` in the registry."""

    @abstractmethod
    def _base_lr(self) -> Tensor: ...

    @abstractmethod
    def apply(self, update: Update) -> None:
        """Update the weights that have a gradient."""

    def settings(self) -> str:
        """What replicas must agree on."""
        return self.kind

    @abstractmethod
    def state(self) -> tuple[dict[str, Array], Any]:
        """What a checkpoint needs beside the registry's entries, as `NativeOptimizer.state` gives it."""

    @abstractmethod
    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]: ...


class NeutralUpdater(Updater):
    def __init__(self, state: RunState, schedule: Schedule | None, rule: Optimizer) -> None:
        super().__init__(state, schedule)
        self._rule, self.kind = rule, rule.kind
        offers, exact = state.backend.kernel_offers(rule), state.policy.arithmetic == "exact"
        self._offers = [offer for offer in offers if offer.serves(rule, exact=exact)]
        self.counts_each_weight = type(rule).formula is not SGD.formula
        self.weights = [w for w in state.trainable if rule.params is None or self._selects(rule.params, w)]
        self._alone = {w: None for w in self.weights if w.settings.penalty or w.settings.constraint}
        """No kernel or bucket serves a weight with a penalty or a constraint of its own."""
        self._groups: dict[tuple[float, float], list[Weight]] = {}
        for weight in self.weights:
            self._groups.setdefault(self._settings(weight), []).append(weight)

    def _selects(self, patterns: Sequence[str], weight: Weight) -> bool:
        name, _ = self._state.first_seen[weight]
        return any(matching(pattern, [name]) for pattern in patterns)

    def _settings(self, weight: Weight) -> tuple[float, float]:
        """A weight's multiple of the learning rate, and its weight decay."""
        rule, own, lr_scale = self._rule, weight.settings, 1.0
        _, norm_or_bias = self._state.first_seen[weight]
        decay = 0.0 if rule.spare_norms_and_biases and norm_or_bias else rule.weight_decay
        if group := next((g for g in rule.groups if self._selects(g.params, weight)), None):
            lr_scale, decay = group.lr_scale, decay if group.weight_decay is None else group.weight_decay
        replaced = own.penalty is not None and not getattr(rule, "decoupled", False)
        return lr_scale * own.lr_scale, 0.0 if replaced else decay

    def register(self, index: int) -> None:
        def add(name: str, like: Weight | Shape, **facts: Any) -> Cell:
            return self._state.add(
                f"optimizer{index}/{name}", like, label=f"optimizer/{index}/{name}", **facts
            )

        self._lr = add("lr", (), fill=self._rule.lr, saved="never")  # The header keeps it, as a float64.
        half = None if self._rule.moments == "float32" else self._rule.moments
        self._slots = [
            {w: add(f"{slot}/{w.name}", w, half=half, transfer="like_gradient") for w in self.weights}
            for slot in self._rule.slots
        ]
        self._rounder = Rounder(self._state, self._rule, self.weights, index)
        self._rule.follow_lr(self._set_lr)

    def settings(self) -> str:
        return repr(self._rule)

    def _set_lr(self, lr: float) -> None:
        self._lr.load(np.asarray(lr, np.float32))

    def _base_lr(self) -> Tensor:
        return self._lr.read()

    def apply(self, update: Update) -> None:
        f, flags = self._f, update.flags()
        for cohort, updates in update.cohorts or [((), update.updates)]:
            count = updates + f.ops.constant(1, "int32")
            for (lr_scale, decay), group in self._groups.items():
                members = [w for w in group if w in cohort] if cohort else group
                lr = update.lr if lr_scale == 1 else f.mul(update.lr, f.number(lr_scale))
                if surely_used := [w for w in members if w in update.gradients and w not in flags]:
                    self._update(surely_used, update, lr, decay, count, update.gate)
                unsure = dict.fromkeys(members if flags else ())
                for alike, flag in update.doubtful:
                    if among := [w for w in alike if w in unsure]:
                        gate = flag if update.gate is None else f.ops.both(update.gate, flag)
                        self._update(among, update, lr, decay, count, gate)

    def _update(
        self,
        weights: Sequence[Weight],
        update: Update,
        lr: Tensor,
        decay: float,
        count: Tensor,
        gate: Tensor | None,
    ) -> None:
        """Offer the weights to each kernel that serves their storage, and run the formula on the rest."""
        f, masters, backend = self._f, self._state.masters, self._state.backend
        alone = [Bucket(backend, [w]) for w in weights if w in self._alone] if self._alone else []
        weights = [w for w in weights if w not in self._alone] if alone else weights
        for offer in self._offers:
            for kind in offer.storages:
                if offer.low_precision != self._rounder.serves(kind):
                    continue
                if served := masters.stored_as(kind, weights):
                    gradients, storage = update.of(served, f), masters.storage[served[0]]
                    low = self._rounder.job(kind, update.updates) if offer.low_precision else None
                    job = KernelUpdate(
                        gradients, self._slots, lr, decay, count, gate, masters.reconcile, storage, low
                    )
                    left = set(offer.kernel(job))
                    is_done = not left and len(served) == len(weights)
                    weights = (
                        [] if is_done else [w for w in weights if w in left or w not in gradients.scaled]
                    )
        if not weights and not alone:
            return
        build = functools.partial(change_of, self._rule) if self._rounder.needs_change else self._rule.formula
        formula = build(f, lr, decay, count)
        for bucket in [*buckets(backend, weights), *alone]:
            self._update_bucket(bucket, formula, update, gate)

    def _update_bucket(self, bucket: Bucket, formula: Formula, update: Update, gate: Tensor | None) -> None:
        f, ops, masters, rounder = self._f, self._f.ops, self._state.masters, self._rounder
        cells = [[slot[w] for w in bucket.weights] for slot in self._slots]
        gradient = f.take(bucket.gather([update.gradients[w] for w in bucket.weights]))
        is_low = rounder.serves(masters.storage[bucket.weights[0]].kind)
        cells += rounder.compensations_of(bucket)
        old, old_slots = masters.read(bucket), [bucket.read(column) for column in cells]
        old_slots = [ops.cast(slot, "float32") for slot in old_slots] if is_low else old_slots
        gradient, own = f.mul(gradient, update.multiplier), bucket.weights[0].settings
        if own.penalty is not None:
            gradient = _penalised(f, gradient, old, *own.penalty)
        result, new_slots = formula(old, gradient, old_slots[: len(self._slots)])
        new, change = (f.sub(old, result), result) if rounder.needs_change else (result, None)
        if own.constraint is not None:
            new = f.take(own.constraint(new))
            change = None if change is None else f.sub(old, new)
        if is_low:
            new, new_slots = rounder.rounded(bucket, update.updates, (old, new, change), new_slots, old_slots)
        if gate is not None:
            new = ops.where(gate, new, old)
            new_slots = [ops.where(gate, a, b) for a, b in zip(new_slots, old_slots, strict=True)]
        masters.write(bucket, new)
        for column, value in zip(cells, new_slots, strict=True):
            bucket.write(column, value)

    def state(self) -> tuple[dict[str, Array], Any]:
        return {}, {"lr": self._rule.lr}

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        check_arrays({}, arrays, "optimizer state")
        try:
            lr = checks.number("lr", rest["lr"], least=0)
        except (SettingError, KeyError, TypeError) as error:
            raise CheckpointError("it holds no usable learning rate (lr) for the optimizer") from error
        return lambda: setattr(self._rule, "lr", lr)


class NativeUpdater(Updater):
    def __init__(self, state: RunState, schedule: Schedule | None, native: NativeOptimizer) -> None:
        super().__init__(state, schedule)
        self._native, self.kind, self.weights = native, native.kind, native.weights

    def register(self, index: int) -> None:
        self._state.native_optimizers[f"optimizer{index}"] = self._native

    def _base_lr(self) -> Tensor:
        return self._native.rate()

    def apply(self, update: Update) -> None:
        weights = [w for w in self.weights if w in update.gradients]
        if not weights:
            return
        flags = update.flags()
        used = {w: flags[w] for w in weights if w in flags} if flags else {}
        self._state.masters.before_foreign_update(weights)
        self._native.apply(update.of(weights, self._f), self._factor(update.updates), update.gate, used)
        self._state.masters.after_foreign_update(weights)

    def state(self) -> tuple[dict[str, Array], Any]:
        return self._native.state()

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        return self._native.loader(arrays, rest)


def _penalised(f: Arithmetic, gradient: Tensor, value: Tensor, l1: float, l2: float) -> Tensor:
    if l1:
        ops, zero = f.ops, f.number(0)
        pull = ops.where(value > zero, f.number(l1), ops.where(value < zero, f.number(-l1), zero))
        gradient = f.add(gradient, pull)
    return f.add(gradient, f.mul(value, f.number(l2))) if l2 else gradient
