"""The core's `Quantizer.emulated` in fewer passes. The values are the same, but a zero may lose its sign.

Only float32 arithmetic is used: a program has no bit cast, and not every device can cast to FP8. No value needs
clamping, since none is scaled more than a rounding error beyond the format's largest.
"""

import types
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from ampbridge.backend import Arithmetic, Array, HostOps, Ops, Quantizer, Tensor
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.private import eager, places, shapes
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.terms import Term

_BLOCK = 32
_GRIDS = {
    name: (float(info.smallest_normal), 2.0 ** (23 - info.nmant))
    for name in ("float8_e4m3fn", "float8_e5m2")
    for info in [ml_dtypes.finfo(getattr(ml_dtypes, name))]
}
"""Each format's least normal value, and the factor that gives a float32 number the format's steps."""
_BEYOND = 2.0**17
"""Above both formats' ranges. Bounding what is added to a value keeps infinity from becoming NaN."""
_HOST = HostOps()


def round_fp8(size: Tensor, dtype: str) -> Tensor:
    """Round values that are not negative. Taking one from a far larger number leaves just the format's bits."""
    least, factor = _GRIDS[dtype]
    large = p.clip(p.affine(size, factor), 1.5 * least * factor, _BEYOND * factor)
    return p.subtract(large, p.subtract(large, size))


def power_below(x: Term) -> Term:
    """Rump's unit in the first place, in float64, where it cannot overflow."""
    large = x.cast("float64") * (2.0**52 + 1)
    return (large - large * (1 - 2.0**-53)).cast("float32")


def _on_maxima(recipe: str, ops: Ops, power: Callable[[Tensor], Tensor]) -> Quantizer:
    """Return a quantizer whose `scales` is to be given the largest magnitudes themselves."""
    further: Any = types.SimpleNamespace(largest=lambda x, axis, block: x, power_below=power)
    return Quantizer(recipe, Arithmetic(ops), further)


def quantized(x: Tensor, axis: int, recipe: str, is_gradient: bool) -> Tensor:
    """Return a matrix as a product that sums over `axis` sees it, in float32 and without a gradient."""
    x = p.cast(x, "float32")
    if paddle.in_dynamic_mode() and places.is_cpu(places.of(x)):
        return _on_host(x, axis, recipe, is_gradient)
    return by_operators(x, axis, recipe, is_gradient)


def by_operators(x: Tensor, axis: int, recipe: str, is_gradient: bool) -> Tensor:
    beside = Term(x)
    ops: Any = types.SimpleNamespace(
        constant=lambda value, dtype: beside.like(value),
        where=lambda condition, yes, no: no.unless(condition, yes),
        abs=lambda amax: amax,
        at_least=Term.at_least,
    )
    quantizer = _on_maxima(recipe, ops, power_below)

    def along(x: Tensor, axis: int) -> Tensor:
        size, sign = p.absolute(x), p.sign(x)
        size.stop_gradient = sign.stop_gradient = True
        amax = p.reduce_max(size, None if recipe == "tensorwise" else axis)
        scale = quantizer.scales(Term(amax), axis, is_gradient=is_gradient).tensor
        codes = round_fp8(p.multiply(size, scale), quantizer.format(is_gradient=is_gradient))
        return p.multiply(p.divide(codes, scale), sign)

    if recipe != "mx" or 0 < x.shape[axis] <= _BLOCK:
        return along(x, axis)
    sizes = shapes.sizes_of(x)
    length = sizes[axis]
    count = -(-length // _BLOCK) if isinstance(length, int) else ((Term(length) + 31) >> 5).tensor
    whole = [shapes.product([count, _BLOCK]) if own == axis else size for own, size in enumerate(sizes)]
    is_ragged = not isinstance(length, int) or length % _BLOCK != 0
    x = shapes.head(shapes.padded(x, _BLOCK - 1, axis), whole[axis], axis) if is_ragged else x
    blocks = shapes.reshape(x, [*sizes[:axis], count, _BLOCK, *sizes[axis + 1 :]])
    result = shapes.reshape(along(blocks, axis + 1), whole)
    return shapes.head(result, length, axis) if is_ragged else result


def round_fp8_on_host(x: Array, dtype: str) -> None:
    """Round in place. Adding a large multiple of a number's power of two leaves just the format's bits."""
    least, factor = _GRIDS[dtype]
    large = _HOST.power_below(x)
    large.clip(np.float32(least), np.float32(_BEYOND), out=large)
    large *= np.float32(1.5 * factor)
    x += large
    x -= large


def _largest(chunk: Array, axis: int, recipe: str) -> Array:
    """Sizes are ordered as their bits are, with NaN last, and NumPy compares integers faster."""
    sizes = chunk.view(np.int32) & np.int32(0x7FFFFFFF)
    if recipe == "mx" and axis == 0:
        found = np.stack([sizes[start : start + _BLOCK].max(0) for start in range(0, len(sizes), _BLOCK)])
    elif recipe == "mx":
        found = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[1], _BLOCK), 1)
    else:
        found = sizes.max(None if recipe == "tensorwise" else axis, keepdims=True)
    return np.asarray(found).view(np.float32)


@np.errstate(all="ignore")
def _on_host(x: Tensor, axis: int, recipe: str, is_gradient: bool) -> Tensor:
    """Go over the rows twice, in chunks that stay in the cache."""
    quantizer, result = _on_maxima(recipe, _HOST, _HOST.power_below), p.empty(x.shape, "float32", eager.CPU)
    source, target = (numpy_kernels.view(t).reshape(x.shape) for t in (p.contiguous(x), result))
    height = _BLOCK * max(1, numpy_kernels.CHUNK_SIZE // (_BLOCK * source.shape[1]))
    starts = range(0, len(source), height)
    amax = np.concatenate([_largest(source[start : start + height], axis, recipe) for start in starts])
    is_shared = recipe == "tensorwise" or (recipe, axis) == ("rowwise", 0)
    scales = quantizer.scales(
        amax.max(0, keepdims=True) if is_shared else amax, axis, is_gradient=is_gradient
    )
    for start in starts:
        chunk, out = source[start : start + height], target[start : start + height]
        if recipe == "mx" and axis == 0:
            scale = scales[start // _BLOCK : (start + height) // _BLOCK].repeat(_BLOCK, 0)[: len(chunk)]
        else:
            scale = scales if is_shared else scales[start : start + height]
            scale = scale.repeat(_BLOCK, 1)[:, : chunk.shape[1]] if recipe == "mx" else scale
        np.multiply(chunk, scale, out=out)
        round_fp8_on_host(out, quantizer.format(is_gradient=is_gradient))
        out /= scale
    return result
