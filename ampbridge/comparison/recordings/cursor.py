"""Reading two recordings in lockstep, with their tensors paired."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Array
from ampbridge.backend.layout import Piece
from ampbridge.comparison.recordings.fingerprints import sample_indices
from ampbridge.comparison.recordings.recording import RecordedStep, Recording
from ampbridge.layouts.pairing import pair_pieces
from ampbridge.spec.errors import SettingError


class RunCursor:
    """A position in one recorded run. Its tensor `i` is the partner of the other run's tensor `i`.

    Fingerprints stay packed as text until they are needed, which keeps long identical runs fast to compare.

    Args:
        recording: The run.
        order: The indices of the recording's paired tensors, in the order of the pairs.
        unpaired: Its tensors that have no partner in the other run.
    """

    def __init__(self, recording: Recording, order: list[int], unpaired: Sequence[Piece]) -> None:
        self.recording, self.order, self.unpaired = recording, order, unpaired
        self.pieces = [recording.pieces[index] for index in order]
        self.names = [piece.name for piece in self.pieces]
        self.sizes = np.array([max(1, math.prod(piece.shape)) for piece in self.pieces])
        self.is_statistic = np.array([piece.role in ("mean", "variance") for piece in self.pieces], bool)
        self.initial_weights = recording.initial_weights[order]
        self.step = 0
        self.current: RecordedStep
        self.last_gradients: str | None = None
        """The gradients of the last update that was applied."""
        self.weights: str | None = None
        self.previous_weights: str | None = None
        """The weights before the current step."""

    def unpack(self, packed: str | None) -> Array:
        """Return the fingerprints of the paired tensors. None stands for the initial weights."""
        return self.initial_weights if packed is None else self.recording.fingerprints(packed)[self.order]

    def whole_tensor(self, kind: str, name: str, call: int = 0) -> Array | None:
        """Return a weight, gradient or layer output of the current step, if it was recorded in full."""
        offset = self.current.tensors.get((kind, name, call))
        return None if offset is None else self.recording.tensor(offset)

    def sampled_element(self, index: int, sample: int) -> list[int]:
        """Return where one of the `samples` in its fingerprint lies in tensor `index`."""
        place = sample_indices(self.sizes[index])[sample]
        return [int(i) for i in np.unravel_index(place, self.pieces[index].shape)]

    def overflowed_tensors(self) -> list[int]:
        """Return the indices of the paired tensors whose gradients were not finite at the current step."""
        causes = [i for i, piece in enumerate(self.pieces) if piece.source in self.current.overflowed]
        if not self.current.gradients:
            return causes
        # A fused parameter is recorded as several tensors, and only some of them may have overflowed.
        norms = self.unpack(self.current.gradients)["norm"]
        return [i for i in causes if not np.isfinite(norms[i])] or causes


def advance(a: RunCursor, b: RunCursor) -> bool:
    """Move two cursors to their next step.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.

    Returns:
        Whether they moved. Neither moves once one of the runs has ended.
    """
    for steps in zip(a.recording.steps, b.recording.steps, strict=False):
        for run, step in zip((a, b), steps, strict=True):
            run.step += 1
            run.current, run.previous_weights = step, run.weights
            run.weights = step.weights or run.weights
            run.last_gradients = step.gradients if step.applied else run.last_gradients
        return True
    return False


def paired_cursors(
    a: Recording, b: Recording, mapping: Mapping[Any, Any] | None
) -> tuple[RunCursor, RunCursor]:
    """Pair the tensors of two recordings as `ampbridge.copy_weights` would.

    Args:
        a: Run A.
        b: Run B.
        mapping: The layers that the user paired or left out.

    Returns:
        A cursor for each run, before its first step.
    """
    pairing = pair_pieces(a.pieces, b.pieces, mapping or None)
    index_a, index_b = ({piece.name: index for index, piece in enumerate(run.pieces)} for run in (a, b))
    order_a = [index_a[pair.source.name] for pair in pairing.pairs]
    order_b = [index_b[pair.target.name] for pair in pairing.pairs]
    for pair, i, j in zip(pairing.pairs, order_a, order_b, strict=True):
        if (pair.source.axes, pair.target.axes) != (a.pieces[i].axes, b.pieces[j].axes):
            raise SettingError(
                f"{pair.source.name} and {pair.target.name} were recorded in different layouts, since only one is "
                f"in a built-in layer. Leave them out with --pair {pair.source.name}= --pair ={pair.target.name}"
            )
    return RunCursor(a, order_a, pairing.unpaired_source), RunCursor(b, order_b, pairing.unpaired_target)
