"""What a checkpoint holds, and the checks before one is loaded. docs/checkpoints.md describes the format."""

import json
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ampbridge.backend import Array, Cell
from ampbridge.backend.layout import pieces_to_json
from ampbridge.backend.loading import cells_loader, check_arrays
from ampbridge.layouts import translating
from ampbridge.layouts.differences import warn
from ampbridge.spec import checks
from ampbridge.spec.errors import CheckpointError
from ampbridge.training.accumulation import Window
from ampbridge.training.step import Step

FORMAT = "ampbridge.checkpoint"
VERSION = 1


def _settings(step: Step) -> dict[str, Any]:
    """What must be the same to resume. Other settings, such as the clipping limit, may change."""
    policy = step.policy
    return {
        "dtype": policy.dtype,
        "level": policy.level,
        "master_weights": policy.master_weights,
        "loss_scale": step.rule.kind,
        "optimizer": [updater.kind for updater in step.updaters],
    }


def _cells(step: Step) -> dict[str, Mapping[str, Cell]]:
    return {
        "buffer": {buffer.name: buffer.cell for buffer in step.backend.buffers()},
        "scale": step.scale_cells,
        "counter": {"updates": step.updates, **step.alarms.cells},
        "average": {w.name: cell for w, cell in step.average.cells.items()} if step.average else {},
    }


def collect(step: Step, framework: str) -> dict[str, Any]:
    sections = {"weight": {w.name: step.masters.numpy(w) for w in step.backend.weights}}
    sections |= {part: {n: cell.numpy() for n, cell in cells.items()} for part, cells in _cells(step).items()}
    window = step.window
    mid_window = window is not None and int(window.position.numpy()) > 0
    if window is not None and mid_window:
        sections["window"] = {"position": window.position.numpy(), **_window_state(window)}
        sections["undo"] = step.undo.state()
    optimizers = []
    for index, updater in enumerate(step.updaters):
        sections[f"optimizer{index}"], rest = updater.state()
        optimizers.append(rest)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "framework": framework,
        "settings": _settings(step),
        "open_window": step.policy.accumulate if mid_window else None,
        "optimizers": optimizers,
        "pieces": pieces_to_json(step.backend.pieces()),
        "trainable": [w.name for w in step.weights],
    }
    arrays = {
        f"{part}/{name}": np.asarray(a) for part, named in sections.items() for name, a in named.items()
    }
    return {"header": json.dumps(header), **arrays}


def restore(
    step: Step,
    state: Mapping[str, Any],
    source: str,
    framework: str | None = None,
    mapping: Mapping[Any, Any] | None = None,
) -> None:
    """`framework` is this run's. Another's checkpoint, or one with a mapping, is translated first."""
    cautions: list[str] = []
    try:
        header = _header(state)
        across = framework is not None and header.get("framework") != framework
        moving = across or mapping is not None
        if moving:
            translating.require_neutral(step, header)
        _check_settings(step, header)
        sections = _sections(state)
        if moving:
            sections, cautions = translating.translate(step, header, sections, mapping, across)
        actions = _plan(step, header, sections)
    except CheckpointError as error:
        raise CheckpointError(
            f"Cannot load {source}: {str(error).rstrip('.')}. Nothing was loaded."
        ) from error
    warn(cautions, stacklevel=5)
    for action in actions:
        action()
    step.alarms.forget()


def _header(state: Mapping[str, Any]) -> dict[str, Any]:
    try:
        header = json.loads(state["header"])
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
    if header.get("open_window") not in (None, step.window and step.policy.accumulate):
        raise CheckpointError(
            f"it was saved in mid-window with accumulate={checks.shown(header['open_window'])}, "
            f"and this run has {step.policy.accumulate}"
        )


def _sections(state: Mapping[str, Any]) -> dict[str, dict[str, Array]]:
    sections: dict[str, dict[str, Array]] = {}
    for key, value in state.items():
        if key != "header":
            if not isinstance(value, np.ndarray | np.generic):
                raise CheckpointError(f"its entry {checks.shown(key)} is not a NumPy array")
            part, _, name = str(key).partition("/")
            sections.setdefault(part, {})[name] = np.asarray(value)
    return sections


def _plan(
    step: Step, header: Mapping[str, Any], sections: dict[str, dict[str, Array]]
) -> list[Callable[[], None]]:
    weights, masters = step.backend.weights, sections.pop("weight", {})
    check_arrays({w.name: (w.stored.full_shape, "float32") for w in weights}, masters, "master weight")

    def load_masters() -> None:
        for weight in weights:
            step.masters.load(weight, masters[weight.name])

    actions = [load_masters]
    scale = sections.get("scale", {}).get("scale")
    for part, cells in _cells(step).items():
        actions.append(cells_loader(cells, sections.pop(part, {}), f"{part} entry"))
    if scale is None or not checks.FLOAT32_TINY <= float(scale) <= checks.FLOAT32_MAX:
        raise CheckpointError(f"its loss scale is {scale}, which is not a positive finite number")
    for index, (updater, rest) in enumerate(zip(step.updaters, header["optimizers"], strict=True)):
        actions.append(updater.loader(sections.pop(f"optimizer{index}", {}), rest))

    if step.window is not None:
        saved = None if header.get("open_window") is None else sections.pop("window", {})
        actions.append(_window_loader(step.window, saved))
    if header.get("open_window") is not None:
        copies = sections.pop("undo", {})
        check_arrays({n: (c.shape, c.dtype) for n, c in step.undo.cells().items()}, copies, "undo entry")
        actions.append(lambda: step.undo.load(copies))
    if sections:
        raise CheckpointError(
            f"it holds entries under {checks.shown(min(sections))}, which this run does not use"
        )
    return actions


def _window_state(window: Window) -> dict[str, Array]:
    """Each entry has a first axis for the replicas that kept sums of their own."""
    collect = window.apart.collect if window.apart else lambda cell: [cell.numpy()]
    return {name: np.stack(collect(cell)) for name, cell in window.cells().items()}


def _window_loader(window: Window, saved: Mapping[str, Array] | None) -> Callable[[], None]:
    cells, ours = window.cells(), window.apart.count if window.apart else 1
    theirs = ours
    if saved is not None:
        lengths = [len(array) for array in saved.values() if array.ndim]
        theirs = max(1, statistics.mode(lengths or [1]))
        shapes = {name: ((theirs, *cell.full_shape), "float32") for name, cell in cells.items()}
        check_arrays({"position": ((), "int32"), **shapes}, saved, "window entry")

    def load() -> None:
        for name, cell in cells.items():
            if saved is None:
                values = [np.zeros(cell.full_shape, np.float32)] * ours
            elif theirs == ours:
                values = [np.asarray(value) for value in saved[name]]
            else:  # Replicas are averaged in the end, so each can go on from the mean.
                values = [np.asarray(saved[name].mean(axis=0))] * ours
            if window.apart:
                window.apart.distribute(cell, values)
            else:
                cell.load(values[0])
        window.position.load(np.zeros((), np.int32) if saved is None else saved["position"])
        window.recount()

    return load
