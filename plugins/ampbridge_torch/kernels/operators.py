"""The fused kernels as custom operators, so that a compiled step calls them too.

Left to itself, inductor would build kernels for each weight, which takes minutes for a few hundred. It cannot
call torch's own fused optimizers in place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ampbridge.backend import Weight
from ampbridge_torch import placement
from ampbridge_torch.kernels import norms
from ampbridge_torch.kernels.chunks import Column, columns, without_aliasing
from ampbridge_torch.kernels.tables import Table
from ampbridge_torch.private import foreach

_LISTS = "Tensor(a!)[] values, Tensor(b!)[] gradients, Tensor(c!)[] first"
_SCALARS = "Tensor lr, float weight_decay=0., Tensor? grad_scale=None, Tensor? found_inf=None"


def _operator(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`torch.library.custom_op` would add a loop in Python over all the tensors to each call."""
    # Told that a reader takes any layout, inductor gives it the same tensors as the writer, and not copies.
    torch.library.define(
        f"ampbridge::{name}", schema, tags=[] if "!" in schema else [torch.Tag.flexible_layout]
    )
    torch.library.impl(f"ampbridge::{name}", "default", kernel)
    torch.library.register_fake(f"ampbridge::{name}", fake)
    return getattr(torch.ops.ampbridge, name).default


def _fitted(values: Column, gradients: Column) -> Any:
    """A compiler chooses the gradients' memory, and the kernels trust that it is laid out like the weights'."""
    if list(map(torch.Tensor.stride, values)) != list(map(torch.Tensor.stride, gradients)):
        return [torch.empty_like(v).copy_(g) for v, g in zip(values, gradients, strict=True)]
    return without_aliasing(gradients)


def _adam(values: Column, gradients: Column, first: Column, second: Column, **settings: Any) -> None:
    settings.setdefault("weight_decay", 0.0)  # The dispatcher leaves out what equals its default.
    foreach.fused_adam(values, _fitted(values, gradients), first, second, **settings)


def _sgd(values: Column, gradients: Column, first: Column, **settings: Any) -> None:
    foreach.fused_sgd(values, _fitted(values, gradients), first, **settings)


def _norm(tensors: Column, divisor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    found = norms.on_host(tensors, divisor) if divisor.is_cpu else None
    return found or norms.on_device(tensors, divisor)


def _flags(tensors: Column, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(len(tensors), dtype=torch.bool)


_fused_adam = _operator(
    "fused_adam",
    f"({_LISTS}, Tensor(d!)[] second, *, Tensor count, bool decoupled, float beta1, float beta2, float eps, "
    f"{_SCALARS}) -> ()",
    _adam,
    lambda *lists, **settings: None,
)
_fused_sgd = _operator(
    "fused_sgd",
    f"({_LISTS}, *, {_SCALARS}, float momentum=0., bool nesterov=False, bool maximize=False) -> ()",
    _sgd,
    lambda *lists, **settings: None,
)
global_norm = _operator(
    "global_norm",
    "(Tensor[] tensors, Tensor divisor) -> (Tensor, Tensor)",
    _norm,
    lambda tensors, divisor: (torch.empty_like(divisor), _flags(tensors, divisor)),
)
reaches = _operator(
    "reaches",
    "(Tensor[] tensors, float limit) -> Tensor",
    lambda tensors, limit: norms.reaches(tensors, limit, tensors[0].device),
    lambda tensors, limit: _flags(tensors, tensors[0]),
)


def fused_adam(*tensors: Column, **settings: Any) -> None:
    (_fused_adam if torch.compiler.is_compiling() else foreach.fused_adam)(*tensors, **settings)


def fused_sgd(
    values: Column, gradients: Column, velocities: Sequence[torch.Tensor] = (), **settings: Any
) -> None:
    kernel = _fused_sgd if torch.compiler.is_compiling() else foreach.fused_sgd
    kernel(values, gradients, list(velocities), **settings)


def traced_tables(weights: Sequence[Weight], given: list[Column], device: torch.device) -> list[Table]:
    """`Tables.of` for a trace, with only the float32 rows on `device`. The second column may be laid out anew."""
    rows = {}
    for weight, (value, gradient, *slots) in zip(weights, zip(*given, strict=True), strict=True):
        if value.dtype == gradient.dtype == torch.float32 and value.device == device and value.numel():
            strides = value.stride()
            is_dense = value.is_contiguous() or torch.empty_like(value).stride() == strides
            if is_dense and all([slot.stride() == strides for slot in slots]):  # noqa: C419 - for dynamo
                fitted = gradient if gradient.stride() == strides else torch.empty_like(value).copy_(gradient)
                rows[weight] = [value, fitted, *slots]
    return [Table(list(rows), columns(rows.values()))] if rows and placement.fuses_updates(device) else []
