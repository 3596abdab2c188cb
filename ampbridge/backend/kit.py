"""What the conformance tests need from a framework, so that each is written once for all backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ampbridge.backend.report import Report
from ampbridge.spec.ops import Array, Tensor


class NoOwnOptimizers(Exception):
    """The framework has no optimizers of its own, so the neutral ones are all that it can use."""


class NoChanges(Exception):
    """The backend has no `successor` in this mode, so its models cannot change during a run. Tests skip."""


class Kit(ABC):
    """Builds small models as a user would. One kit serves one test.

    Args:
        mode: One of `Framework.modes`.
    """

    def __init__(self, mode: str) -> None:
        self.mode = mode

    # Models

    @abstractmethod
    def weights(self, values: Mapping[str, Array], frozen: Collection[str] = ()) -> Any:
        """Return a model that is only these float32 `values`, by name. Those in `frozen` do not train."""

    @abstractmethod
    def weight(self, model: Any, name: str) -> Tensor:
        """Return the parameter `name` of such a `model`, as a loss function reaches it."""

    @abstractmethod
    def assign(self, model: Any, name: str, value: Array) -> None:
        """Write `value` to the parameter `name` of such a `model`, by the framework's own means."""

    @abstractmethod
    def network(self, state: Mapping[str, Array]) -> Any:
        """Return three built-in layers in training mode: `first` (linear), `norm` (batch norm), `head` (linear).

        `state` has `first.weight`, `first.bias`, `head.weight` and `head.bias`, with weights as (in, out).
        The norm starts at scale 1 and shift 0, and has epsilon 1e-5. Its statistics keep 0.9 of themselves.
        """

    @abstractmethod
    def forward(self, network: Any, x: Tensor) -> Tensor:
        """Return the output of a `network` for the input `x`, in training mode."""

    @abstractmethod
    def statistics(self, network: Any) -> Sequence[Array]:
        """Return a `network`'s running mean and variance."""

    # Losses. The operands may be of different floating types.

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the framework's functional product of the matrices `a` and `b`."""

    @abstractmethod
    def total(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the sum of the elementwise product of `a` and `b`, which have one shape."""

    # The framework's own optimizers. Where it has none, their tests are skipped.

    def optimizer(self, kind: str, model: Any, lr: float) -> Any:
        """Return an optimizer over the whole `model`, with the learning rate `lr`.

        `kind` is `sgd`, `momentum` (0.9), or `adamw` (epsilon 1e-8, weight decay 0.01).
        """
        raise NoOwnOptimizers

    def halving(self, model: Any, lr: float) -> tuple[Any, Any]:
        """Return plain SGD over `model`, and what to pass as `scheduler=` with it.

        The framework's own schedule halves the learning rate after each update, starting from `lr`.
        """
        raise NoOwnOptimizers

    def set_rate(self, optimizer: Any, lr: float) -> None:
        """Set the `optimizer`'s learning rate to `lr`, as a callback would."""
        raise NoOwnOptimizers

    # Changes to a model of `weights`. Where a backend cannot follow them, their tests are skipped.

    def set_trainable(self, model: Any, name: str, trainable: bool) -> None:
        """Freeze the parameter `name` of a `model`, or unfreeze it if `trainable`."""
        raise NoChanges

    def put(self, model: Any, name: str, value: Array) -> None:
        """Give a `model` a new trainable parameter of this `value`, in the place of any that has the `name`."""
        raise NoChanges

    def read(self, model: Any, name: str) -> Array:
        """Return the value of the parameter `name` of a `model`, by the framework's own means."""
        raise NoChanges

    def copy(self, model: Any) -> Any:
        """Return a deep copy of a `model`."""
        raise NoChanges

    # Running

    def clear_caches(self) -> None:  # noqa: B027 - most frameworks' caches stop growing within a few steps
        """Empty the framework's own bounded caches, so that the test for leaks does not count them as they fill."""

    def initialise(self) -> None:  # noqa: B027 - only graphs have initialisers
        """Give values to the state made since the last call. It follows each MixedPrecision."""

    @abstractmethod
    def function(self, build: Callable[..., Mapping[str, Any]]) -> Callable[..., dict[str, Any]]:
        """Turn `build`, a function from tensors to named tensors, into one from arrays to named arrays.

        Where the mode is a graph or a program, `build` is called once, to make one of its own that shares
        the state. Otherwise it runs eagerly on every call. Values that are not tensors pass through.
        """

    def step(self, amp: Any, loss_fn: Callable[..., Any]) -> Callable[..., Report]:
        """Return this mode's step of the run `amp` for `loss_fn`, to be called inside `function`."""
        compiled: Callable[..., Report] = amp.compile(loss_fn, self.mode)
        return compiled

    def recording(self) -> AbstractContextManager[Any]:
        """Return the context of an eager forward pass, which yields the `tape` for `amp.backward`."""
        return nullcontext()
