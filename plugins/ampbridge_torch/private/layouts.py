"""Dynamo's check of tensors' metadata, which takes a tenth of the time that reading it from Python does."""

from collections.abc import Sequence

import torch


class Layouts:
    """Remembers the type, device, shape and strides of some tensors, but not the tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        is_plain = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
        self._count: int | None = len(tensors) if is_plain else None
        guards = torch._C._dynamo.guards.TensorGuards
        self._guards = guards(
            *(tensors if is_plain else ()), dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def match(self, tensors: Sequence[torch.Tensor]) -> bool:
        """True proves that `tensors` are laid out alike. False may also mean that a mode of torch's differs."""
        return len(tensors) == self._count and bool(self._guards.check(*tensors))
