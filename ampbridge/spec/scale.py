"""Loss scale rules, which decide how the loss scale changes after each optimizer step.

A rule is a pure function from one state to the next. It selects between tensors with `ops.where` and never
branches on their values, so the same code runs eagerly and in a graph. With gradient accumulation, a step
here means a whole accumulation window.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, TypeAlias

from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Ops, Tensor

ScaleState: TypeAlias = Mapping[str, Tensor]


class ScaleRule(ABC):
    """The base class of loss scale rules. Subclass it to write your own, and pass that as `loss_scale`.

    Write the subclass as a frozen dataclass, so that a policy file can store its settings. Whatever a rule
    returns, the scale stays within float32's normal range. docs/scalers.md has a complete example.
    """

    kind: ClassVar[str] = "custom"
    """The rule's name in policy files and checkpoints."""

    backoff_on_bad_loss: bool = False
    """Whether a loss that is infinite or NaN before scaling is passed to `advance` as an overflow."""

    @abstractmethod
    def initial_state(self) -> dict[str, float | int]:
        """Give the rule's state at the start of training.

        Returns:
            Scalars by name, one of which must be `scale`. A float is stored as float32 and an int as int32.
        """

    @abstractmethod
    def advance(self, ops: Ops, state: ScaleState, overflow: Tensor) -> ScaleState:
        """Compute the state after one optimizer step.

        Args:
            ops: The tensor operations to compute with.
            state: The state before the step, as scalar tensors under the names of `initial_state`.
            overflow: A bool scalar that says whether the step was skipped for an overflow.

        Returns:
            The next state, with the same names and types.
        """

    def gives_up(self, ops: Ops, state: ScaleState, overflow: Tensor) -> Tensor:
        """Decide whether this step aborts training. By default none does.

        Args:
            ops: The tensor operations to compute with.
            state: The state before the step.
            overflow: A bool scalar that says whether the step was skipped for an overflow.

        Returns:
            A bool scalar. If it is true, the run raises `TrainingAborted`.
        """
        return ops.constant(False, "bool")


@dataclass(frozen=True)
class StaticScale(ScaleRule):
    """A constant loss scale. Steps whose gradients overflow are still skipped.

    Args:
        value: The loss scale, a positive number in float32's normal range.

    Example:
        >>> StaticScale(128).initial_state()
        {'scale': 128.0}
    """

    kind: ClassVar[str] = "static"
    value: float

    def __post_init__(self) -> None:
        checks.settle(self, value=checks.scale("StaticScale value", self.value))

    def initial_state(self) -> dict[str, float | int]:
        return {"scale": self.value}

    def advance(self, ops: Ops, state: ScaleState, overflow: Tensor) -> ScaleState:
        return state


