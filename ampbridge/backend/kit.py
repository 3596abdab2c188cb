"""What the conformance tests need from a framework, so that each is written once for all backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ampbridge.backend.report import Report
from ampbridge.spec.ops import Array, Tensor


class NoOwnOptimizers(Exception):
    """The framework has no optimizers of its own, so the neutral ones are all that it can use."""


class Kit(ABC):
    """Builds small models in one mode, as a user would. One kit serves one test."""

    def __init__(self, mode: str) -> None:
        self.mode = mode

    # Models

    @abstractmethod
    def weights(self, values: Mapping[str, Array], frozen: Collection[str] = ()) -> Any:
        """A model that is only these float32 parameters, which a run knows by the same names."""

    @abstractmethod
    def weight(self, model: Any, name: str) -> Tensor:
        """One of those parameters, as a loss function reaches it."""

    @abstractmethod
    def assign(self, model: Any, name: str, value: Array) -> None:
        """Write to one of those parameters by the framework's own means."""

    @abstractmethod
    def network(self, state: Mapping[str, Array]) -> Any:
        """Stock layers, in training mode: `first` (linear), `norm` (batch norm), `head` (linear).

        `state` has `first.weight`, `first.bias`, `head.weight` and `head.bias`, with weights as (in, out).
        The norm starts at scale 1 and shift 0, and has epsilon 1e-5; its statistics keep 0.9 of themselves.
        """

    @abstractmethod
    def forward(self, network: Any, x: Tensor) -> Tensor:
        """Call a `network` in training mode."""

    @abstractmethod
    def statistics(self, network: Any) -> Sequence[Array]:
        """A `network`'s running mean and variance."""

    # Losses. The operands may be of different floating types.

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """The framework's functional product of two matrices."""

    @abstractmethod
    def total(self, a: Tensor, b: Tensor) -> Tensor:
        """The sum of the elementwise product of two tensors of one shape."""

    # The framework's own optimizers. Where it has none, their tests are skipped.

    def optimizer(self, kind: str, model: Any, lr: float) -> Any:
        """`sgd`, `momentum` (0.9), or `adamw` (epsilon 1e-8, decay 0.01), over the whole model."""
        raise NoOwnOptimizers

    def halving(self, model: Any, lr: float) -> tuple[Any, Any]:
        """Plain SGD whose own schedule halves the rate after each update, and what goes in `scheduler=`."""
        raise NoOwnOptimizers

    def set_rate(self, optimizer: Any, lr: float) -> None:
        """Change an optimizer's rate as a callback would."""
        raise NoOwnOptimizers

    # Running

    def initialise(self) -> None:  # noqa: B027 - only graphs have initialisers
        """Give values to the state made since the last call. It follows each MixedPrecision."""

    @abstractmethod
    def function(self, build: Callable[..., Mapping[str, Any]]) -> Callable[..., dict[str, Any]]:
        """`build`, from tensors to named tensors, as a function from arrays to named arrays.

        Where the mode is a graph or a program, `build` is called once, to make one of its own that shares
        the state. Otherwise it runs eagerly on every call. Values that are not tensors pass through.
        """

    def step(self, amp: Any, loss_fn: Callable[..., Any]) -> Callable[..., Report]:
        """This mode's step, to be called inside `function`."""
        compiled: Callable[..., Report] = amp.compile(loss_fn, self.mode)
        return compiled

    def recording(self) -> AbstractContextManager[Any]:
        """In the eager mode: what surrounds a forward pass, and yields the `tape` for `amp.backward`."""
        return nullcontext()
