"""Neutral optimizers: one formula on every backend.

An optimizer here holds settings only. Its moments and its count of updates belong to the run.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ampbridge.spec import checks
from ampbridge.spec.arithmetic import Arithmetic
from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Ops, Tensor

Formula: TypeAlias = Callable[[Tensor, Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]
"""Elementwise: (weight, gradient, slots) to (weight, slots)."""


@dataclass(frozen=True)
class Group:
    """Other settings for the weights whose names match `params`. The first group that matches counts."""

    params: Sequence[str]
    _: KW_ONLY
    lr_scale: float = 1.0
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        checks.settle(
            self,
            params=checks.words("Group params", self.params),
            lr_scale=checks.number("lr_scale", self.lr_scale, least=0),
        )
        if self.weight_decay is not None:
            checks.settle(self, weight_decay=checks.number("weight_decay", self.weight_decay, least=0))


class Optimizer(ABC):
    """What the neutral optimizers share. Only `lr` may change once one is made."""

    def __init__(
        self,
        lr: float,
        weight_decay: float,
        params: Sequence[str] | None,
        groups: Sequence[Group],
        spare_norms_and_biases: bool,
    ) -> None:
        if not isinstance(groups, list | tuple) or not all(isinstance(g, Group) for g in groups):
            raise SettingError(f"groups must be a list of optim.Group; got {checks.shown(groups)}.")
        self._followers: list[weakref.WeakMethod[Callable[[float], None]]] = []
        self.lr = lr
        self.weight_decay = checks.number("weight_decay", weight_decay, least=0)
        self.params = None if params is None else checks.words("params", params)
        self.groups = tuple(groups)
        self.spare_norms_and_biases = checks.flag("spare_norms_and_biases", spare_norms_and_biases)
        self._sealed = True

    def __setattr__(self, name: str, value: object) -> None:
        # A traced graph would go on with the old value, so a change is refused everywhere.
        if name not in ("lr", "_lr") and getattr(self, "_sealed", False):
            raise SettingError(f"Only lr can be set on an existing optimizer, not {name}; make a new one.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_followers": []}

    def __repr__(self) -> str:
        settings = {"lr": self.lr} | {k: v for k, v in vars(self).items() if not k.startswith("_")}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"

    @property
    def lr(self) -> float:
        """The rate before any schedule. A new value reaches graphs that are already traced."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        if not isinstance(value, int | float) and hasattr(value, "__iter__") and not hasattr(value, "dtype"):
            raise SettingError("A neutral optimizer takes the rate first, and no parameters: AdamW(lr=1e-3).")
        rate = checks.number("lr", value, least=0)
        for reference in self._followers:
            if follower := reference():
                follower(rate)
        self._lr = rate

    def follow_lr(self, method: Callable[[float], None]) -> None:
        """Have a run's bound method called with each new rate, for as long as that run lives."""
        self._followers[:] = [*(f for f in self._followers if f()), weakref.WeakMethod(method)]

    @property
    @abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The names of the float32 tensors kept per weight. They start at zero."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """The formula's name; a checkpoint loads only into the same kind."""

    @abstractmethod
    def formula(self, f: Arithmetic, lr: Tensor, weight_decay: float, count: Tensor) -> Formula:
        """The update numbered `count`, from 1."""


