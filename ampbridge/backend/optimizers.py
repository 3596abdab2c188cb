"""What an optimizer is handed, and the adapter for a framework's own optimizers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ampbridge.backend.state import Cell, Weight
from ampbridge.spec.ops import Array, Tensor


class Gradients(Mapping[Weight, Tensor]):
    """An update's unscaled and clipped float32 gradients, each computed when it is looked up.

    A fused kernel takes `scaled` and `multiplier` instead, and saves a pass over the memory.

    Args:
        scaled: The gradients as the backward pass or the accumulation left them.
        multiplier: The scalar that unscales and clips them.
        unscale: Applies the multiplier to one of them, in the run's arithmetic.
        disposable: Whether nothing reads `scaled` after this optimizer, so that it may be overwritten.
    """

    def __init__(
        self,
        scaled: Mapping[Weight, Tensor],
        multiplier: Tensor,
        unscale: Callable[[Tensor], Tensor],
        *,
        disposable: bool,
    ) -> None:
        self.scaled, self.multiplier, self._unscale = scaled, multiplier, unscale
        self.disposable = disposable

    def __getitem__(self, weight: Weight) -> Tensor:
        return self._unscale(self.scaled[weight])

    def __contains__(self, weight: object) -> bool:
        return weight in self.scaled

    def __iter__(self) -> Iterator[Weight]:
        return iter(self.scaled)

    def __len__(self) -> int:
        return len(self.scaled)


class NativeOptimizer(ABC):
    """A framework's own optimizer, with its own scheduler if it has one. Making one changes nothing."""

    kind: str
    """Framework and class, such as `torch.AdamW`. A checkpoint loads only into the same kind."""
    weights: Sequence[Weight]
    """The trainable weights that it updates."""

    @abstractmethod
    def rate(self) -> Tensor:
        """Traced. Return the next update's float32 learning rate, before a neutral schedule's factor."""

    @abstractmethod
    def apply(
        self,
        gradients: Gradients,
        factor: Tensor | None,
        gate: Tensor | None,
        used: Mapping[Weight, Tensor],
    ) -> None:
        """Traced. Update each weight's `master`, or else its `stored`, and advance the scheduler.

        Args:
            gradients: The gradients of the weights to update.
            factor: If given, it multiplies the learning rate.
            gate: If it is given and false, nothing may change, moments and counters included.
            used: Flags for the weights that may have had no gradient in this window. Where a flag is
                false, the weight and its moments stay as they are.
        """

    @abstractmethod
    def state(self) -> tuple[dict[str, Array], Any]:
        """Host. Return its state as arrays, keyed by `Weight.name` and the like, and JSON for the rest."""

    @abstractmethod
    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        """Host. Check `arrays` and `rest`, as `state` gave them, and return the action that loads them.

        Raises:
            CheckpointError: If they do not fit this optimizer.
        """

    def first_state(self, weights: Mapping[Weight, Array | None]) -> dict[str, Array]:
        """Host. Return the arrays that `loader` needs for `weights`, which were frozen when it was saved.

        Each comes with the value that it is about to get, or with None if it keeps its own.
        """
        return {}

    def state_cells(self) -> Mapping[str, Cell]:
        """Return the cells that hold its state, if it keeps any in cells, for `Backend.attach_state`."""
        return {}
