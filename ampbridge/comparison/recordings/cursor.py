"""Reading two recordings in lockstep, with their tensors paired."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Array
from ampbridge.backend.layout import Piece
from ampbridge.comparison.recordings import fingerprints
from ampbridge.comparison.recordings.fingerprints import sample_indices
from ampbridge.comparison.recordings.matching import link
from ampbridge.comparison.recordings.recording import RecordedStep, Recording


class RunCursor:
    """A position in one recorded run. Its tensor `i` is the partner of the other run's tensor `i`.

    Fingerprints stay packed as text until they are needed, which keeps long identical runs fast to compare.

    Args:
        recording: The run.
        order: The indices of the recording's paired tensors, in the order of the pairs.
        unpaired: Its tensors that have no partner in the other run.
        pooled: For each place in `order` whose elements are arranged otherwise in the other run, the indices of
            the tensors that count as one there.
    """

    def __init__(
        self,
        recording: Recording,
        order: list[int],
        unpaired: Sequence[Piece],
        pooled: Mapping[int, list[int]] | None = None,
    ) -> None:
        self.recording, self.order, self.unpaired, self.pooled = recording, order, unpaired, pooled or {}
        self.pieces = [recording.pieces[index] for index in order]
        self.names = [piece.name for piece in self.pieces]
        self.sizes = np.array([max(1, math.prod(piece.shape)) for piece in self.pieces])
        self.is_statistic = np.array([piece.role in ("mean", "variance") for piece in self.pieces], bool)
        self.initial_weights = self._paired(recording.initial_weights)
        self.step = 0
        self.current: RecordedStep
        self.last_gradients: str | None = None
        """The gradients of the last update that was applied."""
        self.weights: str | None = None
        self.previous_weights: str | None = None
        """The weights before the current step."""

    def unpack(self, packed: str | None) -> Array:
        """Return the fingerprints of the paired tensors. None stands for the initial weights."""
        return self.initial_weights if packed is None else self._paired(self.recording.fingerprints(packed))

    def _paired(self, every: Array) -> Array:
        paired = every[self.order]
        for place, parts in self.pooled.items():
            paired[place] = fingerprints.pooled(every[parts])
        return paired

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
    a: Recording, b: Recording, mapping: Mapping[Any, Any] | None, *, pools: bool = True
) -> tuple[RunCursor, RunCursor]:
    """Pair the tensors of two recordings by their names and their starting values.

    Args:
        a: Run A.
        b: Run B.
        mapping: The layers that the user paired or left out.
        pools: Whether to keep tensors that the runs arrange differently. Only equality can be told of those.

    Returns:
        A cursor for each run, before its first step.
    """
    links, pairing = link(a, b, mapping)
    links = [each for each in links if each.in_order or pools]

    def cursor(run: Recording, parts: list[list[int]], unpaired: Sequence[Piece]) -> RunCursor:
        pooled = {place: parts[place] for place, each in enumerate(links) if not each.in_order}
        return RunCursor(run, [indices[0] for indices in parts], unpaired, pooled)

    return (
        cursor(a, [each.ours for each in links], pairing.unpaired_source),
        cursor(b, [each.theirs for each in links], pairing.unpaired_target),
    )
