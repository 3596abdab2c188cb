"""The models' tensors as NumPy arrays, for tools that follow a run or move weights."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ampbridge.backend import Array, Backend, Cell, Piece, Shape, Tensor
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.training.state import RunState


class ModelState:
    """Reads and writes a run's master weights and buffers on the host. `MixedPrecision.model_state` is one.

    Where weights are sharded, every replica must make the same calls.

    Args:
        current: Returns the run's state, which is another after the models have changed.
    """

    def __init__(self, current: Callable[[], RunState]) -> None:
        self._current = current

    @property
    def _state(self) -> RunState:
        return self._current()

    @property
    def backend(self) -> Backend:
        """The run's backend, for a tool that runs the models itself."""
        return self._current().backend

    @property
    def is_sharded(self) -> bool:
        """Whether this replica holds only a part of some weight."""
        return any(w.stored.shape != w.stored.full_shape for w in self.backend.weights)

    def _cells(self) -> dict[str, Cell]:
        return {
            entry.name: entry.cell for entry in self._state.entries() if entry.group in ("weight", "buffer")
        }

    def names(self) -> list[str]:
        """List the tensors.

        Returns:
            The names of the weights and then of the buffers, in the model's own order.
        """
        return list(self._cells())

    def shapes(self) -> dict[str, Shape]:
        """Measure the weights.

        Returns:
            The shape of each weight by name.
        """
        return {weight.name: weight.stored.full_shape for weight in self.backend.weights}

    def pieces(self) -> Sequence[Piece]:
        """Describe the tensors in terms that all frameworks share.

        Returns:
            One `ampbridge.backend.Piece` for each tensor of each layer.
        """
        return self.backend.pieces()

    def counters(self) -> dict[str, Shape]:
        """Find the whole-number buffers, such as torch's count of batches, but not a generator's state.

        Returns:
            Their shapes by name.
        """
        return {n: c.full_shape for n, c in self._state.rolled_back().items() if "float" not in c.dtype}

    def read(self, names: Collection[str]) -> dict[str, Array]:
        """Copy tensors to the host.

        Args:
            names: The weights and buffers to read.

        Returns:
            Their values by name, in the model's own order and layout. Half types come as float32.
        """
        cells = self._cells()
        checks.known_keys("The model", names, cells, "tensor")
        with self.backend.outside():
            return {n: np.asarray(c.numpy(), order="C") for n, c in cells.items() if n in names}

    def write(self, values: Mapping[str, Array]) -> None:
        """Replace tensors.

        Args:
            values: New values by name, as `read` gives them.
        """
        cells = self._cells()
        checks.known_keys("The model", values, cells, "tensor")
        for name, value in values.items():
            if np.shape(value) != cells[name].full_shape:
                raise SettingError(f"{name!r} has the shape {cells[name].full_shape}, not {np.shape(value)}.")
        owed = {weight.name: cell for weight, cell in self._state.compensations.items()}
        with self.backend.outside():
            for name, cell in cells.items():
                if name in values:
                    if name in owed:  # What a replaced value has lost is not owed to the new one.
                        owed[name].load(np.where(cell.numpy() == values[name], owed[name].numpy(), 0))
                    cell.load(values[name])

    def to_numpy(self, tensor: Tensor) -> Array | None:
        """Wait for the value of one of the framework's tensors.

        Args:
            tensor: The tensor, such as a field of a report.

        Returns:
            Its value, or None if it is part of a graph.
        """
        with self.backend.outside():
            return self.backend.to_numpy(tensor)
