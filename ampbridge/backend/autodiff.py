"""A backend's second job: the forward pass under autocast, and the gradients of the scaled loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ampbridge.spec.casting import Casting
from ampbridge.spec.ops import Tensor


class Autodiff(ABC):
    """Autocast and differentiation."""

    differentiates_values: bool = True
    """Whether a loss that has been computed can still be differentiated.

    If not, the backend overrides `run_forward`, and the core refuses `amp.backward` and `amp.update` with the cure.
    The conformance tests that need those are then skipped.
    """

    @abstractmethod
    def autocast(self, casting: Casting) -> AbstractContextManager[None]:
        """Traced. Return a context, for this thread only, that follows `casting`. Such contexts nest."""

    @abstractmethod
    def outside(self) -> AbstractContextManager[None]:
        """Traced. Return a context that suspends this thread's autocast, and drops its working copies.

        The core works inside it. Users call `update` and the like under autocast, and the next forward
        pass must see the result.
        """

    def unrounded(self) -> AbstractContextManager[None]:
        """Traced. Return a context in which weights stored in half are float32, and so are their gradients."""
        return nullcontext()

    def recording(self) -> AbstractContextManager[Any]:
        """Traced. Return a context that records for differentiation. It yields the `tape` for `backward`."""
        return nullcontext()

    def second_chance(self, casting: Casting) -> Callable[[Exception], Warning | None] | None:
        """Before a step's forward pass under `casting`, return a function to call with its error if it fails.

        If a second try may succeed, that function prepares it and returns the warning to give if it does. The
        core then puts the buffers back, and calls `run_forward` again.
        """
        return None

    def run_forward(
        self, loss_fn: Callable[..., tuple[Tensor, Any]], batch: tuple[Any, ...], casting: Casting
    ) -> tuple[Tensor, Any, Any]:
        """Traced. Run the forward pass under `casting`, ready to be differentiated.

        Override it for a framework that differentiates functions rather than values. The tape can then be
        the function's pullback.

        Args:
            loss_fn: Returns the loss and the extras, which may be None.
            batch: The arguments of `loss_fn`.
            casting: What runs in half precision.

        Returns:
            The loss, the extras, and the `tape` to pass to `backward`.
        """
        with self.recording() as tape, self.autocast(casting):
            loss, extras = loss_fn(*batch)
        return loss, extras, tape

    @abstractmethod
    def scalar(self, value: object, what: str) -> Tensor:
        """Traced. Return `value`, a one-element tensor, as a scalar outside autodiff.

        Refuse anything else with a SettingError that calls it `what`.
        """

    @abstractmethod
    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Any, retain_graph: bool = False
    ) -> list[Tensor | None]:
        """Traced. Differentiate `loss * scale`. The product is formed in float32 or wider.

        Args:
            loss: What the loss function returned.
            scale: The loss scale.
            casting: What blocks that are recomputed in the backward pass must follow.
            tape: What `recording` or `run_forward` gave, or what the user passed to `amp.backward`.
            retain_graph: Whether another loss of the same forward pass follows.

        Returns:
            A dense gradient for each trainable weight, or None for an unused one.

        Raises:
            AmpError: If the user's own backward pass has left gradients on the weights.
        """

    def clear_gradients(self) -> None:  # noqa: B027 - only frameworks that keep gradients on weights need it
        """Traced. Take what `backward` left off the weights. Raise an AmpError if the user has changed it."""

    def detach(self, extras: Any) -> Any:
        """Traced. Return the loss function's `extras` without their autodiff graph."""
        return extras
