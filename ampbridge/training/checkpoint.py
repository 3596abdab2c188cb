"""Saving and loading the registry's entries. docs/checkpoints.md describes the format.

Loading has two phases. Everything is checked first, so that a bad checkpoint leaves nothing half loaded.
"""

import json
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Array, Piece, check_arrays
from ampbridge.backend.layout import pieces_to_json
from ampbridge.backend.state import StateEntry
from ampbridge.files.parsing import BeyondLimit, parse_json
from ampbridge.layouts import translating
from ampbridge.layouts.differences import warn
from ampbridge.spec import checks
from ampbridge.spec.errors import AmpWarning, CheckpointError
from ampbridge.training import compensations, dropout
from ampbridge.training import frozen as frozen_weights
from ampbridge.training.run import Run
from ampbridge.training.state import RunState
from ampbridge.training.step import Step

FORMAT = "ampbridge.checkpoint"
VERSIONS = (1, 2)
"""A checkpoint that needs nothing of version 2 is written as version 1, which every release reads."""
_RENAMED = (
    "The saved run and this one knew some weights by other names at set-up, so the patterns of the optimizer and "
    "of the policy may now select other layers. Write them for the present names, or repeat the change to the "
    "model between set-up and load."
)


def _settings(step: Step) -> dict[str, Any]:
    """What must be the same to resume. Other settings, such as the clipping limit, may change."""
    return {
        "dtype": step.policy.dtype,
        "level": step.policy.level,
        "master_weights": step.policy.master_weights,
        "loss_scale": step.policy.scale_rule.kind,
        "optimizer": [updater.kind for updater in step.updaters],
    }


def _saved(state: RunState, mid_window: bool) -> list[StateEntry]:
    return [e for e in state.entries() if e.saved != "never" and (mid_window or e.saved != "mid_window")]


def _renamed(state: RunState) -> dict[str, str]:
    """The first name of each weight that has got another during the run."""
    return {w.name: first for w, (first, _) in state.first_seen.items() if first != w.name}


def collect(step: Step, framework: str, *, frozen: bool) -> dict[str, Any]:
    state, accumulator = step.state, step.accumulator
    step.alarms.counters.settle()
    mid_window = accumulator is not None and int(accumulator.position.numpy()) > 0
    digests = {} if frozen else frozen_weights.digests(state)
    entries = [entry for entry in _saved(state, mid_window) if entry.key not in digests]
    arrays = {entry.key: state.read(entry) for entry in entries}
    counters = [entry.key for entry in entries if entry.saved == "unless_zero"]
    arrays = {key: array for key, array in arrays.items() if key not in counters or array.any()}
    if mid_window:
        arrays |= step.rollback.window.saved()
    optimizers = []
    for index, updater in enumerate(step.updaters):
        own, rest = updater.state()
        arrays |= {f"optimizer{index}/{name}": array for name, array in own.items()}
        optimizers.append(rest)
    newer = {
        "counters": [key for key in counters if key in arrays] or None,
        "left_out": digests or None,
        "rounding": None if step.policy.rounding == "nearest" else step.policy.rounding,
        "uncompensated": compensations.uncompensated(state) or None,
        "window_optimizer": accumulator.optimizer if accumulator is not None and mid_window else None,
    }
    newer = {key: value for key, value in newer.items() if value is not None}
    header = {
        "format": FORMAT,
        "version": 2 if newer else 1,
        "framework": framework,
        "settings": _settings(step),
        "open_window": step.policy.accumulate if mid_window else None,
        "optimizers": optimizers,
        **({} if digests else {"pieces": pieces_to_json(step.backend.pieces())}),
        "trainable": [w.name for w in state.trainable],
        **({"renamed": renamed} if (renamed := _renamed(state)) else {}),
    }
    return {"header": json.dumps(header | newer)} | {key: np.asarray(array) for key, array in arrays.items()}


def weights_in(saved: Mapping[str, Any]) -> tuple[str, list[Piece], dict[str, Array]]:
    """A checkpoint's framework, its pieces, and their master weights and buffers by name."""
    header = _header(saved)
    frozen_weights.require_whole(header)
    pieces, arrays = translating.description(header)[0], {}
    for piece in pieces:
        array = saved.get(f"weight/{piece.source}", saved.get(f"buffer/{piece.source}"))
        if array is None or array.size != piece.source_size or array.dtype.kind != "f":
            raise CheckpointError(f"it lacks {checks.shown(piece.source)} as its header describes it")
        arrays[piece.source] = array
    return str(header.get("framework")), pieces, arrays


