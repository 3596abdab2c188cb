"""Comparing two files, each a recording or a loss log."""

import array
import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from ampbridge.backend.layout import Piece
from ampbridge.comparison import curves, settings
from ampbridge.comparison.bounds import Bounds, ExactBounds, NativeBounds
from ampbridge.comparison.horizon import LooseJudge
from ampbridge.comparison.logs import LogOptions, read_log
from ampbridge.comparison.recording import Entry, Recording, is_recording
from ampbridge.comparison.result import Comparison, Curve, Difference, Horizon
from ampbridge.comparison.sides import Side, ranking
from ampbridge.comparison.stages import Judge, NativeJudge
from ampbridge.layouts.pairing import pair_pieces
from ampbridge.spec.errors import SettingError


def compare_files(
    path_a: str,
    path_b: str,
    logs: LogOptions,
    *,
    dtype: str | None = None,
    tolerance: float | None = None,
    mapping: Mapping[Any, Any] | None = None,
) -> Comparison:
    """`tolerance` is relative, and for the losses. `mapping` is as in `copy_weights`."""
    with ExitStack() as stack, np.errstate(all="ignore"):
        a, b = (
            Recording(path, stack.enter_context(open(path, "rb"))) if is_recording(path) else path
            for path in (path_a, path_b)
        )
        dtypes = [run.dtype for run in (a, b) if isinstance(run, Recording)] or ["float16"]
        dtype = dtype or max(dtypes, key=curves.UNIT_ROUNDOFF.__getitem__)
        if isinstance(a, Recording) and isinstance(b, Recording):
            return _compare_recordings(a, b, dtype, tolerance, mapping or {})
        (ours, notes_a), (theirs, notes_b) = (
            _Reading(run).finish() if isinstance(run, Recording) else read_log(run, logs) for run in (a, b)
        )
        result = curves.compare_logs(ours, theirs, dtype, tolerance)
        result.notes += _lettered(notes_a, notes_b)
        return result


