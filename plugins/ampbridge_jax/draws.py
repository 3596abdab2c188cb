"""The random numbers of stochastic rounding."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampbridge.backend import DrawKey, Draws, IntegerOps, Shape, Tensor, philox

_OPS = IntegerOps(np.int64, jnp.right_shift, lambda words: jnp.stack(words, axis=1).ravel())


def _halves(words: Tensor) -> Draws:
    return (words & 0xFFFF).astype(jnp.float32), (words >> 16).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def _philox(seed: int, stream: int, step: Tensor, sites: tuple[tuple[int, int], ...]) -> Draws:
    blocks = jnp.concatenate([jnp.arange(count, dtype=jnp.int64) for _, count in sites])
    numbers = jnp.concatenate([jnp.full(count, site, jnp.int64) for site, count in sites])
    words = philox(_OPS, [blocks, np.int64(stream), step.astype(jnp.int64), numbers], seed)
    return _halves(lax.optimization_barrier(words))  # XLA would compute all ten rounds again for each use.


def philox_draws(key: DrawKey, sites: Sequence[tuple[int, int]]) -> Draws:
    """Only `exact` asks for these, and it has 64-bit types on."""
    low, high = _philox(key.seed, key.stream, key.step, tuple(sites))
    return low, high


def _mixed(x: Tensor) -> Tensor:
    """A bijection of 32-bit words, in which each bit of the result depends on all those of `x`."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _hashed(constants: Tensor, step: Tensor, shape: Shape) -> Draws:
    first = _mixed(_mixed(_mixed(step.astype(jnp.uint32) ^ constants[0]) ^ constants[1]) ^ constants[2])
    places = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        places += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return _halves(_mixed(_mixed(places + first) ^ _mixed(first ^ constants[3])))


def quick_draws(key: DrawKey, site: int, shape: Shape) -> Draws:
    """A keyed hash of each element's place. XLA fuses it into the update, on any sharding, so it takes no memory."""
    constants = np.array([key.seed % 2**32, site, key.seed >> 32, key.stream], np.uint32)
    low, high = _hashed(constants, key.step, shape)
    return low, high
