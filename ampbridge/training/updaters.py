"""Optimizers bound to a run's weights: the neutral ones with their state, and the frameworks' own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import (
    Array,
    Backend,
    Cell,
    Framework,
    Gradients,
    KernelUpdate,
    NativeOptimizer,
    Tensor,
    Weight,
)
from ampbridge.backend.discovery import plugins
from ampbridge.backend.loading import cells_loader
from ampbridge.spec import checks
from ampbridge.spec.arithmetic import Arithmetic, ExactArithmetic
from ampbridge.spec.casting import matching, require_matches
from ampbridge.spec.errors import CheckpointError, SettingError
from ampbridge.spec.optim import Optimizer
from ampbridge.spec.schedules import Schedule
from ampbridge.training.masters import Masters, bundles


class Change:
    """One update as the optimizers receive it. The true gradient is `gradients[w] * multiplier`."""

    def __init__(
        self,
        gradients: Mapping[Weight, Tensor],
        multiplier: Tensor,
        *,
        used: Mapping[Weight, Tensor],
        updates: Tensor,
        gate: Tensor | None,
        disposable: bool,
    ) -> None:
        self.gradients, self.multiplier = gradients, multiplier
        self.used = used
        """The weights whose gradient counts only if their flag holds."""
        self.updates = updates
        """How many were applied before this one."""
        self.gate = gate
        """If given and false, nothing may change."""
        self.disposable = disposable

    def of(self, weights: Sequence[Weight], f: Arithmetic) -> Gradients:
        scaled = {w: self.gradients[w] for w in weights}
        return Gradients(
            scaled, self.multiplier, lambda g: f.mul(f.take(g), self.multiplier), disposable=self.disposable
        )


class Updater(ABC):
    kind: str
    weights: Sequence[Weight]

    def __init__(self, backend: Backend, f: Arithmetic, masters: Masters, schedule: Schedule | None) -> None:
        self._backend, self._f, self._masters, self._schedule = backend, f, masters, schedule

    def _factor(self, updates: Tensor) -> Tensor | None:
        ops = self._backend.ops
        if self._schedule is None:
            return None
        return ops.narrow(self._schedule.factor(ops, ops.cast(updates, "float64")))

    def rate(self, updates: Tensor) -> Tensor:
        """The rate of the update that follows this many."""
        factor = self._factor(updates)
        return self._f.mul(self._base_rate(), self._f.number(1) if factor is None else factor)

    def allocate(self, prefix: str) -> None:  # noqa: B027 - a native optimizer's state is its backend's job
        """Make the optimizer's state."""

    @abstractmethod
    def _base_rate(self) -> Tensor: ...

    @abstractmethod
    def apply(self, change: Change) -> None:
        """Update the weights that have a gradient."""

    def settings(self) -> str:
        """What replicas must agree on."""
        return self.kind

    @abstractmethod
    def state(self) -> tuple[dict[str, Array], Any]: ...

    @abstractmethod
    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]: ...


