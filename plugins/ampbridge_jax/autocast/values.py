"""An array as autocast computes with it, and what is known of where it came from."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ampbridge.backend import FORMATS, HALF_TYPES, Tensor, Verdict

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
HALVES = frozenset(FORMATS[name].dtype for name in HALF_TYPES)
FLOATS = HALVES | {FLOAT32, FLOAT64}


class Parameter(NamedTuple):
    """A parameter or a view of one. `size` is that of the smallest view on the way, by which a bias is known."""

    name: str
    is_rounded: bool
    verdict: Verdict
    size: int


class Constant(NamedTuple):
    """An array filled with a number that the program wrote."""

    number: float
    of: str = "constant"


class Projection(NamedTuple):
    """A projection's result, to which a bias of this many `features` may yet be added."""

    features: int
    of: str = "projection"


class Inside(NamedTuple):
    """A float32 value within a norm or a softmax, which is rounded if it is used outside."""

    kind: str


class Statistic(NamedTuple):
    """A model's buffer, which only a product rounds."""

    of: str = "statistic"


Tag: TypeAlias = Parameter | Constant | Projection | Inside | Statistic | None


class Value(NamedTuple):
    """`array` may have another type than the one that the program sees.

    Under `exact`, `other` makes a parameter's view from the rounded parameter, or gives a projection unrounded.
    """

    array: Tensor
    tag: Tag = None
    other: Callable[[], Tensor] | None = None

    @property
    def dtype(self) -> Any:
        return dtype_of(self.array)


def dtype_of(array: Any) -> Any:
    return array.dtype if isinstance(array, jax.Array) else getattr(jax.typeof(array), "dtype", None)


def literal(array: Any) -> Value:
    """An array that autocast has not made. A Python or NumPy number is known by its value."""
    if isinstance(array, jax.Array) or np.ndim(array) or np.asarray(array).dtype.kind not in "iufV":
        return Value(array)
    return Value(array, None if np.asarray(array).dtype == jax.dtypes.float0 else Constant(float(array)))


def cast(array: Any, dtype: Any) -> Tensor:
    return array if dtype_of(array) == dtype else jax.lax.convert_element_type(array, dtype)
