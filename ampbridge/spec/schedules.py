"""Neutral schedules: a factor on the optimizer's rate, as a function of the updates applied so far."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Ops, Tensor


class Schedule(ABC):
    @abstractmethod
    def factor(self, ops: Ops, updates: Tensor) -> Tensor:
        """The factor for the update that follows `updates` applied ones. Both are float64 scalars."""


@dataclass(frozen=True)
class _WarmupThenDecay(Schedule):
    warmup_steps: int
    total_steps: int
    _: KW_ONLY
    end_factor: float = 0.0
    decay_from_start: bool = False
    """Count the decay from step 0 as BERT's recipe does, not from the end of the warm-up."""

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
        """Falls from 1 to 0 as `progress` rises from 0 to 1."""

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
    """Rises linearly from 0, then falls as (1 - progress)^power to `end_factor`."""

    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settle(self, power=checks.number("power", self.power, above=0))

    def _remaining(self, ops: Ops, progress: Tensor) -> Tensor:
        left = ops.constant(1, "float64") - progress
        return left if self.power == 1 else ops.exp(ops.log(left) * ops.constant(self.power, "float64"))


@dataclass(frozen=True)
class WarmupCosine(_WarmupThenDecay):
    """Rises linearly from 0, then falls along half a cosine to `end_factor`."""

    def _remaining(self, ops: Ops, progress: Tensor) -> Tensor:
        half = ops.constant(0.5, "float64")
        return half + half * ops.cos(progress * ops.constant(math.pi, "float64"))
