"""A schedule-free optimizer's `train` and `eval`, which write to the tensors that it holds.

Where a parameter is half, the optimizer holds a float32 tensor in its place, and the model would miss the write.
"""

import types
from collections.abc import Mapping
from typing import Any

import torch

_NAMES = ("train", "eval")


class _Switch:
    """It holds nothing of the run, so a run that is dropped can still be collected."""

    def __init__(self, method: Any, parameters: Mapping[torch.Tensor, torch.Tensor]) -> None:
        self._method, self._parameters = method, parameters

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stand_ins = [target for target, p in self._parameters.items() if target.shape != p.shape]
        for target in stand_ins:
            target.data = self._parameters[target].float()
        for target, parameter in self._parameters.items():  # The user's own write to a parameter counts.
            target.copy_(torch.where(target.to(parameter.dtype) == parameter, target, parameter))
        try:
            return self._method(*args, **kwargs)
        finally:
            for target, parameter in self._parameters.items():
                parameter.copy_(target)
            for target in stand_ins:
                target.data = target.new_empty(0)


def follow_switches(optimizer: Any, parameters: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Pass such writes on from now. `parameters` has the parameter that each tensor stands for, or is empty."""
    apart = {target: parameter for target, parameter in parameters.items() if target is not parameter}
    for name in _NAMES:
        if isinstance(vars(optimizer).get(name), _Switch):
            delattr(optimizer, name)
        if apart and isinstance(method := getattr(optimizer, name, None), types.MethodType):
            setattr(optimizer, name, _Switch(method, apart))
