"""`native` arithmetic: real half tensors, and the device's half kernels where it has fast ones.

The rules are the same whether a call comes from the mode or from a kernel in interception.py.
"""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ampbridge import AmpWarning
from ampbridge.backend import Casting
from ampbridge_torch import devices
from ampbridge_torch.autocast import arguments, cures, gates, masks, operations, recurrent, saved
from ampbridge_torch.autocast.arguments import Arguments, Call, Keywords, is_floating, map_floating
from ampbridge_torch.autocast.context import AutocastContext
from ampbridge_torch.autocast.copies import Copies
from ampbridge_torch.autocast.rounding import HALF_TYPES, LARGEST
from ampbridge_torch.autocast.weights import is_of_weight, is_weight
from ampbridge_torch.private import autograd, compiler, dispatcher
from ampbridge_torch.private.tensors import base_of

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_ROUNDED_PROBABILITIES = (
    "binary_cross_entropy was given probabilities in half precision, where those near 1 become 1 and have no "
    "gradient. Give the logits to binary_cross_entropy_with_logits, or use BCEWithLogitsLoss."
)


@compiler.constant_while_tracing
def _has_half_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return devices.has_half_kernels(device, str(dtype).removeprefix("torch."))


class NativeContext(AutocastContext):
    wide = torch.float32
    retries = True
    """Whether a function that no list names runs again in float32 if it refuses half operands."""

    def __init__(
        self,
        casting: Casting,
        device_type: str,
        owned: Mapping[torch.Tensor, torch.Tensor],
        rounded: Collection[torch.Tensor],
        has_half_kernels: bool = False,
        unquantized: Collection[torch.Tensor] = (),
    ) -> None:
        always_rounded = () if has_half_kernels else rounded
        super().__init__(casting, device_type, owned, always_rounded, has_half_kernels, unquantized)
        self.half_weights = rounded
        """The parameters that products and embeddings see rounded. Under emulation every use sees them so."""
        self.halves: Any = None if torch.compiler.is_compiling() else Copies(keeps=True)
        self.on_cpu = device_type == "cpu"
        self.kernel_type = self.policy_type if has_half_kernels and self.policy_type in HALF_TYPES else None
        """The type in which a product needs nothing but casts."""
        self._has_working_copies = len(self.rounded) > 0 or self.policy_type == torch.float32
        self.follows_weights = (
            self._has_working_copies or len(casting.deny_ops) > 0 or casting.fp8 is not None
        )

    def like(self) -> "NativeContext":
        settings = self.casting, self.device_type, self.owned, self.half_weights, self.has_half_kernels
        return NativeContext(*settings, self.unquantized)

    def drop_copies(self, written: Any = None) -> None:
        AutocastContext.drop_copies(self, written)
        if not torch.compiler.is_compiling() and self.halves is not None:
            self.halves.clear() if written is None else self.halves.written(written)

    # Weights

    def working(self, tensor: torch.Tensor) -> torch.Tensor:
        return AutocastContext.working(self, tensor) if self._has_working_copies else tensor

    def working_copy(self, weight: torch.Tensor, rounds: bool) -> torch.Tensor:
        if self.policy_type == torch.float32:
            return self.widen(weight)
        if rounds and self.in_backward:
            # Free the copies of recomputed blocks that are done, or they would pile up beside the gradients.
            self.copies = {p: copy for p, copy in self.copies.items() if p.grad is None}
        return weight.to(self.half_type()) if rounds else weight

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype == torch.float64 else saved.convert(tensor, torch.float32)

    def operand(self, tensor: torch.Tensor) -> torch.Tensor:
        half = self.half_type()
        if torch.compiler.is_compiling() or self.halves is None:
            return tensor.to(half)
        if type(tensor) is torch.nn.Parameter and tensor.dtype == torch.float32:
            return self.halves.of(tensor, half)
        return saved.convert(tensor, half)

    def is_half_weight(self, value: Any) -> bool:
        if not self.half_weights or not isinstance(value, torch.Tensor):
            return False
        base = None if isinstance(value, torch.nn.Parameter) else base_of(value)
        return (value if base is None else base) in self.half_weights

    def derivative_operands(self, kind: str | None, operands: Call) -> Call:
        """Beside float32 operands only, the master is left as it is: the function may be a float32 island."""
        tensors = arguments.floating(*operands) if kind else []
        halves = [tensor for tensor in tensors if tensor.dtype in HALF_TYPES]
        if not halves:
            return operands
        # The gradient has the type of the forward pass, which a nested autocast may have chosen.
        half = next((tensor.dtype for tensor in halves if not is_of_weight(tensor)), halves[0].dtype)
        converts_all = kind in ("conv", "matmul")  # Products refuse mixed types.
        args, kwargs = map_floating(
            lambda x: x.to(half) if converts_all or self._is_master(x) else x, operands
        )
        return args, kwargs

    # The rules

    def compute(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if name in operations.TAKES_SCALAR and cures.overflows(args, kwargs):
            return self._in_float32(func, args, kwargs)
        if name == "full" and kwargs.get("dtype") in HALF_TYPES:
            fill = arguments.get(args, kwargs, 1, "fill_value")
            if arguments.overflows(fill, LARGEST[kwargs["dtype"]]):
                return func(*args, **{**kwargs, "dtype": torch.float32})
        if name in operations.UPDATES_STATISTICS:
            return self._with_statistics(self.precision("norm", args, kwargs), func, args, kwargs)
        if name in operations.GATING and len(args) == 2:
            args = gates.narrowed_beside_half(*args)
        kind = operations.KINDS.get(name)
        if kind is not None:
            result = self._listed(kind, name, func, args, kwargs)
            if name == "sigmoid" and args:
                gates.mark(result, args[0])
            return result
        if name in operations.SPARSE_FLAGS:
            return self._embedding(name, func, args, kwargs)
        if name in operations.CASTS or cures.keeps_its_type(name, args, kwargs):
            return func(*args, **kwargs)
        return self._cured(name, func, args, kwargs)

    def _cured(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Run a function in the type of its operands, unless cures.py has a rule for it."""
        rule, operands = cures.rule_for(name), arguments.floating(args, kwargs)
        halves = [tensor for tensor in operands if tensor.dtype in HALF_TYPES]
        if (
            name == "binary_cross_entropy"
            and operands[0].dtype in HALF_TYPES
            and not torch.compiler.is_compiling()
        ):
            warnings.warn(_ROUNDED_PROBABILITIES, AmpWarning, stacklevel=2)
        if rule == "float32" and operands:
            return self._in_float32(func, args, kwargs, name in cures.SAVES_NO_OPERAND)
        if not halves:
            return func(*args, **kwargs)
        if rule is not None and arguments.has_mixed_types(args, kwargs):
            return self._in_float32(func, args, kwargs)
        if rule == "sums" or (rule == "gradient_sums" and cures.may_sum_gradients(name, args, kwargs)):
            result = self._in_float32(func, args, kwargs, name in cures.SAVES_NO_OPERAND)
            return map_floating(lambda x: x.to(halves[0].dtype), result)
        if rule == "one_type" and halves[0].dtype != self.half_type():
            with torch.autocast(self.device_type, enabled=False):  # It refuses the other half type.
                return func(*args, **kwargs)
        if self.rounded and _has_float32_inputs(operands):
            # A model that casts its input to `weight.dtype` expects the two to have one type.
            return saved.call(func, *map_floating(self.widen, (args, kwargs)))
        if not self.retries or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not cures.refuses_a_type(error):
                raise
        return self._in_float32(func, args, kwargs)

    def _view(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        result = AutocastContext._view(self, name, func, args, kwargs)
        if (
            torch.compiler.is_compiling()
            and name in operations.BROADCASTING
            and args
            and is_floating(args[0])
        ):
            gates.follow_view(args[0], result)
        return result

    def gather(self, func: Any, source: torch.Tensor, index: Any) -> Any:
        if source.dtype in HALF_TYPES and cures.may_sum_gradients("__getitem__", (source, index), {}):
            return func(source.float(), index).to(source.dtype)
        return func(source, index)

    def write(self, name: str, func: Any, target: torch.Tensor, rest: Arguments, kwargs: Keywords) -> Any:
        if target.dtype in HALF_TYPES and cures.needs_float32_in_place(name, rest, kwargs):
            return target.copy_(self._in_float32(func, (target, *rest), kwargs, True))
        if target.dtype == torch.float16 and name in operations.ADDS_IN_PLACE:
            rest = map_floating(lambda term: masks.fitted_term(term, operations.ADDS_IN_PLACE[name]), rest)
        return super().write(name, func, target, rest, kwargs)

    def _listed(self, kind: str, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        precision, operands = self.precision(kind, args, kwargs), arguments.floating(args, kwargs)
        is_product = kind in ("linear", "conv", "matmul")
        if kind == "elementwise":
            if any(isinstance(value, complex) or arguments.is_complex(value) for value in args):
                precision = "full"  # Few functions take torch's complex32.
            elif kwargs.get("rounding_mode"):
                precision = "full"  # The quotient would be rounded to the half type first.
            elif precision != "inputs" and len([tensor for tensor in operands if tensor.ndim]) < 2:
                precision = "inputs"  # Losses are put together from scalars; the lists are about activations.
        if kwargs.get("inplace") or all(tensor.dtype == torch.float64 for tensor in operands):
            return func(*args, **kwargs)
        if precision == "inputs" and kind not in ("norm", "softmax") and name not in cures.RULES:
            return func(*args, **kwargs)
        if precision == "inputs" and cures.is_mixed_norm(name, operands):
            return func(*args, **kwargs)
        if precision != "half":
            if is_product and _is_frozen_half_product(operands) and self._in_island():
                return self._in_float32(func, args, kwargs).to(operands[0].dtype)
            if is_product and self.half_weights and not self._in_island():
                args, kwargs = map_floating(self._rounded_if_half_weight, (args, kwargs))
            return self._in_float32(func, args, kwargs, kind == "softmax" or name in cures.SAVES_NO_OPERAND)
        if (quantized := self.in_fp8(name, args, kwargs)) is not None:
            return quantized
        half = self.half_type()
        if name == "scaled_dot_product_attention":
            mask = arguments.get(args, kwargs, 3, "attn_mask")
            if is_floating(mask):
                args, kwargs = arguments.replace(
                    args, kwargs, 3, "attn_mask", masks.for_attention(mask, half)
                )
        has_kernel = is_product and self._uses_half_kernel(name, operands)
        if name in operations.RECURRENT and operands[0].is_cuda and not torch.compiler.is_compiling():
            if has_kernel:  # `torch.autocast` knows how cuDNN wants its weights.
                return func(*args, **kwargs)
            result = self._in_float32(func, recurrent.rounded(args, half), kwargs, True)
            return map_floating(lambda x: x.to(half), result)
        args, kwargs = map_floating(self.operand, (args, kwargs))
        if has_kernel:
            return saved.call(func, args, kwargs)
        rounding = saved.Rounding(half) if name in operations.SAVES_OPERANDS else None
        is_eager = not torch.compiler.is_compiling()
        if name == "scaled_dot_product_attention" and is_eager and autograd.names_saved_tensor_hooks():
            # This changes the gradients a little, so it must also be possible under activation checkpointing.
            rounding = saved.Rounding(half, operands[0].ndim)
        return map_floating(lambda x: x.to(half), self._in_float32(func, args, kwargs, False, rounding))

    def _rounded_if_half_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.half_type()) if self.is_half_weight(tensor) else tensor

    def _uses_half_kernel(self, name: str, operands: list[torch.Tensor]) -> bool:
        """Whether a product goes to its half kernel, and not to the float32 one with rounded operands."""
        device, half = operands[0].device, self.half_type()
        is_usual = half == self.policy_type and device.type == self.device_type
        if not (self.has_half_kernels if is_usual else _has_half_kernels(device, half)):
            return False
        if any(x.layout in _SPARSE for x in operands):
            return False
        if name in operations.RECURRENT:
            # A CPU's kernels keep the cell state in half precision, where small additions are lost. In a
            # bfloat16 run `torch.autocast` would call cuDNN in float16, with no loss scale.
            return device.type != "cpu" and (half == torch.float16 or name.endswith("_cell"))
        is_attention = name == "scaled_dot_product_attention"
        return device.type != "cpu" or not is_attention or devices.suits_half_attention(*operands[:2])

    def _in_float32(
        self,
        func: Any,
        args: Arguments,
        kwargs: Keywords,
        saves_none: bool = False,
        rounding: saved.Rounding | None = None,
    ) -> Any:
        """`saves_none` says that there is no operand to keep in half precision."""

        def widen(x: torch.Tensor) -> torch.Tensor:
            return x if x.dtype == torch.float64 else saved.convert(x, torch.float32, not saves_none)

        compiles = torch.compiler.is_compiling()
        with torch.autocast(self.device_type, enabled=False) if compiles else dispatcher.without_autocast():
            args, kwargs = map_floating(widen, (args, kwargs))
            return func(*args, **kwargs) if saves_none else saved.call(func, args, kwargs, rounding)

    def _with_statistics(self, precision: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """The kernel takes any input beside float32 weights and statistics, and updates those in place."""
        wide, keywords = map_floating(self.widen, (args[1:], kwargs))
        prepare = {"half": self.operand, "full": self.widen}.get(precision)
        result = func(*map_floating(prepare, args[:1]) if prepare else args[:1], *wide, **keywords)
        self._hand_back_statistics((args[1:], kwargs), (wide, keywords))
        return result

    def _embedding(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        position = arguments.position_of_table(args, kwargs)
        table = arguments.get(args, kwargs, position, "weight")
        rounds = self.is_half_weight(table) and not self._in_island()
        if name == "embedding_bag":
            table = table.to(self.half_type()) if rounds else table
            return self._cured(name, func, *arguments.replace(args, kwargs, position, "weight", table))
        if (
            rounds
        ):  # Rounding the rows costs less than rounding the table, and their gradients add in float32.
            return func(*args, **kwargs).to(self.half_type())
        if table.is_cpu and table.dtype in HALF_TYPES and arguments.needs_gradient((table,), {}):
            # A CPU sums a repeated row's gradients in the table's type, where half precision would stall.
            return self._in_float32(func, args, kwargs, True).to(table.dtype)
        return func(*args, **kwargs)


def _is_frozen_half_product(operands: list[torch.Tensor]) -> bool:
    """The model itself chose this half type, and counts on the result having it, as peft does for experts."""
    is_half = operands[0].dtype in HALF_TYPES and all([x.dtype == operands[0].dtype for x in operands])  # noqa: C419
    return is_half and any([isinstance(x, torch.nn.Parameter) and not x.requires_grad for x in operands])  # noqa: C419


def _has_float32_inputs(operands: list[torch.Tensor]) -> bool:
    return {tensor.dtype for tensor in operands if tensor.ndim and not is_weight(tensor)} == {torch.float32}
