"""A report that is a pytree, so that it can leave the user's `jit` and `scan`."""

from collections.abc import Sequence
from typing import Any

import jax

from ampbridge.backend import Array, Reader, Report, Tensor


class _Reader:
    """The run's reader, for reports that `scan` or `vmap` may have stacked."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self.is_first = reader, reader.is_first
        self.names: Sequence[str] = reader.names

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reader) and other.names == self.names

    def __hash__(self) -> int:
        return len(self.names)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Reader":
        return self

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return self._reader.to_numpy(tensor)

    def deliver(self, tensor: Tensor, alarms: Tensor) -> Tensor:
        counts = self.to_numpy(alarms)
        if counts is None or not counts.size:
            return tensor
        return self._reader.deliver(tensor, counts.reshape(-1, counts.shape[-1]).max(axis=0))


@jax.tree_util.register_pytree_node_class
class JaxReport(Report):
    @classmethod
    def of(cls, fields: Any, reader: Reader) -> "JaxReport":
        return cls(fields, _Reader(reader))

    def tree_flatten(self) -> tuple[tuple[Any], Reader]:
        return (dict(self.fields),), self.reader

    @classmethod
    def tree_unflatten(cls, reader: Reader, children: tuple[Any]) -> "JaxReport":
        return cls(children[0], reader)

    @property
    def overflowed(self) -> Any:
        """As in `Report`. For stacked reports, the names of the weights that overflowed in any of them."""
        flags = self._field("overflowed")
        values = self.reader.to_numpy(flags)
        if values is None:
            return flags
        ever: Any = values.reshape(-1, len(self.reader.names)).any(axis=0)
        return tuple(name for name, is_bad in zip(self.reader.names, ever.tolist(), strict=True) if is_bad)
