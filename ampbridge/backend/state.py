"""The places where a run keeps tensors, and what the core knows about each."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ampbridge.spec.casting import Verdict
from ampbridge.spec.ops import Array, Shape, Tensor


class Cell(ABC):
    """A place on the device that keeps one tensor from step to step."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of the tensor, or of this replica's shard of it."""

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The name of the tensor's type, such as `float32`."""

    @property
    def full_shape(self) -> Shape:
        """The shape of the whole tensor, even if it is sharded. `numpy` and `load` deal in the whole."""
        return self.shape

    @abstractmethod
    def read(self) -> Tensor:
        """Traced. Return the value, outside autodiff. It may be a view that the next `write` changes."""

    @abstractmethod
    def write(self, value: Tensor) -> None:
        """Traced. Store `value`, a tensor of the cell's shape, cast to the cell's type."""

    @abstractmethod
    def numpy(self) -> Array:
        """Host. Return a copy of the value. Half types come as float32."""

    @abstractmethod
    def load(self, value: Array) -> None:
        """Host. Store `value`, an array of the cell's shape, cast to the cell's type."""


@dataclass(frozen=True)
class WeightSettings:
    """What a model says about how one of its parameters trains. A neutral optimizer obeys it.

    Args:
        lr_scale: A factor on the learning rate.
        penalty: The L1 and L2 coefficients. `l1 * sign(w) + l2 * w` is added to the clipped gradient, in
            place of the optimizer's own L2 penalty. Decoupled weight decay still applies.
        constraint: Traced. Maps the weight's float32 value after each update to the value to keep.
    """

    lr_scale: float = 1.0
    penalty: tuple[float, float] | None = None
    constraint: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class Weight:
    """One floating-point parameter of the model. A tied parameter appears once.

    Args:
        name: Unique, and the same in a second copy of the model, whatever names the framework generated.
        stored: The model's own parameter. It is float32, or half where the framework can store that.
        master: A separate float32 master weight. Only a half `stored` has one, and only with
            `Policy.master_weights`.
        half: Whether the forward pass sees it rounded to the policy's half type.
        trainable: Whether the run trains it. It stays true if the weight is frozen later, so that its moments
            are kept.
        norm_or_bias: Whether `spare_norms_and_biases` exempts it from weight decay.
        settings: Its own learning rate, penalty and constraint.
        verdict: What the policy's lists say of its layer.
    """

    name: str
    stored: Cell
    master: Cell | None
    half: bool
    trainable: bool
    norm_or_bias: bool
    settings: WeightSettings = WeightSettings()
    verdict: Verdict = None


@dataclass(frozen=True, eq=False)
class Buffer:
    """Model state that no optimizer updates. It goes into checkpoints.

    Args:
        name: Unique, like a weight's.
        cell: Where the model keeps it.
        undo: Whether a skipped step rolls it back. That is right for running statistics, and wrong for a
            random generator's state.
        random: Whether it is a random generator's state, which only a failed step rolls back.
        frozen: Whether it is a constant parameter, such as a quantized weight. `save(frozen=False)` leaves
            it out.
    """

    name: str
    cell: Cell
    undo: bool
    random: bool = False
    frozen: bool = False


Saved: TypeAlias = Literal["always", "mid_window", "unless_zero", "never"]
"""When a checkpoint holds an entry. One saved only in mid-window is zero between accumulation windows."""

Transfer: TypeAlias = Literal["as_is", "like_weight", "like_gradient", "buffer", "per_weight", "reset"]
"""How an entry moves to an equivalent model in another framework.

as_is: unchanged, as a scalar does.
like_weight: in its weight's layout. A part with no counterpart takes the weight's present value.
like_gradient: in its weight's layout. A part with no counterpart starts at zero.
buffer: paired like a weight if it is floating, and otherwise by name.
per_weight: a vector with one flag or count for each trainable weight.
reset: it does not move, and starts at zero.
"""


@dataclass(frozen=True, eq=False)
class StateEntry:
    """One tensor in the registry of a run's state.

    Args:
        key: `group/name`, as checkpoints store it. For an entry that belongs to a weight, it ends in
            that weight's name.
        cell: Where it lives.
        weight: The weight that it belongs to, if any.
        transfer: How it moves between frameworks.
        saved: When a checkpoint holds it.
        per_replica: Whether replicas may differ in it. It is then saved with a first axis for the replicas.
    """

    key: str
    cell: Cell
    weight: Weight | None = None
    transfer: Transfer = "as_is"
    saved: Saved = "always"
    per_replica: bool = False

    @property
    def group(self) -> str:
        return self.key.partition("/")[0]

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]


def bucketed(weights: Iterable[Weight], limit: int) -> list[list[Weight]]:
    """Group weights that are stored alike, so that one operation can serve many small ones.

    Args:
        weights: The weights, in order.
        limit: The most elements in a group. A weight of this size or more is a group of its own.

    Returns:
        The groups.
    """
    groups: list[list[Weight]] = []
    filling: dict[tuple[str, bool, bool], tuple[list[Weight], int]] = {}
    for weight in weights:
        size = math.prod(weight.stored.shape)
        if size >= limit:
            groups.append([weight])
            continue
        storage = (weight.stored.dtype, weight.half, weight.master is None)
        group, used = filling.get(storage, ([], 0))
        if not group or used + size > limit:
            group, used = [], 0
            groups.append(group)
        group.append(weight)
        filling[storage] = (group, used + size)
    return groups


def join_names(*parts: str) -> str:
    """Join names with dots.

    Args:
        *parts: The names. Empty ones are left out.

    Returns:
        The dotted name.
    """
    return ".".join(part for part in parts if part)
