"""What a parameter reads as inside an autocast block."""

from collections.abc import Callable
from typing import Any

import paddle

from ampbridge.backend import HALF_TYPES, Casting, Tensor
from ampbridge_paddle.autocast.origins import Call, Origins
from ampbridge_paddle.autocast.rounding import rounded
from ampbridge_paddle.model import Models, identity
from ampbridge_paddle.private import ir, tracing
from ampbridge_paddle.private import primitives as p

_TAG = "_ampbridge_weight"


class WeightTags:
    """Records which tensors are copies or views of parameters, and the dtype that those were rounded to."""

    def __init__(self) -> None:
        self._values: dict[object, str] = {}
        """The tags of PIR values, which take no attributes."""

    def of(self, tensor: Tensor) -> str | None:
        """Return the dtype that a weight was rounded to, or None if the tensor is no weight."""
        return self._values.get(tensor.id) if type(tensor) is paddle.pir.Value else vars(tensor).get(_TAG)

    def tag(self, tensor: Tensor, dtype: str | None) -> Tensor:
        if dtype is not None and type(tensor) is paddle.pir.Value:
            self._values[tensor.id] = dtype
        elif dtype is not None:
            setattr(tensor, _TAG, dtype)
        return tensor


class WorkingCopies:
    """The parameters' copies in the compute dtype. They are rounded where O2 keeps a weight in half.

    A parameter has one copy until it is written to, so that its gradient is summed before it is rounded.
    """

    def __init__(self, models: Models, compute_dtype: str, tags: WeightTags, origins: Origins) -> None:
        self._models, self._compute_dtype, self._tags, self._origins = models, compute_dtype, tags, origins
        self.cache: dict[object, tuple[Tensor, object, Tensor]] = {}
        self.real_dtype: str | None = None
        """The half dtype in which copies are really held, if the device computes in one."""

    def dtype_of(self, parameter: Tensor, casting: Casting) -> str:
        """Return the dtype whose values the forward pass sees."""
        if p.dtype_of(parameter) in HALF_TYPES:
            return p.dtype_of(parameter)
        return casting.dtype if casting.half_weights and self._models.is_rounded(parameter) else "float32"

    def stamp(self, parameter: Tensor, casting: Casting) -> object:
        """Return a value that changes whenever the parameter may read as something else."""
        return self._origins.version(parameter), self.dtype_of(parameter, casting)

    def of(self, parameter: Tensor, casting: Casting, *, keep: bool) -> Tensor:
        self._models.visit(parameter)
        dtype, stored = self.dtype_of(parameter, casting), p.dtype_of(parameter)
        if stored in HALF_TYPES and parameter.stop_gradient:  # A frozen base is too large to keep twice.
            if stored == self.real_dtype:
                return p.viewable(parameter)
            return self._tags.tag(p.cast(parameter, self._compute_dtype), dtype)
        unchanged = dtype == "float32" and stored in (self._compute_dtype, "float64")
        # to_static refuses a program that takes a view of a parameter and later updates it.
        if unchanged and not tracing.in_to_static():
            return parameter
        program = None if p.is_eager(parameter) else ir.program_of(parameter)
        key = identity(parameter), dtype, paddle.is_grad_enabled(), program
        version = self._origins.version(parameter)
        if key in self.cache and self.cache[key][1] == version:
            return self.cache[key][2]
        if dtype == self.real_dtype != stored:
            copy = p.cast(parameter, dtype)
        else:
            copy = p.copy(parameter) if unchanged else rounded(parameter, dtype, self._compute_dtype)
        self._tags.tag(copy, dtype)
        if keep and ir.is_at_top_level(copy):
            self.cache[key] = parameter, version, copy
        return copy


def take_view(call: Call) -> Any:
    """Run a view operator as it is."""
    return call.function(p.viewable(call.args[0]), *call.args[1:], **call.kwargs)


class FrozenProduct(paddle.autograd.PyLayer):
    """`x @ weight()`, which widens a frozen half weight again for the backward pass and keeps no copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Callable[[], Tensor]) -> Tensor:
        ctx.weight = weight
        return p.matmul(x, weight())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return p.matmul(gradient, ctx.weight(), transpose_y=True)
