"""A few hundred bytes that stand for a tensor: its range, and enough to tell how far it is from another."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array, Shape

_BUCKETS = 61
"""A prime, so that one channel of a tensor is spread over all of them."""
_CHUNK, _SAMPLE = 1024 * _BUCKETS, 1024
_MASK = -1e9
"""An activation this low is taken for a mask, which each precision fills in with a number of its own."""


@dataclass(frozen=True, slots=True)
class Summary:
    """The magnitudes are those of the finite elements, without the loss scale."""

    shape: Shape
    is_integer: bool
    nans: int
    infinities: int
    """The positive ones."""
    negative_infinities: int
    is_masked: bool
    zeros: int
    low: float
    """All but one in a hundred of the nonzero elements are at least this large, going by a sample."""
    peak: float
    norm: float
    sketch: Array
    """The elements summed into buckets with random signs. Two sketches are about as far apart as their tensors."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_finite(self) -> bool:
        return not (self.nans or self.infinities or self.negative_infinities)

    @property
    def zero_share(self) -> float:
        return self.zeros / max(self.size, 1)

    def distance_from(self, reference: "Summary") -> float | None:
        """The distance as a share of the reference's norm, or None if the two cannot be compared."""
        if self.shape != reference.shape or self.is_masked or reference.is_masked:
            return None
        if not (self.is_finite and reference.is_finite and reference.norm):
            return None
        return float(np.linalg.norm(self.sketch - reference.sketch)) / reference.norm


@functools.cache
def _signs() -> Array:
    return np.random.default_rng(0).choice([-1.0, 1.0], _CHUNK)


def summarise(value: Array, scale: float | None = None) -> Summary:
    """Summarise an activation, or a gradient that still has the loss `scale`. It works in small chunks."""
    flat, signs = value.reshape(-1), _signs()
    nans = above = below = zeros = 0
    is_masked, peak, squares, sketch = False, 0.0, 0.0, np.zeros(_BUCKETS)
    least_kept = _MASK if scale is None else -math.inf
    with np.errstate(all="ignore"):
        for number, start in enumerate(range(0, flat.size, _CHUNK)):
            chunk = flat[start : start + _CHUNK].astype(np.float64)
            zeros += len(chunk) - int(np.count_nonzero(chunk))
            least, most = chunk.min(), chunk.max()
            if not (least_kept < least and most < math.inf):
                nans += int(np.isnan(chunk).sum())
                above += int((chunk == math.inf).sum())
                below += int((chunk == -math.inf).sum())
                is_masked |= bool((chunk <= least_kept).any())
                chunk[~((least_kept < chunk) & (chunk < math.inf))] = 0
                least, most = chunk.min(), chunk.max()
            peak, squares = max(peak, most, -least), squares + np.einsum("i,i", chunk, chunk)
            chunk *= signs[: len(chunk)]
            if len(chunk) % _BUCKETS:
                chunk = np.concatenate([chunk, np.zeros(-len(chunk) % _BUCKETS)])
            sketch += signs[number % _CHUNK] * chunk.reshape(-1, _BUCKETS).sum(axis=0)
        sample = np.abs(flat[:: flat.size // _SAMPLE | 1].astype(np.float64))
        sample = np.sort(sample[(sample > 0) & (sample <= peak)])
    low, divisor = sample[len(sample) // 100] if len(sample) else peak, scale or 1.0
    counts = nans, above, below, is_masked, zeros
    magnitudes = float(low) / divisor, float(peak) / divisor, math.sqrt(squares) / divisor
    return Summary(value.shape, value.dtype.kind in "iub", *counts, *magnitudes, sketch / divisor)


def joined(parts: Sequence[Summary]) -> Summary:
    """The summary of several tensors as one vector."""
    return Summary(
        (sum(part.size for part in parts),),
        is_integer=False,
        nans=sum(part.nans for part in parts),
        infinities=sum(part.infinities for part in parts),
        negative_infinities=sum(part.negative_infinities for part in parts),
        is_masked=False,
        zeros=sum(part.zeros for part in parts),
        low=min((part.low for part in parts if part.low), default=0.0),
        peak=max(part.peak for part in parts),
        norm=math.hypot(*(part.norm for part in parts)),
        sketch=np.concatenate([part.sketch for part in parts]),
    )
