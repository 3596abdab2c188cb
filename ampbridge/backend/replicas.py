"""What the step needs from a framework's distributed engine. ampbridge has no transport of its own.

Every method is collective: all replicas call it, in the same order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

from ampbridge.backend.state import Cell, Weight
from ampbridge.spec.ops import Array, Shape, Tensor

Fold: TypeAlias = Callable[[Weight, Tensor | None], Tensor]
"""From a weight's own gradient on this replica, or None, to the float32 tensor to send in its place."""


class Replicas(ABC):
    """An adapter for the framework's data-parallel engine."""

    count: int
    """The number of replicas."""
    is_first: bool
    """Whether this process is the one that writes files and logs."""
    overlaps: bool = False
    """Whether the engine reduces gradients during the backward pass. Such a backend runs updates eagerly."""

    @abstractmethod
    def mean(self, vector: Tensor, when: Tensor | None) -> Tensor:
        """Traced. A float32 vector's mean over the replicas, with the same bits on each.

        Where `when` is given and false, nothing should cross the network, and the result is not used.
        """

    @abstractmethod
    def mean_gradients(self, gradients: Mapping[Weight, Tensor], when: Tensor | None) -> dict[Weight, Tensor]:
        """Traced. Like `mean`, in the half type on the wire if the policy says so.

        It takes whole float32 gradients, and returns this replica's shard where weights are sharded.
        """

    def across_shards(self, vector: Tensor) -> Tensor:
        """Traced. The sum over the shards of figures that were taken from this replica's shard."""
        return vector

    def forward(self, reducing: bool) -> AbstractContextManager[None]:
        """If it `overlaps`: surrounds a forward pass, and says whether its backward pass will reduce."""
        return nullcontext()

    def backward(self, fold: Fold | None) -> AbstractContextManager[None]:
        """If it `overlaps`: surrounds `Backend.backward`, which without a fold returns whole local gradients.

        With one, the fold is called once for each trainable weight, and the results' means are returned.
        """
        return nullcontext()

    @abstractmethod
    def own_cell(self, name: str, shape: Shape, dtype: str) -> Cell:
        """New state of zeros, whose value differs from replica to replica."""

    @abstractmethod
    def collect(self, cell: Cell) -> list[Array]:
        """Host. Every replica's value of an `own_cell`, in order."""

    @abstractmethod
    def distribute(self, cell: Cell, values: Sequence[Array]) -> None:
        """Host. The inverse of `collect`."""

    @abstractmethod
    def share_text(self, text: str) -> list[str]:
        """Host. Every process's text, in order. Nothing is pickled."""
