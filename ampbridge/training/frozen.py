"""Checkpoints and frozen weights: leaving them out, and loading after weights were frozen or unfrozen."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Array, Cell, Weight
from ampbridge.backend.state import StateEntry
from ampbridge.spec import checks
from ampbridge.spec.errors import CheckpointError
from ampbridge.training.state import RunState, reordered
from ampbridge.training.step import Step


def _digest(cell: Cell) -> str:
    digest = hashlib.sha256(str(cell.full_shape).encode())
    digest.update(np.ascontiguousarray(cell.numpy()).data)
    return digest.hexdigest()[:32]


def digests(state: RunState) -> dict[str, str]:
    """A digest of each weight that the run has never trained, by its key. One is on the host at a time."""
    cells = {f"weight/{w.name}": cell for w, cell in state.masters.cells.items() if not w.trainable}
    cells |= {f"buffer/{buffer.name}": buffer.cell for buffer in state.backend.buffers() if buffer.frozen}
    return {key: _digest(cell) for key, cell in cells.items()}


def require_whole(header: Mapping[str, Any]) -> None:
    if header.get("left_out"):
        raise CheckpointError(
            "it was saved with frozen=False, and its frozen weights can be checked only in the same framework "
            "and under the same names. Load it there, and save it whole"
        )


def without_left_out(entries: Sequence[StateEntry], header: Mapping[str, Any]) -> list[StateEntry]:
    """Check that the model has the weights that a checkpoint left out, and return the other entries."""
    left_out, cells = header.get("left_out", {}), {entry.key: entry.cell for entry in entries}
    for key, digest in left_out.items():
        if key not in cells or _digest(cells[key]) != digest:
            fault = "differs in this model" if key in cells else "is not in this model"
            raise CheckpointError(
                f"it was saved with frozen=False, and its frozen weight {checks.shown(key.partition('/')[2])} "
                f"{fault}. Load the same base model first, in the same type"
            )
    return [entry for entry in entries if entry.key not in left_out]


def frozen_since(state: RunState, header: Mapping[str, Any]) -> set[str]:
    """The names of the weights that a checkpoint holds moments for, and that this run has never trained."""
    return {w.name for w in state.backend.weights if not w.trainable} & set(header.get("trainable", ()))


def cannot_wake(names: set[str]) -> str:
    """Why a run whose state has a fixed structure may refuse a checkpoint that trains these weights."""
    return (
        f" It trains {checks.shown(min(names))}, which is frozen in this run, whose state cannot grow. "
        "Load it into a run that trains the same weights."
    )


def add_unfrozen(
    step: Step, header: Mapping[str, Any], arrays: dict[str, Array], entries: Sequence[StateEntry]
) -> list[Weight]:
    """Give a checkpoint's `arrays` a first state for the weights that it has frozen and this run trains."""
    state, ours = step.state, [w.name for w in step.weights]
    places = {name: place for place, name in enumerate(header.get("trainable", ours))}
    if list(places) == ours:
        return []
    unfrozen = {w: None for w in step.weights if w.name not in places}
    for entry in entries:
        saved = arrays.get(entry.key)
        if entry.transfer == "per_weight" and saved is not None and saved.shape[-1:] == (len(places),):
            arrays[entry.key] = reordered(saved, [places.get(name) for name in ours])
        elif entry.weight in unfrozen and entry.weight is not None and entry.group != "weight":
            if entry.transfer == "like_weight":
                value = arrays.get(f"weight/{entry.weight.name}")
                arrays[entry.key] = state.masters.cells[entry.weight].numpy() if value is None else value
            else:
                replicas = arrays.get("window/loss", np.zeros(1)).shape[:1] if entry.per_replica else ()
                arrays[entry.key] = np.zeros((*replicas, *entry.cell.full_shape), np.float32)
    for group, optimizer in state.native_optimizers.items():
        first = optimizer.first_state(
            {w: arrays.get(f"weight/{w.name}") for w in optimizer.weights if w in unfrozen}
        )
        arrays |= {f"{group}/{name}": array for name, array in first.items()}
    return list(unfrozen)


def move_statistics(arrays: dict[str, Array], entries: Sequence[StateEntry]) -> None:
    """Version 1 may hold the running statistics of Keras on torch as frozen weights. They are buffers."""
    keys = {entry.key for entry in entries}
    for name in (entry.name for entry in entries if entry.group == "buffer" and entry.key not in arrays):
        if f"weight/{name}" in arrays and f"weight/{name}" not in keys:
            value = arrays.pop(f"weight/{name}")
            arrays |= {key: value for key in (f"buffer/{name}", f"undo/{name}") if key in keys}
