"""`exact` arithmetic: float64 throughout, rounded at the projections. docs/spec.md has the rules."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from ampbridge_torch.autocast import operations
from ampbridge_torch.autocast.arguments import (
    Arguments,
    Keywords,
    argument,
    is_floating,
    map_floating,
    with_argument,
)
from ampbridge_torch.autocast.context import AutocastContext, is_weight
from ampbridge_torch.autocast.rounding import HALF_TYPES, rounded


def _float32(value: float) -> float:
    """A setting rounded to float32, in arithmetic that dynamo folds into a constant."""
    if value == 0:
        return 0.0
    unit = 2.0 ** (math.floor(math.log2(abs(value))) - 23)
    return round(value / unit) * unit


class ExactContext(AutocastContext):
    wide = torch.float64

    def working_copy(self, weight: torch.Tensor, rounds: bool) -> torch.Tensor:
        return rounded(weight.to(torch.float64), self.half if rounds else weight.dtype, True)

    def compute(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if name in operations.CASTS:
            return self._cast(func, args, kwargs)
        if name in operations.FLOAT32_SETTINGS:
            args, kwargs = _with_float32_setting(args, kwargs, *operations.FLOAT32_SETTINGS[name])
        if name == "batch_norm" and func is F.batch_norm:
            return self._batch_norm(*args, **kwargs)
        if name == "instance_norm" and func is F.instance_norm:
            return self._instance_norm(*args, **kwargs)
        if name in ("softmax", "log_softmax", "sum", "mean") and kwargs.get("dtype") == torch.float32:
            kwargs = {**kwargs, "dtype": torch.float64}
        kind = operations.KINDS.get(name)
        projects = kind in ("linear", "conv", "matmul") and self.precision(kind or "", args, kwargs) == "half"
        if projects and name != "scaled_dot_product_attention":
            result = func(*map_floating(self._operand, args), **map_floating(self._operand, kwargs))
            return map_floating(lambda output: rounded(output, self.half, True), result)
        return func(*map_floating(self.widen, args), **map_floating(self.widen, kwargs))

    def _operand(self, tensor: torch.Tensor) -> torch.Tensor:
        return rounded(self.widen(tensor), self.half, is_weight(tensor))

    def _cast(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """A model's cast to float32 asks for precision, and gets float64. One to a half type rounds."""
        result = func(*args, **kwargs)
        if not is_floating(result) or not is_floating(args[0]):
            return result
        source = self.widen(args[0]).to(result.device)
        return rounded(source, result.dtype, True) if result.dtype in HALF_TYPES else source

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        x, mean, variance, weight, bias = map_floating(
            self.widen, (input, running_mean, running_var, weight, bias)
        )
        if not training:
            return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)
        if running_mean is not None and running_var is not None:
            # The biased variance, as the other frameworks keep it.
            seen = torch.var_mean(x.detach(), [0, *range(2, x.ndim)], correction=0)
            keep = _float32(1 - momentum)
            running_var.copy_(rounded(variance * keep + seen[0] * (1 - keep), torch.float32, False))
            running_mean.copy_(rounded(mean * keep + seen[1] * (1 - keep), torch.float32, False))
        return F.batch_norm(x, None, None, weight, bias, True, 0.0, eps)

    def _instance_norm(
        self,
        input: torch.Tensor,
        running_mean: Any = None,
        running_var: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        x, mean, variance, args, kwargs = map_floating(
            self.widen, (input, running_mean, running_var, args, kwargs)
        )
        result = F.instance_norm(x, mean, variance, *args, **kwargs)
        if running_mean is not None:
            running_mean.copy_(mean)
            running_var.copy_(variance)
        return result


def _with_float32_setting(
    args: Arguments, kwargs: Keywords, position: int, name: str, default: float
) -> tuple[Arguments, Keywords]:
    given = argument(args, kwargs, position, name)
    if not isinstance(given, int | float | None):
        return args, kwargs
    return with_argument(args, kwargs, position, name, _float32(default if given is None else given))
