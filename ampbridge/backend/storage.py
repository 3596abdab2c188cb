"""One rule for each way in which a weight's value can be stored.

An update works on float32 values. A rule says which cells hold a weight, how its value is read from them
(`decode`) and how a new value is written back (`encode`). Both are elementwise, so the core applies them
to packed buckets, a kernel to chunks, and a checkpoint to NumPy arrays.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal, Protocol, TypeAlias

import numpy as np

from ampbridge.backend.state import Cell, Weight
from ampbridge.spec.ops import Array, Tensor, round_array
from ampbridge.spec.policy import Policy

StorageKind: TypeAlias = Literal["float32", "rounded", "half", "half_with_master"]


class RoundingOps(Protocol):
    """The part of `Ops` that storage rules are written in."""

    def cast(self, x: Tensor, dtype: str) -> Tensor: ...

    def round_half(self, x: Tensor, dtype: str) -> Tensor: ...

    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor: ...

    def either(self, a: Tensor, b: Tensor) -> Tensor: ...


class ArrayOps:
    """`RoundingOps` for NumPy arrays."""

    def cast(self, x: Array, dtype: str) -> Array:
        return np.asarray(x, dtype)

    def round_half(self, x: Array, dtype: str) -> Array:
        return round_array(x, dtype)

    def where(self, condition: Array, yes: Array, no: Array) -> Array:
        return np.where(condition, yes, no)

    def either(self, a: Array, b: Array) -> Array:
        return a | b


class Storage:
    """A float32 parameter that is its own master weight. The other rules derive from this one.

    Args:
        dtype: The policy's number format.
    """

    kind: ClassVar[StorageKind] = "float32"
    rounds: ClassVar[bool] = False
    """Whether `encode` changes the value, so that it must follow a framework's own optimizer too."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def cells(self, weight: Weight) -> Sequence[Cell]:
        """Return the cells that hold `weight`. The first is the one that a framework's optimizer updates."""
        return (weight.stored,)

    def decode(self, ops: RoundingOps, held: Sequence[Tensor]) -> Tensor:
        """Return the float32 value, computed with `ops` from what is `held` in each of `cells`."""
        return ops.cast(held[0], "float32")

    def encode(self, ops: RoundingOps, value: Tensor) -> Sequence[Tensor]:
        """Return what to write to each of `cells` for a float32 `value`, computed with `ops`.

        A write casts to the cell's type.
        """
        return (value,)


class Half(Storage):
    """A half parameter with no master weight. Writing to it rounds."""

    kind = "half"


class Rounded(Storage):
    """A float32 parameter that stands in for a half one with no master weight, and so is kept rounded."""

    kind = "rounded"
    rounds = True

    def decode(self, ops: RoundingOps, held: Sequence[Tensor]) -> Tensor:
        return ops.round_half(held[0], self.dtype)

    def encode(self, ops: RoundingOps, value: Tensor) -> Sequence[Tensor]:
        return (ops.round_half(value, self.dtype),)


class HalfWithMaster(Storage):
    """A half parameter that is the rounding of a separate float32 master weight."""

    kind = "half_with_master"

    def cells(self, weight: Weight) -> Sequence[Cell]:
        return (weight.master or weight.stored, weight.stored)

    def decode(self, ops: RoundingOps, held: Sequence[Tensor]) -> Tensor:
        """Where the parameter is no longer its master's rounding, the user has written to it, and it counts."""
        master, stored = held[0], ops.cast(held[1], "float32")
        rounded = ops.round_half(master, self.dtype)
        return ops.where(ops.either(rounded < stored, rounded > stored), stored, master)

    def encode(self, ops: RoundingOps, value: Tensor) -> Sequence[Tensor]:
        return (value, value)


def storage_rule(weight: Weight, policy: Policy) -> type[Storage]:
    """The rule that `weight` follows under `policy`."""
    if weight.master is not None:
        return HalfWithMaster
    if weight.stored.dtype != "float32":
        return Half
    return Rounded if weight.half and weight.trainable and not policy.master_weights else Storage
