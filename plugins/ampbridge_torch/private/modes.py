"""A thread's stack of function modes, with its autocast, gradient and compiler settings."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._device import DeviceContext

from ampbridge_torch.private import dispatcher
from ampbridge_torch.private.tensors import function_modes

_SETTINGS = {
    "torch._inductor.config": "emulate_precision_casts",
    "torch._dynamo.config": "trace_autograd_ops",
}


@functools.cache
def _without_dispatch(function: Any) -> Any:
    """A copy of one of torch's Python functions that does not hand itself to a mode."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def redispatch(function: Any, kinds: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the body of a Python function of torch's. The modes see the calls inside it, and not this one."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, kinds, args, kwargs)
    return _without_dispatch(function)(*args, **kwargs)


def _set_stack(stack: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in stack:
        torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def pushed(mode: Any) -> Iterator[None]:
    """Enter a mode. If Ctrl-C has had it taken off already, leaving takes off no other."""
    try:
        torch._C._push_on_torch_function_stack(mode)
        yield
    finally:
        _set_stack([other for other in function_modes() if other is not mode])


@contextlib.contextmanager
def instead_of_its_kind(mode: Any) -> Iterator[None]:
    """Enter a mode beneath the others, without those of its class. Only `torch.device`'s must be lower still."""
    before = function_modes()
    lowest = [other for other in before[:1] if isinstance(other, DeviceContext)]
    rest = [other for other in before[len(lowest) :] if not isinstance(other, type(mode))]
    try:
        _set_stack([*lowest, mode, *rest])
        yield
    finally:
        _set_stack(before)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def save(device_type: str) -> Callable[[], None]:
    """Return a function that puts them all back as they are now."""
    stack, depth = function_modes(), _autocast_depth()
    casts, dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    caches, differentiates = torch.is_autocast_cache_enabled(), torch.is_grad_enabled()
    kernels = dispatcher.switch()
    settings = [
        (sys.modules[m], name, getattr(sys.modules[m], name))
        for m, name in _SETTINGS.items()
        if hasattr(sys.modules.get(m), name)
    ]

    def restore() -> None:
        _set_stack(stack)
        while (now := _autocast_depth()) != depth:
            (torch.autocast_decrement_nesting if now > depth else torch.autocast_increment_nesting)()
        torch.set_autocast_enabled(device_type, casts)
        torch.set_autocast_dtype(device_type, dtype)
        torch.set_autocast_cache_enabled(caches)
        kernels.apply()
        torch.set_grad_enabled(differentiates)
        for config, name, value in settings:
            if getattr(config, name) != value:
                setattr(config, name, value)

    return restore


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[None]:
    """torch takes a mode off the stack while it runs. After a Ctrl-C just then, leaving the mode fails too."""
    try:
        yield
    except RuntimeError as error:
        cause: BaseException | None = error
        while isinstance(cause, RuntimeError) and "empty mode stack" in str(cause):
            cause = cause.__context__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise
