"""What the two arithmetics have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from ampbridge.backend import FORMATS, Casting, Side, Tensor, Verdict
from ampbridge_jax.autocast.operations import Operation, Summary
from ampbridge_jax.autocast.values import Parameter, Projection, Value


class Scope(NamedTuple):
    """The innermost layer around an operation, and the kind of the function around it, if that is known."""

    name: str | None = None
    verdict: Verdict = None
    kind: str | None = None
    layer: object = None
    cells: int = 0
    """How many recurrent layers and cells are running, one inside the other."""
    is_outer_cell: bool = False


class Rules(ABC):
    """Runs the primitives that hold no jaxpr."""

    def __init__(self, casting: Casting) -> None:
        self.casting, self.half = casting, FORMATS[casting.dtype].dtype

    @abstractmethod
    def parameter(self, array: Tensor, tag: Parameter) -> Value:
        """A stored parameter, at the start of a block."""

    @abstractmethod
    def product(self, operation: Operation, values: Sequence[Value], scope: Scope) -> Value: ...

    @abstractmethod
    def other(self, operation: Operation, values: Sequence[Value], scope: Scope) -> list[Value]: ...

    @abstractmethod
    def leaves_alone(
        self, operation: Operation, inside: Summary, values: Sequence[Value], scope: Scope
    ) -> bool:
        """Whether a `jit` without products or marks may be bound as it is."""

    @abstractmethod
    def carried(self, dtype: Any) -> Any:
        """The type in which a loop or a branch hands on a value that the program gave this `dtype`."""

    def for_tangents(self) -> "Rules":
        """Rules whose operations JAX can transpose, as it does those in the rule of a `custom_jvp`."""
        return self

    def settled(self, value: Value) -> Value:
        """The value as it is outside the function that made it."""
        return value

    def entering(self, value: Value, scope: Scope) -> Value:
        """An operand of a loop, a branch or the like, as its body should get it."""
        return value

    def crossing(self, value: Value, side: Side, scope: Scope) -> Value:
        """A layer's input or output."""
        return value


def verdict_on(values: Sequence[Value], scope: Scope) -> Verdict:
    """A pytree has no layers that could be called, so a product also follows its parameter's layer."""
    own = (value.tag.verdict for value in values if isinstance(value.tag, Parameter))
    return scope.verdict or next(filter(None, own), None)


def bias_place(operation: Operation, values: Sequence[Value]) -> int | None:
    """Which operand is a bias that is being added to its projection. A table of positions is too large to be one."""
    for place in (1, 0) if operation.name == "add" else ():
        bias, projection = values[place].tag, values[1 - place].tag
        if (
            isinstance(bias, Parameter)
            and isinstance(projection, Projection)
            and bias.size == projection.features
        ):
            return place
    return None
