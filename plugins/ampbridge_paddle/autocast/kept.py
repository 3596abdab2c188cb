"""What an eager backward pass needs, kept so that emulation holds no more memory than float32 does.

Paddle's products save their operands, which here are rounded copies of tensors that are alive anyway. So a large
copy gives up its memory as soon as the product has run, and is rounded again just before the product's gradient.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import paddle

from ampbridge import AmpError
from ampbridge.backend import Tensor
from ampbridge_paddle.private import eager
from ampbridge_paddle.private import primitives as p

MIN_SIZE = 2**14
"""A smaller tensor is not worth the time."""


def is_large(tensor: Tensor) -> bool:
    return paddle.in_dynamic_mode() and math.prod(tensor.shape) >= MIN_SIZE and tensor.is_dense()


class Kept:
    """A tensor's present value, without a copy."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape = tensor.shape
        self.hold(eager.detached(tensor))

    def hold(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, tensor.inplace_version

    def value(self) -> Tensor:
        if self.tensor.inplace_version != self._version:
            raise AmpError(
                f"A tensor of shape {list(self.shape)} that the backward pass needs was changed in place "
                "after autocast had ended. Change a clone, or wait until after amp.backward."
            )
        return self.tensor


class Keeper:
    """The values that one autocast block has kept. Each is copied before the block writes to its memory."""

    def __init__(self) -> None:
        self._kept: list[weakref.ref[Kept]] = []

    def keep(self, tensor: Tensor) -> Kept:
        kept = Kept(tensor)
        self._kept.append(weakref.ref(kept))
        return kept

    def before_write(self, target: Tensor) -> None:
        alive = [kept for reference in self._kept if (kept := reference()) is not None]
        self._kept = list(map(weakref.ref, alive))
        for kept in alive if p.is_eager(target) and eager.is_built(target) else ():
            if eager.shares_memory(kept.tensor, target):
                kept.hold(p.copy(kept.value()))


class Spared:
    """The rounded operands of one product, with the values that they were rounded from."""

    def __init__(self, keeper: Keeper, rounding: Callable[[Tensor], Tensor]) -> None:
        self._keeper, self._rounding = keeper, rounding
        self._copies: list[tuple[Tensor, Kept]] = []

    def add(self, copy: Tensor, source: Tensor) -> None:
        # Paddle would save a strided operand as a copy too, and a view may keep a larger tensor alive.
        if is_large(source) and source.is_contiguous() and p.dtype_of(source) == "float32":
            self._copies.append((eager.detached(copy), self._keeper.keep(source)))

    def release(self) -> None:
        for copy, _ in self._copies:
            eager.free_storage(copy)

    def restore(self) -> None:
        for copy, source in self._copies:
            eager.set_storage(copy, self._rounding(source.value()))
        self._copies = []


class Relu(paddle.autograd.PyLayer):
    """A relu that passes NaN on, and like Paddle's own needs only its result for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keeper: Keeper) -> Tensor:
        result = p.clip(x, 0.0, math.inf)
        ctx.result = keeper.keep(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return p.relu_gradient(ctx.result.value(), gradient)
