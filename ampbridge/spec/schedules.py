"""Learning rate schedules that give the same values on every backend.

A schedule is a factor on the optimizer's learning rate. It is a function of the number of updates applied
so far, so it has no state and does not advance on a skipped step.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Ops, Tensor


class Schedule(ABC):
    """The base class of learning rate schedules. Pass one to `MixedPrecision` as `scheduler`."""

    @abstractmethod
    def factor(self, ops: Ops, updates: Tensor) -> Tensor:
        """Compute the factor on the learning rate for the next update.

        Args:
            ops: The tensor operations to compute with. Select with `ops.where` and do not branch on a
                tensor's value, so that the schedule also runs in a graph.
            updates: The number of updates applied so far, as a float64 scalar.

        Returns:
            The factor, as a float64 scalar.
        """


@dataclass(frozen=True)
class _WarmupThenDecay(Schedule):
    warmup_steps: int
    total_steps: int
    _: KW_ONLY
    end_factor: float = 0.0
    decay_from_start: bool = False

    def __post_init__(self) -> None:
        checks.settle(
            self,
            warmup_steps=checks.integer("warmup_steps", self.warmup_steps, least=0),
            total_steps=checks.integer("total_steps", self.total_steps, least=1),
            end_factor=checks.number("end_factor", self.end_factor, least=0),
            decay_from_start=checks.flag("decay_from_start", self.decay_from_start),
        )
        if self.warmup_steps >= self.total_steps:
            raise SettingError(
                f"warmup_steps ({self.warmup_steps}) must be below total_steps ({self.total_steps})."
            )

    @abstractmethod
    def _remaining(self, ops: Ops, progress: Tensor) -> Tensor:
        """The shape of the decay, which falls from 1 to 0 as `progress` rises from 0 to 1."""

    def factor(self, ops: Ops, updates: Tensor) -> Tensor:
        def number(value: float) -> Tensor:
            return ops.constant(value, "float64")

        start = 0 if self.decay_from_start else self.warmup_steps
        progress = (updates - number(start)) / number(self.total_steps - start)
        decayed = number(self.end_factor) + number(1 - self.end_factor) * self._remaining(ops, progress)
        decayed = ops.where(updates < number(self.total_steps), decayed, number(self.end_factor))
        warming = updates / number(max(self.warmup_steps, 1))
        return ops.where(updates < number(self.warmup_steps), warming, decayed)


@dataclass(frozen=True)
class WarmupPolynomial(_WarmupThenDecay):
    """A linear warm-up from 0, followed by a polynomial decay to `end_factor`.

    Args:
        warmup_steps: The number of updates over which the factor rises from 0 to 1.
        total_steps: The number of updates, warm-up included, after which the factor stays at `end_factor`.
        power: The exponent in `(1 - progress) ** power`. The default of 1 decays linearly.
        end_factor: The final learning rate, as a fraction of the optimizer's.
        decay_from_start: Whether to measure the decay's progress from update 0, as BERT's recipe does. By
            default it is measured from the end of the warm-up.

    Example:
        >>> schedule = WarmupPolynomial(warmup_steps=100, total_steps=1000, power=2)
        >>> schedule.power, schedule.end_factor
        (2.0, 0.0)
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settle(self, power=checks.number("power", self.power, above=0))

    def _remaining(self, ops: Ops, progress: Tensor) -> Tensor:
        left = ops.constant(1, "float64") - progress
        return left if self.power == 1 else ops.exp(ops.log(left) * ops.constant(self.power, "float64"))


@dataclass(frozen=True)
class WarmupCosine(_WarmupThenDecay):
    """A linear warm-up from 0, followed by a cosine decay to `end_factor`.

    Args:
        warmup_steps: The number of updates over which the factor rises from 0 to 1.
        total_steps: The number of updates, warm-up included, after which the factor stays at `end_factor`.
        end_factor: The final learning rate, as a fraction of the optimizer's.
        decay_from_start: Whether to measure the decay's progress from update 0, as BERT's recipe does. By
            default it is measured from the end of the warm-up.

    Example:
        >>> WarmupCosine(warmup_steps=100, total_steps=1000, end_factor=0.1)
        WarmupCosine(warmup_steps=100, total_steps=1000, end_factor=0.1, decay_from_start=False)
    """

    def _remaining(self, ops: Ops, progress: Tensor) -> Tensor:
        half = ops.constant(0.5, "float64")
        return half + half * ops.cos(progress * ops.constant(math.pi, "float64"))
