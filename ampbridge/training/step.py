"""All that follows the backward pass. This is the only copy of the order:

accumulate -> reduce across replicas -> norm and finiteness -> one multiplier to unscale and clip
-> update, or change nothing -> refresh working weights -> next scale

Everything selects instead of branching, so the same code runs eagerly and is traced into a graph.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ampbridge.backend import Backend, Fields, Tensor, Weight
from ampbridge.spec import checks
from ampbridge.spec.arithmetic import Arithmetic
from ampbridge.spec.clipping import CLIP_RULES
from ampbridge.spec.errors import SettingError
from ampbridge.spec.policy import Policy
from ampbridge.training.accumulation import Window
from ampbridge.training.alarms import Alarms
from ampbridge.training.average import Average
from ampbridge.training.gradients import Totals, of_micro_batch
from ampbridge.training.masters import Masters
from ampbridge.training.rollback import Undo
from ampbridge.training.sync import Exchange
from ampbridge.training.updaters import Change, Updater

GradientEditor: TypeAlias = Callable[[dict[str, Tensor]], Mapping[str, Tensor] | None]


class Step:
    """A run's state, and the transition that a micro-batch's gradients cause.

    A micro-batch arrives as `gradients` (one or None for each trainable weight, still multiplied by
    `divisor`), `loss`, `weight`, the outside `scale`, and `spoiled` (overflows seen before an edit).
    The last three may be None. Eagerly it may also hold `closing` (whether the window ends, if the host
    knows) and `folded` (the weights used here, if the engine has already reduced the gradients).
    """

    def __init__(
        self,
        backend: Backend,
        policy: Policy,
        f: Arithmetic,
        masters: Masters,
        updaters: Sequence[Updater],
        editor: GradientEditor | None,
    ) -> None:
        self.backend, self.policy, self.f, self.masters = backend, policy, f, masters
        self.updaters, self.editor = updaters, editor
        self.weights = [w for w in backend.weights if w.trainable]
        self.rule = policy.scale_rule
        self.scale_cells = {
            name: backend.cell(f"scale/{name}", (), "int32" if isinstance(value, int) else "float32", value)
            for name, value in _initial_state(policy).items()
        }
        self.updates = backend.cell("updates", (), "int32")
        for index, updater in enumerate(updaters):
            updater.allocate(f"optimizer/{index}")
        replicas = backend.replicas
        self.exchange = None if replicas is None else Exchange(backend, f, replicas, self.weights)
        self.window = None
        if policy.accumulate > 1:
            apart = replicas if policy.reduce_every == "window" else None
            self.window = Window(backend, f, self.weights, policy.accumulate, apart)
        self.shows_gradients = False
        """Whether reports carry the unscaled gradients, for an observer."""
        self.undo = Undo(backend)
        self.alarms = Alarms(backend, policy, self.weights)
        self.average = None
        if policy.ema_decay is not None:
            self.average = Average(backend, f, masters, self.weights, policy.ema_decay)

    def scale(self) -> Tensor:
        return self.scale_cells["scale"].read()

    def at_start(self) -> Tensor | None:
        """Whether no micro-batch is held; None if that is always so."""
        return None if self.window is None else self.window.at_start()

    def update(self, batch: Fields) -> Fields:
        totals = of_micro_batch(self.backend.ops, self.weights, batch)
        if self.exchange is not None and (self.window is None or self.window.apart is None):
            totals = self.exchange.combine(totals, self._scale_in_use(batch["scale"]), None)
        if self.window is not None:
            totals = self.window.add(totals)
        return self._finish(totals, batch["scale"], batch.get("closing"))

    def flush(self) -> Fields:
        if self.window is not None:
            return self._finish(self.window.so_far(), None, None)
        nothing = {
            "gradients": [None] * len(self.weights),
            "divisor": self.f.number(1),
            "weight": None,
            "spoiled": None,
        }
        totals = of_micro_batch(
            self.backend.ops, self.weights, {**nothing, "loss": self.backend.ops.abs(self.f.number(0))}
        )
        return self._finish(totals, None, False)

    def _scale_in_use(self, outside: Tensor | None) -> Tensor:
        return self.scale() if outside is None else outside

    def measure(self, gradients: Mapping[Weight, Tensor], divisor: Tensor) -> tuple[Tensor, Tensor]:
        """One pass for the unscaled global norm and, for each trainable weight, whether it overflowed."""
        ops, zero = self.backend.ops, self.f.number(0)
        squares = self.backend.sums_of_squares([gradients.get(w, zero) for w in self.weights])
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

    def _finish(self, totals: Totals, outside_scale: Tensor | None, closing: bool | None) -> Fields:
        backend, ops, f, window = self.backend, self.backend.ops, self.f, self.window
        updates = self.updates.read()
        rate = self.updaters[0].rate(updates)
        if closing is None and window is not None:
            closing = backend.peek(totals.due)
        if closing is False:
            no, nothing = ops.constant(False, "bool"), ops.constant([False] * len(self.weights), "bool")
            return self._fields(totals, no, no, f.number(0), nothing, rate, outside_scale)
        if self.exchange is not None and window is not None and window.apart is not None:
            totals = self.exchange.combine(
                totals, self._scale_in_use(outside_scale), None if closing else totals.due
            )

        norm, overflow, overflowed = self._inspect(totals)
        live = ops.both(totals.due, totals.counts(ops))
        skipped = ops.either(ops.both(live, overflow), ops.both(totals.due, totals.bad_loss))
        applied = ops.both(live, ops.negate(skipped))
        shown = self.unscaled(totals.gradients, totals.divisor) if self.shows_gradients else None

        if self.average is not None:
            backend.when(updates < ops.constant(1, "int32"), self.average.seed)
        self._apply(totals, norm, updates, applied)
        backend.when(skipped, self.undo.put_back)
        self.updates.write(updates + ops.cast(applied, "int32"))
        self._next_scale(totals, applied, skipped, outside_scale)

        norm = ops.where(live, norm, f.number(0))
        fields = self._fields(
            totals, applied, skipped, norm, ops.both(overflowed, skipped), rate, outside_scale
        )
        if shown is not None:
            fields["gradients"] = shown
        if window is not None:
            window.clear(totals.due)
        return fields

    def _inspect(self, totals: Totals) -> tuple[Tensor, Tensor, Tensor]:
        """The norm, whether anything overflowed, and which weights did. The user's edit happens here."""
        ops, zero, spoiled = self.backend.ops, self.f.number(0), totals.spoiled
        norm, overflowed = self.measure(totals.gradients, totals.divisor)
        if self.editor is not None:
            # An edit such as a clamp can hide an overflow, so the first look counts too.
            seen = ops.cast(overflowed, "float32")
            spoiled = seen if spoiled is None else spoiled + seen
            shown = self.unscaled(totals.gradients, totals.divisor)
            returned = self.editor(shown)
            edited = self.edited(shown if returned is None else returned)
            totals.certain = [*totals.certain, *(w for w in edited if w not in totals.gradients)]
            totals.gradients, totals.divisor = edited, self.f.number(1)
            norm, overflowed = self.measure(totals.gradients, totals.divisor)
        overflow = ops.negate(ops.isfinite(norm))
        if spoiled is not None:
            overflow, overflowed = (
                ops.either(overflow, ops.max(spoiled) > zero),
                ops.either(overflowed, spoiled > zero),
            )
        return norm, overflow, overflowed

    def _apply(self, totals: Totals, norm: Tensor, updates: Tensor, applied: Tensor) -> None:
        f, clip = self.f, self.f.number(1)
        if self.policy.clip_norm is not None:
            clip = CLIP_RULES[self.policy.clip_rule](f, norm, f.number(self.policy.clip_norm))
        multiplier = f.div(clip, totals.divisor)
        doubts = totals.doubts(f.ops, self.weights)
        known = {w: self.backend.peek(flag) for w, flag in doubts.items()}
        gradients = {w: g for w, g in totals.gradients.items() if known.get(w) is not False}
        used = {w: flag for w, flag in doubts.items() if known[w] is None}

        def apply(gate: Tensor | None) -> None:
            for updater in self.updaters:
                # Sums outlive a gated update, and edited gradients are the user's tensors.
                last = (
                    updater is self.updaters[-1]
                    and self.editor is None
                    and (self.window is None or gate is None)
                )
                updater.apply(
                    Change(gradients, multiplier, used=used, updates=updates, gate=gate, disposable=last)
                )
            if self.average is not None:
                self.average.follow(gate)

        self.backend.when(applied, apply)

    def _next_scale(self, totals: Totals, applied: Tensor, skipped: Tensor, outside: Tensor | None) -> None:
        ops = self.backend.ops
        old = {name: cell.read() for name, cell in self.scale_cells.items()}
        new: dict[str, Tensor] = {}
        gave_up = ops.constant(False, "bool")
        if outside is None:
            moves = ops.either(applied, skipped)
            if not self.rule.backoff_on_bad_loss:
                moves = ops.both(moves, ops.negate(totals.bad_loss))
            gave_up = ops.both(moves, self.rule.gives_up(ops, old, skipped))
            proposed = dict(self.rule.advance(ops, old, skipped))
            # Whatever the rule, the scale stays in float32's normal range.
            scale = proposed["scale"]
            normal = ops.both(ops.isfinite(scale), scale >= self.f.number(checks.FLOAT32_TINY))
            proposed["scale"] = ops.where(normal, scale, old["scale"])
            new = {name: ops.where(moves, proposed[name], old[name]) for name in old}
        self.alarms.advance(
            applied=applied,
            skipped=skipped,
            bad_loss=ops.both(skipped, totals.bad_loss),
            gave_up=gave_up,
            scale=old["scale"] if outside is None else outside,
        )
        for name, value in new.items():
            self.scale_cells[name].write(value)

    def _fields(
        self,
        totals: Totals,
        applied: Tensor,
        skipped: Tensor,
        norm: Tensor,
        overflowed: Tensor,
        rate: Tensor,
        outside_scale: Tensor | None,
    ) -> Fields:
        """A report's values. None is a view of a cell or a shared constant: users keep and change them."""
        ops = self.backend.ops
        return {
            "loss": totals.loss,
            "applied": ops.both(applied, totals.due),
            "skipped": ops.both(skipped, totals.due),
            "forward_fault": ops.both(skipped, totals.bad_loss),
            "scale": ops.abs(self._scale_in_use(outside_scale)),
            "grad_norm": ops.abs(norm),
            "lr": rate,
            "overflowed": overflowed,
            "alarms": self.alarms.vector(),
        }


def _initial_state(policy: Policy) -> dict[str, float | int]:
    state = dict(policy.scale_rule.initial_state())
    state["scale"] = checks.scale(
        f"The scale in {type(policy.scale_rule).__name__}.initial_state", state.get("scale")
    )
    return state
