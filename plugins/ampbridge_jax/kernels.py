"""The gradient norm without float64. XLA fuses the rest of the update by itself."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampbridge.backend import Tensor

_SHIFT = 2.0**90
_LEAST_PLAIN, _MOST_PLAIN = 2.0**-30, 2.0**60
"""A norm outside these may have lost squares that underflowed, or have overflowed."""
_LONGEST_ROW = 8192
"""A CPU adds up a row of several sums in order, which would cost a longer one too many digits."""


@functools.partial(jax.jit, inline=True)
def _sums_of_squares(x: Tensor) -> list[Tensor]:
    """Those of `x` as it is, made smaller and made larger. One reduction of all three reads `x` once."""
    x = x.astype(jnp.float32)
    # Without `abs` and `minimum` around a factor, XLA may multiply it by another constant first, which overflows.
    shifted = [jnp.minimum(jnp.abs(x) * factor, _SHIFT) for factor in (1 / _SHIFT, _SHIFT)]
    squares = list(map(jnp.square, [x, *shifted]))
    if rows := [(size, axis) for axis, size in enumerate(x.shape) if size <= _LONGEST_ROW]:
        zeros = [np.float32(0)] * 3
        squares = lax.reduce(squares, zeros, lambda a, b: list(map(lax.add, a, b)), [max(rows)[1]])
    return [jnp.sum(part) for part in squares]


@functools.partial(jax.jit, inline=True)
def global_norm(tensors: Sequence[Tensor], divisor: Tensor) -> tuple[Tensor, Tensor]:
    """The norm of `tensors / divisor`, and which of them have no finite norm of their own.

    It selects among the three sums. To branch would make a GPU's host wait for the flag.
    """
    sums = zip(*map(_sums_of_squares, tensors), strict=True)
    plain, smaller, larger = (jnp.sqrt(jnp.stack(column)) for column in sums)
    each = jnp.where(plain < _LEAST_PLAIN, larger / _SHIFT, plain)
    each = jnp.where(plain < _MOST_PLAIN, each, smaller * _SHIFT) / divisor
    largest = jnp.max(each)
    # Where XLA knows that all are zero, it may square the unit first, and zero times that infinity is NaN.
    unit = jnp.where(largest > 0, jnp.exp2(jnp.clip(jnp.floor(jnp.log2(largest)), -100, 100)), 1)
    return jnp.sqrt(jnp.sum(jnp.square(each / unit))) * unit, ~jnp.isfinite(each)
