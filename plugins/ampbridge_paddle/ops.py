"""The tensor operations that the core's step computes with."""

import functools
import itertools
import math
from collections.abc import Sequence

import paddle

from ampbridge.backend import Ops, Shape, Tensor
from ampbridge_paddle.autocast.rounding import flush_to_float32, round_value
from ampbridge_paddle.kernels.numpy_kernels import TINY, is_large
from ampbridge_paddle.private import ir, operators
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private.places import Place
from ampbridge_paddle.private.shapes import transpose

Value = float | tuple[float, ...]


def _constant(value: Value, dtype: str, place: Place) -> Tensor:
    if not isinstance(value, tuple):
        return p.full((), value, dtype, place)
    if len(set(value)) == 1:
        return p.full((len(value),), value[0], dtype, place)
    runs = [(item, len(list(run))) for item, run in itertools.groupby(value)]
    return p.concat([p.full((length,), item, dtype, place) for item, length in runs])


class PaddleOps(Ops):
    both = staticmethod(p.logical_and)
    either = staticmethod(p.logical_or)
    negate = staticmethod(p.logical_not)
    isfinite = staticmethod(p.isfinite)
    abs = staticmethod(p.absolute)
    sqrt = staticmethod(p.sqrt)
    exp = staticmethod(p.exp)
    log = staticmethod(p.log)
    cos = staticmethod(p.cos)
    sum = staticmethod(p.reduce_sum)

    def __init__(self, place: Place) -> None:
        self._place = place
        self._eager_constant = functools.lru_cache(maxsize=256)(functools.partial(_constant, place=place))

    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        key = value if isinstance(value, int | float) else tuple(value)
        if paddle.in_dynamic_mode():
            return self._eager_constant(key, dtype)
        return ir.shared((key, dtype), functools.partial(_constant, key, dtype, self._place))

    def zeros(self, shape: Shape) -> Tensor:
        return p.full(shape, 0, "float32", self._place)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return p.cast(p.local(x), dtype)

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        return round_value(x, dtype)

    def narrow(self, x: Tensor) -> Tensor:
        return flush_to_float32(x, self.constant(TINY, "float64"))

    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        like = yes if len(yes.shape) else no
        if paddle.in_dynamic_mode() and not len(condition.shape) and is_large(like):
            # Paddle would first broadcast each scalar over a whole tensor.
            chosen = yes if condition.item() else no
            is_scalar = not len(chosen.shape)
            return (
                p.full(like.shape, chosen.item(), p.dtype_of(like), like.place)
                if is_scalar
                else p.copy(chosen)
            )
        return p.where(condition, yes, no)

    def transpose(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return transpose(x, axes)

    def max(self, x: Tensor) -> Tensor:
        return p.reduce_max(x) if math.prod(x.shape) else p.scalar_beside(x, 0, p.dtype_of(x))

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        if not operators.in_legacy_ir() and not any(len(t.shape) for t in tensors):
            return p.stack(tensors)
        return p.concat([p.reshape(t, [math.prod(t.shape)]) for t in tensors])

    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = p.split(vector, [math.prod(shape) for shape in shapes])
        return [p.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
