"""All that follows the backward pass. This is the only copy of the order:

accumulate -> reduce across replicas -> norm and finiteness -> one multiplier to unscale and clip
-> update, or change nothing -> refresh working weights -> next scale

Everything selects instead of branching, so the same code runs eagerly and is traced into a graph.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ampbridge.backend import MicroBatch, StepResult, Tensor, Weight
from ampbridge.backend.records import new_micro_batch
from ampbridge.spec import checks
from ampbridge.spec.clipping import CLIP_RULES
from ampbridge.spec.errors import SettingError
from ampbridge.training.accumulation import GradientAccumulator
from ampbridge.training.alarm_counters import Outcome
from ampbridge.training.alarms import Alarms
from ampbridge.training.average import MovingAverage
from ampbridge.training.counts import UpdateCounts
from ampbridge.training.dropout import Dropout
from ampbridge.training.gradients import AccumulatedGradients, both, of_micro_batch
from ampbridge.training.guard import Guard
from ampbridge.training.rollback import BufferCopy, Rollback
from ampbridge.training.scaling import LossScale
from ampbridge.training.state import RunState
from ampbridge.training.sync import GradientSync
from ampbridge.training.updaters import Update, Updater

GradientEditor: TypeAlias = Callable[[dict[str, Tensor]], Mapping[str, Tensor] | None]


class Step:
    """The transition that a micro-batch's gradients cause in a run's state."""

    def __init__(
        self,
        state: RunState,
        updaters: Sequence[Updater],
        editor: GradientEditor | None,
        earlier: "Step | None" = None,
    ) -> None:
        """`earlier` is the step that this one takes over from, after the models have changed."""
        self.state, self.updaters, self.editor = state, updaters, editor
        self.backend, self.policy = state.backend, state.policy
        self.f, self.weights = state.f, state.trainable
        self.guard: Guard = Guard() if earlier is None else earlier.guard
        policy, replicas = state.policy, state.backend.replicas
        self._scale = LossScale(state)
        self.updates = state.add("counter/updates", (), "int32", label="updates")
        for index, updater in enumerate(updaters):
            updater.register(index)
        self.sync = None if replicas is None else GradientSync(state, replicas)
        self.accumulator = GradientAccumulator(state) if policy.accumulate > 1 else None
        self.syncs_at_end = self.accumulator is not None and state.apart is not None
        """Whether the replicas average their gradients only when a window ends."""
        window = BufferCopy(state, "undo", earlier.rollback.window if earlier else None)
        self.alarms: Alarms = Alarms(state, earlier.alarms if earlier else None)
        self.average = None if policy.ema_decay is None else MovingAverage(state, policy.ema_decay)
        self.dropout = None if policy.seed is None else Dropout(state, policy.seed)
        # New cells go last: Paddle numbers a program's variables, and users may have saved those.
        self.rollback: Rollback = Rollback(state, window, earlier.rollback if earlier else None)
        self.counts = UpdateCounts(state, self.updates, [u.counts_each_weight for u in updaters])
        self.alarms.counters.add_unsaved(state)
        self._weights_of = [dict.fromkeys(updater.weights) for updater in updaters]
        self._is_last_reader = [
            all(later.keys().isdisjoint(own) for later in self._weights_of[index + 1 :])
            for index, own in enumerate(self._weights_of)
        ]
        """For each optimizer, whether none after it takes any of its gradients."""
        self.shows_gradients: bool = earlier is not None and earlier.shows_gradients
        """Whether reports carry the unscaled gradients, for an observer."""
        if self.accumulator is not None and earlier is not None and earlier.accumulator is not None:
            self.accumulator.optimizer = earlier.accumulator.optimizer

    def after_load(self, window_optimizer: int | None) -> None:
        """Forget what the host knew about the state that a checkpoint has replaced."""
        self.alarms.forget()
        self.rollback.forget()
        self.counts.regroup()
        if self.accumulator is not None:
            self.accumulator.recount()
            self.accumulator.optimizer = window_optimizer

    def scale(self) -> Tensor:
        return self._scale.read()

    def at_start(self) -> Tensor | None:
        """Whether no micro-batch is held; None if that is always so."""
        return None if self.accumulator is None else self.accumulator.at_start()

    def update(self, batch: MicroBatch) -> StepResult:
        backend, share = self.backend, batch["weight"]
        grads = of_micro_batch(backend.ops, self.weights, batch, replicated=self.sync is not None)
        if share is not None and not batch.get("counts") and self.state.changes_in_forward():
            backend.when(share <= self.f.number(0), self.rollback.micro_batch.put_back)
        if self.sync is not None and not self.syncs_at_end:
            grads = self.sync.combine(grads, self._scale_in_use(batch["scale"]), None)
        if self.accumulator is not None:
            grads = self.accumulator.add(grads, batch)
        result = self._finish(grads, batch["scale"], batch.get("ends_window"), batch.get("optimizer"))
        self.rollback.mark_ended(result["applied"], result["skipped"])
        return result

    def flush(self) -> StepResult:
        if self.accumulator is not None:
            return self._finish(self.accumulator.so_far(), None, None, self.accumulator.optimizer)
        ops = self.backend.ops
        nothing = new_micro_batch([None] * len(self.weights), self.f.number(1), ops.abs(self.f.number(0)))
        return self._finish(of_micro_batch(ops, self.weights, nothing), None, False, None)

    def _scale_in_use(self, outside: Tensor | None) -> Tensor:
        return self.scale() if outside is None else outside

    def measure(self, gradients: Mapping[Weight, Tensor], divisor: Tensor) -> tuple[Tensor, Tensor]:
        """One pass for the unscaled global norm and, for each trainable weight, whether it overflowed."""
        ops, zero = self.backend.ops, self.f.number(0)
        tensors = [gradients.get(w, zero) for w in self.weights]
        measured = None if self.policy.arithmetic == "exact" else self.backend.global_norm(tensors, divisor)
        if measured is not None:
            return measured
        squares = self.backend.sums_of_squares(tensors)
        if self.backend.replicas is not None:
            squares = self.backend.replicas.across_shards(squares)
        divisor = ops.cast(divisor, "float64")
        each = ops.cast(ops.sqrt(squares) / divisor, "float32")
        return ops.narrow(ops.sqrt(ops.sum(squares)) / divisor), ops.negate(ops.isfinite(each))

    def unscaled(self, gradients: Mapping[Weight, Tensor], divisor: Tensor) -> dict[str, Tensor]:
        return {w.name: self.f.div(self.f.take(g), divisor) for w, g in gradients.items()}

    def edited(self, edits: Mapping[str, Tensor]) -> dict[Weight, Tensor]:
        """Gradients by name, as a user left them."""
        by_name = {w.name: w for w in self.weights}
        checks.known_keys("The mapping of gradients", edits, by_name)
        for name, gradient in edits.items():
            shape, wanted = getattr(gradient, "shape", None), by_name[name].stored.shape
            if gradient is not None and (shape is None or tuple(shape) != wanted):
                raise SettingError(
                    f"The gradient of {name!r} must be a tensor of shape {wanted}, not {shape}."
                )
        return {by_name[name]: self.f.take(g) for name, g in edits.items() if g is not None}

    def _finish(
        self,
        grads: AccumulatedGradients,
        outside_scale: Tensor | None,
        ends_window: bool | None,
        only: int | None,
    ) -> StepResult:
        """`only` is the position of the one optimizer to update with, or None for all."""
        backend, ops, f, accumulator = self.backend, self.backend.ops, self.f, self.accumulator
        lr = self.updaters[only or 0].lr(self.counts.of_optimizer(only or 0))
        if ends_window is None and grads.due is not None:
            ends_window = backend.peek(grads.due)
        if ends_window is False:
            return self._idle(grads.loss, lr, outside_scale)
        if ends_window:
            grads.due = None
        if self.sync is not None and self.syncs_at_end:
            grads = self.sync.combine(grads, self._scale_in_use(outside_scale), grads.due)
        if only is not None:
            grads.keep_only(ops, self.weights, self._weights_of[only])

        norm, fits, overflowed = self._inspect(grads)
        live, good_loss = grads.is_live(ops), ops.negate(grads.bad_loss)
        forward_fault, applied = both(ops, grads.due, grads.bad_loss), ops.both(fits, good_loss)
        skipped = ops.negate(applied)
        if live is not None:
            applied, skipped = ops.both(live, applied), ops.either(ops.both(live, skipped), forward_fault)
            norm, overflowed = ops.where(live, norm, f.number(0)), ops.both(overflowed, skipped)
        shown = self.unscaled(grads.gradients, grads.divisor) if self.shows_gradients else None

        if self.average is not None:
            backend.when(ops.both(applied, self.updates.read() < ops.constant(1, "int32")), self.average.seed)
        self._apply(grads, norm, applied, only, lr)
        backend.when(skipped, self.rollback.window.put_back)
        self.counts.advance(applied, only, grads.has_gradient)

        low_scale, gave_up = self._scale_in_use(outside_scale) < f.number(1), ops.constant(False, "bool")
        if outside_scale is None:
            moves = None if live is None else ops.either(applied, skipped)
            moves = moves if self._scale.rule.backoff_on_bad_loss else both(ops, moves, good_loss)
            gave_up = self._scale.advance(skipped, moves)
        streak = None if only is None else self.counts.streaks.get(only)
        self.alarms.counters.advance(Outcome(applied, skipped, forward_fault, gave_up, low_scale), streak)

        result = self._result(
            grads.loss, (applied, skipped, forward_fault), norm, overflowed, lr, outside_scale
        )
        if shown is not None:
            result["gradients"] = shown
        if accumulator is not None:
            accumulator.clear(grads.due)
        return result

    def _inspect(self, grads: AccumulatedGradients) -> tuple[Tensor, Tensor, Tensor]:
        """The norm, whether nothing overflowed, and which weights did. The user's edit happens here."""
        ops, zero, found_inf = self.backend.ops, self.f.number(0), grads.found_inf
        norm, overflowed = self.measure(grads.gradients, grads.divisor)
        if self.editor is not None:
            # An edit such as a clamp can hide an overflow, so the first look counts too.
            seen = ops.cast(overflowed, "float32")
            found_inf = seen if found_inf is None else found_inf + seen
            shown = self.unscaled(grads.gradients, grads.divisor)
            # Without a window nothing has been written yet, so a failure here still undoes the step.
            undoable = self.accumulator is None and not self.backend.tracing()
            self.guard.phase = "passes" if undoable else self.guard.phase
            returned = self.editor(shown)
            edited = self.edited(shown if returned is None else returned)
            self.guard.phase = "writing" if undoable else self.guard.phase
            grads.surely_used = [*grads.surely_used, *(w for w in edited if w not in grads.gradients)]
            grads.gradients, grads.divisor = edited, self.f.number(1)
            norm, overflowed = self.measure(grads.gradients, grads.divisor)
        fits = ops.isfinite(norm)
        if found_inf is not None:
            fits = ops.both(fits, ops.max(found_inf) <= zero)
            overflowed = ops.either(overflowed, found_inf > zero)
        return norm, fits, overflowed

    def _apply(
        self, grads: AccumulatedGradients, norm: Tensor, applied: Tensor, only: int | None, lr: Tensor
    ) -> None:
        """`lr` is the learning rate of the first optimizer that updates."""
        f, clip = self.f, self.f.number(1)
        if self.policy.clip_norm is not None:
            clip = CLIP_RULES[self.policy.clip_rule](f, norm, f.number(self.policy.clip_norm))
        multiplier, gradients = f.div(clip, grads.divisor), grads.possibly_used()
        doubtful: list[tuple[list[Weight], Tensor]] = []
        for members, flag in grads.maybe_unused(f.ops, self.weights):
            is_used = self.backend.peek(flag)
            if is_used is None:
                doubtful.append((members, flag))
            elif not is_used:
                for weight in members:
                    gradients.pop(weight)
        chosen = list(range(len(self.updaters))) if only is None else [only]

        def apply(gate: Tensor | None) -> None:
            # The sums outlive a window that may not end, and edited gradients are the user's tensors.
            disposable = self.editor is None and (grads.due is None or gate is None)
            for index in chosen:
                updater, updates = self.updaters[index], self.counts.of_optimizer(index)
                own_lr = lr if index == chosen[0] else updater.lr(updates)
                last = disposable and (only is not None or self._is_last_reader[index])
                cohorts = self.counts.of_cohorts(index)
                updater.apply(Update(gradients, multiplier, doubtful, own_lr, updates, cohorts, gate, last))
            if self.average is not None:
                self.average.follow(self.weights if only is None else self._weights_of[only], gate)

        self.backend.when(applied, apply)

    def _idle(self, loss: Tensor, lr: Tensor, outside_scale: Tensor | None) -> StepResult:
        """The result of a micro-batch that does not end its window."""
        ops = self.backend.ops
        no, nothing = ops.constant(False, "bool"), ops.constant([False] * len(self.weights), "bool")
        flags = (ops.both(no, no), ops.both(no, no), ops.both(no, no))
        return self._result(loss, flags, ops.abs(self.f.number(0)), nothing, lr, outside_scale)

    def _result(
        self,
        loss: Tensor,
        flags: tuple[Tensor, Tensor, Tensor],
        norm: Tensor,
        overflowed: Tensor,
        lr: Tensor,
        outside_scale: Tensor | None,
    ) -> StepResult:
        """A report's values. Users keep and change them, so no value is a view of a cell or a shared constant."""
        return {
            "loss": loss,
            "applied": flags[0],
            "skipped": flags[1],
            "forward_fault": flags[2],
            "scale": self.backend.ops.abs(self._scale_in_use(outside_scale)),
            "grad_norm": norm,
            "lr": lr,
            "overflowed": overflowed,
            "alarms": self.alarms.counters.vector(),
        }
