"""Saving and loading the registry's entries. docs/checkpoints.md describes the format.

Loading has two phases. Everything is checked first, so that a bad checkpoint leaves nothing half loaded.
"""

import functools
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Array, check_arrays
from ampbridge.backend.layout import pieces_to_json
from ampbridge.backend.state import StateEntry
from ampbridge.layouts import translating
from ampbridge.layouts.differences import warn
from ampbridge.spec import checks
from ampbridge.spec.errors import CheckpointError
from ampbridge.training.state import RunState
from ampbridge.training.step import Step

FORMAT = "ampbridge.checkpoint"
VERSION = 1


def _settings(step: Step) -> dict[str, Any]:
    """What must be the same to resume. Other settings, such as the clipping limit, may change."""
    return {
        "dtype": step.policy.dtype,
        "level": step.policy.level,
        "master_weights": step.policy.master_weights,
        "loss_scale": step.rule.kind,
        "optimizer": [updater.kind for updater in step.updaters],
    }


def _saved(state: RunState, mid_window: bool) -> list[StateEntry]:
    return [e for e in state.entries() if e.saved == "always" or (mid_window and e.saved == "mid_window")]


def collect(step: Step, framework: str) -> dict[str, Any]:
    state = step.state
    mid_window = step.accumulator is not None and int(step.accumulator.position.numpy()) > 0
    arrays = {entry.key: _read(state, entry) for entry in _saved(state, mid_window)}
    if mid_window:
        arrays |= step.rollback.saved()
    optimizers = []
    for index, updater in enumerate(step.updaters):
        own, rest = updater.state()
        arrays |= {f"optimizer{index}/{name}": array for name, array in own.items()}
        optimizers.append(rest)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "framework": framework,
        "settings": _settings(step),
        "open_window": step.policy.accumulate if mid_window else None,
        "optimizers": optimizers,
        "pieces": pieces_to_json(step.backend.pieces()),
        "trainable": [w.name for w in state.trainable],
    }
    return {"header": json.dumps(header)} | {key: np.asarray(array) for key, array in arrays.items()}


def _read(state: RunState, entry: StateEntry) -> Array:
    if not entry.per_replica:
        return entry.cell.numpy()
    return np.stack(state.apart.collect(entry.cell) if state.apart else [entry.cell.numpy()])


def _write(state: RunState, entry: StateEntry, array: Array) -> None:
    if not entry.per_replica:
        entry.cell.load(array)
        return
    count = state.apart.count if state.apart else 1
    # Replicas are averaged in the end, so another number of them can each go on from the mean.
    values = [np.asarray(value) for value in (array if len(array) == count else [array.mean(axis=0)] * count)]
    if state.apart:
        state.apart.distribute(entry.cell, values)
    else:
        entry.cell.load(values[0])


def restore(
    step: Step, saved: Mapping[str, Any], source: str, framework: str, mapping: Mapping[Any, Any] | None
) -> None:
    """`framework` is this run's. Another's checkpoint, or one with a mapping, is translated first."""
    cautions: list[str] = []
    try:
        header = _header(saved)
        across = header.get("framework") != framework
        moving = across or mapping is not None
        if moving:
            translating.require_neutral(header, [o.kind for o in step.state.native_optimizers.values()])
        _check_settings(step, header)
        arrays, mid_window = _arrays(saved), header.get("open_window") is not None
        entries = _saved(step.state, mid_window) + (step.rollback.entries() if mid_window else [])
        if moving:
            pieces = step.backend.pieces()
            arrays, cautions = translating.translate(header, arrays, entries, pieces, mapping, across)
        actions = _plan(step, header, arrays, entries)
    except CheckpointError as error:
        raise CheckpointError(
            f"Cannot load {source}: {str(error).rstrip('.')}. Nothing was loaded."
        ) from error
    warn(cautions, stacklevel=5)
    for action in actions:
        action()
    if mid_window:
        step.rollback.load(arrays)
    else:
        _end_window(step.state)
    step.after_load()


