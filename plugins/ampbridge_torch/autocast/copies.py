"""The half copies of weights under `native`, so that a weight that is used many times is cast and held once.

`torch.autocast` has such a cache. But it goes on giving a copy after the weight has been written, gives it to a nested
block of the other type, and on some releases gives a copy that was made under `no_grad` to code that needs a gradient.
"""

from typing import Any

import torch
from torch.nn import Parameter

from ampbridge_torch.private.autograd import is_transforming
from ampbridge_torch.private.tensors import has_storage, version_of

_PLAIN = (torch.Tensor, Parameter)


class _CastAgain(torch.autograd.Function):
    """A cast whose result is at hand. Each use has its own, so that sharing the memory changes no gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Parameter, copy: list[torch.Tensor]) -> torch.Tensor:
        ctx.dtype = weight.dtype
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(ctx.dtype), None


class Copies:
    """The copies of one autocast block.

    Args:
        keeps: Whether every write will be reported. Otherwise no copy is used twice.
        backward: Whether the block is a backward pass, where each copy goes once its weight has a gradient.
    """

    def __init__(self, *, keeps: bool, backward: bool = False) -> None:
        self.keeps, self._backward = keeps, backward
        self._copies: dict[int, tuple[torch.Tensor, Parameter, Any, int]] = {}
        """By the weight's id: the copy, the weight, and its memory and version at that time."""
        self.was_reused = False
        """Whether a weight has been used more than once."""
        self.memory: set[Any] = set()
        """The storages of the weights that have copies."""

    def of(self, weight: Parameter, dtype: torch.dtype) -> torch.Tensor:
        if not self.keeps or not weight.requires_grad or weight.dtype is dtype or not has_storage(weight):
            return weight.to(dtype)
        memory, version, known = weight.untyped_storage(), version_of(weight), self._copies.get(id(weight))
        if known is not None and known[2] is memory and known[3] == version:
            self.was_reused = True
            copy = known[0]
            if copy.dtype is dtype and not is_transforming():
                return _CastAgain.apply(weight, [copy]) if torch.is_grad_enabled() else copy.detach()
        copy = weight.to(dtype=dtype)
        if self._backward:
            self._copies = {key: entry for key, entry in self._copies.items() if entry[1].grad is None}
        if not is_transforming():  # A copy must not outlive a transform that made it.
            self._copies[id(weight)] = copy, weight, memory, version
            self.memory.add(memory)
        return copy

    def written(self, target: Any) -> None:
        """Drop the copies if `target` shares memory with a weight. A write through `.data` changes no version."""
        if type(target) is list:
            for tensor in target:
                self.written(tensor)
        elif type(target) in _PLAIN and has_storage(target) and target.untyped_storage() in self.memory:
            self.clear()

    def clear(self) -> None:
        self._copies.clear()
        self.memory.clear()
