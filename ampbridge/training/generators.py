"""Putting back every random generator that a forward pass may draw from."""

import random
from collections.abc import Callable

import numpy as np

from ampbridge.backend import Array, Backend, Cell


def save_generators(backend: Backend) -> Callable[[], None]:
    """Return a function that puts back those of Python, NumPy, the framework and the models' own layers."""
    pythons, numpys, restore_frameworks = random.getstate(), np.random.get_state(), backend.save_generators()
    seeds = {b.cell: b.cell.numpy() for b in backend.buffers() if b.random}

    def restore() -> None:
        random.setstate(pythons)
        np.random.set_state(numpys)
        restore_frameworks()
        put_back(seeds)

    return restore


def put_back(values: dict[Cell, Array]) -> list[Cell]:
    """Write those values that have changed, since a framework may count writes, and return their cells."""
    changed = [cell for cell, value in values.items() if cell.numpy().tobytes() != value.tobytes()]
    for cell in changed:
        cell.load(values[cell])
    return changed
