"""The Backend interface. It supplies tensors and gradients, and never decides when to skip or rescale."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import tinynet
from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import (
    Array,
    Backend,
    Buffer,
    Casting,
    Cell,
    Fields,
    NativeOptimizer,
    Shape,
    StepFunction,
    Tensor,
    Weight,
    join_names,
)
from ampbridge_tiny.region import Region
from ampbridge_tiny.tensors import NumpyOps, TinyCell


class TinyBackend(Backend):
    ops = NumpyOps()

    def __init__(self, models: Sequence[tinynet.Model], policy: Policy) -> None:
        self.parameters: dict[Weight, tinynet.Parameter] = {}
        self.statistics: list[Buffer] = []
        self.selecting = False
        casting = policy.casting
        casting.check_layers([name.rpartition(".")[0] for model in models for name in model.parameters])
        for index, model in enumerate(models):
            prefix = str(index) if len(models) > 1 else ""
            for name, parameter in model.parameters.items():
                layer, _, leaf = name.rpartition(".")
                norm = f"{layer}.mean" in model.statistics
                half = casting.rounds_weight(in_norm=norm, layer=casting.verdict([layer]))
                # tinynet stores only float32, so the parameter is its own master.
                weight = Weight(
                    join_names(prefix, name),
                    TinyCell(parameter),
                    None,
                    half,
                    parameter.trainable,
                    norm or leaf == "bias",
                )
                self.parameters[weight] = parameter
            self.statistics += [
                Buffer(join_names(prefix, n), TinyCell(t), True) for n, t in model.statistics.items()
            ]
        self.weights = list(self.parameters)

    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        raise SettingError("tinynet has no optimizers. Use one from ampbridge.optim.")

    def install(self) -> None:
        """The model needs no change."""

    def restore(self, values: Mapping[Weight, Array]) -> None:
        for weight, value in values.items():
            weight.stored.load(value)

    def cell(self, name: str, shape: Shape, dtype: str, fill: float = 0) -> Cell:
        return TinyCell(tinynet.Tensor(np.full(shape, fill, dtype)))

    def buffers(self) -> Sequence[Buffer]:
        return self.statistics

    def check_models(self) -> None:
        for weight, parameter in self.parameters.items():
            if parameter.trainable and not weight.trainable:
                raise AmpError(f"{weight.name!r} was unfrozen after set-up. Make a new MixedPrecision.")

    @contextlib.contextmanager
    def _intercepting(self, region: Region | None) -> Iterator[None]:
        token = tinynet.interceptor.set(region)
        try:
            with np.errstate(all="ignore"):  # overflows are expected
                yield
        finally:
            tinynet.interceptor.reset(token)
            if outer := tinynet.interceptor.get():
                outer.copies.clear()

    def autocast(self, casting: Casting) -> contextlib.AbstractContextManager[None]:
        return self._intercepting(Region(casting, {p for w, p in self.parameters.items() if w.half}))

    def outside(self) -> contextlib.AbstractContextManager[None]:
        return self._intercepting(None)

    def scalar(self, value: object, what: str) -> Tensor:
        if not isinstance(value, tinynet.Tensor) or value.value.size != 1:
            raise SettingError(
                f"{what} must be a tinynet tensor of one element; got a {type(value).__name__}."
            )
        return value.value.reshape(())

    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Any, retain_graph: bool = False
    ) -> list[Tensor | None]:
        found = tinynet.gradients(loss, scale)
        return [
            np.float32(found[p]) if p in found else None for w, p in self.parameters.items() if w.trainable
        ]

    def detach(self, extras: Any) -> Any:
        if isinstance(extras, dict):
            return {name: self.detach(value) for name, value in extras.items()}
        return extras.value if isinstance(extras, tinynet.Tensor) else extras

    def tracing(self) -> bool:
        return False

    def peek(self, flag: Tensor) -> bool | None:
        return None if self.selecting else bool(flag)

    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> Callable[[tuple[Any, ...], Tensor, Tensor], Fields]:
        """tinynet has no compiler. `select` runs the step as a graph would: without reading a flag."""
        if mode not in (None, "select") or options:
            raise SettingError(f"tiny has the modes eager and select, and no options; got {mode!r}.")

        def run(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> Fields:
            self.selecting = True
            try:
                return step(loss_fn, batch, weight, scale)
            finally:
                self.selecting = False

        return run

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return np.asarray(tensor)
