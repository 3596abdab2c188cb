"""A backend's first job: giving access to the models' tensors, and making new state beside them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Self

from ampbridge.backend.optimizers import NativeOptimizer
from ampbridge.backend.state import Buffer, Cell, Weight
from ampbridge.spec.ops import Array, Ops, Shape


class ModelAccess(ABC):
    """The models' weights and buffers, and the run's set-up and end."""

    ops: Ops
    weights: Sequence[Weight]
    """All floating-point parameters, frozen ones too, in the model's own order."""
    inherited: Mapping[Weight, Weight] = MappingProxyType({})
    """In a `successor`: for each weight whose parameter the earlier backend had too, that backend's weight."""
    changes_while_tracing: bool = False
    """Whether a `successor` can take over in the middle of a trace, after the forward pass has built a layer."""

    @abstractmethod
    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        """Return an adapter for the framework's own `optimizer` and `scheduler`, or raise an AmpError."""

    @abstractmethod
    def install(self) -> None:
        """Prepare the models and the adapted optimizers. Every check has passed by now."""

    @abstractmethod
    def restore(self, values: Mapping[Weight, Array]) -> None:
        """Host. Undo `install`, and put these float32 `values` into the models' parameters.

        A frozen weight already has its value, and looking that up costs a copy.
        """

    @abstractmethod
    def cell(self, name: str, shape: Shape, dtype: str, fill: float = 0) -> Cell:
        """Return new state of this `shape` and `dtype`, filled with `fill`. `name` is any unique text."""

    def cell_like(self, name: str, weight: Weight) -> Cell:
        """Return new float32 zeros under `name`, shaped and sharded as `weight` is."""
        return self.cell(name, weight.stored.shape, "float32")

    def attach_state(self, cells: Callable[[], Mapping[str, Cell]]) -> None:  # noqa: B027 - it is optional
        """Receive `cells`, a function that lists every cell of the run by key, the models' own included.

        Override it if the framework handles all state at once, to fetch it in one call or to pass it
        through a compiled function.
        """

    @abstractmethod
    def buffers(self) -> Sequence[Buffer]:
        """Traced. Return the models' buffers as they are now."""

    def buffers_revision(self) -> int | None:
        """Traced. Return a number that stays the same while the `buffers` keep their shapes and types.

        It saves an eager step from asking each of them. None promises nothing, and a trace must get None.
        """
        return None

    @abstractmethod
    def check_models(self) -> None:
        """Raise an AmpError if a weight was added, replaced, resized, moved or unfrozen since set-up.

        After `refusals.model_changed`, `unfrozen` or `optimizer_changed`, the core asks for a `successor`.
        """

    def successor(self, trained: Collection[str]) -> Self | None:
        """Host. Inspect the models as they are now, and return a backend that can take this one's place.

        The core sets it up as it does a first backend, and hands it this one's cells for the weights that
        it has `inherited`. Nothing may change before its `install`, which also takes over from this
        backend: `restore` is not called on this one.

        A weight that was trainable stays so, and keeps its separate master weight. An adapted optimizer
        keeps its state for the inherited weights whose shape is the same, and a parameter that has
        replaced another under the same name takes that one's place in it.

        Args:
            trained: The names of further weights to treat as trainable although they are frozen now,
                because a checkpoint holds their moments.

        Returns:
            The new backend, or None if models cannot change here, as in a finished graph.

        Raises:
            AmpError: If the models cannot be trained as they are now.
        """
        return None

    def frozen_now(self) -> Collection[Weight]:
        """Return the trainable weights that the user has frozen since. They get no gradients."""
        return ()

    def on_host(self) -> AbstractContextManager[object]:
        """Return a context in which "Host" methods work even while the user's own function is traced."""
        return nullcontext()
