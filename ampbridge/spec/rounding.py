"""How an update reaches a half-precision weight that has no master. docs/spec.md states the rules.

All tensors are float32, and those that stand for half values hold them exactly. No rule needs a bit cast, which some
graph modes lack.
"""

from ampbridge.spec.arithmetic import Arithmetic
from ampbridge.spec.formats import FORMATS
from ampbridge.spec.ops import Tensor

ROUNDINGS = ("nearest", "kahan", "stochastic")
DRAWS = 2**16
"""A draw is a whole number below this. One random word gives two."""
_LEAST = 2.0**-100
"""Below this, the distance to a neighbour can be subnormal in float32, which some frameworks flush."""


def kahan(
    f: Arithmetic, weight: Tensor, compensation: Tensor, change: Tensor, dtype: str
) -> tuple[Tensor, Tensor]:
    """Subtract a change from a weight, and keep what the rounding lost for the next update.

    Args:
        f: The arithmetic.
        weight: The weight.
        compensation: What earlier roundings lost.
        change: What the optimizer subtracts, weight decay included.
        dtype: The half type of the weight and the compensation.

    Returns:
        The new weight and the new compensation.
    """
    ops = f.ops
    owed = ops.round_half(f.sub(compensation, change), dtype)
    new = ops.round_half(f.add(weight, owed), dtype)
    return new, ops.round_half(f.add(owed, ops.round_half(f.sub(weight, new), dtype)), dtype)


def stochastic(f: Arithmetic, x: Tensor, draw: Tensor, dtype: str) -> Tensor:
    """Round to one of the two neighbours in a half type, to each with a chance that leaves the mean as it is.

    A value that is not finite, or that has no two finite neighbours, is rounded to nearest.

    Args:
        f: The arithmetic. Each operation here is exact, so both arithmetics give the same bits.
        x: The values.
        draw: For each value, a whole number below `DRAWS`. A small one rounds away from zero.
        dtype: The half type.

    Returns:
        The rounded values.
    """
    ops, row = f.ops, FORMATS[dtype]

    def reach(value: Tensor) -> Tensor:
        """Between a half and one and a half of the distance to either neighbour."""
        share = value * f.number(1.25 * row.unit_roundoff)
        least = row.smallest_normal * 2 * row.unit_roundoff  # The smallest subnormal.
        return ops.at_least(share, f.number(least)) if row.has_narrow_range else share

    size = ops.abs(x)
    nearest = ops.round_half(size, dtype)
    is_below = nearest <= size
    other = ops.round_half(ops.where(is_below, nearest + reach(nearest), nearest - reach(nearest)), dtype)
    low, high = ops.where(is_below, nearest, other), ops.where(is_below, other, nearest)
    chosen = ops.where(draw * f.number(1 / DRAWS) * (high - low) < size - low, high, low)
    chosen = ops.where(ops.both(size >= f.number(_LEAST), size < f.number(row.largest)), chosen, nearest)
    return ops.where(x < f.number(0), f.number(0) - chosen, chosen)
