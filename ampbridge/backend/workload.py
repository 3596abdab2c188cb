"""How a plugin takes part in `ampbridge verify`. docs/verify.md defines each workload's model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ampbridge.spec.ops import Array
from ampbridge.spec.optim import Optimizer
from ampbridge.spec.policy import Policy


@dataclass(frozen=True)
class Workload:
    """All that one run starts from.

    Args:
        name: Which model to build, such as `bert`.
        settings: What the shapes do not tell, such as the number of attention heads.
        state: Weights and running statistics. Linear weights are (in, out), and convolution kernels are
            (out, in, height, width).
        batches: The data of each step.
        policy: The policy to train under.
        optimizer: The neutral optimizer to train with.
    """

    name: str
    settings: Mapping[str, float]
    state: Mapping[str, Array]
    batches: Sequence[tuple[Array, ...]]
    policy: Policy
    optimizer: Optimizer


class Trainer(ABC):
    """A workload's model in one mode, trained through ampbridge's public interface."""

    note: str = ""
    """What the table should add to the mode's name, such as the compiler used."""

    @abstractmethod
    def step(self, batch: tuple[Array, ...]) -> tuple[float, bool, float]:
        """Train on one `batch`, and return the report's loss, skipped and scale."""

    @abstractmethod
    def state(self) -> dict[str, Array]:
        """Return the master weights and running statistics, named and laid out as in `Workload.state`."""
