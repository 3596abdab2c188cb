"""The loss scale's state, which its rule advances after each window."""

from ampbridge.backend import Tensor
from ampbridge.spec import checks
from ampbridge.spec.scale import DynamicScale, ScaleRule, StaticScale
from ampbridge.training.state import RunState


class LossScale:
    def __init__(self, state: RunState) -> None:
        self._backend, rule = state.backend, state.policy.scale_rule
        self.rule = rule
        initial = dict(rule.initial_state())
        initial["scale"] = checks.scale(
            f"The scale in {type(rule).__name__}.initial_state", initial.get("scale")
        )
        self._cells = {
            name: state.add(f"scale/{name}", (), "int32" if isinstance(value, int) else "float32", value)
            for name, value in initial.items()
        }
        # What is known of the built-in rules spares a step some operations.
        self._is_constant = type(rule).advance is StaticScale.advance
        self._is_bounded = type(rule).advance is DynamicScale.advance
        self._may_give_up = type(rule).gives_up is not ScaleRule.gives_up
        if type(rule) is DynamicScale:
            self._may_give_up = rule.abort_scale is not None or rule.abort_strikes is not None

    def read(self) -> Tensor:
        return self._cells["scale"].read()

    def advance(self, overflow: Tensor, moves: Tensor | None) -> Tensor:
        """Follow the rule if `moves` holds or is None, and return whether the rule gives up."""
        ops, old = self._backend.ops, {name: cell.read() for name, cell in self._cells.items()}
        gave_up = ops.constant(False, "bool")
        if self._may_give_up:
            gave_up = self.rule.gives_up(ops, old, overflow)
            gave_up = gave_up if moves is None else ops.both(moves, gave_up)
        if self._is_constant:
            return gave_up
        new = dict(self.rule.advance(ops, old, overflow))
        if not self._is_bounded:  # Whatever the rule, the scale stays in float32's normal range.
            scale = new["scale"]
            normal = ops.both(ops.isfinite(scale), scale >= ops.constant(checks.FLOAT32_TINY, "float32"))
            new["scale"] = ops.where(normal, scale, old["scale"])
        # A user's rule may return one cell's value for another, so its results are always copied.
        if moves is not None or not self._is_bounded:
            gate = ops.constant(True, "bool") if moves is None else moves
            new = {name: ops.where(gate, new[name], old[name]) for name in old}
        self._backend.write_all(list(self._cells.values()), [new[name] for name in old])
        return gave_up
