"""Seeded dropout, as a plugin sees it. The core numbers the sites and the elements, and the plugin makes the masks."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from ampbridge.backend.layout import DataLayout
from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Tensor


class Draw(NamedTuple):
    """How to make one mask.

    Take as many words as the mask has elements from `ampbridge.backend.philox`, with the counter
    (block, replica, `step`, `site`) and the `seed`. They fill the mask, transposed to `axes`, row by row. An element
    is kept if its word is at least `threshold`, and is then multiplied by `scale`. The others become 0.
    """

    seed: int
    step: Tensor
    """An int32 scalar."""
    site: int
    axes: tuple[int, ...] | None
    """None if the mask is filled as it is."""
    threshold: int
    """From 0 to 2**32."""
    scale: float


class Position(NamedTuple):
    """How far a forward pass has come. All its later masks follow from this."""

    step: Tensor
    site: int = 0
    sequence: tuple[int | None, ...] | None = None
    """The length and the batch size that a time-first layer was last given."""


class Masks:
    """The dropout masks of one forward pass.

    Args:
        owner: What the run knows its own passes by.
        seed: The policy's seed.
        step: The number of this pass, as an int32 scalar.
        layout: Where the models keep their channels and their time axis.

    Attributes:
        position: Keep it at the start of a block that is computed again, to pass to `replaying`.
        drawn: The rate and the tensor's shape at each site so far.
    """

    def __init__(self, owner: object, seed: int, step: Tensor, layout: DataLayout) -> None:
        self.owner, self._seed, self._layout = owner, seed, layout
        self.position = Position(step)
        self.drawn: list[tuple[float, tuple[int | None, ...]]] = []

    def draw(self, rate: float, shape: Sequence[int | None], *, in_order: bool = False) -> Draw:
        """Take the next site. Dropout that does nothing, in evaluation or at a rate of 0, must not take one.

        Args:
            rate: The share to drop.
            shape: That of the tensor, with None for a size that is not known yet. A mask that is shared along
                some axes has the size 1 there.
            in_order: Whether the axes need no reordering, as in attention's (batch, head, query, key), and in
                channel dropout.

        Returns:
            How to make the mask.
        """
        step, site, sequence = self.position
        self.position = Position(step, site + 1, sequence)
        if site == len(self.drawn):
            self.drawn.append((rate, tuple(shape)))
        axes = None if in_order else self._layout.neutral_axes(shape, sequence)
        rate = float32_setting(rate)
        return Draw(
            self._seed, step, site, axes, math.floor(rate * 2**32), 1 / (1 - rate) if rate < 1 else 0.0
        )

    def fork(self) -> "Masks":
        """Return masks that go on from `position` by themselves, for code that must not change these."""
        other = Masks(self.owner, self._seed, self.position.step, self._layout)
        other.position = self.position
        return other

    def note_time_first(self, length: int | None, batch: int | None) -> None:
        """Note that a built-in layer is given sequences as (`length`, `batch`, features)."""
        self.position = Position(self.position.step, self.position.site, (length, batch))

    @contextlib.contextmanager
    def replaying(self, position: Position) -> Iterator[None]:
        """Return a context in which the draws that followed `position` come again."""
        reached, self.position = self.position, position
        try:
            yield
        finally:
            self.position = reached


def float32_setting(value: float) -> float:
    """Round a layer's setting to float32, in arithmetic that a tracer folds into a constant.

    Args:
        value: The setting.

    Returns:
        The nearest float32 number.
    """
    if value == 0:
        return 0.0
    unit = 2.0 ** (math.floor(math.log2(abs(value))) - 23)
    return round(value / unit) * unit


class SeededDropout:
    """What `Policy(seed=...)` needs. A backend that leaves these as they are refuses a seed."""

    seeds_dropout: bool = False
    """Whether the backend implements the methods below."""

    def dropping(self, masks: Masks) -> AbstractContextManager[None]:
        """Traced. Return a context, for this thread only, in which the framework's dropout draws from `masks`.

        The core enters it around `autocast` and `run_forward`. A block that the backward pass computes again
        must get the same masks, although the context has ended by then.
        """
        raise SettingError("This backend cannot seed dropout.")

    def current_masks(self) -> Masks | None:
        """Traced. Return the masks of this thread's innermost `dropping` context, also inside `outside`."""
        return None
