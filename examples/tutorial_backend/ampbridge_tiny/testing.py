"""The models for `ampbridge verify` and for the conformance tests."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

import ampbridge
import tinynet
from ampbridge.backend import Array, Kit, Tensor, Trainer, Workload


def model_of(values: Mapping[str, Array], frozen: Collection[str] = ()) -> tinynet.Model:
    return tinynet.Model(
        {name: tinynet.Parameter(value, name not in frozen) for name, value in values.items()}
    )


class TinyTrainer(Trainer):
    def __init__(self, workload: Workload, mode: str) -> None:
        self.model = model_of(workload.state)
        self.amp = ampbridge.MixedPrecision(self.model, workload.optimizer, workload.policy)
        self.compiled = self.amp.compile({"linear": self.linear, "mlp": self.mlp}[workload.name], mode)

    def linear(self, x: Tensor) -> Tensor:
        return self.model.linear("linear", x).mean()

    def mlp(self, x: Tensor, target: Tensor) -> Tensor:
        linear = self.model.linear
        error = linear("head", linear("second", linear("first", x).relu()).tanh()) - target
        return (error * error).mean()

    def step(self, batch: tuple[Array, ...]) -> tuple[float, bool, float]:
        report = self.compiled(*map(tinynet.Tensor, batch))
        return float(report.loss), bool(report.skipped), float(report.scale)

    def state(self) -> dict[str, Array]:
        return self.amp.master_weights()


class TinyKit(Kit):
    def weights(self, values: Mapping[str, Array], frozen: Collection[str] = ()) -> Any:
        return model_of(values, frozen)

    def weight(self, model: Any, name: str) -> Tensor:
        return model.parameters[name]

    def assign(self, model: Any, name: str, value: Array) -> None:
        model.parameters[name].value = value

    def network(self, state: Mapping[str, Array]) -> Any:
        zeros = np.zeros_like(state["first.bias"])
        layers = {**state, "norm.weight": zeros + 1, "norm.bias": zeros}
        names = [f"{layer}.{part}" for layer in ("first", "norm", "head") for part in ("weight", "bias")]
        model = model_of({name: layers[name] for name in names})
        model.statistics = {"norm.mean": tinynet.Tensor(zeros), "norm.variance": tinynet.Tensor(zeros + 1)}
        return model

    def forward(self, network: Any, x: Tensor) -> Tensor:
        return network.linear("head", network.batch_norm("norm", network.linear("first", x)))

    def statistics(self, network: Any) -> Sequence[Array]:
        return [tensor.value.copy() for tensor in network.statistics.values()]

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def total(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum()

    def function(self, build: Callable[..., Mapping[str, Any]]) -> Callable[..., dict[str, Any]]:
        def run(*arrays: Array) -> dict[str, Any]:
            results = build(*map(tinynet.Tensor, arrays))
            return {name: v.value if isinstance(v, tinynet.Tensor) else v for name, v in results.items()}

        return run
