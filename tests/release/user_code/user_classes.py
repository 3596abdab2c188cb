"""A user's own scale rule, optimizer and schedule, written against the release. It is also a plugin."""

from dataclasses import dataclass

from ampbridge import ScaleRule, optim
from ampbridge.backend import hookimpl


@dataclass(frozen=True)
class Creeping(ScaleRule):
    kind = "creeping"
    rate: float = 1.25

    def initial_state(self):
        return {"scale": 256.0, "windows": 0}

    def advance(self, ops, state, overflow):
        factor = ops.where(overflow, ops.constant(0.5, "float32"), ops.constant(self.rate, "float32"))
        return {"scale": state["scale"] * factor, "windows": state["windows"] + ops.constant(1, "int32")}


class Adagrad(optim.Optimizer):
    slots = ("squares",)
    kind = "Adagrad"

    def __init__(self, lr):
        super().__init__(lr, 0.0, None, (), False)

    def formula(self, f, lr, weight_decay, count):
        def update(w, g, slots):
            squares = f.add(slots[0], f.mul(g, g))
            return f.sub(w, f.div(f.mul(g, lr), f.add(f.sqrt(squares), f.number(1e-6)))), (squares,)

        return update


@dataclass(frozen=True)
class Harmonic(optim.Schedule):
    def factor(self, ops, updates):
        one = ops.constant(1, "float64")
        return one / (updates + one)


@hookimpl
def ampbridge_scale_rules():
    return [Creeping]
