"""A wrapper around `forward`, for listed layers and for layers whose parameters a run has converted to half.

The wrapper holds no reference to the run, so a deep copy or a pickle of the model works independently of it.
Pickles hold its attributes by name.
"""

import types
from collections.abc import Callable
from typing import Any

import torch

from ampbridge.backend import ALLOWED, Casting, Verdict, nested
from ampbridge_torch.autocast.arguments import map_floating
from ampbridge_torch.autocast.context import active_contexts, device_of_kernels
from ampbridge_torch.autocast.native import NativeContext
from ampbridge_torch.autocast.rounding import HALF_TYPES

_FLOAT32 = Casting("float32")


class Forward:
    """Applies the layer lists inside autocast. Outside it, lets half parameters take float32 inputs.

    Args:
        module: The layer whose `forward` it replaces.
        verdict: What the policy's lists say of that layer.
        halved: Whether a run has converted parameters inside it to half.
    """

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
        contexts = active_contexts()
        if not contexts and torch.compiler.is_compiling() and (device := device_of_kernels()) is not None:
            return self._traced_among_kernels(device, args, kwargs)
        if contexts and not torch.compiler.is_compiling():
            contexts[-1].take_note("layer")
        if not contexts and self.halved:
            with NativeContext(_FLOAT32, "cpu", {}, ()):
                return self._call(args, kwargs)
        if not contexts or self.verdict is None or contexts[-1].half_type() == torch.float32:
            return self._call(args, kwargs)
        context, allows = contexts[-1], self.verdict in ALLOWED
        if self.verdict == "half":
            return self._out_of_fp8(context, args, kwargs)
        if not allows:
            args, kwargs = map_floating(context.widen, (args, kwargs))
        before, context.layer = context.layer, self.verdict
        try:
            with torch.autocast(
                context.device_type, context.half_type(), enabled=allows, cache_enabled=False
            ):
                return self._call(args, kwargs)
        finally:
            context.layer = before

    def _out_of_fp8(self, context: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Autocast stays on or off as it is."""
        before = context.layer
        context.layer = nested(before, "half")
        try:
            return self._call(args, kwargs)
        finally:
            context.layer = before

    def _traced_among_kernels(self, device: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dynamo cannot reach a context that is no mode. Such a context has no allowed layers."""
        if self.verdict in (None, "half"):
            return self._call(args, kwargs)
        args, kwargs = map_floating(lambda x: x.float() if x.dtype in HALF_TYPES else x, (args, kwargs))
        with torch.autocast(device, enabled=False):
            return self._call(args, kwargs)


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
