"""The random numbers of stochastic rounding."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ampbridge.backend import DrawKey, Draws, Shape, Tensor

_PHILOX = 1


def _halves(words: tf.Tensor) -> Draws:
    signed = tf.bitcast(words, tf.int32)  # Every device converts this type.
    low, high = (tf.bitwise.bitwise_and(x, 0xFFFF) for x in (signed, tf.bitwise.right_shift(signed, 16)))
    return tf.cast(low, tf.float32), tf.cast(high, tf.float32)


def _words(key: DrawKey, site: int, shape: Shape) -> tf.Tensor:
    """TensorFlow's own kernel gives the words of `ampbridge.backend.philox`."""
    fixed = np.array([key.stream << 32, site << 32], np.uint64).view(np.int64)
    counter = tf.bitcast(tf.cast(key.step, tf.int64) * np.array([0, 1], np.int64) + fixed, tf.uint64)
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=np.array(shape, np.int64),
        key=np.array([key.seed], np.uint64),
        counter=counter,
        alg=_PHILOX,
        dtype=tf.uint32,
    )


def philox_draws(key: DrawKey, sites: Sequence[tuple[int, int]]) -> Draws:
    """As in `Backend.philox_draws`, for `key` and `sites`."""
    return _halves(tf.concat([_words(key, site, (4 * blocks,)) for site, blocks in sites], 0))


def as_stored(key: DrawKey, site: int, shape: Shape) -> Draws:
    """Return Philox's draws for `key` and `site` in the weight's own `shape`, which saves rearranging them."""
    return _halves(_words(key, site, shape))


def hash_key(key: DrawKey, site: int) -> Tensor:
    """Return the two words that key `hashed` for one weight's update."""
    return _words(key, site, (2,))


def _mixed(x: tf.Tensor) -> tf.Tensor:
    """A bijection of 32-bit words, in which each bit of the result depends on all those of `x`."""

    def folded(x: tf.Tensor, shift: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, np.uint32(shift)))

    return folded(folded(folded(x, 16) * np.uint32(0x85EBCA6B), 13) * np.uint32(0xC2B2AE35), 16)


def hashed(words: Tensor, shape: Shape) -> Draws:
    """Return draws of this `shape` from a hash of each place, keyed by `words`. XLA fuses it into an update."""
    places = tf.zeros((), tf.uint32)
    for axis, size in enumerate(shape):
        inner = shape[axis + 1 :]
        along = tf.reshape(tf.cast(tf.range(size), tf.uint32), [size] + [1] * len(inner))
        places += along * np.uint32(math.prod(inner) % 2**32)
    return _halves(_mixed(tf.bitwise.bitwise_xor(_mixed(places + words[0]), words[1])))
