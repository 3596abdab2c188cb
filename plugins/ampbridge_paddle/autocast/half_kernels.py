"""Autocast under `native` on a device with half kernels, where activations really have the half dtype.

Paddle's own AMP is switched on. It promotes mixed operands, and takes an operator back to float32 if it knows of
no half kernel for it. Three things are added. A product gets all its operands in half, where Paddle would add a
float32 bias and return float32. An operator that is not known to be safe in half gets float32. And a weight has
one working copy.
"""

from contextlib import AbstractContextManager
from typing import Any, Self

from ampbridge.backend import HALF_TYPES, Casting, Tensor
from ampbridge_paddle.autocast import operations
from ampbridge_paddle.autocast.arguments import (
    Arguments,
    Function,
    Keywords,
    gathers,
    map_arguments,
    map_outputs,
)
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.autocast.origins import Call
from ampbridge_paddle.autocast.rounding import saturated
from ampbridge_paddle.model import Models
from ampbridge_paddle.private import operators, own_amp
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.scopes import Scope, overriding

_WITH_HALF_KERNEL = (operations.PRODUCTS - operations.NO_HALF_KERNEL) | operations.KEEP_HALF


class HalfKernelContext(AutocastContext):
    def __init__(self, casting: Casting, models: Models, parent: Self | None = None) -> None:
        super().__init__(casting, models, parent)
        self._copies.real_dtype = casting.dtype
        self._spares = self._emulates_simply = False
        self._converted = set(HALF_TYPES) - {casting.dtype}
        if casting.deny_ops:
            self._plain_region = None

    def _has_half_kernels(self) -> bool:
        dtype = self.casting.dtype
        return dtype == self.run_casting.dtype or (dtype in HALF_TYPES and super()._has_half_kernels())

    # Paddle's own AMP

    def amp_state(self) -> own_amp.State:
        # In the backward pass it is on only for the operators of a block that is computed again.
        return own_amp.OFF if self.in_backward else self._for_operators()

    def _for_operators(self) -> own_amp.State:
        is_on = self.layer_override != "deny" and self._has_half_kernels()
        return own_amp.casting_to(self.casting.dtype) if is_on else own_amp.OFF

    def within(self, **changes: Any) -> AbstractContextManager[None]:
        def begin() -> None:
            overriding(self, **changes).__enter__()  # Both end with the scope around them.
            own_amp.switched(self.amp_state()).__enter__()

        return Scope(begin, lambda: None)

    def call(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        if not self.in_backward:
            return super().call(name, function, args, kwargs)
        with own_amp.switched(self._for_operators()):
            return super().call(name, function, args, kwargs)

    def _without_own_amp(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        with own_amp.switched(own_amp.OFF):
            return function(*args, **kwargs)

    # Operands

    def held(self, tensor: Tensor) -> Tensor:
        is_foreign = p.dtype_of(tensor) != self.casting.dtype or self.layer_override == "deny"
        return self.widen(tensor) if is_foreign else tensor

    def _narrow(self, tensor: Tensor) -> Tensor:
        return p.cast(tensor, self.casting.dtype)

    def attention_operands(self, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        """Return the query, key, value and mask in the dtype of attention's products."""
        args, kwargs = p.map_floating(self.operand, (args, kwargs))
        if not self.is_half("flash_attn", (), {}) or not self._has_half_kernels():
            return map_arguments(p.map_floating, self.widen, args, kwargs)
        dtype = self.casting.dtype
        masks = p.floating_tensors((args[3:4], kwargs.get("attn_mask")))

        def convert(tensor: Tensor) -> Tensor:
            is_mask = any(tensor is mask for mask in masks)
            return saturated(tensor, dtype) if is_mask else p.cast(tensor, dtype)

        return map_arguments(p.map_floating, convert, args, kwargs)

    # Operators

    def is_left_alone(self, name: str, args: Arguments, kwargs: Keywords) -> bool:
        keeps_half = name in operations.KEEP_HALF and not gathers(name, args) and not self.in_backward
        return keeps_half and super().is_left_alone(name, args, kwargs)

    def _hides_overflow(self, name: str) -> bool:
        return name == "cross_entropy_with_softmax"  # Once a step costs little, and every softmax would.

    def _frozen_operands(self, name: str, args: Arguments, kwargs: Keywords) -> None:
        return None

    def _read(self, call: Call) -> Any:
        if call.name != "embedding" or not self.models.is_parameter(table := p.local(call.args[1])):
            return super()._read(call)
        # Only the rows that are read get cast, and a row's gradients are summed in float32.
        self.models.visit(table)
        arguments = p.local(call.args[0]), p.viewable(table), call.args[2], False
        rows = self._without_own_amp(call.function, arguments, {})
        return self.held(p.cast(rows, self._copies.dtype_of(table, self.casting)))

    def compute(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        if name == "embedding" or gathers(name, args):
            args = p.map_floating(self.widen, args)
        return super().compute(name, function, args, kwargs)

    def _unrounded(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        kind = operations.KINDS.get(name)
        is_denied = self.region.listed_as_half(name) is False or (
            kind is not None and self.casting.precision(kind, self.layer_override) == "full"
        )
        if name in operations.KEEP_HALF and not is_denied and self._for_operators() != own_amp.OFF:
            return function(*args, **kwargs)
        return self._in_float32(function, args, kwargs)

    def _in_float32(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Run an operator in float32, even if it is given `dtype=x.dtype` for some half activation."""
        half, wide = operators.DTYPES[self.run_casting.dtype], operators.DTYPES["float32"]
        args, kwargs = map_arguments(p.map_floating, self.widen, args, kwargs)
        args = tuple([wide if type(value) is type(half) and value == half else value for value in args])
        kwargs = {
            key: wide if type(value) is type(half) and value == half else value
            for key, value in kwargs.items()
        }
        return self._without_own_amp(function, args, kwargs)

    def _in_half(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        args, kwargs = map_arguments(p.map_floating, self._narrow, args, kwargs)
        if name in _WITH_HALF_KERNEL and self._has_half_kernels():
            result = function(*args, **kwargs)
        else:
            result = self._in_float32(function, args, kwargs)
        return map_outputs(self._narrow, result)

    def _cast(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Apply a model's own cast. Masks and positions that it gives an activation's dtype keep their values."""
        x, dtype = args[0], operators.type_name(args[1] if len(args) > 1 else kwargs["dtype"])
        if dtype not in HALF_TYPES or self.is_weight(x):
            return super()._cast(function, args, kwargs)
        return saturated(x, dtype) if p.is_floating(x) else p.cast(x, "float32")

    def _normalised(self, x: Tensor, half: bool) -> Tensor:
        if self._for_operators() == own_amp.OFF or "norm" in self.casting.deny_ops:
            return self.wide_operand(x)
        return self._narrow(self.operand(x)) if half else self.operand(x)
