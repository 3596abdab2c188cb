"""The conformance tests' models in Paddle."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.optimizer import SGD, AdamW, Momentum

from ampbridge.backend import Array, Kit, NoChanges, Tensor
from ampbridge_paddle.private import optimizers
from ampbridge_paddle.private.primitives import local
from ampbridge_paddle.state import TensorCell
from ampbridge_paddle.testing import legacy_ops, programs

_OPTIMIZERS = {"sgd": SGD, "momentum": Momentum, "adamw": AdamW}


def _starting_at(value: Array, trainable: bool = True) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Assign(value), trainable=trainable)


def _linear(state: Mapping[str, Array], name: str) -> nn.Linear:
    weight = state[f"{name}.weight"]
    return nn.Linear(*weight.shape, _starting_at(weight), _starting_at(state[f"{name}.bias"]))


class PaddleKit(Kit):
    def __init__(self, mode: str, guards: contextlib.ExitStack) -> None:
        super().__init__(mode)
        self._guards = guards

    def weights(self, values: Mapping[str, Array], frozen: Collection[str] = ()) -> Any:
        model = nn.Layer()
        for name, value in values.items():
            start = _starting_at(value, name not in frozen)
            model.add_parameter(name, model.create_parameter(list(value.shape), start, "float32"))
        return model

    def weight(self, model: Any, name: str) -> Tensor:
        return local(getattr(model, name))

    def assign(self, model: Any, name: str, value: Array) -> None:
        parameter = getattr(model, name)
        if paddle.in_dynamic_mode():
            parameter.set_value(value)
        else:
            paddle.static.global_scope().find_var(parameter.name).get_tensor().set(value, paddle.CPUPlace())

    def network(self, state: Mapping[str, Array]) -> Any:
        first, head = _linear(state, "first"), _linear(state, "head")
        return nn.Sequential(
            ("first", first), ("norm", nn.BatchNorm1D(len(state["first.bias"]))), ("head", head)
        )

    def forward(self, network: Any, x: Tensor) -> Tensor:
        return network(x)

    def statistics(self, network: Any) -> Sequence[Array]:
        held = dict(network.norm.named_parameters())
        return [TensorCell(held[name]).numpy() for name in ("_mean", "_variance")]

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def total(self, a: Tensor, b: Tensor) -> Tensor:
        return legacy_ops.reduce_sum(a * b) if self.mode == "static" else paddle.sum(a * b)

    def optimizer(self, kind: str, model: Any, lr: Any) -> Any:
        return _OPTIMIZERS[kind](float(lr) if isinstance(lr, int) else lr, parameters=model.parameters())

    def halving(self, model: Any, lr: float) -> tuple[Any, Any]:
        scheduler = paddle.optimizer.lr.ExponentialDecay(lr, 0.5)
        return self.optimizer("sgd", model, scheduler), scheduler

    def set_rate(self, optimizer: Any, lr: float) -> None:
        optimizers.set_learning_rate(optimizer, float(lr))

    def _require_eager_model(self) -> None:
        if self.mode in programs.PROGRAM_MODES:
            raise NoChanges

    def set_trainable(self, model: Any, name: str, trainable: bool) -> None:
        self._require_eager_model()
        getattr(model, name).trainable = trainable

    def put(self, model: Any, name: str, value: Array) -> None:
        self._require_eager_model()
        setattr(model, name, model.create_parameter(list(value.shape), _starting_at(value), "float32"))

    def read(self, model: Any, name: str) -> Array:
        parameter = getattr(model, name)
        if paddle.in_dynamic_mode():
            return np.array(parameter.numpy())
        return np.array(paddle.static.global_scope().find_var(parameter.name).get_tensor())

    def copy(self, model: Any) -> Any:
        self._require_eager_model()
        return copy.deepcopy(model)

    def initialise(self) -> None:
        if self.mode in programs.PROGRAM_MODES:
            static = paddle.static
            static.Executor().run(static.default_startup_program())
            main, startup = static.default_main_program(), static.Program()
            if self.mode == "pir":  # Making a parameter replaces the main program's table by the startup's.
                startup.set_parameters_from(main)
            self._guards.enter_context(static.program_guard(main, startup))

    def function(self, build: Callable[..., Mapping[str, Any]]) -> Callable[..., dict[str, Any]]:
        return programs.function(build)


@contextlib.contextmanager
def kit(mode: str) -> Iterator[Kit]:
    with programs.entered(mode), contextlib.ExitStack() as guards:
        yield PaddleKit(mode, guards)
