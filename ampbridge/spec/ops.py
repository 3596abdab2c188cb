"""The tensor operations that the specification is written in.

They must work eagerly and while a graph is traced, so nothing here reads a value. Beside these methods
the core uses `+ - * /` and `< <= > >=`, always between two tensors of one type, of which one may be a
scalar (shape `()`). It never mixes in a Python number, because frameworks round those differently.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ampbridge.spec.checks import FLOAT32_TINY
from ampbridge.spec.formats import FORMATS

Tensor: TypeAlias = Any
Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


class Ops(ABC):
    """The tensor operations that the step is written in.

    Types are named by strings: bool, int32, int64, float16, bfloat16, float32 and float64.
    """

    @abstractmethod
    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        """Return `value` as a scalar or a vector of type `dtype`. The core never writes to it.

        The value must not pass through a narrower type on the way.
        """

    @abstractmethod
    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """Return `x` converted to `dtype`. The core asks for half types only through `round_half`."""

    @abstractmethod
    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        """Return float32 `x` rounded to nearest-even in `dtype`, as float32. No compiler may drop it."""

    @abstractmethod
    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        """Return a new tensor that has `yes` where `condition` holds, and `no` elsewhere.

        Any argument may be a scalar. `yes` and `no` are never bool.
        """

    @abstractmethod
    def both(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the logical and of `a` and `b`."""

    @abstractmethod
    def either(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the logical or of `a` and `b`."""

    @abstractmethod
    def negate(self, a: Tensor) -> Tensor:
        """Return the logical not of `a`."""

    @abstractmethod
    def isfinite(self, x: Tensor) -> Tensor:
        """Return for each element of `x` whether it is neither infinite nor NaN."""

    @abstractmethod
    def abs(self, x: Tensor) -> Tensor:
        """Return the elementwise magnitude of `x`."""

    @abstractmethod
    def sqrt(self, x: Tensor) -> Tensor:
        """Return the elementwise square root of `x`."""

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor:
        """Return the elementwise exponential of `x`."""

    @abstractmethod
    def log(self, x: Tensor) -> Tensor:
        """Return the elementwise natural logarithm of `x`."""

    @abstractmethod
    def cos(self, x: Tensor) -> Tensor:
        """Return the elementwise cosine of `x`."""

    @abstractmethod
    def sum(self, x: Tensor) -> Tensor:
        """Return the sum of all elements of `x`, as a scalar."""

    @abstractmethod
    def max(self, x: Tensor) -> Tensor:
        """Return the largest element of `x`, as a scalar."""

    @abstractmethod
    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return `tensors`, which are of one type, flattened and joined into a new vector."""

    @abstractmethod
    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        """Undo `pack`: return `vector` split into tensors of these `shapes`."""

    def zeros(self, shape: Shape) -> Tensor:
        """Return float32 zeros of this `shape`. Only a run with replicas asks for them."""
        return self.unpack(self.constant([0.0] * math.prod(shape), "float32"), [shape])[0]

    def transpose(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        """Return `x` with its axes in the order `axes`. Only stochastic rounding asks for it."""
        raise NotImplementedError

    def narrow(self, x: Tensor) -> Tensor:
        """Return float64 `x` rounded to float32, with subnormals flushed. No compiler may drop it."""
        tiny = self.abs(x) < self.constant(FLOAT32_TINY, "float64")
        return self.cast(self.where(tiny, self.constant(0, "float64"), x), "float32")

    def one_minus_exp(self, x: Tensor) -> Tensor:
        """Return `1 - exp(x)` for float64 `x`. A device that computes that in float32 needs `expm1` here."""
        return self.constant(1, "float64") - self.exp(x)

    def tally(self, count: Tensor, flag: Tensor) -> Tensor:
        """Return the int32 `count`, plus 1 if `flag` holds."""
        return count + self.cast(flag, "int32")

    def at_least(self, x: Tensor, floor: Tensor) -> Tensor:
        """Return the larger of `x` and `floor`. A NaN in `x` stays."""
        return self.where(x < floor, floor, x)

    def at_most(self, x: Tensor, ceiling: Tensor) -> Tensor:
        """Return the smaller of `x` and `ceiling`. A NaN in `x` stays."""
        return self.where(x > ceiling, ceiling, x)


def round_array(array: Array, dtype: str) -> Array:
    """Do what `Ops.round_half` does, to an array on the host.

    Args:
        array: float32 values.
        dtype: The name of the format to round to.

    Returns:
        The rounded values, as float32.
    """
    with np.errstate(over="ignore"):
        return array.astype(FORMATS[dtype].dtype).astype(np.float32)
