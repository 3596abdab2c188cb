"""The autocast context. As a TorchFunctionMode it is local to its thread, and dynamo can trace it.

`torch.autocast` is enabled inside it too. Besides doing its usual work, its flag tells the context whether to
cast: a model may disable it around a float32 island, a denied layer does the same, and activation
checkpointing restores it for the pass that it recomputes.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ampbridge import AmpError
from ampbridge.backend import ALLOWED, Casting, Verdict
from ampbridge_torch.autocast import arguments, grouped, operations
from ampbridge_torch.autocast.arguments import Arguments, Call, Keywords, is_floating, map_floating
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.autocast.weights import WeightAccess, is_weight
from ampbridge_torch.dropout.mode import attend
from ampbridge_torch.fp8 import forms
from ampbridge_torch.private import compiler, dispatcher
from ampbridge_torch.private.modes import redispatch
from ampbridge_torch.private.tensors import function_modes


def active_contexts() -> "list[AutocastContext]":
    """Return this thread's contexts that are not suspended. There is at most one."""
    return [context for context in entered_contexts() if not context.suspended]


def entered_contexts() -> "list[AutocastContext]":
    modes = [mode for mode in function_modes() if isinstance(mode, AutocastContext)]
    owner = None if torch.compiler.is_compiling() else dispatcher.switch().owner
    return modes if owner is None or owner in modes else [*modes, owner]


@compiler.constant_while_tracing
def device_of_kernels() -> str | None:
    """The type of device on which this thread casts through kernels. Dynamo's guards tell the cases apart."""
    owner = dispatcher.switch().owner
    return None if owner is None or owner.suspended else str(owner.device_type)


@contextlib.contextmanager
def suspended(device_type: str, *, dropping_copies: bool = False) -> Iterator[None]:
    """Suspend this thread's autocast context. Drop its working copies if weights may change meanwhile."""
    contexts = active_contexts()
    if not contexts:
        yield
        return
    for context in contexts:
        context.suspended = True
    skipped = None if torch.compiler.is_compiling() else dispatcher.is_skipped()
    try:
        if skipped is False:
            dispatcher.set_skipped(True)
        with torch.autocast(device_type, enabled=False):
            yield
    finally:
        if skipped is False and any(context in entered_contexts() for context in contexts):
            dispatcher.set_skipped(False)
        for context in contexts:
            context.suspended = False
            if dropping_copies:
                context.drop_copies()


