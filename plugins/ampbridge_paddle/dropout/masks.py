"""Making a mask from Philox, and applying it. These run with autocast suspended."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import paddle

from ampbridge import AmpError
from ampbridge.backend import Draw, IntegerOps, Masks, Tensor, float32_setting, host_words, philox
from ampbridge_paddle.private import eager, ir, places, shapes, stock_dropout
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private.operators import in_legacy_ir
from ampbridge_paddle.terms import Term

_SATURATION = 1.7580993408473766
"""Minus the value that SELU tends to, which alpha dropout puts in place of an element."""


class Source(NamedTuple):
    """Where one replica's forward pass gets its masks."""

    masks: Masks
    replica: int


def _words(count: shapes.Size, draw: Draw, replica: int, beside: Tensor) -> Tensor:
    step = Term(p.detach(p.cast(p.local(draw.step), "int64")))
    ops = IntegerOps(step.like, operator.rshift, lambda words: shapes.interleave([w.tensor for w in words]))
    blocks = count // 4 + 1 if isinstance(count, int) else ((Term(count) >> 2) + 1).tensor
    counter = [Term(shapes.count_to(blocks, beside)), step.like(replica), step, step.like(draw.site)]
    return shapes.head(philox(ops, counter, draw.seed), count)


def _kept(x: Tensor, sizes: Sequence[shapes.Size], draw: Draw, replica: int) -> Tensor:
    """Return the mask, which has these sizes."""
    order = draw.axes or range(len(sizes))
    filled, back = [sizes[axis] for axis in order], np.argsort(order).tolist()
    if paddle.in_dynamic_mode() and places.is_cpu(places.of(x)):  # NumPy is four times as fast.
        words = host_words(math.prod(sizes), draw.seed, replica, int(draw.step), draw.site)
        kept = (words >= draw.threshold).reshape(filled).transpose(back)
        return p.reshape(eager.from_array(kept.ravel(), places.of(x)), sizes)
    words = shapes.reshape(_words(shapes.product(sizes), draw, replica, x), filled)
    words = words if draw.axes is None else shapes.transpose(words, back)
    return p.detach((Term(words) >= draw.threshold).tensor)


def _draw(
    source: Source, x: Tensor, rate: float, axes: Collection[int] | None, in_order: bool
) -> tuple[Tensor, float]:
    """Take a site, and return which elements of `x` stay, and their factor. The mask varies along `axes`."""
    if not paddle.in_dynamic_mode() and not ir.is_at_top_level(p.full((), 0, "int64")):
        raise AmpError(
            "Seeded dropout cannot number its masks inside a program's loop or branch. Move the dropout out of "
            "it, train in dygraph, or leave seed out of the policy."
        )
    sizes = [size if axes is None or axis in axes else 1 for axis, size in enumerate(shapes.sizes_of(x))]
    draw = source.masks.draw(
        rate, [size if isinstance(size, int) else None for size in sizes], in_order=in_order
    )
    kept = _kept(x, sizes, draw, source.replica)
    is_whole = axes is None and -1 not in x.shape
    return kept if is_whole else p.broadcast(kept, x), draw.scale


def _times(x: Tensor, factor: float, shift: float = 0.0) -> Tensor:
    if p.dtype_of(x) != "float64":
        return p.affine(x, factor, shift)
    product = p.multiply(x, p.scalar_beside(x, factor, "float64"))
    return p.add(product, p.scalar_beside(x, shift, "float64")) if shift else product


def _unless_testing(dropped: Tensor, x: Tensor, factor: float = 1.0) -> Tensor:
    """Let a clone for testing of a legacy program drop nothing, as with Paddle's own dropout."""
    return p.where(stock_dropout.in_test_clone(), _times(x, factor), dropped) if in_legacy_ir() else dropped


def drop(
    source: Source,
    x: Tensor,
    rate: float,
    axes: Collection[int] | None = None,
    *,
    in_order: bool = False,
    rescales: bool = True,
) -> Tensor:
    kept, scale = _draw(source, x, rate, axes, in_order)
    dropped = p.where(kept, x, p.scalar_beside(x, 0, p.dtype_of(x)))
    return _unless_testing(_times(dropped, scale), x) if rescales else _unless_testing(dropped, x, 1 - rate)


def drop_between_levels(source: Source, x: Tensor, rate: float, time_first: bool) -> Tensor:
    """Drop from the sequences that one level of a recurrent stack hands to the next."""
    if not time_first:
        return drop(source, x, rate, in_order=True)
    return shapes.transpose(drop(source, shapes.transpose(x, (1, 0, 2)), rate, in_order=True), (1, 0, 2))


def alpha_drop(source: Source, x: Tensor, rate: float, whole_channels: bool) -> Tensor:
    kept, _ = _draw(source, x, rate, (0, 1) if whole_channels else None, whole_channels)
    rate = float32_setting(rate)
    factor = 1 / math.sqrt((_SATURATION**2 * rate + 1) * (1 - rate)) if rate < 1 else 0.0
    dropped = p.where(kept, x, p.scalar_beside(x, -_SATURATION, p.dtype_of(x)))
    return _times(dropped, factor, _SATURATION * factor * rate)