class _Reading:
    """A pass over a recording that keeps its curve."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._numbers = recording, array.array("d")
        self._lacks_gradients = self.has_updates = False
        self.entries = self._entries()

    def _entries(self) -> Iterator[Entry]:
        for entry in self._recording:
            self._numbers.extend((entry.loss, entry.scale, entry.skipped, entry.applied))
            self._lacks_gradients |= entry.applied and entry.gradients is None
            yield entry

    def finish(self) -> tuple[Curve, list[str]]:
        for _ in self.entries:
            pass
        recording = self._recording
        if not self._numbers:
            raise SettingError(f"{recording.path} holds no step. Take the steps inside the with block.")
        losses, scales, skipped, applied = np.array(self._numbers).reshape(-1, 4).T
        self.has_updates = bool(applied.any())
        policy = " ".join(str(recording.policy.get(key)) for key in ("dtype", "level", "arithmetic"))
        notes = [f"{recording.framework}, {policy}"]
        if not recording.ended:
            notes.append(f"the run was cut off after step {len(losses)}, or is still going")
        if self._lacks_gradients:
            notes.append("its gradients were not recorded, so only their norm is compared")
        return Curve(recording.path, np.arange(1, len(losses) + 1), losses, scales, skipped != 0), notes


def _compare_recordings(
    a: Recording, b: Recording, dtype: str, tolerance: float | None, mapping: Mapping[Any, Any]
) -> Comparison:
    exact = a.exact and b.exact and a.dtype == b.dtype and not tolerance
    pairs, lone = _pairs(a, b, mapping)
    sides = Side(a, [i for i, _ in pairs]), Side(b, [j for _, j in pairs])
    bounds: Bounds
    if exact:
        bounds = ExactBounds(*sides)
        judge = Judge(*sides, bounds, tolerance)
    else:
        bounds = NativeBounds(*sides, dtype)
        judge = NativeJudge(*sides, bounds, tolerance)
    ours, theirs = _Reading(a), _Reading(b)
    steps = _in_step(sides, ours, theirs)

    found: Difference | Horizon | None = _unpaired(*lone) or judge.start()
    allowed, horizon = array.array("d"), None
    while found is None and next(steps, None):
        found = judge.judge()
        allowed.append(judge.allowed_loss_gap)
    tensors, tensors_step = ranking(*sides, bounds.noisy), sides[0].step
    if isinstance(found, Horizon):
        assert isinstance(bounds, NativeBounds)
        horizon = found
        loose = LooseJudge(*sides, bounds, horizon)
        found = loose.judge()
        while found is None and next(steps, None):
            found = loose.judge()

    (x, notes_a), (y, notes_b) = ours.finish(), theirs.finish()
    if horizon is not None:
        left = curves.leaving(*curves.shared(x, y), horizon.step, dtype, tolerance)
        found = min(filter(None, (left, found)), key=lambda difference: difference.step, default=None)
    if found is None and len(x.steps) != len(y.steps):
        found = curves.length_difference(x, y)
    void = curves.void(x) or curves.void(y) or (None if ours.has_updates else "no update was applied")
    notes = [*_lettered(notes_a, notes_b), *settings.notes(*sides)]
    notes += _lettered(*(_left_out(side, unpaired) for side, unpaired in zip(sides, lone, strict=True)))
    standard = "bit for bit" if exact else f"within the rounding of {dtype}"
    if bounds.noisy.any():
        names = ", ".join(itertools.compress(sides[0].names, bounds.noisy))
        notes.append(
            f"Gradients that are mostly rounding noise, whose weights were not held to a bound: {names}."
        )
        standard += ", but for noise in gradients that are 0 in theory" if exact else ""
    return Comparison(x, y, standard, found, void, notes, np.array(allowed), tensors, tensors_step, horizon)


def _in_step(sides: tuple[Side, Side], ours: _Reading, theirs: _Reading) -> Iterator[int]:
    """Moves both sides to each step that both runs have."""
    for entries in zip(ours.entries, theirs.entries, strict=False):
        for side, entry in zip(sides, entries, strict=True):
            side.advance(entry)
        yield sides[0].step


def _pairs(
    a: Recording, b: Recording, mapping: Mapping[Any, Any]
) -> tuple[list[tuple[int, int]], tuple[list[Piece], list[Piece]]]:
    """The places of the paired pieces, and each side's other pieces."""
    pairing = pair_pieces(a.pieces, b.pieces, mapping or None)
    ours, theirs = ({piece.name: place for place, piece in enumerate(run.pieces)} for run in (a, b))
    pairs, lone = [], (list(pairing.unpaired_source), list(pairing.unpaired_target))
    for pair in pairing.pairs:
        i, j = ours[pair.source.name], theirs[pair.target.name]
        if (pair.source.axes, pair.target.axes) != (a.pieces[i].axes, b.pieces[j].axes):
            raise SettingError(
                f"{pair.source.name} and {pair.target.name} were recorded in different layouts, since only one "
                f"is in a stock layer. Leave them out with --pair {pair.source.name}= --pair ={pair.target.name}"
            )
        pairs.append((i, j))
    return pairs, lone


def _left_out(side: Side, unpaired: list[Piece]) -> list[str]:
    seen = {*side.names, *(piece.name for piece in unpaired)}
    names = [piece.name for piece in side.recording.pieces if piece.name not in seen]
    return [f"left out, and not compared: {', '.join(names)}"] if names else []


def _unpaired(a: list[Piece], b: list[Piece]) -> Difference | None:
    ours, theirs = ([f"{piece.name} {list(piece.shape)}" for piece in pieces] for pieces in (a, b))
    if not ours and not theirs:
        return None
    why = "the models do not have the same tensors; if they do under other names, pair the layers with --pair"
    lists = ", ".join(ours) or "nothing", ", ".join(theirs) or "nothing"
    return Difference(0, "start", "what has no partner", *lists, False, why, (a or b)[0].name)


def _lettered(ours: list[str], theirs: list[str]) -> list[str]:
    return [f"{letter}: {note}." for letter, notes in (("A", ours), ("B", theirs)) for note in notes]
