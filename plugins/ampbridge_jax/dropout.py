"""Seeded dropout: the stock layers leave a `MASK` in the trace, and autocast draws it from Philox."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampbridge.backend import IntegerOps, Masks, Shape, Tensor, float32_setting, philox
from ampbridge_jax.autocast.layers import THREAD
from ampbridge_jax.autocast.marks import MASK
from ampbridge_jax.private.primitives import with_x64

_OPS = IntegerOps(np.int64, jnp.right_shift, lambda words: jnp.stack(words, axis=1).ravel())


def dropped(
    x: Tensor, own: Tensor, rate: Any, shared: Sequence[int] = (), *, in_order: bool = False
) -> Tensor:
    """Drop elements of `x`, with one draw along each `shared` axis.

    `own` is the stock layer's result. It is not used, but `vmap` batches it wherever it batches `x` or the key.
    """
    shared = [axis % x.ndim for axis in shared]
    shape, rate = tuple(1 if axis in shared else n for axis, n in enumerate(x.shape)), float(rate)
    sequence = THREAD.hooks and THREAD.hooks.sequence
    keep = MASK.bind(own, shape=shape, rate=rate, in_order=in_order or bool(shared), sequence=sequence)
    return jnp.where(keep, x * (1 / (1 - float32_setting(rate)) if rate < 1 else 0.0), 0)


def draw_mask(
    masks: Masks, sites_passed: Any, shape: Shape, rate: float, in_order: bool, sequence: Shape | None
) -> Tensor:
    if sequence is not None:
        masks.note_time_first(*sequence)
    draw = masks.draw(rate, shape, in_order=in_order)
    site = jnp.asarray(draw.site + sites_passed, jnp.int32)
    return _mask(draw.step, site, draw.seed, draw.threshold, shape, draw.axes)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _mask(step: Tensor, site: Tensor, seed: int, threshold: int, shape: Shape, axes: Shape | None) -> Tensor:
    def keep(step: Tensor, site: Tensor) -> Tensor:
        size, order = math.prod(shape), axes or range(len(shape))
        blocks = jnp.arange(-(-size // 4), dtype=jnp.int64)
        words = philox(_OPS, [blocks, np.int64(0), step.astype(jnp.int64), site.astype(jnp.int64)], seed)
        return (
            (words[:size] >= threshold).reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        )

    return with_x64(keep, step, site)
