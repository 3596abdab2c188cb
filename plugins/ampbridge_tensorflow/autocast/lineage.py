"""How a tensor was computed from variables, so that a write to a variable can compute it again unrounded.

Under autocast a weight reads as its working copy, and products round. A teacher's moving average or a spectral
norm would write that rounding back into the master weight at every step. TensorFlow has no `no_grad` that marks
such code, and nobody knows where a value will go until it is assigned. So each tensor that might become a
variable's new value remembers its operations, and the assignment repeats them on the master weights.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ampbridge.backend import map_nested

_ORIGIN = "_ampbridge_origin"
_LONGEST = 128
"""The most operations in a row that are remembered. It bounds the tensors that a lineage keeps alive."""


@dataclasses.dataclass(eq=False)
class Origin:
    """One step of a lineage: a variable's value, or an operation on earlier steps and on other values."""

    compute: Callable[[list[Any]], Any] | None
    """Maps the inputs to the operation's unrounded results. It is None once the lineage has expired."""
    inputs: list[Any]
    index: int = 0
    """Which of the results this is."""
    has_data: bool = False
    """Whether activations or a batch went into it, besides variables and scalars."""
    length: int = 0

    def expire(self) -> None:
        """Let go of a variable's value, whose memory the update may then reuse."""
        self.compute = None


def origin_of(value: object) -> Origin | None:
    """Return the last step of a tensor's lineage, if it has one."""
    return getattr(value, _ORIGIN, None)


def with_origin_of(source: tf.Tensor, rounded: tf.Tensor) -> tf.Tensor:
    """Give a tensor's rounding the tensor's own lineage, and return the rounding."""
    setattr(rounded, _ORIGIN, origin_of(source))
    return rounded


def start(tensor: tf.Tensor, unrounded: tf.Tensor, *, has_data: bool = False) -> Origin:
    """Begin a lineage at a tensor whose unrounded value is known, though maybe in a narrower dtype."""
    dtype = tensor.dtype
    origin = Origin(lambda _: tf.cast(unrounded, dtype), [], has_data=has_data)
    setattr(tensor, _ORIGIN, origin)
    return origin


def extend(
    results: Any, inputs: list[Any], compute: Callable[[list[Any]], Any], *, is_product: bool, selects: bool
) -> None:
    """Remember an operation on its results, unless they are activations.

    Args:
        results: What the operation returned.
        inputs: Its inputs.
        compute: Runs it again without rounding.
        is_product: Whether it is a product. A product with data is where activations begin.
        selects: Whether it looks up rows, which the batch has chosen.
    """
    flat = [x for value in inputs for x in (value if type(value) in (list, tuple) else (value,))]
    derived = [(x, origin) for x in flat if (origin := origin_of(x)) is not None]
    if not derived:
        return
    length = 1 + max(origin.length for _, origin in derived)
    mixes = any(_is_data(x) for x in flat)
    has_data = selects or mixes or any(origin.has_data for _, origin in derived)
    if length > _LONGEST or (is_product and has_data):
        return
    steps = map_nested(lambda x: origin_of(x) or x, inputs)
    for index, result in enumerate(results if isinstance(results, list | tuple) else (results,)):
        if not isinstance(result, tf.Tensor) or not (result.dtype.is_floating or result.dtype.is_bool):
            continue
        # A weight that is broadcast over data, as a bias is, gives an activation.
        if not mixes or any(result.shape.is_compatible_with(x.shape) for x, _ in derived):
            setattr(result, _ORIGIN, Origin(compute, steps, index, has_data, length))


def _is_data(value: object) -> bool:
    is_floating = isinstance(value, tf.Tensor) and value.dtype.is_floating
    return bool(is_floating and origin_of(value) is None and value.shape.rank != 0)  # type: ignore[attr-defined]


class _Expired(Exception):
    pass


def unrounded(value: Any) -> Any:
    """Compute a tensor again from the master weights. One that has no lineage is returned as it is."""
    done: dict[Origin, tf.Tensor] = {}

    def evaluate(step: Any) -> Any:
        if not isinstance(step, Origin):
            return step
        if step.compute is None:
            raise _Expired
        if step not in done:
            results = step.compute(map_nested(evaluate, step.inputs))
            done[step] = results[step.index] if isinstance(results, list | tuple) else results
        return done[step]

    try:
        return evaluate(origin_of(value) or value)
    except _Expired:
        return value