def restore(run: Run, saved: dict[str, Any], source: str, mapping: Mapping[Any, Any] | None) -> None:
    """Another framework's checkpoint, or one with a mapping, is translated first. `saved` is emptied."""
    step, cautions, asleep = run.step, list[str](), set[str]()
    try:
        header = _header(saved)
        across = header.get("framework") != run.setup.framework.name
        moving = across or mapping is not None
        if moving:
            translating.require_neutral(header, [o.kind for o in step.state.native_optimizers.values()])
            frozen_weights.require_whole(header)
        _check_settings(step, header)
        if not moving and (asleep := frozen_weights.frozen_since(step.state, header)):
            step = run.successor(asleep) or step
        arrays, mid_window = _arrays(saved), header.get("open_window") is not None
        if step.dropout is None:
            arrays.pop(dropout.KEY, None)
        entries = _saved(step.state, mid_window) + (step.rollback.window.entries() if mid_window else [])
        entries = frozen_weights.without_left_out(entries, header)
        zeros = [e for e in entries if e.saved == "unless_zero" and e.key not in header.get("counters", ())]
        if moving:
            pieces, moved = step.backend.pieces(), [entry for entry in entries if entry not in zeros]
            arrays, cautions = translating.translate(header, arrays, moved, pieces, mapping, across)
        frozen_weights.move_statistics(arrays, entries)
        unfrozen = [] if moving else frozen_weights.add_unfrozen(step, header, arrays, entries)
        if not moving:
            compensations.follow_lists(step.state, header, arrays)
        arrays = {entry.key: np.zeros(entry.cell.shape, entry.cell.dtype) for entry in zeros} | arrays
        loaders = _check(step, header, arrays, entries)
        arrays |= step.counts.joined(arrays, set(unfrozen))
        if run.is_in_users_graph and (step is not run.step or step.counts.would_regroup(arrays)):
            raise CheckpointError(
                "some of its weights have had fewer updates than others, which a graph that is already traced "
                "cannot follow. Make a new MixedPrecision, and load before its first step is traced"
            )
    except CheckpointError as error:
        hint = frozen_weights.cannot_wake(asleep) if asleep and step is run.step else ""
        raise CheckpointError(
            f"Cannot load {checks.printable(source)}: {str(error).rstrip('.')}.{hint} Nothing was loaded."
        ) from error
    warn(cautions, stacklevel=11)
    if not moving and run.setup.selects_by_name() and header.get("renamed", {}) != _renamed(step.state):
        warnings.warn(_RENAMED, AmpWarning, stacklevel=11)
    run.guard.phase = "writing"
    if step is not run.step:
        run.adopt(step)
    saved.clear()
    # Freeing the small arrays first makes room for the temporary copies that a framework takes of the large.
    for entry in sorted(entries, key=lambda entry: arrays[entry.key].size):
        if entry.saved != "never":
            step.state.write(entry, arrays.pop(entry.key))
    for loader in loaders:
        loader()
    if mid_window:
        step.rollback.window.load(arrays)
    else:
        _end_window(step.state)
    step.after_load(header.get("window_optimizer"))
    run.guard.phase, run.guard.broken_by = "held", None


def _end_window(state: RunState) -> None:
    for entry in state.entries():
        if entry.saved == "mid_window":
            zeros = np.zeros(entry.cell.full_shape, entry.cell.dtype)
            state.write(entry, zeros[None] if entry.per_replica else zeros)


def _header(saved: Mapping[str, Any]) -> dict[str, Any]:
    try:
        header = parse_json(saved["header"])
        known, version = header["format"] == FORMAT, header["version"]
    except BeyondLimit as error:
        raise CheckpointError(f"its header {error}") from error
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            "it has no ampbridge header, so amp.save or amp.state_dict did not make it"
        ) from error
    if not known:
        raise CheckpointError(f"it is a {checks.shown(header['format'])}, not a checkpoint")
    if version not in VERSIONS:
        raise CheckpointError(
            f"it has format version {checks.shown(version)}, and this ampbridge reads 1 and 2; upgrade it"
        )
    if not isinstance(header.get("settings"), dict) or not isinstance(header.get("optimizers"), list):
        raise CheckpointError("its header lacks the settings or the optimizers")
    for key, kind in {"counters": list, "left_out": dict, "trainable": list, "uncompensated": list}.items():
        if not isinstance(value := header.get(key, kind()), kind) or not all(type(v) is str for v in value):
            raise CheckpointError(f"the entry {key!r} of its header is damaged")
    if header.get("window_optimizer") not in (None, *range(len(header["optimizers"]))):
        raise CheckpointError("the entry 'window_optimizer' of its header is damaged")
    return dict(header)


def _check_settings(step: Step, header: Mapping[str, Any]) -> None:
    for name, ours in _settings(step).items():
        theirs = header["settings"].get(name)
        if theirs != ours:
            raise CheckpointError(
                f"it was saved with {name}={checks.shown(theirs)}, and this run has {ours!r}"
            )
    theirs, ours = header.get("rounding", "nearest"), step.policy.rounding
    if (theirs == "kahan") != (ours == "kahan"):  # The other two have no state.
        raise CheckpointError(f"it was saved with rounding={checks.shown(theirs)}, and this run has {ours!r}")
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


def _check(
    step: Step, header: Mapping[str, Any], arrays: Mapping[str, Array], entries: Sequence[StateEntry]
) -> list[Callable[[], None]]:
    """Check every array, and return the actions that load what the optimizers keep for themselves."""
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

    actions = []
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
