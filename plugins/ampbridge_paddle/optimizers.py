"""Paddle's own optimizers and learning rate schedulers.

A scheduler is a Python object, which a static program cannot step. So the program counts its applied updates.
Between runs of the program, the scheduler is stepped that many times and the next learning rate is stored.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau

from ampbridge import SettingError
from ampbridge.backend import (
    Array,
    Cell,
    Gradients,
    NativeOptimizer,
    Shape,
    Tensor,
    Weight,
    cells_loader,
    refusals,
)
from ampbridge_paddle.kernels import fused
from ampbridge_paddle.model import Models, identity
from ampbridge_paddle.private import eager, ir, places
from ampbridge_paddle.private import optimizers as internals
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.state import TensorCell


class PaddleOptimizer(NativeOptimizer):
    """After a change it takes over from the `earlier` adapter. `taken` has the ids that the run's optimizers hold."""

    def __init__(
        self,
        optimizer: Any,
        scheduler: Any,
        models: Models,
        exact: bool,
        earlier: "PaddleOptimizer | None" = None,
        taken: Collection[int] = (),
    ) -> None:
        _check(optimizer, scheduler)
        self._exact = exact
        self._optimizer, self._scheduler, self._models = optimizer, scheduler, models
        self.kind = f"paddle.{type(optimizer).__name__}"
        if models.in_program:
            self.require_traceable()
        self._heirs: dict[int, Tensor | None] = {}
        """For the id of each parameter that has left the models, the one that takes its place, if any."""
        self._stale: list[str] = []
        """The generated names of the parameters that were removed or resized, whose state is dropped."""
        self._first_names: dict[str, str] = dict(earlier._first_names) if earlier else {}
        """For each heir's generated name, that of the parameter which the optimizer was made with."""
        self._first_updated: list[Weight] | None = [] if earlier else None
        self._slots: dict[Weight, dict[str, TensorCell]] = {}
        if earlier is not None:
            self._inherit(earlier, taken)
        self._groups: list[tuple[list[Weight], dict[str, Any] | None]] = []
        for held, settings in self._param_groups():
            held = [heir for t in held if (heir := self._heirs.get(id(t), t)) is not None]
            for parameter in held:
                if identity(parameter) not in models.known and not parameter.stop_gradient:
                    raise refusals.foreign_parameter(parameter)
            weights = dict.fromkeys(models.weight_of.get(identity(t)) for t in held)
            self._groups.append(([weight for weight in weights if weight and weight.trainable], settings))
        self.weights = [weight for weights, _ in self._groups for weight in weights]

    def require_traceable(self) -> None:
        """Refuse an optimizer whose own code a program would leave out."""
        if name := internals.own_update_method(self._optimizer, self._models.in_program):
            raise SettingError(
                f"This {type(self._optimizer).__name__} has a {name} method of its own, which a program would "
                "not run. Use amp.step in dygraph, or subclass an optimizer of ampbridge.optim."
            )

    def _inherit(self, earlier: "PaddleOptimizer", taken: Collection[int]) -> None:
        models, before = self._models, earlier._models
        new = {
            w.name: t
            for w, t in models.parameters.items()
            if w not in models.inherited and id(t) not in taken
        }
        for parameter in self.held():
            old, weight = before.weight_of.get(id(parameter)), models.weight_of.get(id(parameter))
            if id(parameter) in before.known and id(parameter) not in models.known:
                heir = self._heirs[id(parameter)] = new.get(old.name) if old else None
                self._stale.append(parameter.name)
                if heir is not None:
                    self._first_names[heir.name] = self._first_names.get(parameter.name, parameter.name)
            elif old and weight and before.shapes[old] != models.shapes[weight]:
                self._stale.append(parameter.name)
            elif old in earlier._slots and old and weight:
                self._slots[weight] = earlier._slots[old]

    def _param_groups(self) -> list[tuple[list[Tensor], dict[str, Any] | None]]:
        groups = internals.optimizer_groups(self._optimizer)
        everything = list(self._models.parameters.values()) if self._models.in_program else []
        return groups or [(everything, None)]

    def held(self) -> list[Tensor]:
        return [parameter for held, _ in self._param_groups() for parameter in held]

    def replace_parameters(self) -> None:
        """Begin `install`: give the optimizer the heirs, and drop the state that no longer fits."""
        for name in self._stale:
            internals.forget_state(self._optimizer, name)
        if self._heirs:
            internals.replace_parameters(self._optimizer, self._heirs)
        self._heirs = {}

    def install(self, make: Callable[[str, Shape, str, float], Cell]) -> None:
        """Create the optimizer's state now. Paddle would wait for the first update, too late to load or save."""
        parameters = self._models.parameters
        self._installed, self._slots = self.held(), {}
        for weights, settings in self._groups:
            group = [p.local(parameters[weight]) for weight in weights]
            with places.as_default(self._models.place):
                internals.create_accumulators(self._optimizer, group, settings)
        kinds = internals.accumulators(self._optimizer).items()
        for weight in self.weights:
            name = parameters[weight].name
            self._slots[weight] = {kind: TensorCell(held[name]) for kind, held in kinds if name in held}
        lr, in_program = float(self._optimizer.get_lr()), self._models.in_program
        self._lr = TensorCell(ir.create_learning_rate(lr) if in_program else self._scalar(lr))
        self._pending_steps = make("owed", (), "int32", 0)
        """The number of updates that a program has applied, and the scheduler has not yet been stepped for."""

    def _scalar(self, value: float) -> Tensor:
        return p.full((), value, "float32", self._models.place)

    def check(self) -> None:
        if list(map(id, self.held())) != list(map(id, self._installed)):
            raise refusals.optimizer_changed()

    def sync_scheduler(self) -> float:
        """Step the scheduler for the updates that a program applied, and store the next learning rate."""
        if self._scheduler is not None and (pending := int(self._pending_steps.numpy())):
            for _ in range(pending):
                self._scheduler.step()
            self._pending_steps.load(np.zeros((), np.int32))
        lr = float(self._optimizer.get_lr())
        self._lr.load(np.asarray(lr, np.float32))
        return lr

    def rate(self) -> Tensor:
        if paddle.in_dynamic_mode():
            return self._scalar(self._optimizer.get_lr())
        if self._models.in_program:
            ir.before_each_run(self._lr.tensor, self.sync_scheduler)
        return self._lr.read()

    def apply(
        self, gradients: Gradients, factor: Tensor | None, gate: Tensor | None, used: Mapping[Weight, Tensor]
    ) -> None:
        lr = self.rate() if factor is None else p.multiply(self.rate(), factor)
        with internals.using_learning_rate(self._optimizer, lr):
            if not paddle.in_dynamic_mode():
                with internals.following_changes(self._optimizer, self._first_names):
                    self._append_update(gradients, gate, used)
            elif gate is None or bool(gate):
                self._step(self._unscaled(gradients, [w for w in gradients if bool(used.get(w, True))]))

    def _unscaled(self, gradients: Gradients, weights: list[Weight]) -> dict[Weight, Tensor]:
        """Unscale the gradients, in place where that is allowed, because `step` needs them all at once."""
        if self._exact:
            return {w: gradients[w] for w in weights}
        return dict(zip(weights, fused.unscaled(gradients, weights, self._models.place), strict=True))

    def _step(self, gradients: Mapping[Weight, Tensor]) -> None:
        parameters = self._models.parameters
        try:
            for weight, gradient in gradients.items():
                eager.give_gradient(parameters[weight], gradient)
            with self._following_changes(list(gradients)):
                self._optimizer.step()
        finally:
            for weight in gradients:
                parameters[weight].clear_gradient(False)
        if self._scheduler is not None:
            self._scheduler.step()

    def _following_changes(self, weights: list[Weight]) -> AbstractContextManager[None]:
        if self._first_updated is None:
            self._first_updated = weights
        if weights == self._first_updated:
            return contextlib.nullcontext()
        return internals.following_changes(self._optimizer, self._first_names)

    def _append_update(
        self, gradients: Mapping[Weight, Tensor], gate: Tensor | None, used: Mapping[Weight, Tensor]
    ) -> None:
        """Append the update to the program, followed by operators that restore the old values on a skip.

        A branch will not do, because `cond` fails in the legacy IR, and Momentum ignores `found_inf`.
        """
        parameters = self._models.parameters
        before = []
        state: dict[str, dict[str, Tensor]] = {}
        for weight in gradients:
            slots = self._slots[weight]
            if flags := [flag for flag in (gate, used.get(weight)) if flag is not None]:
                keep = functools.reduce(p.logical_and, flags)
                before += [(cell, keep, p.copy(cell.read())) for cell in (weight.stored, *slots.values())]
            for kind, slot in slots.items():
                state.setdefault(kind, {})[parameters[weight].name] = p.local(slot.tensor)
        for weights, settings in self._groups:
            pairs = [(internals.for_update(parameters[w]), gradients[w]) for w in weights if w in gradients]
            internals.append_update(self._optimizer, pairs, settings, state)
        for cell, keep, value in before:
            cell.write(p.where(keep, cell.read(), value))
        if self._scheduler is not None:
            applied = p.full((), 1, "int32") if gate is None else p.cast(gate, "int32")
            self._pending_steps.write(p.add(self._pending_steps.read(), applied))

    def state_cells(self) -> dict[str, Cell]:
        return {f"{kind}/{w.name}": cell for w, slots in self._slots.items() for kind, cell in slots.items()}

    def _first_cells(self, weights: Collection[Weight]) -> dict[str, Cell]:
        return {
            f"{kind}/{weight.name}": TensorCell(value)
            for group, settings in self._groups
            for weight in group
            if weight in weights
            for kind, value in internals.first_accumulators(
                self._optimizer, weight.stored.shape, settings
            ).items()
        }

    def first_state(self, weights: Mapping[Weight, Array | None]) -> dict[str, Array]:
        return {name: cell.numpy() for name, cell in self._first_cells(set(weights)).items()}

    def _schedulers(self) -> list[Any]:
        """Return the optimizer's scheduler, followed by those that it wraps, as a warm-up does."""
        chain, link = [], internals.learning_rate_of(self._optimizer)
        while isinstance(link, LRScheduler):
            chain.append(link)
            link = getattr(link, "learning_rate", None)
        return chain

    def state(self) -> tuple[dict[str, Array], Any]:
        self.sync_scheduler()
        schedulers = [[type(s).__name__, _scheduler_state(s)] for s in self._schedulers()]
        rest = {"rate": float(self._optimizer.get_lr()), "schedulers": schedulers}
        return {name: cell.numpy() for name, cell in self.state_cells().items()}, json.loads(json.dumps(rest))

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        # A successor is asked before its `install`, when the weights that it adds have no state yet.
        cells = self.state_cells() | self._first_cells(set(self.weights) - self._slots.keys())
        cells_loader(cells, arrays, "optimizer state")
        ours = self._schedulers()
        our_kinds = [type(scheduler).__name__ for scheduler in ours]
        try:
            lr, kinds = float(rest["rate"]), [kind for kind, _ in rest["schedulers"]]
            if kinds != our_kinds:
                raise refusals.other_scheduler(" of ".join(kinds) or "none", " of ".join(our_kinds) or "none")
            saved = [
                {key: state[key] for key in _scheduler_state(s)}
                for s, (_, state) in zip(ours, rest["schedulers"], strict=True)
            ]
            are_numbers = all(isinstance(v, int | float | None) for state in saved for v in state.values())
            if not 0 <= lr < np.inf or not are_numbers:
                raise ValueError("the learning rate or the scheduler's state is not a usable number")
        except (LookupError, TypeError, ValueError) as error:
            raise refusals.unfit_optimizer_state(error) from error

        def load() -> None:
            cells_loader(self.state_cells(), arrays, "optimizer state")()
            self._pending_steps.load(np.zeros((), np.int32))
            for scheduler, state in zip(ours, saved, strict=True):
                vars(scheduler).update(state)
            if not ours:
                internals.set_learning_rate(self._optimizer, lr)

        return load


