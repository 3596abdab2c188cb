"""A parameter's `.grad` between `amp.backward` and `amp.update`, while it is multiplied by the loss scale."""

import sys
from types import FrameType
from typing import Any

import torch

from ampbridge.backend import refusals
from ampbridge_torch.private.tensors import plain_results

_DISPATCHERS = (
    "ampbridge_torch.state.scaled",
    "ampbridge_torch.autocast",
    "ampbridge_torch.private",
    "torch.overrides",
)


def _passes_calls_on(frame: FrameType) -> bool:
    """Any function mode does, such as the one behind `torch.set_default_device`."""
    is_mode = frame.f_code.co_name == "__torch_function__"
    return is_mode or frame.f_globals.get("__name__", "").startswith(_DISPATCHERS)


def _is_in_optimizer(frame: FrameType | None) -> bool:
    """Whether a method of an optimizer is the caller. torch's hook for every optimizer's step is global."""
    while frame is not None and _passes_calls_on(frame):
        frame = frame.f_back
    return frame is not None and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)


class ScaledGradient(torch.Tensor):
    """It reads as any tensor does. A write through `.data` is counted, and an optimizer is refused."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_in_optimizer(sys._getframe()):
            raise refusals.early_optimizer_step()
        return plain_results(func, types, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.detach().copy_(value)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def guard(parameter: torch.Tensor) -> None:
    gradient = parameter.grad
    if type(gradient) is torch.Tensor and not gradient.is_sparse:
        parameter.grad = gradient.as_subclass(ScaledGradient)
