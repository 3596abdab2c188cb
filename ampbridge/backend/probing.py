"""What `amp.diagnose` needs of a backend: eager passes under other policies, with every layer in view."""

from collections.abc import Callable
from typing import Literal, Protocol, TypeAlias

from ampbridge.spec.ops import Array

Side: TypeAlias = Literal["input", "output"]


class Probe(Protocol):
    """Is told of each call of a layer: `enter`, `see` for its inputs and later for its outputs, and `leave`."""

    is_open: bool
    """False once the forward pass has ended. A block that is computed again is then not reported."""

    def enter(self, name: str, layer: object, denied: bool) -> None:
        """The `layer` is called. `name` selects it in `deny_layers`, and a `denied` one runs in float32."""

    def see(self, side: Side, value: Array) -> Callable[[Array], None]:
        """Summarise a `value` on one `side` of the running layer, and return the function to call with its gradient.

        An input's gradient should be only the part that this call gives it.
        """

    def leave(self, name: str) -> None:
        """The layer of this `name` has returned, and its outputs have been seen."""
