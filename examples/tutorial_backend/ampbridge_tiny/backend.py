"""The Backend interface. It supplies tensors and gradients, and never decides when to skip or rescale."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import tinynet
from ampbridge import Policy, SettingError
from ampbridge.backend import (
    Array,
    Backend,
    Buffer,
    Casting,
    Cell,
    Classifier,
    CompiledFunction,
    LayerRecord,
    NativeOptimizer,
    ParameterRecord,
    Shape,
    StepFunction,
    StepResult,
    Tensor,
    Weight,
    join_names,
    map_nested,
    refusals,
)
from ampbridge_tiny.autocast import AutocastContext
from ampbridge_tiny.tensors import NumpyOps, TinyCell


class TinyBackend(Backend):
    ops = NumpyOps()

    def __init__(self, models: Sequence[tinynet.Model], policy: Policy) -> None:
        self.parameters: dict[Weight, tinynet.Parameter] = {}
        self.statistics: list[Buffer] = []
        self.selecting = False
        layers = [{name: LayerRecord([name], kind) for name, kind in m.layers().items()} for m in models]
        records = [layer for of_model in layers for layer in of_model.values()]
        # tinynet stores only float32, so each parameter is its own master weight.
        classifier = Classifier(records, policy, half_storage="refused")
        self.verdicts = {layer.paths[0]: classifier.verdict(layer) for layer in records}
        for index, model in enumerate(models):
            prefix = str(index) if len(models) > 1 else ""
            for name, parameter in model.parameters.items():
                layer, cell = layers[index][name.rpartition(".")[0]], TinyCell(parameter)
                record = ParameterRecord(join_names(prefix, name), layer, cell.dtype, parameter.trainable)
                self.parameters[classifier.plan(record).weight(cell)] = parameter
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
                raise refusals.unfrozen(weight.name)

    @contextlib.contextmanager
    def _intercepting(self, context: AutocastContext | None) -> Iterator[None]:
        token = tinynet.interceptor.set(context)
        try:
            with np.errstate(all="ignore"):  # overflows are expected
                yield
        finally:
            tinynet.interceptor.reset(token)
            if outer := tinynet.interceptor.get():
                outer.copies.clear()

    def autocast(self, casting: Casting) -> contextlib.AbstractContextManager[None]:
        halved = {parameter for weight, parameter in self.parameters.items() if weight.half}
        return self._intercepting(AutocastContext(casting, halved, self.verdicts))

    def outside(self) -> contextlib.AbstractContextManager[None]:
        return self._intercepting(None)

    def scalar(self, value: object, what: str) -> Tensor:
        is_tensor = isinstance(value, tinynet.Tensor)
        if not is_tensor or value.value.size != 1:
            raise refusals.not_a_scalar(what, "tinynet", value, is_tensor=is_tensor)
        return value.value.reshape(())

    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Any, retain_graph: bool = False
    ) -> list[Tensor | None]:
        found = tinynet.gradients(loss, scale)
        return [
            np.float32(found[p]) if p in found else None for w, p in self.parameters.items() if w.trainable
        ]

    def detach(self, extras: Any) -> Any:
        return map_nested(lambda x: x.value if isinstance(x, tinynet.Tensor) else x, extras)

    def tracing(self) -> bool:
        return False

    def peek(self, flag: Tensor) -> bool | None:
        return None if self.selecting else bool(flag)

    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> CompiledFunction:
        """tinynet has no compiler. `select` runs the step as a graph would: without reading a flag."""
        if mode not in (None, "select") or options:
            raise SettingError(f"tiny has the modes eager and select, and no options; got {mode!r}.")

        def run(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> StepResult:
            self.selecting = True
            try:
                return step(loss_fn, batch, weight, scale)
            finally:
                self.selecting = False

        return run

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return np.asarray(tensor)
