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
        """A scalar or a vector, with no detour through a narrower type. The core never writes to it."""

    @abstractmethod
    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """`x` in another type. The core asks for half types only through `round_half`."""

    @abstractmethod
    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        """float32 `x` rounded to nearest-even in a half type, as float32. No compiler may drop it."""

    @abstractmethod
    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        """A new tensor, chosen elementwise. Any argument may be a scalar; the values are not bool."""

    @abstractmethod
    def both(self, a: Tensor, b: Tensor) -> Tensor:
        """Logical and."""

    @abstractmethod
    def either(self, a: Tensor, b: Tensor) -> Tensor:
        """Logical or."""

    @abstractmethod
    def negate(self, a: Tensor) -> Tensor:
        """Logical not."""

    @abstractmethod
    def isfinite(self, x: Tensor) -> Tensor:
        """Elementwise: neither infinite nor NaN."""

    @abstractmethod
    def abs(self, x: Tensor) -> Tensor:
        """Elementwise magnitude."""

    @abstractmethod
    def sqrt(self, x: Tensor) -> Tensor:
        """Elementwise square root."""

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor:
        """Elementwise exponential."""

    @abstractmethod
    def log(self, x: Tensor) -> Tensor:
        """Elementwise natural logarithm."""

    @abstractmethod
    def cos(self, x: Tensor) -> Tensor:
        """Elementwise cosine."""

    @abstractmethod
    def sum(self, x: Tensor) -> Tensor:
        """The sum of all elements, as a scalar."""

    @abstractmethod
    def max(self, x: Tensor) -> Tensor:
        """The largest element, as a scalar."""

    @abstractmethod
    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Tensors of one type, flattened and joined into a new vector."""

    @abstractmethod
    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        """The inverse of `pack`."""

    def zeros(self, shape: Shape) -> Tensor:
        """float32 zeros. Only a run with replicas asks for them."""
        return self.unpack(self.constant([0.0] * math.prod(shape), "float32"), [shape])[0]

    def narrow(self, x: Tensor) -> Tensor:
        """float64 `x` rounded to float32, with subnormals flushed. No compiler may drop it."""
        tiny = self.abs(x) < self.constant(FLOAT32_TINY, "float64")
        return self.cast(self.where(tiny, self.constant(0, "float64"), x), "float32")

    def at_least(self, x: Tensor, floor: Tensor) -> Tensor:
        """The larger of the two; NaN in `x` stays."""
        return self.where(x < floor, floor, x)

    def at_most(self, x: Tensor, ceiling: Tensor) -> Tensor:
        """The smaller of the two; NaN in `x` stays."""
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
