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
        """Traced. Return a float32 `vector`'s mean over the replicas, with the same bits on each.

        Where `when` is given and false, nothing should cross the network, and the result is not used.
        """

    @abstractmethod
    def mean_gradients(self, gradients: Mapping[Weight, Tensor], when: Tensor | None) -> dict[Weight, Tensor]:
        """Traced. Return the means of whole float32 `gradients`. `when` is as in `mean`.

        They travel in the half type if the policy says so. Where weights are sharded, the result is this
        replica's shard.
        """

    def across_shards(self, vector: Tensor) -> Tensor:
        """Traced. Return the sum over all shards of a `vector` that was computed from this replica's."""
        return vector

    def forward(self, reducing: bool) -> AbstractContextManager[None]:
        """Return the context of a forward pass. `reducing` says whether its backward pass will reduce.

        Only an engine that `overlaps` needs it.
        """
        return nullcontext()

    def backward(self, fold: Fold | None) -> AbstractContextManager[None]:
        """Return the context of `Backend.backward`. Only an engine that `overlaps` needs it.

        Without a `fold`, that pass returns this replica's whole gradients. With one, it calls the fold once for
        each trainable weight, and returns the means of the results.
        """
        return nullcontext()

    @abstractmethod
    def own_cell(self, name: str, shape: Shape, dtype: str) -> Cell:
        """Return zeros of this `name`, `shape` and `dtype`, in a cell that each replica keeps for itself."""

    @abstractmethod
    def collect(self, cell: Cell) -> list[Array]:
        """Host. Return every replica's value of `cell`, which is an `own_cell`, in order."""

    @abstractmethod
    def distribute(self, cell: Cell, values: Sequence[Array]) -> None:
        """Host. Undo `collect`: give `cell` on each replica its entry of `values`."""

    @abstractmethod
    def share_text(self, text: str) -> list[str]:
        """Host. Return every process's `text`, in order. Nothing is pickled."""
