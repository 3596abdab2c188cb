"""The autocast context. It is a TorchFunctionMode, so it is local to its thread and dynamo can trace it.

`torch.autocast` is enabled inside it too. Besides doing its usual work, its flag tells the context whether to
cast: a model may disable it around a float32 island, a denied layer does the same, and activation
checkpointing restores it for the pass that it recomputes.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from ampbridge.backend import Casting, Verdict
from ampbridge_torch.autocast import operations
from ampbridge_torch.autocast.arguments import (
    Arguments,
    Keywords,
    argument,
    beyond_float16,
    floating_tensors,
    is_floating,
    map_floating,
    with_argument,
)
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.private import compiler
from ampbridge_torch.private.tensors import base_of, function_modes

_MARK = "_ampbridge_weight"
_ATTENTION = compiler.traceable_attention()


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a parameter, its working copy, or a view of either."""
    return isinstance(tensor, torch.nn.Parameter) or getattr(tensor, _MARK, False)


@compiler.constant_while_tracing
def _name_of(func: Any) -> str:
    is_collective = str(getattr(func, "__module__", "")).startswith("torch.distributed")
    return "collective" if is_collective else str(getattr(func, "__name__", ""))


def _as_weight(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.nn.Parameter):
        setattr(tensor, _MARK, True)
    return tensor


def active_contexts() -> "list[AutocastContext]":
    """Return this thread's contexts that are not suspended. There is at most one."""
    return [mode for mode in function_modes() if isinstance(mode, AutocastContext) and not mode.suspended]


@contextlib.contextmanager
def suspended(device_type: str, *, dropping_copies: bool = False) -> Iterator[None]:
    """Suspend this thread's autocast context. Drop its working copies if weights may change meanwhile."""
    contexts = active_contexts()
    if not contexts:
        yield
        return
    for context in contexts:
        context.suspended = True
    try:
        with torch.autocast(device_type, enabled=False):
            yield
    finally:
        for context in contexts:
            context.suspended = False
            if dropping_copies:
                context.copies.clear()


