"""The one change made to a model beside its weights' type: a wrapper around some layers' `forward`.

It holds nothing of the run, so a deep copy or a pickle of the model works and goes its own way.
"""

import types
from collections.abc import Callable
from typing import Any

import torch

from ampbridge.backend import Casting, Verdict
from ampbridge_torch.native import NativeRegion
from ampbridge_torch.region import each, open_regions

_FLOAT32 = Casting("float32")


class Forward:
    """Applies a layer's verdict inside a region. Outside one, lets halved weights take float32 inputs."""

    def __init__(self, module: torch.nn.Module, verdict: Verdict, halved: bool) -> None:
        self.module, self.verdict, self.halved = module, verdict, halved
        self.replaced = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see the layer's own arguments; libraries pick a batch's columns by them."""
        return self.replaced or types.MethodType(type(self.module).forward, self.module)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        regions = open_regions()
        if not regions:
            if not self.halved:
                return self._call(args, kwargs)
            with NativeRegion(_FLOAT32, "cpu", {}, ()):
                return self._call(args, kwargs)
        region = regions[-1]
        if self.verdict is None or region.half == torch.float32:
            return self._call(args, kwargs)
        if self.verdict == "deny":
            with torch.autocast(region.device_type, enabled=False):
                return self._call(*each(region.widen, (args, kwargs)))
        before, region.allowed = region.allowed, True
        try:
            with torch.autocast(region.device_type, region.half, cache_enabled=False):
                return self._call(args, kwargs)
        finally:
            region.allowed = before


def was_halved(module: torch.nn.Module) -> bool:
    """Whether a run made this layer's weights half, as opposed to the user."""
    forward = vars(module).get("forward")
    return isinstance(forward, Forward) and forward.halved


def wrap(module: torch.nn.Module, verdict: Verdict, halved: bool) -> None:
    unwrap(module)
    if verdict is not None or halved:
        module.forward = Forward(module, verdict, halved)


def unwrap(module: torch.nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, Forward):
        del module.forward
        if forward.replaced is not None:
            module.forward = forward.replaced
