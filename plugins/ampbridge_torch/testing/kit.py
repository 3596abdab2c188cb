"""The conformance tests' models in torch. They run on CUDA where there is one."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ampbridge.backend import Array, Kit, Report, Tensor
from ampbridge_torch.devices import default_device
from ampbridge_torch.private.compiler import can_trace_autograd
from ampbridge_torch.state.cells import to_numpy


def _tensor(array: Array) -> torch.Tensor:
    return torch.tensor(array, device=default_device())


def _linear(state: Mapping[str, Array], name: str) -> nn.Linear:
    weight = state[f"{name}.weight"]
    layer = nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": _tensor(weight.T), "bias": _tensor(state[f"{name}.bias"])})
    return layer


def _looked_up(tensor: torch.Tensor) -> torch.Tensor:
    """Read a weight as an embedding does, which on every device sees it rounded at O2 and unrounded at O1."""
    if not isinstance(tensor, nn.Parameter) or not tensor.numel():
        return tensor
    first = torch.zeros((), dtype=torch.long, device=tensor.device)
    return nn.functional.embedding(first, tensor.reshape(1, -1)).reshape(tensor.shape)


class TorchKit(Kit):
    compiler = "aot_eager"
    """The backend of `torch.compile` that runs the traced step in the mode `compile`."""

    def weights(self, values: Mapping[str, Array], frozen: Collection[str] = ()) -> Any:
        model = nn.Module()
        for name, value in values.items():
            model.register_parameter(name, nn.Parameter(_tensor(value), name not in frozen))
        return model

    def weight(self, model: Any, name: str) -> Tensor:
        return getattr(model, name)

    def assign(self, model: Any, name: str, value: Array) -> None:
        getattr(model, name).data.copy_(_tensor(value))

    def network(self, state: Mapping[str, Array]) -> Any:
        norm = nn.BatchNorm1d(len(state["first.bias"]))
        layers = OrderedDict(first=_linear(state, "first"), norm=norm, head=_linear(state, "head"))
        return nn.Sequential(layers).to(default_device())

    def forward(self, network: Any, x: Tensor) -> Tensor:
        return network(x)

    def statistics(self, network: Any) -> Sequence[Array]:
        return to_numpy(network.norm.running_mean), to_numpy(network.norm.running_var)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def total(self, a: Tensor, b: Tensor) -> Tensor:
        return (_looked_up(a) * b).sum()

    def optimizer(self, kind: str, model: Any, lr: float) -> Any:
        if kind == "adamw":
            return torch.optim.AdamW(model.parameters(), lr)
        return torch.optim.SGD(model.parameters(), lr, momentum=0.9 if kind == "momentum" else 0)

    def halving(self, model: Any, lr: float) -> tuple[Any, Any]:
        optimizer = self.optimizer("sgd", model, lr)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def set_rate(self, optimizer: Any, lr: float) -> None:
        optimizer.param_groups[0]["lr"] = lr

    def set_trainable(self, model: Any, name: str, trainable: bool) -> None:
        getattr(model, name).requires_grad_(trainable)

    def put(self, model: Any, name: str, value: Array) -> None:
        model.register_parameter(name, nn.Parameter(_tensor(value)))

    def read(self, model: Any, name: str) -> Array:
        return to_numpy(getattr(model, name))

    def copy(self, model: Any) -> Any:
        return copy.deepcopy(model)

    def function(self, build: Callable[..., Mapping[str, Any]]) -> Callable[..., dict[str, Any]]:
        def run(*arrays: Array) -> dict[str, Any]:
            results = build(*map(_tensor, arrays))
            return {name: to_numpy(v) if isinstance(v, torch.Tensor) else v for name, v in results.items()}

        return run

    def step(self, amp: Any, loss_fn: Callable[..., Any]) -> Callable[..., Report]:
        options = (
            {"backend": self.compiler, "fullgraph": can_trace_autograd()} if self.mode == "compile" else {}
        )
        compiled: Callable[..., Report] = amp.compile(loss_fn, self.mode, **options)
        return compiled
