"""Philox4x32-10, the counter-based generator behind `Policy(seed=...)`. docs/spec.md says how it is keyed.

Paddle and torch have no unsigned arithmetic, so each 32-bit word is held in an int64, and nothing overflows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ampbridge.spec.ops import Array, Tensor

_WORD = 2**32
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


class IntegerOps(NamedTuple):
    """What Philox needs of a framework's int64 tensors, beside the operators `* + & ^`.

    Args:
        constant: Makes an operand of a Python integer.
        shift: Shifts its first operand right by its second, and keeps the sign.
        interleave: Joins four equally long vectors into one that takes an element of each in turn.
    """

    constant: Callable[[int], Tensor]
    shift: Callable[[Tensor, Tensor], Tensor]
    interleave: Callable[[Sequence[Tensor]], Tensor]


def philox(ops: IntegerOps, counter: Sequence[Tensor], seed: int) -> Tensor:
    """Generate four random words for each counter.

    Args:
        ops: The framework's operations.
        counter: Its four words. The first is a vector of block numbers, and the others are scalars.
        seed: The key, whose low 32 bits are its first word.

    Returns:
        A vector with the words of block `i` at `4i` to `4i + 3`.
    """
    low_bits, width = ops.constant(_WORD - 1), ops.constant(32)
    # A multiplier less 2**32 keeps the product within int64. The high word then lacks the other factor once.
    first, second = (ops.constant(multiplier - _WORD) for multiplier in _MULTIPLIERS)
    w, x, y, z = counter
    for turn in range(10):
        key = [(seed // _WORD**i + turn * step) % _WORD for i, step in enumerate(_KEY_STEPS)]
        left, right = w * first, y * second
        w, x, y, z = (
            (ops.shift(right, width) + y) ^ x ^ ops.constant(key[0]),
            right & low_bits,
            (ops.shift(left, width) + w) ^ z ^ ops.constant(key[1]),
            left & low_bits,
        )
    return ops.interleave([w, x, y, z])


_NUMPY = IntegerOps(np.int64, np.right_shift, lambda words: np.stack(words, axis=1).ravel())
_CACHED_BLOCKS = 2**13


def host_words(count: int, seed: int, replica: int, step: int, site: int) -> Array:
    """Generate the words of one site with NumPy.

    Args:
        count: How many.
        seed: The key.
        replica: The counter's second word, as `step` is its third and `site` its fourth.

    Returns:
        An int64 vector.
    """
    words, rest = np.empty(-(-count // 4) * 4, np.int64), [np.int64(n) for n in (replica, step, site)]
    for start in range(0, len(words) // 4, _CACHED_BLOCKS):
        blocks = np.arange(start, min(start + _CACHED_BLOCKS, len(words) // 4), dtype=np.int64)
        words[4 * start : 4 * (start + len(blocks))] = philox(_NUMPY, [blocks, *rest], seed)
    return words[:count]