class SGD(Optimizer):
    """g += weight_decay * w;  v = momentum * v + g;  w -= lr * (g + momentum * v if nesterov else v)"""

    def __init__(
        self,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        params: Sequence[str] | None = None,
        groups: Sequence[Group] = (),
        spare_norms_and_biases: bool = False,
    ) -> None:
        self.momentum = checks.number("momentum", momentum, least=0, below=1)
        self.nesterov = checks.flag("nesterov", nesterov)
        if nesterov and not momentum:
            raise SettingError("nesterov=True needs a momentum above 0.")
        super().__init__(lr, weight_decay, params, groups, spare_norms_and_biases)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    @property
    def kind(self) -> str:
        return "SGD"

    def formula(self, f: Arithmetic, lr: Tensor, weight_decay: float, count: Tensor) -> Formula:
        def update(w: Tensor, g: Tensor, slots: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            if weight_decay:
                g = f.add(g, f.mul(w, f.number(weight_decay)))
            if self.momentum:
                momentum = f.number(self.momentum)
                velocity = f.add(f.mul(slots[0], momentum), g)
                g = f.add(g, f.mul(velocity, momentum)) if self.nesterov else velocity
                slots = (velocity,)
            return f.sub(w, f.mul(g, lr)), slots

        return update


class _Variant(NamedTuple):
    eps: float
    correction: str
    always_decoupled: bool
    adamw_decay: float


_VARIANTS = {
    "torch": _Variant(1e-8, "moments", False, 0.01),
    "paddle": _Variant(1e-8, "moments", False, 0.01),
    "keras": _Variant(1e-7, "rate", True, 0.004),
    "fairseq": _Variant(1e-8, "rate", True, 0.0),
    "bert": _Variant(1e-6, "none", True, 0.01),
}


class Adam(Optimizer):
    """Adam, in the form that `variant` names. With c1 = 1 - beta1^t and c2 = 1 - beta2^t:

    torch, paddle:   w -= lr * (m / c1) / (sqrt(v / c2) + eps)
    keras, fairseq:  w -= lr * (sqrt(c2) / c1) * m / (sqrt(v) + eps)
    bert:            w -= lr * m / (sqrt(v) + eps)

    The first two add the weight decay to the gradient; the others subtract lr * weight_decay * w.
    """

    _is_adamw: ClassVar[bool] = False

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | None = None,
        weight_decay: float | None = None,
        *,
        variant: str = "torch",
        params: Sequence[str] | None = None,
        groups: Sequence[Group] = (),
        spare_norms_and_biases: bool | None = None,
    ) -> None:
        self.variant = checks.choice("variant", variant, _VARIANTS)
        defaults = _VARIANTS[variant]
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise SettingError(f"betas must be two numbers, such as (0.9, 0.999); got {checks.shown(betas)}.")
        self.betas = tuple(checks.number("betas", beta, least=0, below=1) for beta in betas)
        self.eps = checks.number("eps", defaults.eps if eps is None else eps, least=checks.FLOAT32_TINY)
        if weight_decay is None:
            weight_decay = defaults.adamw_decay if self._is_adamw else 0.0
        spare = variant == "bert" if spare_norms_and_biases is None else spare_norms_and_biases
        super().__init__(lr, weight_decay, params, groups, spare)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("m", "v")

    @property
    def kind(self) -> str:
        return f"{'AdamW' if self._is_adamw else 'Adam'} ({self.variant})"

    @property
    def decoupled(self) -> bool:
        return self._is_adamw or _VARIANTS[self.variant].always_decoupled

    def formula(self, f: Arithmetic, lr: Tensor, weight_decay: float, count: Tensor) -> Formula:
        ops, correction = f.ops, _VARIANTS[self.variant].correction
        rate, root_c2 = lr, None
        if correction != "none":
            c1, c2 = (_bias_correction(ops, beta, count) for beta in self.betas)
            rate, root_c2 = f.div(lr, c1), f.sqrt(c2)
            if correction == "rate":
                rate, root_c2 = f.mul(rate, root_c2), None
        shrink = f.mul(lr, f.number(weight_decay))

        def update(w: Tensor, g: Tensor, slots: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            if weight_decay and not self.decoupled:
                g = f.add(g, f.mul(w, f.number(weight_decay)))
            m = f.blend(slots[0], g, self.betas[0])
            v = f.blend(slots[1], f.mul(g, g), self.betas[1])
            spread = f.sqrt(v) if root_c2 is None else f.div(f.sqrt(v), root_c2)
            change = f.mul(f.div(m, f.add(spread, f.number(self.eps))), rate)
            if weight_decay and self.decoupled:
                change = f.add(change, f.mul(w, shrink))
            return f.sub(w, change), (m, v)

        return update


class AdamW(Adam):
    """Adam whose weight decay is decoupled in every variant, and on by default except in fairseq's."""

    _is_adamw = True


def _bias_correction(ops: Ops, beta: float, count: Tensor) -> Tensor:
    """1 - beta^count, worked out in float64: float32 would lose most digits of 1 - 0.999."""
    if beta == 0:
        return ops.constant(1, "float32")
    power = ops.exp(ops.cast(count, "float64") * ops.constant(math.log(beta), "float64"))
    return ops.narrow(ops.constant(1, "float64") - power)