@dataclass(frozen=True)
class DynamicScale(ScaleRule):
    """Dynamic loss scaling: the scale backs off when gradients overflow, and grows while they do not.

    This is the default for float16, and every preset is an instance of it. It keeps three counters: the
    `streak` of steps without an overflow, the overflows held against the scale (`strikes`), and the steps
    since the last growth or backoff (`age`).

        streak  = -growth_delay if overflow else streak + 1
        strikes = strikes + overflow;  age = age + 1
        grow    = not overflow and streak >= growth_interval
        back    = overflow and strikes >= hysteresis and strikes / age >= tolerance
        scale   = scale * growth_factor if grow, up to max_scale;
                  scale * backoff_factor if back, down to min_scale

    A growth resets the streak, and a growth or a backoff resets the age.

    Args:
        init_scale: The initial loss scale.
        growth_factor: The factor by which the scale grows.
        backoff_factor: The factor by which the scale backs off.
        growth_interval: The number of consecutive steps without an overflow after which the scale grows.
        min_scale: The lowest scale. None means 2^-14, or `init_scale` if that is lower.
        max_scale: The highest scale. None means 2^32, or `init_scale` if that is higher.
        clamp_at_max: Whether a growth that would pass `max_scale` stops at it. Otherwise the scale stays.
        growth_delay: Extra steps without an overflow that a growth needs after the start or an overflow.
        hysteresis: The number of strikes that a backoff needs.
        forgive_on: What resets the strikes: any step without an overflow (`"clean"`), a `"growth"`, or
            nothing (`"never"`).
        rearm: Whether a backoff also resets the strikes.
        tolerance: The lowest ratio of strikes to age at which the scale backs off.
        abort_scale: Abort training on a backoff from this scale or a lower one. None never aborts.
        abort_strikes: Abort training when there are more strikes than this. None never aborts.
        backoff_on_bad_loss: Whether a loss that is infinite or NaN before scaling counts as an overflow.
        init_streak: The initial streak, for resuming from another scaler's state.
        init_strikes: The initial strikes, for the same purpose.
        dialect: The name of the preset that made this rule, if one did.

    Example:
        >>> rule = DynamicScale(init_scale=1024, growth_interval=500)
        >>> rule.initial_state()
        {'scale': 1024.0, 'streak': 0, 'strikes': 0, 'age': 0}
    """

    kind: ClassVar[str] = "dynamic"
    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    _: KW_ONLY
    min_scale: float | None = None
    max_scale: float | None = None
    clamp_at_max: bool = False
    growth_delay: int = 0
    hysteresis: int = 1
    forgive_on: str = "clean"
    rearm: bool = False
    tolerance: float = 0.0
    abort_scale: float | None = None
    abort_strikes: int | None = None
    backoff_on_bad_loss: bool = False
    init_streak: int = 0
    init_strikes: int = 0
    dialect: str | None = None

    def __post_init__(self) -> None:
        start = checks.scale("init_scale", self.init_scale)
        floor = checks.scale("min_scale", min(2.0**-14, start) if self.min_scale is None else self.min_scale)
        ceiling = checks.scale("max_scale", max(2.0**32, start) if self.max_scale is None else self.max_scale)
        if floor > ceiling:
            raise SettingError(f"min_scale ({floor:g}) is above max_scale ({ceiling:g}); lower or swap it.")
        # Presets are exempt, since several of the original scalers accept an initial scale out of bounds.
        if self.dialect is None and not floor <= start <= ceiling:
            raise SettingError(
                f"init_scale ({start:g}) must lie between min_scale ({floor:g}) and max_scale ({ceiling:g})."
            )
        if not isinstance(self.dialect, str | None):
            raise SettingError(f"dialect must be a preset's name or None; got {checks.shown(self.dialect)}.")
        checks.settle(
            self,
            init_scale=start,
            min_scale=floor,
            max_scale=ceiling,
            growth_factor=checks.number("growth_factor", self.growth_factor, least=1),
            backoff_factor=checks.number("backoff_factor", self.backoff_factor, above=0, most=1),
            growth_interval=checks.integer("growth_interval", self.growth_interval, least=1),
            clamp_at_max=checks.flag("clamp_at_max", self.clamp_at_max),
            growth_delay=checks.integer("growth_delay", self.growth_delay, least=0),
            hysteresis=checks.integer("hysteresis", self.hysteresis, least=1),
            forgive_on=checks.choice("forgive_on", self.forgive_on, ("clean", "growth", "never")),
            rearm=checks.flag("rearm", self.rearm),
            tolerance=checks.number("tolerance", self.tolerance, least=0),
            backoff_on_bad_loss=checks.flag("backoff_on_bad_loss", self.backoff_on_bad_loss),
            init_streak=checks.integer("init_streak", self.init_streak, least=0),
            init_strikes=checks.integer("init_strikes", self.init_strikes, least=0),
        )
        if self.abort_scale is not None:
            checks.settle(self, abort_scale=checks.number("abort_scale", self.abort_scale, least=0))
        if self.abort_strikes is not None:
            checks.settle(self, abort_strikes=checks.integer("abort_strikes", self.abort_strikes, least=0))

    def initial_state(self) -> dict[str, float | int]:
        streak = self.init_streak - self.growth_delay
        return {"scale": self.init_scale, "streak": streak, "strikes": self.init_strikes, "age": 0}

    def advance(self, ops: Ops, state: ScaleState, overflow: Tensor) -> ScaleState:
        zero, one = ops.constant(0, "int32"), ops.constant(1, "int32")
        streak = ops.where(overflow, ops.constant(-self.growth_delay, "int32"), state["streak"] + one)
        grow = streak >= ops.constant(self.growth_interval, "int32")  # An overflow has left it at 0 or less.
        strikes, age, back = self._count_overflow(ops, state, overflow)

        scale = state["scale"]
        ceiling = ops.constant(self.max_scale or checks.FLOAT32_MAX, "float32")
        floor = ops.constant(self.min_scale or checks.FLOAT32_TINY, "float32")
        up = scale * ops.constant(self.growth_factor, "float32")
        up = ops.where(up <= ceiling, up, ceiling if self.clamp_at_max else scale)
        down = ops.at_least(scale * ops.constant(self.backoff_factor, "float32"), floor)

        if self.forgive_on == "clean":
            strikes = ops.where(overflow, strikes, zero)
        elif self.forgive_on == "growth":
            strikes = ops.where(grow, zero, strikes)
        if self.rearm:
            strikes = ops.where(back, zero, strikes)
        return {
            "scale": ops.where(grow, up, ops.where(back, down, scale)),
            "streak": ops.where(grow, zero, streak),
            "strikes": strikes,
            "age": ops.where(ops.either(grow, back), zero, age),
        }

    def gives_up(self, ops: Ops, state: ScaleState, overflow: Tensor) -> Tensor:
        abort = ops.constant(False, "bool")
        if self.abort_scale is None and self.abort_strikes is None:
            return abort
        strikes, _, back = self._count_overflow(ops, state, overflow)
        if self.abort_scale is not None:
            abort = ops.both(back, state["scale"] <= ops.constant(self.abort_scale, "float32"))
        if self.abort_strikes is not None:
            abort = ops.either(abort, strikes > ops.constant(self.abort_strikes, "int32"))
        return abort

    def _count_overflow(self, ops: Ops, state: ScaleState, overflow: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The strikes and the age with this step counted, and whether the scale backs off."""
        strikes = ops.tally(state["strikes"], overflow)
        age = state["age"] + ops.constant(1, "int32")
        back = overflow
        if self.hysteresis > 1:
            back = ops.both(overflow, strikes >= ops.constant(self.hysteresis, "int32"))
        if self.tolerance:
            share = ops.narrow(ops.cast(strikes, "float64") / ops.cast(age, "float64"))
            back = ops.both(back, share >= ops.constant(self.tolerance, "float32"))
        return strikes, age, back
