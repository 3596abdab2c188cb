"""Clipping by global norm, in the formulas that frameworks use. They differ in the last bits."""

from collections.abc import Callable

from ampbridge.spec.arithmetic import Arithmetic
from ampbridge.spec.ops import Tensor


def _by_larger(f: Arithmetic, norm: Tensor, limit: Tensor) -> Tensor:
    """limit / max(norm, limit)"""
    return f.div(limit, f.ops.at_least(norm, limit))


def _with_epsilon(f: Arithmetic, norm: Tensor, limit: Tensor) -> Tensor:
    """min(1, limit / (norm + 1e-6))"""
    return f.ops.at_most(f.div(limit, f.add(norm, f.number(1e-6))), f.number(1))


def _by_reciprocals(f: Arithmetic, norm: Tensor, limit: Tensor) -> Tensor:
    """limit * min(1 / norm, 1 / limit)"""
    return f.mul(limit, f.div(f.number(1), f.ops.at_least(norm, limit)))


CLIP_RULES: dict[str, Callable[[Arithmetic, Tensor, Tensor], Tensor]] = {
    "paddle": _by_larger,
    "fairseq": _by_larger,
    "torch": _with_epsilon,
    "tensorflow": _by_reciprocals,
    "keras": _by_reciprocals,
    "bert": _by_reciprocals,
}
