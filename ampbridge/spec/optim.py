"""Neutral optimizers: SGD, Adam and AdamW, each written once so that every backend computes the same update.

An optimizer here holds only its settings. The moments and the count of updates belong to `MixedPrecision`,
so one optimizer object can serve several training runs.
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
from ampbridge.spec.formats import canonical
from ampbridge.spec.ops import Ops, Tensor

Formula: TypeAlias = Callable[[Tensor, Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]
"""An elementwise update, from (weight, gradient, slots) to (new weight, new slots)."""


@dataclass(frozen=True)
class Group:
    """A parameter group: a different learning rate or weight decay for some of an optimizer's parameters.

    A parameter that matches several groups belongs to the first of them.

    Args:
        params: Names of parameters, or shell patterns such as `"head.*"`. Each must match a parameter
            of the model, which may be frozen for now.
        lr_scale: A factor on the optimizer's learning rate.
        weight_decay: The group's weight decay. None keeps what the optimizer would have used.

    Example:
        >>> optimizer = AdamW(lr=1e-4, groups=[Group("head.*", lr_scale=10)])
        >>> optimizer.groups
        (Group(params=('head.*',), lr_scale=10.0, weight_decay=None),)
    """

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
    """The base class of the neutral optimizers. Only `lr` can be changed after construction.

    A subclass sets its own attributes before it calls this constructor, and implements `slots`, `kind`
    and `formula`.

    Args:
        lr: The learning rate.
        weight_decay: The weight decay coefficient.
        params: Names or shell patterns of the parameters to update. None means all trainable parameters.
        groups: Parameter groups with their own learning rate or weight decay.
        spare_norms_and_biases: Whether to exempt normalisation layers and biases from weight decay.
    """

    moments: str = "float32"
    """The type that the slots are stored in. Only `Adam` and `AdamW` have another."""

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
        # A graph that is already traced would keep the old value, so the change is refused in every mode.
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
        """The learning rate before any schedule. Setting it also reaches graphs that are already traced."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        if not isinstance(value, int | float) and hasattr(value, "__iter__") and not hasattr(value, "dtype"):
            raise SettingError(
                "A neutral optimizer takes the learning rate first, and no parameters: AdamW(lr=1e-3)."
            )
        lr = checks.number("lr", value, least=0)
        for reference in self._followers:
            if follower := reference():
                follower(lr)
        self._lr = lr

    def follow_lr(self, method: Callable[[float], None]) -> None:
        """Subscribe to changes of the learning rate.

        Args:
            method: A bound method, which is called with each new learning rate. It is held weakly, so the
                optimizer does not keep a finished training run alive.
        """
        self._followers[:] = [*(f for f in self._followers if f()), weakref.WeakMethod(method)]

    @property
    @abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The names of the float32 state tensors kept for each parameter. They start at zero."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """The name of the update rule. A checkpoint loads only into an optimizer of the same kind."""

    @abstractmethod
    def formula(self, f: Arithmetic, lr: Tensor, weight_decay: float, count: Tensor) -> Formula:
        """Build the elementwise function that computes one update.

        Args:
            f: The float32 arithmetic to compute in. Use it for every operation, so that the formula gives
                the same bits on every backend under `arithmetic="exact"`.
            lr: The learning rate as a float32 scalar, with the schedule and the group's factor applied.
            weight_decay: The weight decay of the parameters being updated.
            count: The number of this update as an int32 scalar, starting at 1. Skipped steps do not count.

        Returns:
            A function from `(weight, gradient, slots)` to `(new weight, new slots)`. The gradient is already
            unscaled and clipped, and the slots are in the order of `slots`.
        """


def change_of(optimizer: Optimizer, f: Arithmetic, lr: Tensor, weight_decay: float, count: Tensor) -> Formula:
    """Build a function that gives what `optimizer.formula` subtracts from the weight, in place of the new weight.

    Args:
        optimizer: A neutral optimizer. If it has a formula of its own, the result is the difference of two weights.
        f: As in `Optimizer.formula`, like `lr`, `weight_decay` and `count`.

    Returns:
        A function from `(weight, gradient, slots)` to `(change, new slots)`.
    """
    if isinstance(optimizer, SGD | Adam) and type(optimizer).formula in (SGD.formula, Adam.formula):
        return optimizer._change(f, lr, weight_decay, count)
    return _subtracting(f, optimizer.formula(f, lr, weight_decay, count))


def _subtracting(f: Arithmetic, inner: Formula) -> Formula:
    def update(w: Tensor, g: Tensor, slots: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        result, slots = inner(w, g, slots)
        return f.sub(w, result), slots

    return update


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

        g = g + weight_decay * w
        v = momentum * v + g
        w = w - lr * (g + momentum * v if nesterov else v)

    Args:
        lr: The learning rate.
        momentum: The momentum factor, at least 0 and below 1.
        nesterov: Whether to use Nesterov momentum. It needs a momentum above 0.
        weight_decay: The L2 penalty, which is added to the gradient.
        params: Names or shell patterns of the parameters to update. None means all trainable parameters.
        groups: Parameter groups with their own learning rate or weight decay.
        spare_norms_and_biases: Whether to exempt normalisation layers and biases from weight decay.

    Example:
        >>> optimizer = SGD(lr=0.1, momentum=0.9)
        >>> optimizer.lr = 0.01  # takes effect at the next update
        >>> optimizer.lr, optimizer.slots
        (0.01, ('velocity',))
    """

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
        return _subtracting(f, self._change(f, lr, weight_decay, count))

    def _change(self, f: Arithmetic, lr: Tensor, weight_decay: float, count: Tensor) -> Formula:
        def update(w: Tensor, g: Tensor, slots: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            if weight_decay:
                g = f.add(g, f.mul(w, f.number(weight_decay)))
            if self.momentum:
                momentum = f.number(self.momentum)
                velocity = f.add(f.mul(slots[0], momentum), g)
                g = f.add(g, f.mul(velocity, momentum)) if self.nesterov else velocity
                slots = (velocity,)
            return f.mul(g, lr), slots

        return update


class _Variant(NamedTuple):
    eps: float
    correction: str
    """Where the bias correction is applied: to the `moments`, to the `step_size`, or `none`."""
    always_decoupled: bool
    adamw_decay: float


_VARIANTS = {
    "torch": _Variant(1e-8, "moments", False, 0.01),
    "paddle": _Variant(1e-8, "moments", False, 0.01),
    "keras": _Variant(1e-7, "step_size", True, 0.004),
    "fairseq": _Variant(1e-8, "step_size", True, 0.0),
    "bert": _Variant(1e-6, "none", True, 0.01),
}


class Adam(Optimizer):
    """Adam, in the form that one of several frameworks gives it.

    The variants differ in where they correct the moments' bias. With c1 = 1 - beta1^t and c2 = 1 - beta2^t:

        torch, paddle:   w -= lr * (m / c1) / (sqrt(v / c2) + eps)
        keras, fairseq:  w -= lr * (sqrt(c2) / c1) * m / (sqrt(v) + eps)
        bert:            w -= lr * m / (sqrt(v) + eps)

    The `torch` and `paddle` variants add the weight decay to the gradient, as an L2 penalty. The others
    decouple it, and subtract `lr * weight_decay * w` from the weight.

    Args:
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: The term added to the denominator. None means the variant's default: 1e-7 for `keras`, 1e-6
            for `bert` and 1e-8 for the others.
        weight_decay: The weight decay coefficient. None means 0.
        variant: `"torch"`, `"paddle"`, `"keras"`, `"fairseq"` or `"bert"`.
        params: Names or shell patterns of the parameters to update. None means all trainable parameters.
        groups: Parameter groups with their own learning rate or weight decay.
        spare_norms_and_biases: Whether to exempt normalisation layers and biases from weight decay. None
            means True for `bert` and False for the others.
        moments: `float32`, or `bfloat16` for half the memory. The second moment is then rounded stochastically, so
            that it still decays, and the first beta may be at most 0.99.

    Example:
        >>> Adam(lr=1e-3).eps, Adam(lr=1e-3, variant="keras").eps
        (1e-08, 1e-07)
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
        moments: str = "float32",
    ) -> None:
        self.variant = checks.choice("variant", variant, _VARIANTS)
        defaults = _VARIANTS[variant]
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise SettingError(f"betas must be two numbers, such as (0.9, 0.999); got {checks.shown(betas)}.")
        self.betas = tuple(checks.number("betas", beta, least=0, below=1) for beta in betas)
        self.eps = checks.number("eps", defaults.eps if eps is None else eps, least=checks.FLOAT32_TINY)
        if weight_decay is None:
            weight_decay = defaults.adamw_decay if self._is_adamw else 0.0
        if checks.choice("moments", canonical(moments), ("float32", "bfloat16")) != "float32":
            self.moments = "bfloat16"
            if self.betas[0] > 0.99:
                raise SettingError(
                    "A bfloat16 first moment would stop decaying at a beta above 0.99. Use float32."
                )
        spare = variant == "bert" if spare_norms_and_biases is None else spare_norms_and_biases
        super().__init__(lr, weight_decay, params, groups, spare)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("m", "v")

    @property
    def kind(self) -> str:
        small = "" if self.moments == "float32" else f", {self.moments} moments"
        return f"{'AdamW' if self._is_adamw else 'Adam'} ({self.variant}{small})"

    @property
    def decoupled(self) -> bool:
        """Whether the weight decay is applied to the weight directly, and not added to the gradient."""
        return self._is_adamw or _VARIANTS[self.variant].always_decoupled

    def formula(self, f: Arithmetic, lr: Tensor, weight_decay: float, count: Tensor) -> Formula:
        return _subtracting(f, self._change(f, lr, weight_decay, count))

    def _change(self, f: Arithmetic, lr: Tensor, weight_decay: float, count: Tensor) -> Formula:
        ops, correction = f.ops, _VARIANTS[self.variant].correction
        step_size, root_c2 = lr, None
        if correction != "none":
            c1, c2 = (_bias_correction(ops, beta, count) for beta in self.betas)
            step_size, root_c2 = f.div(lr, c1), f.sqrt(c2)
            if correction == "step_size":
                step_size, root_c2 = f.mul(step_size, root_c2), None
        decay_per_step = f.mul(lr, f.number(weight_decay))

        def update(w: Tensor, g: Tensor, slots: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            if weight_decay and not self.decoupled:
                g = f.add(g, f.mul(w, f.number(weight_decay)))
            m = f.blend(slots[0], g, self.betas[0])
            v = f.blend(slots[1], f.mul(g, g), self.betas[1])
            root_v = f.sqrt(v) if root_c2 is None else f.div(f.sqrt(v), root_c2)
            change = f.mul(f.div(m, f.add(root_v, f.number(self.eps))), step_size)
            if weight_decay and self.decoupled:
                change = f.add(change, f.mul(w, decay_per_step))
            return change, (m, v)

        return update


class AdamW(Adam):
    """Adam with decoupled weight decay in every variant.

    Args:
        lr, betas, eps, variant, params, groups, spare_norms_and_biases, moments: As for `Adam`.
        weight_decay: The weight decay coefficient. None means the variant's default: 0.004 for `keras`,
            0 for `fairseq` and 0.01 for the others.

    Example:
        >>> optimizer = AdamW(lr=1e-4, variant="bert")
        >>> optimizer.weight_decay, optimizer.spare_norms_and_biases
        (0.01, True)
    """

    _is_adamw = True


def _bias_correction(ops: Ops, beta: float, count: Tensor) -> Tensor:
    """1 - beta^count, computed in float64 because float32 would lose most digits of 1 - 0.999."""
    if beta == 0:
        return ops.constant(1, "float32")
    return ops.narrow(ops.one_minus_exp(ops.cast(count, "float64") * ops.constant(math.log(beta), "float64")))
