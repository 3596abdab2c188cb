"""`native` arithmetic: real half tensors, and the device's half kernels where it has fast ones."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F

from ampbridge import AmpWarning
from ampbridge_torch import devices
from ampbridge_torch.autocast import arguments, cures, frozen, operations
from ampbridge_torch.autocast.arguments import Arguments, Call, Keywords, is_floating, map_floating
from ampbridge_torch.autocast.context import AutocastContext
from ampbridge_torch.autocast.rounding import HALF_TYPES, LARGEST
from ampbridge_torch.autocast.weights import is_weight
from ampbridge_torch.private import compiler

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_LEAST_MASK = 1e8
"""A term that lowers a score by more than this is a mask. Smaller ones overflow as any activation does."""
_ROUNDED_PROBABILITIES = (
    "binary_cross_entropy was given probabilities in half precision, where those near 1 become 1 and have no "
    "gradient. Give the logits to binary_cross_entropy_with_logits, or use BCEWithLogitsLoss."
)


@compiler.constant_while_tracing
def _has_half_kernels(device_type: str, dtype: torch.dtype) -> bool:
    return devices.has_half_kernels(torch.device(device_type), str(dtype).removeprefix("torch."))


class NativeContext(AutocastContext):
    wide = torch.float32
    retries = True
    """Whether a function that no list names runs again in float32 if it refuses half operands."""

    def working_copy(self, weight: torch.Tensor, rounds: bool) -> torch.Tensor:
        if self.policy_type == torch.float32:
            return self.widen(weight)
        if rounds and self.in_backward:
            # Free the copies of recomputed blocks that are done, or they would pile up beside the gradients.
            self.copies = {p: copy for p, copy in self.copies.items() if p.grad is None}
        return weight.to(self.half_type()) if rounds else weight

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype == torch.float64 else frozen.convert(tensor, torch.float32)

    def operand(self, tensor: torch.Tensor) -> torch.Tensor:
        return frozen.convert(tensor, self.half_type())

    def derivative_operands(self, kind: str | None, operands: Call) -> Call:
        """Beside float32 operands only, the master is left as it is: the function may be a float32 island."""
        tensors = arguments.floating(*operands) if kind else []
        halves = [tensor for tensor in tensors if tensor.dtype in HALF_TYPES]
        if not halves:
            return operands
        # The gradient has the type of the forward pass, which a nested autocast may have chosen.
        half = next((tensor.dtype for tensor in halves if not is_weight(tensor)), halves[0].dtype)
        converts_all = kind in ("conv", "matmul")  # Products refuse mixed types.
        args, kwargs = map_floating(
            lambda x: x.to(half) if converts_all or self._is_master(x) else x, operands
        )
        return args, kwargs

    def compute(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if name in operations.TAKES_SCALAR and _overflows(args, kwargs):
            return self._in_float32(func, args, kwargs)
        if name == "full" and kwargs.get("dtype") in HALF_TYPES:
            fill = arguments.get(args, kwargs, 1, "fill_value")
            if arguments.overflows(fill, LARGEST[kwargs["dtype"]]):
                return func(*args, **{**kwargs, "dtype": torch.float32})
        if name in operations.UPDATES_STATISTICS:
            return self._with_statistics(self.precision("norm", args, kwargs), func, args, kwargs)
        kind = operations.KINDS.get(name)
        if kind is not None:
            return self._listed(kind, name, func, args, kwargs)
        if name == "embedding" and func is F.embedding:
            return self._embedding(*args, **kwargs)
        if name in operations.CASTS:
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
            return self._in_float32(func, args, kwargs)
        if not halves:
            return func(*args, **kwargs)
        if rule is not None and arguments.has_mixed_types(args, kwargs):
            return self._in_float32(func, args, kwargs)
        if rule == "sums" or (rule == "gradient_sums" and cures.may_sum_gradients(name, args, kwargs)):
            return map_floating(lambda x: x.to(halves[0].dtype), self._in_float32(func, args, kwargs))
        if rule == "one_type" and halves[0].dtype != self.half_type():
            with torch.autocast(self.device_type, enabled=False):  # It refuses the other half type.
                return func(*args, **kwargs)
        if self.rounded and _has_float32_inputs(operands):
            # A model that casts its input to `weight.dtype` expects the two to have one type.
            return frozen.call(func, *map_floating(self.widen, (args, kwargs)))
        if not self.retries or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not _refuses_a_type(error):
                raise
        return self._in_float32(func, args, kwargs)

    def gather(self, func: Any, source: torch.Tensor, index: Any) -> Any:
        if source.dtype in HALF_TYPES and cures.may_sum_gradients("__getitem__", (source, index), {}):
            return func(source.float(), index).to(source.dtype)
        return func(source, index)

    def write(self, name: str, func: Any, target: torch.Tensor, rest: Arguments, kwargs: Keywords) -> Any:
        if target.dtype in HALF_TYPES and cures.needs_float32_in_place(name, rest, kwargs):
            return target.copy_(self._in_float32(func, (target, *rest), kwargs))
        if target.dtype == torch.float16 and name in operations.ADDS_IN_PLACE:
            rest = map_floating(lambda term: _fitted_mask(term, operations.ADDS_IN_PLACE[name]), rest)
        return super().write(name, func, target, rest, kwargs)

    def _listed(self, kind: str, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        precision, operands = self.precision(kind, args, kwargs), arguments.floating(args, kwargs)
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
        if precision != "half":
            return self._in_float32(func, args, kwargs)
        if name == "scaled_dot_product_attention":
            args, kwargs = _with_finite_mask(args, kwargs, torch.finfo(self.half_type()).min)
        args, kwargs = map_floating(self.operand, (args, kwargs))
        if kind in ("linear", "conv", "matmul") and self._uses_half_kernel(name, args, kwargs):
            return frozen.call(func, args, kwargs)
        return map_floating(self.operand, self._in_float32(func, args, kwargs))

    def _uses_half_kernel(self, name: str, args: Arguments, kwargs: Keywords) -> bool:
        """Whether a product goes to its half kernel, and not to the float32 one with rounded operands."""
        is_nested = self.half_type() != self.policy_type
        has_kernels = (
            _has_half_kernels(self.device_type, self.half_type()) if is_nested else self.has_half_kernels
        )
        if not has_kernels or any(x.layout in _SPARSE for x in arguments.floating(args, kwargs)):
            return False
        if self.device_type != "cpu":
            return True
        if name == "scaled_dot_product_attention":
            query = arguments.get(args, kwargs, 0, "query")
            return bool(query.is_nested or query.shape[-2] >= devices.LEAST_HALF_QUERIES)
        # A CPU's recurrent kernels keep the cell state in half precision, where small additions are lost.
        return name not in operations.RECURRENT

    def _in_float32(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        with torch.autocast(self.device_type, enabled=False):
            return frozen.call(func, *map_floating(self.widen, (args, kwargs)))

    def _with_statistics(self, precision: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """The kernel takes any input beside float32 weights and statistics, and updates those in place."""
        wide, keywords = map_floating(self.widen, (args[1:], kwargs))
        prepare = {"half": self.operand, "full": self.widen}.get(precision)
        result = func(*map_floating(prepare, args[:1]) if prepare else args[:1], *wide, **keywords)
        self._hand_back_statistics((args[1:], kwargs), (wide, keywords))
        return result

    def _embedding(self, ids: torch.Tensor, table: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A CPU sums a repeated row's gradients in the table's dtype, where half precision would stall."""
        trains = table.requires_grad and torch.is_grad_enabled()
        if self.device_type == "cpu" and table.dtype in HALF_TYPES and trains:
            return F.embedding(ids, table.float(), *args, **kwargs).to(table.dtype)
        return F.embedding(ids, table, *args, **kwargs)


