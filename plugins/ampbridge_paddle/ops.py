"""The core's operations in Paddle's tensors."""

import functools
import math
from collections.abc import Sequence

import paddle

from ampbridge.backend import Ops, Shape, Tensor
from ampbridge_paddle.autocast.rounding import flushed, round_value
from ampbridge_paddle.kernels.numpy_kernels import TINY, is_large
from ampbridge_paddle.private import ir
from ampbridge_paddle.private import primitives as p


@functools.lru_cache(maxsize=256)
def _eager_constant(value: float | tuple[float, ...], dtype: str, device: str) -> Tensor:
    return _constant(value, dtype)


def _constant(value: float | tuple[float, ...], dtype: str) -> Tensor:
    if not isinstance(value, tuple):
        return p.full((), value, dtype)
    if len(set(value)) == 1:
        return p.full((len(value),), value[0], dtype)
    return p.join([p.full((1,), item, dtype) for item in value])


class PaddleOps(Ops):
    def __init__(self) -> None:
        self._device = paddle.get_device()
        self._program: object = None
        self._constants: dict[object, Tensor] = {}

    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        key = value if isinstance(value, int | float) else tuple(value)
        if paddle.in_dynamic_mode():
            return _eager_constant(key, dtype, self._device)
        # The time that an executor takes to prepare a program grows faster than its length.
        program = paddle.static.default_main_program()
        if program is not self._program:
            self._program, self._constants = program, {}
        if (key, dtype) not in self._constants:
            constant = _constant(key, dtype)
            if not ir.is_at_top_level(constant):
                return constant
            self._constants[key, dtype] = constant
        return self._constants[key, dtype]

    def zeros(self, shape: Shape) -> Tensor:
        return p.full(shape, 0, "float32")

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return p.cast(p.local(x), dtype)

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        return round_value(x, dtype)

    def narrow(self, x: Tensor) -> Tensor:
        return flushed(x, self.constant(TINY, "float64"))

    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        like = yes if len(yes.shape) else no
        if paddle.in_dynamic_mode() and not len(condition.shape) and is_large(like):
            # Paddle would first spread each scalar over a whole tensor.
            chosen = yes if condition.item() else no
            return (
                p.copy(chosen) if len(chosen.shape) else p.full(like.shape, chosen.item(), p.dtype_of(like))
            )
        return p.where(condition, yes, no)

    def both(self, a: Tensor, b: Tensor) -> Tensor:
        return p.logical_and(a, b)

    def either(self, a: Tensor, b: Tensor) -> Tensor:
        return p.logical_or(a, b)

    def negate(self, a: Tensor) -> Tensor:
        return p.logical_not(a)

    def isfinite(self, x: Tensor) -> Tensor:
        return p.isfinite(x)

    def abs(self, x: Tensor) -> Tensor:
        return p.absolute(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return p.sqrt(x)

    def exp(self, x: Tensor) -> Tensor:
        return p.exp(x)

    def log(self, x: Tensor) -> Tensor:
        return p.log(x)

    def cos(self, x: Tensor) -> Tensor:
        return p.cos(x)

    def sum(self, x: Tensor) -> Tensor:
        return p.total(x)

    def max(self, x: Tensor) -> Tensor:
        return p.largest(x) if math.prod(x.shape) else p.full((), 0, p.dtype_of(x))

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return p.join([p.reshape(t, [math.prod(t.shape)]) for t in tensors])

    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = p.split(vector, [math.prod(shape) for shape in shapes])
        return [p.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
