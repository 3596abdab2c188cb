"""How a plugin takes part in `ampbridge verify`. docs/verify.md defines each workload's model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ampbridge.spec.ops import Array
from ampbridge.spec.optim import Optimizer
from ampbridge.spec.policy import Policy


@dataclass(frozen=True)
class Workload:
    """All that one run starts from."""

    name: str
    settings: Mapping[str, float]
    """What the shapes do not tell, such as the number of attention heads."""
    state: Mapping[str, Array]
    """Weights and running statistics. Linear weights are (in, out), kernels (out, in, height, width)."""
    batches: Sequence[tuple[Array, ...]]
    policy: Policy
    optimizer: Optimizer


class Trainer(ABC):
    """A workload's model in one mode, trained through ampbridge's public interface."""

    note: str = ""
    """What the table should add to the mode's name, such as the compiler used."""

    @abstractmethod
    def step(self, batch: tuple[Array, ...]) -> tuple[float, bool, float]:
        """Train on one batch; return the report's loss, skipped and scale."""

    @abstractmethod
    def state(self) -> dict[str, Array]:
        """Masters and running statistics, named and laid out as in `Workload.state`."""