class AutocastContext(TorchFunctionMode):
    """What `native` and `exact` share: working copies of weights, views of them, and in-place functions."""

    wide: torch.dtype

    def __init__(
        self,
        casting: Casting,
        device_type: str,
        parameters: Mapping[torch.Tensor, torch.Tensor],
        rounded: Collection[torch.Tensor],
        has_half_kernels: bool = False,
    ) -> None:
        super().__init__()
        self.casting, self.device_type = casting, device_type
        self.half = getattr(torch, casting.dtype)
        self.rounded = rounded
        """The float32 parameters that every use must see rounded."""
        self.parameters = parameters
        self.has_half_kernels = has_half_kernels
        self.suspended = False
        self.in_backward = False
        self.allowed = False
        """Whether a layer from `allow_layers` is running."""
        self.copies: dict[torch.Tensor, torch.Tensor] = {}
        self._traced_copies: dict[torch.Tensor, None] = {}

    def working_copy(self, weight: torch.Tensor, rounds: bool) -> torch.Tensor:
        raise NotImplementedError

    def compute(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype in (self.wide, torch.float64) else tensor.to(self.wide)

    def casts(self) -> bool:
        return bool(torch.is_autocast_enabled(self.device_type))

    def precision(self, kind: str, args: Arguments, kwargs: Keywords) -> str:
        layer: Verdict = "deny" if not self.casts() else "allow" if self.allowed else None
        tells_apart = self.casting.exact or self.casting.deny_ops
        if kind == "matmul" and tells_apart and any(is_weight(t) for t in floating_tensors(args, kwargs)):
            kind = "linear"
        return self.casting.precision(kind, layer)

    def working(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a parameter's working copy. It is cached, so a tied weight's gradient is rounded once."""
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor
        if tensor in self.copies:
            return self.copies[tensor]
        copy = _as_weight(self.working_copy(tensor, tensor in self.rounded))
        if torch.compiler.is_compiling() and copy is not tensor:
            self._traced_copies[copy] = None
        if torch.is_grad_enabled() and copy is not tensor:
            self.copies[tensor] = copy
        return copy

    def __torch_function__(self, func: Any, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if self.suspended or name in operations.INSPECTING:
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in operations.BACKWARD:
            return self._backward(func, types, args, kwargs)
        if self.in_backward and not self.casts() and not torch.is_grad_enabled():
            return func(*args, **kwargs)  # A derivative, not a recomputed forward pass.
        if torch.compiler.is_compiling() or self.casting.exact:
            args, kwargs = map_floating(self._redirect_view, (args, kwargs))
        if torch.compiler.is_compiling():
            if name in operations.HIGHER_ORDER:
                return func(*[self._with_own_context(a) if callable(a) else a for a in args], **kwargs)
            if name == "unflatten":
                func = torch.unflatten  # Dynamo cannot trace the method once a mode has caught it.
        if name in operations.COMPOSITE:
            with self:
                if name == "multi_head_attention_forward" and torch.compiler.is_compiling():
                    return _ATTENTION(*args, **kwargs)
                return redispatch_function(func, types, args, kwargs)
        if name in operations.VIEWS:
            return self._view(name, func, args, kwargs)
        if args and (
            name in operations.IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        ):
            return self._in_place(name, func, args, kwargs)
        if kwargs.get("out") is not None:
            return self._into(name, func, args, kwargs)
        if name in operations.SPARSE_FLAGS and argument(
            args, kwargs, operations.SPARSE_FLAGS[name], "sparse"
        ):
            # A sparse gradient cannot flow back through a cast, and the step needs it dense in any case.
            args, kwargs = with_argument(args, kwargs, operations.SPARSE_FLAGS[name], "sparse", False)
        result = self.compute(
            name, func, map_floating(self.working, args), map_floating(self.working, kwargs)
        )
        if name in operations.CASTS and is_floating(result) and is_floating(args[0]) and is_weight(args[0]):
            _as_weight(result)
        return result

    def _with_own_context(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give a function a context of its own, because a subgraph of dynamo's may not mutate this one."""

        def covered(*args: Any, **kwargs: Any) -> Any:
            inner = type(self)(
                self.casting, self.device_type, self.parameters, self.rounded, self.has_half_kernels
            )
            inner.allowed, inner.copies = self.allowed, dict(self.copies)
            with inner:
                return function(*args, **kwargs)

        return covered

    def _redirect_view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Redirect a view of a bare parameter to its working copy.

        The context has not seen such a view being taken. That happened before it was entered, or under
        dynamo, which shows a mode neither `weight.T` nor iteration.
        """
        base = None if is_weight(tensor) else base_of(tensor)
        if base is not None and base in self._traced_copies:
            return _as_weight(tensor)
        if base is None or base not in self.parameters:
            return tensor
        parameter = self.parameters[base]
        if tensor.numel() == parameter.numel() and 0 not in tensor.stride():
            return _as_weight(self.working(parameter).as_strided(tensor.size(), tensor.stride()))
        return _as_weight(self.working_copy(tensor, parameter in self.rounded))

    def _attribute(self, getter: Any, tensor: torch.Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if name in operations.VIEWS:
            return self._view(name, getter, (tensor,), {})
        if name == "dtype" and not self.casts() and isinstance(tensor, torch.nn.Parameter):
            # Recurrent layers compare this with their input's type, and models cast their inputs to it.
            return self.wide if tensor.dtype in (*HALF_TYPES, torch.float32) else tensor.dtype
        return getter(tensor)

    def _backward(self, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Stay on the stack, so that blocks recomputed during the backward pass are cast as before."""
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        before, self.in_backward = self.in_backward, True
        try:
            with torch.autocast(self.device_type, enabled=False), self:
                return redispatch_function(func, types, args, kwargs)
        finally:
            self.in_backward = before

    def _view(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not args or not is_floating(args[0]) or not is_weight(args[0]):
            return func(*args, **kwargs)
        source = args[0]
        # Outside autograd a view may be taken to write through it, which a copy would lose.
        if name == "data" or not torch.is_grad_enabled():
            self.copies.pop(source, None)
            if name != "data" and source in self.rounded:
                source = self.working(source)
        else:
            source = self.working(source)
        if name == "__getitem__" and _gathers(args[1]):
            return func(self.widen(source) if self.casting.exact else source, *args[1:])
        return map_floating(_as_weight, func(source, *args[1:], **kwargs))

    def _in_place(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        target = args[0]
        if isinstance(target, list | tuple) or (is_floating(target) and is_weight(target)):
            self.copies.clear()
        rest, kwargs = map_floating(self.working, args[1:]), map_floating(self.working, kwargs)
        if is_floating(target):
            if name not in operations.MIXES_IN_PLACE:
                rest, kwargs = map_floating(lambda tensor: tensor.to(target.dtype), (rest, kwargs))
            if target.dtype == torch.float16 and name in operations.TAKES_SCALAR:
                rest = tuple([min(max(v, -65504), 65504) if beyond_float16(v) else v for v in rest])
        return func(target, *rest, **kwargs)

    def _into(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        out = kwargs["out"]
        if not is_floating(out):
            return func(*args, **kwargs)
        others = {key: value for key, value in kwargs.items() if key != "out"}
        result = self.compute(
            name, func, map_floating(self.working, args), map_floating(self.working, others)
        )
        return out.resize_(result.shape).copy_(result)


def _gathers(index: object) -> bool:
    """Whether indexing copies rows, as an embedding does, instead of making a view."""
    return any(isinstance(i, torch.Tensor | list) for i in (index if isinstance(index, tuple) else (index,)))