class AutocastContext(WeightAccess, TorchFunctionMode):
    """What `native` and `exact` share: sorting each call that the model makes, before one of them computes it."""

    def __init__(
        self,
        casting: Casting,
        device_type: str,
        owned: Mapping[torch.Tensor, torch.Tensor],
        rounded: Collection[torch.Tensor],
        has_half_kernels: bool = False,
        unquantized: Collection[torch.Tensor] = (),
    ) -> None:
        TorchFunctionMode.__init__(self)
        WeightAccess.__init__(self, casting, device_type, owned, rounded, unquantized)
        self.has_half_kernels = has_half_kernels
        self.suspended = self.in_backward = False
        self.attention: forms.Attention | None = None

    def switch(self) -> torch.autocast:
        """The `torch.autocast` that goes with this context. Its cache would keep copies of changed weights."""
        half = None if self.policy_type == torch.float32 else self.policy_type
        return torch.autocast(self.device_type, half, enabled=half is not None, cache_enabled=False)

    def take_note(self, name: str) -> None:
        """Note that an operator's kernel, or a layer's wrapper, has had something to do."""

    def like(self) -> "AutocastContext":
        """Return a new context with the same settings."""
        settings = self.casting, self.device_type, self.owned, self.rounded, self.has_half_kernels
        return type(self)(*settings, self.unquantized)

    def compute(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError

    def operand(self, tensor: torch.Tensor) -> torch.Tensor:
        """Round an operand of a projection."""
        raise NotImplementedError

    def derivative_operands(self, kind: str | None, operands: Call) -> Call:
        """Prepare the operands of a call that a custom autograd function makes in its backward pass.

        Such a function has saved the parameter itself, although its forward pass read the working copy.
        """
        raise NotImplementedError

    def precision(self, kind: str, args: Arguments, kwargs: Keywords) -> str:
        layer: Verdict = "deny" if not self.casts() else "allow" if self.layer in ALLOWED else None
        tells_apart = self.casting.exact or self.casting.deny_ops
        if kind == "matmul" and tells_apart and any(is_weight(t) for t in arguments.floating(args, kwargs)):
            kind = "linear"
        casting = self.casting
        if (
            casting.dtype == "float32" and self.half_type() != torch.float32
        ):  # The model has nested an autocast.
            casting = Casting("bfloat16", casting.exact)  # Both half types have the same rules.
        return casting.precision(kind, layer)

    def _is_fp8_weight(self, tensor: torch.Tensor) -> bool:
        is_out = self._is_out_of_fp8(tensor)
        return is_weight(tensor) and not is_out and self.casting.quantizes("linear", self.layer)

    def in_fp8(self, name: str, args: Arguments, kwargs: Keywords) -> Any:
        """Compute a product that would run in half precision, if it is one for FP8. Otherwise return None."""
        if self.casting.fp8 is None or name not in forms.NAMES:
            return None
        call = forms.Forms(self.casting.fp8, self._is_fp8_weight, self.operand).call
        return call(name, args, kwargs, self.attention)

    def _attend(self, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        if self.casting.fp8 is None:
            return attend(func, types, args, kwargs)
        query = arguments.get(args, kwargs, 0, "query")
        self.attention = forms.Attention(query.shape[-1], query.shape[1] if query.ndim == 3 else 1)
        try:
            return attend(func, types, args, kwargs)
        finally:
            self.attention = None

    def _chain(self, factors: Any) -> Any:
        """Multiply from left to right, so that FP8 meets each weight in a product of two."""
        result = factors[0]
        for factor in factors[1:]:
            result = self.compute("matmul", torch.matmul, (result, factor), {})
        return result

    @compiler.traced_only_with_its_caller
    def __torch_function__(self, func: Any, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        return self.see(operations.name_of(func), func, types, args, kwargs or {})

    def see(self, name: str, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Run a call that the mode has caught."""
        if self.suspended or name in operations.INSPECTING:
            return func(*args, **kwargs)
        if name == "__set__":
            return self._assign(func, *args)
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in operations.BACKWARD:
            return self._backward(func, types, args, kwargs)
        if self._is_cast_already(name):
            return func(*args, **kwargs)
        if self.is_derivative():
            return self._derivative(name, func, args, kwargs)
        if self.follows_weights and (torch.compiler.is_compiling() or self.casting.exact):
            args, kwargs = map_floating(self._redirect_view, (args, kwargs))
        if torch.compiler.is_compiling():
            if name in ("cond", "while_loop"):
                with self:  # Dynamo lets a subgraph enter a mode only if the graph around it has done so.
                    pass
            if name in operations.HIGHER_ORDER:
                return func(*[self._with_own_context(a) if callable(a) else a for a in args], **kwargs)
            if name == "unflatten":
                func = torch.unflatten  # Dynamo cannot trace the method once a mode has caught it.
        if name in operations.COMPOSITE:
            with self:
                if name == "multi_head_attention_forward":
                    return self._attend(func, types, args, kwargs)
                return redispatch(func, types, args, kwargs)
        if name in operations.VIEWS:
            return self._view(name, func, args, kwargs)
        if kwargs.get("out") is not None:
            return self._into(func, types, args, kwargs)
        if name in operations.WEIGHT_ARITHMETIC and self._may_compute_weight(name, args, kwargs):
            return self._with_unrounded(lambda: self._call(name, func, args, kwargs), func, args, kwargs)
        return self._call(name, func, args, kwargs)

    def _is_cast_already(self, name: str) -> bool:
        """A part that the user has compiled holds this context's casts, and torch runs it with autocast off.

        Taken for a float32 island, it would have its half products widened.
        """
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or self.casts():
            return False
        return not operations.is_in_place(name) and compiler.is_call_of_a_graph()

    def is_derivative(self) -> bool:
        """Whether the code that is running belongs to a backward pass, and is no recomputed forward pass."""
        return self.in_backward and not self.casts() and not torch.is_grad_enabled()

    def _into(self, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Compute a call as if it had no `out`, whose type was chosen for a float32 model, and copy the results."""
        out, single = kwargs["out"], isinstance(kwargs["out"], torch.Tensor)
        targets = [out] if single else list(out)
        if not any(is_floating(target) or arguments.is_complex(target) for target in targets):
            return func(*args, **kwargs)
        result = self.__torch_function__(func, types, args, {k: v for k, v in kwargs.items() if k != "out"})
        for target, value in zip(targets, [result] if single else result, strict=True):
            resized = target if target.shape == value.shape else target.resize_(value.shape)
            self._in_place("copy_", torch.Tensor.copy_, (resized, value), {})
        return out if single else type(result)(targets)

    def _derivative(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if name in operations.VIEWS and args and is_floating(args[0]) and self._is_master(args[0]):
            # A re-entrant checkpoint detaches its arguments here.
            return self._view(name, func, args, kwargs)
        if name == "detach" and self.casting.fp8 is not None and is_weight(args[0]):
            return self._weight_from(args[0], func(*args, **kwargs))
        targets = 1 if operations.is_in_place(name) else 0
        kind = operations.KINDS.get(name.removesuffix("_" * targets).removesuffix("_backward"))
        if name not in operations.VIEWS and name not in operations.CASTS and (kind or not targets):
            rest, kwargs = self.derivative_operands(kind, (args[targets:], kwargs))
            args = (*args[:targets], *rest)
        if name in operations.GROUPED:
            return grouped.product(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _call(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if operations.is_in_place(name) or (kwargs.get("inplace") and args and self._is_master(args[0])):
            return self._in_place(name, func, args, kwargs)
        if kwargs.get("inplace") and args:
            self.drop_copies(args[0])
        if name in operations.SPARSE_FLAGS:
            args, kwargs = self._prepare_embedding(operations.SPARSE_FLAGS[name], args, kwargs)
        if name in operations.GROUPED:
            func = functools.partial(grouped.product, func)
        if name in operations.VECTOR_NORMS and kwargs.get("dtype") in (*HALF_TYPES, torch.float32):
            kwargs = {**kwargs, "dtype": self.wide}
        if name in operations.CHUNKED_LOSSES:
            return self._chunked_loss(func, map_floating(self.working, args), kwargs)
        if self.casting.fp8 is not None and name in forms.CHAINS:
            factors = arguments.floating(args, kwargs)
            if len(factors) > 1 and any([self._is_fp8_weight(factor) for factor in factors]):  # noqa: C419
                return self._chain(map_floating(self.working, factors))
        result = self.compute(name, func, *map_floating(self.working, (args, kwargs)))
        is_cast = self.follows_weights and name in operations.CASTS and is_floating(result)
        if is_cast and is_floating(args[0]) and is_weight(args[0]):
            self._weight_from(args[0], result)
        return result

    def _chunked_loss(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """It takes its gradients in the forward pass, before any loss scale, so only its operands are rounded."""
        rounds = self.precision("linear", args, kwargs) == "half"
        if rounds and self._is_fp8_weight(args[1]):
            raise AmpError(
                "fp8 cannot reach the product inside a chunked linear_cross_entropy. Leave out its options, or put "
                "its layer in half_layers."
            )
        given = [
            map_floating(self.operand, x) if rounds and i in (0, 1, 3) else x for i, x in enumerate(args)
        ]
        given = [self.wide if isinstance(x, torch.dtype) else map_floating(self.widen, x) for x in given]
        with torch.autocast(self.device_type, enabled=False):
            return func(*given, **kwargs)

    def _hand_back_statistics(self, given: Call, widened: Call) -> None:
        """Write what a kernel has left in the wide copies of a layer's buffers into the buffers themselves."""
        for buffer, copy in zip(arguments.floating(*given), arguments.floating(*widened), strict=True):
            if copy is not buffer and not buffer.requires_grad and not is_weight(buffer):
                buffer.copy_(copy)

    def _with_own_context(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give a function a context of its own, because a subgraph of dynamo's may not mutate this one."""

        def covered(*args: Any, **kwargs: Any) -> Any:
            inner = self.like()
            inner.layer, inner.copies = self.layer, dict(self.copies)
            with inner:
                return function(*args, **kwargs)

        return covered

    def _backward(self, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Stay on the stack, so that blocks recomputed during the backward pass are cast as before."""
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        before, self.in_backward = self.in_backward, True
        try:
            with torch.autocast(self.device_type, enabled=False), self:
                return redispatch(func, types, args, kwargs)
        finally:
            self.in_backward = before
