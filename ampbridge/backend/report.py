"""What a step returns. It sits beside the interface because backends subclass it for their graphs."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ampbridge.spec.checks import printable
from ampbridge.spec.ops import Array, Tensor


class Reader(Protocol):
    """The run's side of a report."""

    names: Sequence[str]
    is_first: bool
    """Whether this process is the one that logs."""

    def to_numpy(self, tensor: Tensor) -> Array | None:
        """Wait for a tensor's value and return it. A symbolic tensor gives None."""

    def deliver(self, tensor: Tensor, alarms: Tensor) -> Tensor:
        """Return `tensor`, a report's field, in such a way that reading it raises the step's `alarms`."""


class Report:
    """What happened in one step. The fields are the framework's tensors, and stay on the device.

    A run makes its reports. Reading a field also raises any abort or warning that the step recorded.

    Args:
        fields: The step's results by name.
        reader: The run's means of reading them.
    """

    def __init__(self, fields: Mapping[str, Any], reader: Reader) -> None:
        self.fields = fields
        self.reader = reader

    def _field(self, name: str) -> Tensor:
        return self.reader.deliver(self.fields[name], self.fields["alarms"])

    @property
    def loss(self) -> Tensor:
        """This micro-batch's unscaled loss in float32. After `flush`, the last micro-batch's."""
        return self._field("loss")

    @property
    def extras(self) -> Any:
        """What the loss function returned beside the loss, or None."""
        return self.fields.get("extras")

    @property
    def applied(self) -> Tensor:
        """Whether the weights changed. False in mid-window."""
        return self._field("applied")

    @property
    def skipped(self) -> Tensor:
        """Whether the update was skipped, and the window's gradients dropped. False in mid-window."""
        return self._field("skipped")

    @property
    def forward_fault(self) -> Tensor:
        """Whether it was skipped for a loss that was not finite before scaling."""
        return self._field("forward_fault")

    @property
    def scale(self) -> Tensor:
        """The loss scale after this step, or the one supplied from outside."""
        return self._field("scale")

    @property
    def grad_norm(self) -> Tensor:
        """The global norm of the unscaled gradients before clipping. 0 in mid-window."""
        return self._field("grad_norm")

    @property
    def lr(self) -> Tensor:
        """The first optimizer's learning rate for this window, schedule included."""
        return self._field("lr")

    @property
    def overflowed(self) -> Any:
        """The names of the weights whose gradients were not finite. Reading it waits for the device.

        In a graph it is a bool vector to fetch, with one flag for each of `amp.trainable_names`.
        """
        flags = self._field("overflowed")
        values = self.reader.to_numpy(flags)
        if values is None:
            return flags
        return tuple(name for name, bad in zip(self.reader.names, values, strict=True) if bad)

    @property
    def reason(self) -> str | None:
        """Why the update was skipped, or None. It needs values, so it cannot be read in a graph."""
        if not bool(self.skipped):
            return None
        if bool(self.forward_fault):
            return "the loss was not finite before scaling, so the fault is in the forward pass or the data"
        return (
            f"the gradients of {printable(', '.join(self.overflowed)) or 'all weights together'} overflowed"
        )

    def __repr__(self) -> str:
        names = ("loss", "applied", "skipped", "scale", "grad_norm")
        values = {name: self.reader.to_numpy(self.fields[name]) for name in names}
        return f"Report({', '.join(f'{k}={self.fields[k] if v is None else v}' for k, v in values.items())})"
