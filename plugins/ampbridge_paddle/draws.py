"""The random numbers of stochastic rounding.

Under `native` a large weight is laid out in rows, and an element's word is the exclusive or of a Philox word for its
row and one for its column. That is simple tabulation hashing: draws are uniform, and any three are independent.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np
import paddle

from ampbridge.backend import Array, DrawKey, Draws, IntegerOps, Shape, Tensor, host_words, philox
from ampbridge_paddle.private import eager, places, shapes
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.terms import Term

ROW = 2**10
LEAST_TABULATED = 2**16
"""Smaller weights share one call of Philox."""


def _is_on_host(place: places.Place) -> bool:
    """Return whether NumPy can draw, which is four times as fast."""
    return paddle.in_dynamic_mode() and places.is_cpu(place)


def words_on_host(key: DrawKey, site: int, count: int) -> Array:
    return host_words(count, key.seed, key.stream, int(key.step), site)


def _words(key: DrawKey, sites: Sequence[tuple[int, int]], place: places.Place) -> Term:
    """One Philox serves all the sites, since each call adds over a hundred operators to a program."""
    if _is_on_host(place):
        words = np.concatenate([words_on_host(key, site, 4 * count) for site, count in sites])
        return Term(eager.from_array(words, place))
    step = Term(p.detach(p.cast(p.local(key.step), "int64")))
    counts = [count for _, count in sites]

    def for_each_block(values: Sequence[int]) -> Term:
        if len(values) == 1:
            return step.like(values[0])
        runs = zip(values, counts, strict=True)
        return Term(p.concat([p.full([count], value, "int64", place) for value, count in runs]))

    starts = for_each_block(np.cumsum([0, *counts[:-1]]).tolist())
    blocks = Term(shapes.count_to(sum(counts), step.tensor)) - starts
    ops = IntegerOps(step.like, operator.rshift, lambda words: shapes.interleave([w.tensor for w in words]))
    counter = [blocks, step.like(key.stream), step, for_each_block([site for site, _ in sites])]
    return Term(philox(ops, counter, key.seed))


def philox_draws(key: DrawKey, sites: Sequence[tuple[int, int]], place: places.Place) -> Draws:
    words = _words(key, sites, place)
    return (words & 0xFFFF).cast("float32").tensor, (words >> 16).cast("float32").tensor


def table_size(count: int) -> int:
    """Return how many words `count` elements need: first one for each column, and then one for each row."""
    return ROW + 4 * math.ceil(count / (4 * ROW))


def quick_draws(key: DrawKey, site: int, shape: Shape, place: places.Place) -> Draws | None:
    if (count := math.prod(shape)) < LEAST_TABULATED:
        return None
    size = table_size(count)
    words = _words(key, [(site, size // 4)], place)

    def tabulated(halves: Term) -> Tensor:
        columns, rows = p.split(halves.cast("int32").tensor, [ROW, size - ROW])
        draws = p.cast(shapes.bitwise_xor(p.reshape(rows, [size - ROW, 1]), columns), "float32")
        is_longer = (size - ROW) * ROW > count
        return p.reshape(shapes.head(p.reshape(draws, [-1]), count) if is_longer else draws, shape)

    return tabulated(words & 0xFFFF), tabulated(words >> 16)
