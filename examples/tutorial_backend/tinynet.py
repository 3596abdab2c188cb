"""A toy framework on NumPy. It stands for yours, and knows nothing of ampbridge."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

interceptor: ContextVar[Any] = ContextVar("interceptor", default=None)
"""If set, it is called as `interceptor(operation, layer, function, operands)` in place of the function."""


class Tensor:
    def __init__(self, value: Any, parents: Sequence[tuple["Tensor", Callable[[Any], Any]]] = ()) -> None:
        self.value, self.parents = np.asarray(value), parents

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def __add__(self, other: "Tensor") -> "Tensor":
        return _dispatch("add", "", _add, self, other)

    def __sub__(self, other: "Tensor") -> "Tensor":
        return self + other * Tensor(np.float32(-1))

    def __mul__(self, other: "Tensor") -> "Tensor":
        return _dispatch("multiply", "", _multiply, self, other)

    def __matmul__(self, other: "Tensor") -> "Tensor":
        return _dispatch("matmul", "", _affine, self, other)

    def sum(self) -> "Tensor":
        return Tensor(self.value.sum(), [(self, lambda g: np.broadcast_to(g, self.value.shape))])

    def mean(self) -> "Tensor":
        return Tensor(self.value.mean(), [(self, lambda g: np.full_like(self.value, g / self.value.size))])

    def relu(self) -> "Tensor":
        return Tensor(np.maximum(self.value, 0), [(self, lambda g: np.where(self.value > 0, g, 0))])

    def tanh(self) -> "Tensor":
        y = np.tanh(self.value)
        return Tensor(y, [(self, lambda g: g * (1 - y * y))])


class Parameter(Tensor):
    def __init__(self, value: Any, trainable: bool = True) -> None:
        super().__init__(np.array(value, np.float32))
        self.trainable = trainable


def _dispatch(operation: str, layer: str, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    hook = interceptor.get()
    with np.errstate(all="ignore"):
        return function(*operands) if hook is None else hook(operation, layer, function, operands)


def _summed_to(gradient: Any, like: Tensor) -> Any:
    return gradient.sum(tuple(range(gradient.ndim - like.value.ndim)))


def _add(a: Tensor, b: Tensor) -> Tensor:
    return Tensor(a.value + b.value, [(a, lambda g: _summed_to(g, a)), (b, lambda g: _summed_to(g, b))])


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    parents = [(a, lambda g: _summed_to(g * b.value, a)), (b, lambda g: _summed_to(g * a.value, b))]
    return Tensor(a.value * b.value, parents)


def _affine(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    y = Tensor(x.value @ w.value, [(x, lambda g: g @ w.value.T), (w, lambda g: x.value.T @ g)])
    return y if bias is None else _add(y, bias)


def gradients(output: Tensor, seed: Any) -> dict[Tensor, Any]:
    """The gradient of `output * seed` for every tensor that it came from."""
    order: dict[Tensor, None] = {}

    def visit(tensor: Tensor) -> None:
        if tensor not in order:
            for parent, _ in tensor.parents:
                visit(parent)
            order[tensor] = None

    visit(output)
    found = {output: np.full_like(output.value, seed)}
    with np.errstate(all="ignore"):
        for tensor in reversed(order):
            for parent, rule in tensor.parents:
                found[parent] = found.get(parent, 0) + np.asarray(rule(found[tensor]))
    return found


class Layer:
    """A layer's parameters and statistics are those whose names start with its own."""


class BatchNorm(Layer):
    """A layer that has running statistics."""


class Model:
    """Parameters and statistics by dotted name, and the layers that use them."""

    def __init__(self, parameters: dict[str, Parameter], statistics: dict[str, Tensor] | None = None) -> None:
        self.parameters, self.statistics = parameters, statistics or {}

    def layers(self) -> dict[str, type[Layer]]:
        names = [name.rpartition(".")[0] for name in self.parameters]
        return {name: BatchNorm if f"{name}.mean" in self.statistics else Layer for name in names}

    def _affine_of(self, layer: str) -> tuple[Parameter, Parameter]:
        return self.parameters[f"{layer}.weight"], self.parameters[f"{layer}.bias"]

    def linear(self, layer: str, x: Tensor) -> Tensor:
        return _dispatch("matmul", layer, _affine, x, *self._affine_of(layer))

    def batch_norm(self, layer: str, x: Tensor) -> Tensor:
        def normalise(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
            mean, variance = x.value.mean(0), x.value.var(0)
            for name, seen in (("mean", mean), ("variance", variance)):
                kept = self.statistics[f"{layer}.{name}"]
                kept.value = (0.9 * kept.value + 0.1 * seen).astype(np.float32)
            spread = np.sqrt(variance + 1e-5)
            y = (x.value - mean) / spread
            unit = Tensor(y, [(x, lambda g: (g - g.mean(0) - y * (g * y).mean(0)) / spread)])
            return _add(_multiply(unit, scale), shift)

        return _dispatch("batch_norm", layer, normalise, x, *self._affine_of(layer))
