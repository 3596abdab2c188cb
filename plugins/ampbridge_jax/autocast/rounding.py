"""Roundings that no compiler drops.

XLA removes a conversion to a narrow type and back wherever it likes, and keeps every `reduce_precision`.
"""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
from jax import lax

from ampbridge.backend import FORMATS, Tensor
from ampbridge_jax.private import primitives


@functools.partial(jax.jit, static_argnums=1, inline=True)
def round_to(x: Tensor, dtype: str) -> Tensor:
    """Round to the nearest number of a format, and keep the type."""
    info = ml_dtypes.finfo(FORMATS[dtype].dtype)
    rounded = lax.reduce_precision(x, info.nexp, info.nmant)
    if not FORMATS[dtype].has_narrow_range:
        return rounded
    unit = float(info.smallest_subnormal)  # reduce_precision knows no subnormal numbers.
    subnormal = lax.round(x * (1 / unit), lax.RoundingMethod.TO_NEAREST_EVEN) * unit
    return jnp.where(jnp.abs(x) < float(info.smallest_normal), subnormal, rounded)


@functools.partial(jax.jit, inline=True)
def flushed_to_float32(x: Tensor) -> Tensor:
    """Round float64 to a float32 number that is not subnormal, and keep the type."""
    return jnp.where(jnp.abs(x) < FORMATS["float32"].smallest_normal, 0, round_to(x, "float32"))


def _round(x: Tensor, *, value: str | None, gradient: str | None) -> Tensor:
    if value is None:
        return x
    x = flushed_to_float32(x)
    return x if value == "float32" else round_to(x, value)


_ROUND = primitives.linear(
    "ampbridge_round", _round, lambda value, gradient: {"value": gradient, "gradient": value}
)


def rounded(x: Tensor, dtype: str, *, gradient: bool) -> Tensor:
    """The specification's `round` of a float64 array, and of its `gradient` if asked."""
    return _ROUND.bind(x, value=dtype, gradient=dtype if gradient else None)