class NeutralUpdater(Updater):
    def __init__(
        self, backend: Backend, f: Arithmetic, masters: Masters, schedule: Schedule | None, rule: Optimizer
    ) -> None:
        super().__init__(backend, f, masters, schedule)
        self._rule = rule
        self.kind = rule.kind
        self._kernel = (
            backend.kernel(rule) if backend.exact_kernels or not isinstance(f, ExactArithmetic) else None
        )
        trainable = [w for w in backend.weights if w.trainable]
        names = [w.name for w in trainable]
        require_matches("params", rule.params or (), names)
        for group in rule.groups:
            require_matches("Group", group.params, names)
        self.weights = [w for w in trainable if rule.params is None or _selects(rule.params, w)]
        self._groups: dict[tuple[float, float], list[Weight]] = {}
        for weight in self.weights:
            self._groups.setdefault(self._settings(weight), []).append(weight)

    def _settings(self, weight: Weight) -> tuple[float, float]:
        """A weight's share of the rate, and its decay."""
        rule = self._rule
        decay = 0.0 if rule.spare_norms_and_biases and weight.norm_or_bias else rule.weight_decay
        for group in rule.groups:
            if _selects(group.params, weight):
                return group.lr_scale, decay if group.weight_decay is None else group.weight_decay
        return 1.0, decay

    def allocate(self, prefix: str) -> None:
        make = self._backend.cell_like
        self._lr = self._backend.cell(f"{prefix}/lr", (), "float32", self._rule.lr)
        self._slots: dict[str, dict[Weight, Cell]] = {
            slot: {w: make(f"{prefix}/{slot}/{w.name}", w) for w in self.weights} for slot in self._rule.slots
        }
        self._rule.follow_lr(self._set_rate)

    def settings(self) -> str:
        return repr(self._rule)

    def _set_rate(self, rate: float) -> None:
        self._lr.load(np.asarray(rate, np.float32))

    def _base_rate(self) -> Tensor:
        return self._lr.read()

    def apply(self, change: Change) -> None:
        ops, f, used = self._backend.ops, self._f, change.used
        rate = self.rate(change.updates)
        for (lr_scale, decay), members in self._groups.items():
            lr = rate if lr_scale == 1 else f.mul(rate, f.number(lr_scale))
            certain = [w for w in members if w in change.gradients and w not in used]
            if certain:
                self._update(certain, change, lr, decay, change.gate)
            for weight in members:
                if weight in used:
                    gate = used[weight] if change.gate is None else ops.both(change.gate, used[weight])
                    self._update([weight], change, lr, decay, gate)

    def _update(
        self, weights: Sequence[Weight], change: Change, lr: Tensor, decay: float, gate: Tensor | None
    ) -> None:
        ops, f = self._backend.ops, self._f
        count = change.updates + ops.constant(1, "int32")
        if self._kernel is not None:
            slots, reconcile = list(self._slots.values()), self._masters.reconcile
            job = KernelUpdate(change.of(weights, f), slots, lr, decay, count, gate, reconcile)
            weights = self._kernel(job)
            if not weights:
                return
        formula = self._rule.formula(f, lr, decay, count)
        for bundle in bundles(self._backend, weights):
            cells = [[slot[w] for w in bundle.weights] for slot in self._slots.values()]
            gradient = f.take(bundle.gather([change.gradients[w] for w in bundle.weights]))
            old, old_slots = self._masters.read(bundle), [bundle.read(column) for column in cells]
            new, new_slots = formula(old, f.mul(gradient, change.multiplier), old_slots)
            if gate is not None:
                new = ops.where(gate, new, old)
                new_slots = [ops.where(gate, a, b) for a, b in zip(new_slots, old_slots, strict=True)]
            self._masters.write(bundle, new)
            for column, value in zip(cells, new_slots, strict=True):
                bundle.write(column, value)

    def _cells(self) -> dict[str, Cell]:
        return {f"{slot}/{w.name}": cell for slot, cells in self._slots.items() for w, cell in cells.items()}

    def state(self) -> tuple[dict[str, Array], Any]:
        return {name: cell.numpy() for name, cell in self._cells().items()}, {"lr": self._rule.lr}

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        load_slots = cells_loader(self._cells(), arrays, "optimizer state")
        try:
            rate = checks.number("lr", rest["lr"], least=0)
        except (SettingError, KeyError, TypeError) as error:
            raise CheckpointError("it holds no usable rate (lr) for the optimizer") from error

        def load() -> None:
            load_slots()
            self._rule.lr = rate

        return load


class NativeUpdater(Updater):
    def __init__(
        self,
        backend: Backend,
        f: Arithmetic,
        masters: Masters,
        schedule: Schedule | None,
        native: NativeOptimizer,
    ) -> None:
        super().__init__(backend, f, masters, schedule)
        self._native = native
        self.kind, self.weights = native.kind, native.weights

    def _base_rate(self) -> Tensor:
        return self._native.rate()

    def apply(self, change: Change) -> None:
        weights = [w for w in self.weights if w in change.gradients]
        if not weights:
            return
        used = {w: change.used[w] for w in weights if w in change.used}
        self._masters.before_foreign_update(weights)
        self._native.apply(change.of(weights, self._f), self._factor(change.updates), change.gate, used)
        self._masters.after_foreign_update(weights)

    def state(self) -> tuple[dict[str, Array], Any]:
        return self._native.state()

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        return self._native.loader(arrays, rest)


def _selects(patterns: Sequence[str], weight: Weight) -> bool:
    return any(matching(pattern, [weight.name]) for pattern in patterns)


def make_updater(
    framework: Framework,
    backend: Backend,
    f: Arithmetic,
    masters: Masters,
    optimizer: object,
    scheduler: object | None,
) -> Updater:
    """Bind one optimizer and its scheduler, changing nothing yet."""
    schedule = scheduler if isinstance(scheduler, Schedule) else None
    if isinstance(optimizer, Optimizer):
        if scheduler is not schedule:
            raise SettingError(
                f"A neutral optimizer cannot follow a {type(scheduler).__name__}. Use a schedule from "
                f"ampbridge.optim, or {framework.name}'s own optimizer with its own scheduler."
            )
        return NeutralUpdater(backend, f, masters, schedule, optimizer)
    if not framework.is_optimizer(optimizer):
        owners = [other.name for other in plugins().in_use() if other.is_optimizer(optimizer)]
        what = f"belongs to {owners[0]}" if owners else f"is {checks.shown(optimizer)}"
        raise SettingError(
            f"The model belongs to {framework.name}, but the optimizer {what}. "
            f"Pass one from ampbridge.optim, or one of {framework.name}'s own."
        )
    native = backend.native_optimizer(optimizer, None if schedule else scheduler)
    return NativeUpdater(backend, f, masters, schedule, native)
