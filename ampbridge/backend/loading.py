"""Loading in two phases: every array is checked first, so that a bad one leaves nothing half loaded."""

from collections.abc import Callable, Mapping

import numpy as np

from ampbridge.backend.state import Cell
from ampbridge.spec.errors import CheckpointError
from ampbridge.spec.formats import HALF_TYPES
from ampbridge.spec.ops import Array, Shape


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(repr(name[:200]) for name in names[:5]) + more


def check_arrays(expected: Mapping[str, tuple[Shape, str]], arrays: Mapping[str, Array], what: str) -> None:
    """Require that saved arrays have exactly the expected names, shapes and types.

    Args:
        expected: Each name's shape and type. Half types are saved as float32.
        arrays: What the checkpoint holds.
        what: What to call one of them in an error, such as "optimizer state".

    Raises:
        CheckpointError: If they differ.
    """
    missing = [name for name in expected if name not in arrays]
    surplus = [name for name in arrays if name not in expected]
    faults = [f"lacks the {what} {_listed(missing)}"] if missing else []
    faults += [f"holds the {what} {_listed(surplus)}, for which this run has no place"] if surplus else []
    if faults:
        raise CheckpointError(f"it {', and '.join(faults)}")
    for name, (shape, dtype) in expected.items():
        array = arrays[name]
        if array.shape != shape:
            raise CheckpointError(f"its {what} {name!r} has the shape {array.shape}, not {shape}")
        wanted = np.dtype("float32" if dtype in HALF_TYPES else dtype)
        if array.dtype != wanted:
            raise CheckpointError(f"its {what} {name!r} is {array.dtype}, not {wanted}")


def cells_loader(cells: Mapping[str, Cell], arrays: Mapping[str, Array], what: str) -> Callable[[], None]:
    """Check saved arrays against cells, as `check_arrays` does, and load nothing yet.

    Args:
        cells: The cells by name.
        arrays: What the checkpoint holds.
        what: What to call one of them in an error.

    Returns:
        The action that loads them.
    """
    check_arrays({name: (cell.full_shape, cell.dtype) for name, cell in cells.items()}, arrays, what)

    def load() -> None:
        for name, cell in cells.items():
            cell.load(arrays[name])

    return load
