"""Tensors with Python's operators, for formulas. Paddle's own fail in the legacy IR, and round numbers to float32."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle

from ampbridge.backend import Tensor
from ampbridge_paddle.private import ir, shapes
from ampbridge_paddle.private import primitives as p


def _binary(function: Callable[..., Tensor], swapped: bool = False) -> Callable[["Term", Any], "Term"]:
    def method(self: "Term", other: Any) -> "Term":
        operands = self.tensor, self.like(other).tensor
        return Term(function(*(operands[::-1] if swapped else operands)))

    return method


@dataclass(slots=True, eq=False)
class Term:
    """A tensor. A Python number beside it takes its dtype, and autocast sees none of its operators."""

    tensor: Tensor

    __add__ = __radd__ = _binary(p.add)
    __mul__ = __rmul__ = _binary(p.multiply)
    __sub__, __rsub__ = _binary(p.subtract), _binary(p.subtract, swapped=True)
    __truediv__, __rtruediv__ = _binary(p.divide), _binary(p.divide, swapped=True)
    __pow__ = _binary(p.power)
    __ge__, __le__ = _binary(p.greater_equal), _binary(p.greater_equal, swapped=True)
    __lt__, __gt__ = _binary(p.less_than), _binary(p.less_than, swapped=True)
    __and__, __xor__ = _binary(shapes.bitwise_and), _binary(shapes.bitwise_xor)
    __rshift__ = _binary(shapes.shift_right)
    at_least, at_most = _binary(p.maximum), _binary(p.minimum)

    def like(self, value: "Term | float") -> "Term":
        """Return a number as a scalar of this dtype and place."""
        if isinstance(value, Term):
            return value
        make = functools.partial(p.scalar_beside, self.tensor, value, dtype := p.dtype_of(self.tensor))
        return Term(make() if paddle.in_dynamic_mode() else ir.shared((value, dtype), make))

    def __abs__(self) -> "Term":
        return Term(p.absolute(self.tensor))

    def exp(self) -> "Term":
        return Term(p.exp(self.tensor))

    def floor(self) -> "Term":
        return Term(p.floor(self.tensor))

    def cast(self, dtype: str) -> "Term":
        return Term(p.cast(self.tensor, dtype))

    def unless(self, condition: "Term", other: "Term | float") -> "Term":
        """Return `other` where the condition holds. The elements that it replaces get no gradient."""
        return Term(p.where(condition.tensor, self.like(other).tensor, self.tensor))