def _scheduler_state(scheduler: Any) -> dict[str, Any]:
    """Return the attributes that a scheduler lists as its state, as plain numbers."""
    scheduler.state_keys()
    values = {key: getattr(scheduler, key) for key in scheduler.keys if hasattr(scheduler, key)}
    return {key: value.item() if hasattr(value, "item") else value for key, value in values.items()}


def _check(optimizer: Any, scheduler: Any) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, paddle.optimizer.LBFGS) or refusals.requires_closure(optimizer):
        raise refusals.closure_optimizer(optimizer)
    if internals.optimizer_clips(optimizer):
        raise SettingError(
            f"This {name} clips gradients itself (grad_clip). Make it without that, and use "
            "Policy(clip_norm=...), which clips by the global norm as ClipGradByGlobalNorm does."
        )
    if hasattr(optimizer, "inner_optimizer"):
        raise SettingError(f"{name} wraps another optimizer and keeps state of its own. Pass the inner one.")
    if scheduler is None:
        return
    if isinstance(scheduler, ReduceOnPlateau):
        raise refusals.metric_scheduler(scheduler)
    if not isinstance(scheduler, LRScheduler):
        raise refusals.not_a_scheduler("Paddle", scheduler)
    if internals.learning_rate_of(optimizer) is not scheduler:
        raise SettingError(
            f"The scheduler does not drive this {name}. Pass it as the optimizer's learning_rate too."
        )