def _overflows(args: Arguments, kwargs: Keywords) -> bool:
    """Whether a Python number in the call is too large for the type of a half operand."""
    numbers = [v for v in (*args, *kwargs.values()) if arguments.overflows(v, LARGEST[torch.float16])]
    types = [x.dtype for x in arguments.floating(args, kwargs) if x.dtype in HALF_TYPES] if numbers else []
    return any(arguments.overflows(number, LARGEST[dtype]) for number in numbers for dtype in types)


def _refuses_a_type(error: Exception) -> bool:
    """torch has no class for such errors, so they are known by their words."""
    return any(word in str(error).lower() for word in ("half", "float", "dtype", "scalar type"))


def _has_float32_inputs(operands: list[torch.Tensor]) -> bool:
    return {tensor.dtype for tensor in operands if tensor.ndim and not is_weight(tensor)} == {torch.float32}


def _fitted_mask(term: torch.Tensor, sign: int) -> torch.Tensor:
    """Shrink what masks a float16 score, or a row that is all masked would be -inf and its softmax NaN."""
    if term.dtype == torch.float16:
        return term
    masks = (term < -_LEAST_MASK if sign > 0 else term > _LEAST_MASK) & term.isfinite()
    return term.masked_fill(masks, -sign * LARGEST[torch.float16] / 2)


def _with_finite_mask(args: Arguments, kwargs: Keywords, least: float) -> Call:
    """Keep a mask of -1e9 from becoming -inf in the half type."""
    mask = arguments.get(args, kwargs, 3, "attn_mask")
    if not is_floating(mask):
        return args, kwargs
    finite = torch.where(mask.isinf(), mask, mask.clamp(min=least))
    return arguments.replace(args, kwargs, 3, "attn_mask", finite)
