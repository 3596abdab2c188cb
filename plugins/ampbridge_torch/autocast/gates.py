"""A sigmoid is float32, since it may be a probability. Where it gates a half tensor, the product stays half.

Otherwise one squeeze-excite block or swish would make every activation after it float32.
"""

from typing import Any

import torch

from ampbridge_torch.autocast.arguments import is_floating
from ampbridge_torch.autocast.masks import compact
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.private import marks
from ampbridge_torch.private.tensors import base_of, has_gradient_hooks, version_of

_GATE = "_ampbridge_gate"
"""On a sigmoid: its half input with the version that it had then, or None if autograd has no need of them."""


def mark(result: torch.Tensor, logits: torch.Tensor) -> None:
    if logits.dtype not in HALF_TYPES or result.dtype != torch.float32:
        return
    if torch.compiler.is_dynamo_compiling():
        marks.mark_in_graph(result, _GATE)
    else:
        setattr(result, _GATE, (logits, version_of(logits)) if result.requires_grad else None)


def follow_view(source: torch.Tensor, view: Any) -> None:
    """Eagerly a view knows its base. In a graph it is told."""
    if isinstance(view, torch.Tensor) and marks.is_marked_in_graph(source, _GATE):
        marks.mark_in_graph(view, _GATE)


def is_gate(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, _GATE) or hasattr(base_of(tensor), _GATE)


def narrowed_beside_half(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the factors of a product. If one is a gate and the other is half, both are half."""
    if not is_floating(a) or not is_floating(b) or a.dtype == b.dtype:
        return a, b
    if a.dtype in HALF_TYPES and a.ndim:
        return a, _narrowed(b, a.dtype)
    return _narrowed(a, b.dtype) if b.dtype in HALF_TYPES and b.ndim else a, b


def _narrowed(gate: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if torch.compiler.is_dynamo_compiling():
        return gate.to(dtype) if marks.is_marked_in_graph(gate, _GATE) else gate
    if not is_gate(gate):
        return gate
    logits, version = getattr(gate, _GATE, None) or (None, 0)
    if logits is not None and logits.dtype == dtype and version_of(logits) == version and _is_untouched(gate):
        return logits.sigmoid()  # Then the graph does not hold the float32 one.
    return compact(gate).to(dtype).expand(gate.shape)


def _is_untouched(gate: torch.Tensor) -> bool:
    return not (version_of(gate) or gate.retains_grad or has_gradient_hooks(gate, 0))
