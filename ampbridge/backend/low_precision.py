"""What updates without master weights, and bfloat16 moments, need of a backend.

A backend's `Framework.features` says which of them it serves. Kahan rounding needs no method here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ampbridge.backend.model import ModelAccess
from ampbridge.backend.state import Cell, Weight
from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Tensor

Draws: TypeAlias = tuple[Tensor, Tensor]
"""Two float32 tensors of whole numbers below 65536: those that round a weight, and those for its second moment."""


class DrawKey(NamedTuple):
    """What an update's draws depend on, beside the weight. It is the same on every replica."""

    seed: int
    stream: int
    """The second word of Philox's counter."""
    step: Tensor
    """The number of the optimizer's update, from 1, as int32."""


@dataclass(frozen=True)
class LowPrecision:
    """How a `KernelUpdate` is to store its results, where that is not in float32 or to nearest.

    Args:
        rounding: `nearest`, `kahan` or `stochastic`, for the weights.
        compensations: Under `kahan`, each weight's cell for it.
        small_moments: Whether the first slot is rounded to the nearest bfloat16, and the second stochastically.
        key: The key of the draws.
        sites: For each weight, a 32-bit number of its own. Under `native` a kernel may draw as it likes, if a weight's
            draws depend on nothing but `key`, its site and the element's place.
        draws: Gives the specification's draws for one weight, in its shape.
    """

    rounding: str
    compensations: Mapping[Weight, Cell]
    small_moments: bool
    key: DrawKey
    sites: Mapping[Weight, int]
    draws: Callable[[Weight], Draws]


class Rounding(ModelAccess):
    """Half-precision state, and random numbers for the update."""

    def half_cell_like(self, name: str, weight: Weight, dtype: str) -> Cell:
        """Return what `cell_like` does for `name` and `weight`, for values that are all of the half type `dtype`.

        Override it to store them in that type. By default they take as much memory as float32.
        """
        return self.cell_like(name, weight)

    def philox_draws(self, key: DrawKey, sites: Sequence[tuple[int, int]]) -> Draws:
        """Traced. Return the low and the high 16 bits of words from `ampbridge.backend.philox`, as two vectors.

        `sites` has pairs of a site and a number of blocks, whose words follow each other. The counter is
        (block, `key.stream`, `key.step`, site), and each site's blocks are numbered from 0.
        """
        raise SettingError("This backend cannot round stochastically.")

    def quick_draws(self, key: DrawKey, site: int, weight: Weight) -> Draws | None:
        """Traced. Under `native`, return draws in the shape of `weight` by faster means than Philox, if there are any.

        They must be uniform, and depend on nothing but `key`, `site` and the element's place.
        """
        return None

    def shard_of(self, weight: Weight, whole: Tensor) -> Tensor:
        """Traced. Return this replica's part of `whole`, a tensor of the full shape of `weight`."""
        return whole
