"""Small runs whose gradients a test can dictate, on any backend and in any mode."""

from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ampbridge import MixedPrecision, Policy, Report, optim
from ampbridge.backend import Array, Kit, Tensor

_FIELDS = ("loss", "applied", "skipped", "forward_fault", "scale", "grad_norm", "lr", "overflowed")


def floats(value: Any) -> Array:
    return np.atleast_1d(np.asarray(value, np.float32))


class Session:
    """A model, its run and its step. `keyword` names what the step's last argument is passed as."""

    def __init__(
        self,
        kit: Kit,
        model: Any,
        amp: MixedPrecision,
        loss_fn: Callable[..., Any],
        keyword: str | None = None,
    ) -> None:
        kit.initialise()
        self.kit, self.model, self.amp, self.loss_fn = kit, model, amp, loss_fn
        step = kit.step(amp, loss_fn)
        self._step = self.reporting(
            step if keyword is None else lambda *batch: step(*batch[:-1], **{keyword: batch[-1]})
        )

    def reporting(self, call: Callable[..., Report]) -> Callable[..., Any]:
        """`call` as a function from arrays to a report's plain values."""

        def build(*tensors: Tensor) -> dict[str, Any]:
            report = call(*tensors)
            return {name: getattr(report, name) for name in _FIELDS} | dict(report.extras or {})

        function = self.kit.function(build)

        def run(*arrays: Any) -> SimpleNamespace:
            values = function(*(np.asarray(array, np.float32) for array in arrays))
            if not isinstance(values["overflowed"], tuple):
                flags = zip(self.amp.trainable_names, values["overflowed"], strict=True)
                values["overflowed"] = tuple(name for name, flag in flags if flag)
            return SimpleNamespace(**{k: v if k == "overflowed" else v.tolist() for k, v in values.items()})

        return run

    def run(self, *arrays: Any) -> Any:
        return self._step(*arrays)

    def flush(self) -> Any:
        return self.reporting(self.amp.flush)()

    def __getitem__(self, name: str) -> Any:
        """A master: a float if it has one element, else a list."""
        return self.amp.master_weights()[name].squeeze().tolist()


class Dictated(Session):
    """The loss is sum(weight * gradient) over the weights in `used`.

    A further weight, `trap`, stays 0. Asked to, it gets a gradient that overflows at any scale, while the
    loss stays finite.
    """

    def __init__(
        self, kit: Kit, model: Any, amp: MixedPrecision, used: Sequence[str], keyword: str | None
    ) -> None:
        def loss_fn(bait: Tensor, *gradients: Tensor) -> Tensor:
            loss = kit.total(kit.total(kit.weight(model, "trap"), bait), bait)
            for name, gradient in zip(used, gradients, strict=True):
                loss = loss + kit.total(kit.weight(model, name), gradient)
            return loss

        super().__init__(kit, model, amp, loss_fn, keyword)

    def step(self, *gradients: Any, overflow: bool = False, then: float | None = None) -> Any:
        """`then` is the value of the session's keyword."""
        return self.run(3e38 if overflow else 0, *map(floats, gradients), *([] if then is None else [then]))


class Harness:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit

    def dictated(
        self,
        policy: Policy,
        optimizer: Any = None,
        weights: Mapping[str, Any] | None = None,
        *,
        used: Sequence[str] | None = None,
        frozen: Collection[str] = (),
        keyword: str | None = None,
        **settings: Any,
    ) -> Dictated:
        """By default one weight `w` of 1, under plain SGD at a learning rate of 0.1.

        `optimizer` may also be a function of the model that returns (optimizer, scheduler).
        """
        values = {name: floats(value) for name, value in (weights or {"w": 1}).items()}
        model = self.kit.weights({**values, "trap": np.zeros((), np.float32)}, frozen)
        if callable(optimizer):
            optimizer, settings["scheduler"] = optimizer(model)
        amp = MixedPrecision(model, optimizer or optim.SGD(0.1), policy, **settings)
        return Dictated(self.kit, model, amp, list(values) if used is None else used, keyword)

    def native(self, kind: str, lr: float = 0.1, scheduler: Any = None) -> Callable[[Any], tuple[Any, Any]]:
        """The framework's own optimizer, for `dictated` and `network`."""
        return lambda model: (self.kit.optimizer(kind, model, lr), scheduler)

    def network(self, policy: Policy, optimizer: Any = None, *, seed: int = 0, **settings: Any) -> Session:
        """`Kit.network` from 4 features to 2. A batch is inputs, and the gradient of the outputs."""
        rng, kit = np.random.default_rng(seed), self.kit
        shapes = {"first.weight": (4, 6), "first.bias": (6,), "head.weight": (6, 2), "head.bias": (2,)}
        model = kit.network({name: floats(rng.normal(0, 0.5, shape)) for name, shape in shapes.items()})
        if callable(optimizer):
            optimizer, settings["scheduler"] = optimizer(model)
        amp = MixedPrecision(model, optimizer or optim.SGD(0.1), policy, **settings)
        return Session(kit, model, amp, lambda x, slope: kit.total(kit.forward(model, x), slope))

    def product(self, policy: Policy, weight: Any, optimizer: Any = None) -> Session:
        """The loss is sum((x @ w) * slope), for a batch of x and slope."""
        kit, model = self.kit, self.kit.weights({"w": np.atleast_2d(floats(weight))})

        def loss_fn(x: Tensor, slope: Tensor) -> Tensor:
            return kit.total(kit.matmul(x, kit.weight(model, "w")), slope)

        return Session(kit, model, MixedPrecision(model, optimizer or optim.SGD(0.1), policy), loss_fn)


def batches(count: int, overflows: Collection[int] = ()) -> list[tuple[Array, Array]]:
    """For `Harness.network`. Those numbered in `overflows` overflow float16 in the backward pass."""
    rng = np.random.default_rng(1)
    sizes = [1e6 if index in overflows else 0.1 for index in range(count)]
    return [(floats(rng.normal(size=(8, 4))), floats(rng.normal(0, size, (8, 2)))) for size in sizes]


def assert_same_state(a: Mapping[str, Any], b: Mapping[str, Any], ignoring: tuple[str, ...] = ()) -> None:
    """Two state dicts hold the same bits, apart from the entries whose names start as in `ignoring`."""
    assert a.keys() == b.keys()
    for name in a:
        if not name.startswith(ignoring):
            np.testing.assert_array_equal(a[name], b[name], err_msg=name, strict=True)