def _end_window(state: RunState) -> None:
    for entry in state.entries():
        if entry.saved == "mid_window":
            zeros = np.zeros(entry.cell.full_shape, entry.cell.dtype)
            _write(state, entry, zeros[None] if entry.per_replica else zeros)


def _header(saved: Mapping[str, Any]) -> dict[str, Any]:
    try:
        header = json.loads(saved["header"])
        known, version = header["format"] == FORMAT, header["version"]
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(
            "it has no ampbridge header, so amp.save or amp.state_dict did not make it"
        ) from error
    if not known:
        raise CheckpointError(f"it is a {checks.shown(header['format'])}, not a checkpoint")
    if version != VERSION:
        raise CheckpointError(
            f"it has format version {checks.shown(version)}, and this ampbridge reads {VERSION}; upgrade it"
        )
    if not isinstance(header.get("settings"), dict) or not isinstance(header.get("optimizers"), list):
        raise CheckpointError("its header lacks the settings or the optimizers")
    return dict(header)


def _check_settings(step: Step, header: Mapping[str, Any]) -> None:
    for name, ours in _settings(step).items():
        theirs = header["settings"].get(name)
        if theirs != ours:
            raise CheckpointError(
                f"it was saved with {name}={checks.shown(theirs)}, and this run has {ours!r}"
            )
    if len(header["optimizers"]) != len(step.updaters):
        raise CheckpointError("its header lacks the state of an optimizer")
    if header.get("open_window") not in (None, step.accumulator and step.policy.accumulate):
        raise CheckpointError(
            f"it was saved in mid-window with accumulate={checks.shown(header['open_window'])}, "
            f"and this run has {step.policy.accumulate}"
        )


def _arrays(saved: Mapping[str, Any]) -> dict[str, Array]:
    for key, value in saved.items():
        if key != "header" and not isinstance(value, np.ndarray | np.generic):
            raise CheckpointError(f"its entry {checks.shown(key)} is not a NumPy array")
    return {str(key): np.asarray(value) for key, value in saved.items() if key != "header"}


def _plan(
    step: Step, header: Mapping[str, Any], arrays: Mapping[str, Array], entries: Sequence[StateEntry]
) -> list[Callable[[], None]]:
    """Check every array, and return the actions that load them."""
    theirs: dict[str, dict[str, Array]] = {}
    for key, array in arrays.items():
        theirs.setdefault(key.partition("/")[0], {})[key.partition("/")[2]] = array
    ours: dict[str, list[StateEntry]] = {"weight": [], "buffer": [], "average": []}
    for entry in entries:
        ours.setdefault(entry.group, []).append(entry)
    for group, members in ours.items():
        _check_group(group, members, theirs.pop(group, {}))
    scale = arrays["scale/scale"]
    if not checks.FLOAT32_TINY <= float(scale) <= checks.FLOAT32_MAX:
        raise CheckpointError(f"its loss scale is {scale}, which is not a positive finite number")

    actions: list[Callable[[], None]] = [
        functools.partial(_write, step.state, e, arrays[e.key]) for e in entries if e.saved != "never"
    ]
    for index, (updater, rest) in enumerate(zip(step.updaters, header["optimizers"], strict=True)):
        actions.append(updater.loader(theirs.pop(f"optimizer{index}", {}), rest))
    if theirs:
        raise CheckpointError(
            f"it holds entries under {checks.shown(min(theirs))}, which this run does not use"
        )
    return actions


def _check_group(group: str, entries: Sequence[StateEntry], arrays: Mapping[str, Array]) -> None:
    lengths = [len(array) for array in arrays.values() if array.ndim]
    replicas = (max(1, statistics.mode(lengths or [1])),)
    expected = {e.name: (replicas * e.per_replica + e.cell.full_shape, e.cell.dtype) for e in entries}
    check_arrays(expected, arrays, translating.entry_noun(group))
