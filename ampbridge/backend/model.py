"""A backend's first job: giving access to the models' tensors, and making new state beside them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from ampbridge.backend.optimizers import NativeOptimizer
from ampbridge.backend.state import Buffer, Cell, Weight
from ampbridge.spec.ops import Array, Ops, Shape


class ModelAccess(ABC):
    """The models' weights and buffers, and the run's set-up and end."""

    ops: Ops
    weights: Sequence[Weight]
    """All floating-point parameters, frozen ones too, in the model's own order."""

    @abstractmethod
    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        """Return an adapter for the framework's own `optimizer` and `scheduler`, or raise an AmpError."""

    @abstractmethod
    def install(self) -> None:
        """Prepare the models and the adapted optimizers. Every check has passed by now."""

    @abstractmethod
    def restore(self, values: Mapping[Weight, Array]) -> None:
        """Host. Undo `install`, and put these float32 `values` into the models' parameters."""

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

    @abstractmethod
    def check_models(self) -> None:
        """Raise an AmpError if a weight was added, replaced, moved or unfrozen since set-up."""
