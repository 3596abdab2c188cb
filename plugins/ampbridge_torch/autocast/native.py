"""`native` arithmetic: real half tensors, and the device's half kernels where it has fast ones."""

from typing import Any

import torch
import torch.nn.functional as F

from ampbridge_torch.autocast import arguments, operations
from ampbridge_torch.autocast.arguments import Arguments, Call, Keywords, is_floating, map_floating
from ampbridge_torch.autocast.context import AutocastContext
from ampbridge_torch.autocast.rounding import HALF_TYPES, NARROW_RANGES
from ampbridge_torch.autocast.weights import is_weight
from ampbridge_torch.devices import LEAST_HALF_QUERIES


class NativeContext(AutocastContext):
    wide = torch.float32

    def working_copy(self, weight: torch.Tensor, rounds: bool) -> torch.Tensor:
        if self.half == torch.float32:
            return self.widen(weight)
        if rounds and self.in_backward:
            # Free the copies of recomputed blocks that are done, or they would pile up beside the gradients.
            self.copies = {p: copy for p, copy in self.copies.items() if p.grad is None}
        return weight.to(self.half) if rounds else weight

    def derivative_operands(self, kind: str, operands: Call) -> Call:
        """Beside float32 operands only, the master is left as it is: the function may be a float32 island."""
        if not any(tensor.dtype == self.half for tensor in arguments.floating(*operands)):
            return operands
        if kind not in ("conv", "matmul"):
            return super().derivative_operands(kind, operands)
        args, kwargs = map_floating(self._halve, operands)  # Products refuse mixed types.
        return args, kwargs

    def _halve(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.half)

    def compute(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if name in operations.TAKES_SCALAR and self.half in NARROW_RANGES:
            for value in (*args, *kwargs.values()):
                if arguments.overflows(value, NARROW_RANGES[self.half]):
                    return self._in_float32(func, args, kwargs)
        kind = operations.KINDS.get(name)
        if kind is not None:
            return self._listed(kind, name, func, args, kwargs)
        if name in operations.NEEDS_RANGE or (name in operations.ONE_TYPE and _has_mixed_types(args, kwargs)):
            return self._in_float32(func, args, kwargs)
        if name == "embedding" and func is F.embedding:
            return self._embedding(*args, **kwargs)
        if self.rounded and name not in operations.CASTS and _has_float32_inputs(args, kwargs):
            # A model that casts its input to `weight.dtype` expects the two to have one type.
            args, kwargs = map_floating(self.widen, (args, kwargs))
        return func(*args, **kwargs)

    def _listed(self, kind: str, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        precision = self.precision(kind, args, kwargs)
        if kind == "elementwise" and precision != "inputs":
            # Arithmetic on scalars is how losses are put together; the lists are about activations.
            if len([t for t in arguments.floating(args, kwargs) if t.ndim]) < 2:
                precision = "inputs"
        elif name in ("batch_norm", "instance_norm"):
            return self._with_statistics(precision, func, args, kwargs)
        if kwargs.get("inplace") or (precision == "inputs" and kind not in ("norm", "softmax")):
            return func(*args, **kwargs)
        if precision != "half":
            return self._in_float32(func, args, kwargs)
        if name == "scaled_dot_product_attention":
            args, kwargs = _with_finite_mask(args, kwargs, torch.finfo(self.half).min)
        args, kwargs = map_floating(self._halve, (args, kwargs))
        if kind in ("linear", "conv", "matmul") and self._uses_half_kernel(name, args, kwargs):
            return func(*args, **kwargs)
        return map_floating(self._halve, self._in_float32(func, args, kwargs))

    def _uses_half_kernel(self, name: str, args: Arguments, kwargs: Keywords) -> bool:
        """Whether a product goes to its half kernel, and not to the float32 one with rounded operands."""
        if not self.has_half_kernels or self.device_type != "cpu":
            return self.has_half_kernels
        if name == "scaled_dot_product_attention":
            query = arguments.get(args, kwargs, 0, "query")
            return bool(query.is_nested or query.shape[-2] >= LEAST_HALF_QUERIES)
        # A CPU's recurrent kernels keep the cell state in half precision, where small additions are lost.
        return name not in operations.RECURRENT

    def _in_float32(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        with torch.autocast(self.device_type, enabled=False):
            return func(*map_floating(self.widen, args), **map_floating(self.widen, kwargs))

    def _with_statistics(self, precision: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Running statistics are updated in place, so they must reach the kernel as they are."""
        others = arguments.floating(args[1:], kwargs)
        if precision == "half" or (others and others[0].dtype in HALF_TYPES):
            return func(self._halve(args[0]), *args[1:], **kwargs)
        return func(self.widen(args[0]) if precision == "full" else args[0], *args[1:], **kwargs)

    def _embedding(self, ids: torch.Tensor, table: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A CPU sums a repeated row's gradients in the table's dtype, where half precision would stall."""
        renormalises = arguments.get(args, kwargs, 1, "max_norm") is not None
        trains = table.requires_grad and torch.is_grad_enabled()
        if self.device_type == "cpu" and table.dtype in HALF_TYPES and trains and not renormalises:
            return F.embedding(ids, table.float(), *args, **kwargs).to(table.dtype)
        return F.embedding(ids, table, *args, **kwargs)


def _has_mixed_types(args: Arguments, kwargs: Keywords) -> bool:
    return len({tensor.dtype for tensor in arguments.floating(args, kwargs)}) > 1


def _has_float32_inputs(args: Arguments, kwargs: Keywords) -> bool:
    inputs = [tensor for tensor in arguments.floating(args, kwargs) if tensor.ndim and not is_weight(tensor)]
    return {tensor.dtype for tensor in inputs} == {torch.float32}


def _with_finite_mask(args: Arguments, kwargs: Keywords, least: float) -> Call:
    """Keep a mask of -1e9 from becoming -inf in the half type."""
    mask = arguments.get(args, kwargs, 3, "attn_mask")
    if not is_floating(mask):
        return args, kwargs
    finite = torch.where(mask.isinf(), mask, mask.clamp(min=least))
    return arguments.replace(args, kwargs, 3, "attn_mask", finite)
