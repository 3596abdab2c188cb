"""The gradient norm without float64. XLA fuses the rest of the update by itself."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ampbridge.backend import Tensor

_SHIFT = 2.0**90
_LEAST_PLAIN = 2.0**-60
"""Below this a sum of squares may have lost those of its terms that underflowed."""


def _squares(tensors: Sequence[Tensor], factors: Sequence[Tensor | None]) -> Tensor:
    scaled = [x.astype(jnp.float32) * (1 if f is None else f) for x, f in zip(tensors, factors, strict=True)]
    return jnp.stack([jnp.sum(x * x) for x in scaled])


@functools.partial(jax.jit, inline=True)
def global_norm(tensors: Sequence[Tensor], divisor: Tensor) -> tuple[Tensor, Tensor]:
    """The norm of `tensors / divisor`, and which of them have no finite norm of their own."""
    plain = _squares(tensors, [None] * len(tensors))
    is_large, is_small = ~(plain < 2.0**120), plain < _LEAST_PLAIN

    def shifted() -> Tensor:
        factors = jnp.where(is_large, 1 / _SHIFT, jnp.where(is_small, _SHIFT, 1)).astype(jnp.float32)
        return jnp.sqrt(_squares(tensors, list(factors))) / factors

    is_in_range = ~jnp.any(is_large) & ~jnp.all(is_small)
    each = lax.cond(is_in_range, lambda: jnp.sqrt(plain), shifted) / divisor
    unit = jnp.exp2(jnp.clip(jnp.floor(jnp.log2(jnp.max(each))), -100, 100))
    return jnp.sqrt(jnp.sum(jnp.square(each / unit))) * unit, ~jnp.isfinite(each)
