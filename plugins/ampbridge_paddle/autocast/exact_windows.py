"""Resizing and pooling under `exact`. Paddle's kernels compute their weights in float32, even for float64.

Both are linear and work on one axis at a time, so here each axis is multiplied by a matrix of weights. The kernel
still runs, to check the arguments and to tell the result's size. Each function takes it, followed by its arguments.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ampbridge.backend import Tensor
from ampbridge_paddle.autocast.arguments import Function
from ampbridge_paddle.autocast.exact_settings import root
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private import shapes
from ampbridge_paddle.terms import Term


class _Axis(NamedTuple):
    """One spatial axis, in float64. Its matrix has a row for each old position and a column for each new one."""

    number: int
    old_size: Term
    new_size: Term
    old: Term
    new: Term


def _as_term(size: shapes.Size, beside: Tensor) -> Term:
    return Term(shapes.as_tensor(size, beside)).cast("float64")


def _along_axes(x: Tensor, like: Tensor, layout: str, weights: Callable[[_Axis], Term]) -> Tensor:
    """Return `x` with the spatial sizes of `like`."""
    rank, old_sizes, new_sizes = len(x.shape), shapes.sizes_of(x), shapes.sizes_of(like)
    for number in range(rank - 2):
        axis = number + (1 if layout.endswith("C") else 2)
        sizes = old_sizes[axis], new_sizes[axis]
        old_size, new_size = (_as_term(size, x) for size in sizes)
        old, new = (p.cast(shapes.count_to(size, x), "float64") for size in sizes)
        matrix = weights(
            _Axis(number, old_size, new_size, Term(p.reshape(old, [-1, 1])), Term(p.reshape(new, [1, -1])))
        )
        order = list(range(rank))
        order[axis], order[-1] = order[-1], order[axis]
        x = shapes.transpose(p.matmul(shapes.transpose(x, order), p.detach(matrix.tensor)), order)
    return x


def _normalised(matrix: Term) -> Term:
    totals = Term(p.reduce_sum(matrix.tensor, 0))
    return matrix / totals.unless(abs(totals) <= 0, 1)


# Resizing


def _triangle(distance: Term) -> Term:
    return (1 - abs(distance)).at_least(0)


def _cubic(distance: Term, a: float) -> Term:
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return near.unless(d >= 1, far).unless(d >= 2, 0)


def _resize(smooths: bool, original: Function, x: Tensor, *settings: Any) -> Tensor:
    _, _, given_factors, layout, _, _, _, numbers, method, aligns_corners, align_mode = settings
    settings = p.map_floating(lambda t: p.cast(t, "float32"), settings)  # The kernel takes no other factors.
    like = original(p.detach(x), *settings)
    if 0 in x.shape or 0 in like.shape:
        return original(x, *settings)
    factors: Sequence[Term | float] = numbers if isinstance(numbers, list | tuple) else []
    if given_factors is not None:
        vector = p.cast(p.reshape(given_factors, [-1]), "float64")
        factors = list(map(Term, p.split(vector, [1] * vector.shape[0])))
    first, *rest = (
        abs(_as_term(old, x) - _as_term(new, x))
        for old, new in zip(*map(shapes.sizes_of, (x, like)), strict=True)
    )
    is_copy = sum(rest, first) <= 0  # The kernel then ignores the factors.

    def weights(axis: _Axis) -> Term:
        if aligns_corners:
            stride = ((axis.old_size - 1) / (axis.new_size - 1)).unless(axis.new_size <= 1, 0)
        elif factors:
            stride = 1 / axis.old.like(factors[axis.number % len(factors)])
        else:
            stride = axis.old_size / axis.new_size
        if len(x.shape) == 4 and not smooths:  # These kernels take a single row or column from the edge.
            stride = stride.unless(axis.new_size <= 1, 0)
        stride = stride.unless(is_copy, 1)
        if smooths:
            distance = (axis.old + 0.5 - (axis.new + 0.5) * stride) / stride.at_least(1)
            return _normalised(_cubic(distance, -0.5) if method == "bicubic" else _triangle(distance))
        from_corner = aligns_corners or (align_mode == 1 and method != "bicubic")
        source = axis.new * stride if from_corner else (axis.new + 0.5) * stride - 0.5

        def inside(position: Term) -> Term:
            return position.at_least(0).at_most(axis.old_size - 1)

        if method != "bicubic":
            return _triangle(axis.old - inside(source))
        taps = [source.floor() + offset for offset in (-1, 0, 1, 2)]
        first, *rest = (_cubic(source - tap, -0.75) * _triangle(axis.old - inside(tap)) for tap in taps)
        return sum(rest, first)

    return _along_axes(x, like, layout, weights)


# Pooling


def _windows(settings: Sequence[Any], axis: _Axis) -> Term:
    """Return a matrix with 1 where a window holds a position, and 0 elsewhere."""
    sizes, strides, paddings, _, _, _, _, is_global, is_adaptive, algorithm = settings[:10]
    if is_global or is_adaptive:
        start = (axis.new * axis.old_size / axis.new_size).floor()
        last = (((axis.new + 1) * axis.old_size - 1) / axis.new_size).floor()
    else:
        size, stride = sizes[axis.number], strides[axis.number]
        before = paddings[axis.number * len(paddings) // len(strides)] if algorithm == "EXPLICIT" else 0
        if algorithm == "SAME":
            before = (((axis.new_size - 1) * stride + size - axis.old_size).at_least(0) / 2).floor()
        start = axis.new * stride - before
        last = start + (size - 1)
    return (axis.old >= start).cast("float64") * (axis.old <= last).cast("float64")


def _pool(original: Function, x: Tensor, *settings: Any) -> Tensor:
    if settings[6] != "avg" or 0 in x.shape or not _has_numbers(settings[0]):
        return original(x, *settings)
    # An average of ones is below 1 where the padding counts.
    shares = p.detach(original(p.broadcast(p.scalar_beside(x, 1, "float64"), x), *settings))
    return p.multiply(
        _along_axes(x, shares, settings[5], lambda axis: _normalised(_windows(settings, axis))), shares
    )


def _has_numbers(sizes: Any) -> bool:
    return isinstance(sizes, list | tuple) and not any(map(p.is_tensor, sizes))


def _lp_pool(original: Function, x: Tensor, *settings: Any) -> Tensor:
    order = settings[10]
    if math.isinf(order) or 0 in x.shape or not _has_numbers(settings[0]):
        return original(x, *settings)
    like, powers = original(p.detach(x), *settings), (Term(x) ** order).tensor
    return root(
        Term(_along_axes(powers, like, settings[5], functools.partial(_windows, settings))), order
    ).tensor


RESIZING = ("linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp")
MENDED: dict[str, Function] = {
    **dict.fromkeys(RESIZING, functools.partial(_resize, False)),
    "interp_antialias": functools.partial(_resize, True),
    "pool2d": _pool,
    "pool3d": _pool,
    "lp_pool2d": _lp_pool,
}
