"""`exact` arithmetic: float64 throughout, rounded at the projections. docs/spec.md has the rules."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from ampbridge.backend import float32_setting
from ampbridge_torch.autocast import arguments, operations
from ampbridge_torch.autocast.arguments import Arguments, Call, Keywords, is_floating, map_floating
from ampbridge_torch.autocast.context import AutocastContext
from ampbridge_torch.autocast.rounding import HALF_TYPES, LARGEST, rounded
from ampbridge_torch.autocast.weights import is_weight
from ampbridge_torch.private import frames

_PRODUCTS = ("linear", "conv", "matmul")
_SCORES = "_ampbridge_scores"
_PASSES_FOR_FLOAT32 = "_ampbridge_passes_for_float32"


class ExactContext(AutocastContext):
    wide = torch.float64

    def working_copy(self, weight: torch.Tensor, rounds: bool) -> torch.Tensor:
        return rounded(weight.to(torch.float64), self.half_type() if rounds else weight.dtype, True)

    def derivative_operands(self, kind: str | None, operands: Call) -> Call:
        """Without a float64 operand, the call is a hook's work on float32 gradients, or only reads a weight."""
        has_gradient = any(tensor.dtype == torch.float64 for tensor in arguments.floating(*operands))
        projects = kind in _PRODUCTS and self.casting.precision("linear") == "half"

        def read(tensor: torch.Tensor) -> torch.Tensor:
            if self._is_master(tensor) or (has_gradient and projects and is_weight(tensor)):
                return self.operand(tensor)
            return self.widen(tensor) if has_gradient else tensor

        args, kwargs = map_floating(read, operands) if has_gradient or kind else operands
        return args, kwargs

    def compute(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if name in operations.CASTS:
            return self._cast(func, args, kwargs)
        if name in operations.FILLS and kwargs.get("dtype") is None and _exceeds_float32(args, kwargs):
            kwargs = {**kwargs, "dtype": torch.float64}
        if torch.complex128 in arguments.complex_types(args):
            args = arguments.map_complex(lambda tensor: tensor.to(torch.complex128), args)
        if name == "binary_cross_entropy":  # CUDA's autocast refuses it, whatever its operands' type.
            with torch.autocast(self.device_type, enabled=False):
                return func(*map_floating(self.widen, args), **map_floating(self.widen, kwargs))
        func = _REPLACED.get(name, func)
        if name in operations.FLOAT32_SETTINGS:
            args, kwargs = _with_float32_setting(args, kwargs, *operations.FLOAT32_SETTINGS[name])
        if name in ("batch_norm", "instance_norm") and func is getattr(F, name):
            flag = "training" if name == "batch_norm" else "use_input_stats"
            names = ("input", "running_mean", "running_var", "weight", "bias", flag, "momentum", "eps")
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            return (_batch_norm if name == "batch_norm" else _instance_norm)(given, self.widen)
        if name in ("softmax", "log_softmax", "sum", "mean") and kwargs.get("dtype") == torch.float32:
            kwargs = {**kwargs, "dtype": torch.float64}
        kind = operations.KINDS.get(name)
        projects = kind in _PRODUCTS and self.precision(kind or "", args, kwargs) == "half"
        if projects and name != "scaled_dot_product_attention":
            result = self.in_fp8(name, args, kwargs)
            if result is None:
                result = func(*map_floating(self.operand, args), **map_floating(self.operand, kwargs))
            return map_floating(lambda output: rounded(output, self.half_type(), True), result)
        wide_args, wide_kwargs = map_floating(self.widen, (args, kwargs))
        result = func(*wide_args, **wide_kwargs)
        if name in operations.UPDATES_STATISTICS:
            self._hand_back_statistics((args[1:], kwargs), (wide_args[1:], wide_kwargs))
        self._follow_scores(name, kind, args, result)
        return result

    def write(self, name: str, func: Any, target: torch.Tensor, rest: Arguments, kwargs: Keywords) -> Any:
        if name in operations.FLOAT32_SETTINGS:
            args, kwargs = _with_float32_setting((target, *rest), kwargs, *operations.FLOAT32_SETTINGS[name])
            rest = args[1:]
        return super().write(name, _REPLACED.get(name, func), target, rest, kwargs)

    def _follow_scores(self, name: str, kind: str | None, args: Arguments, result: Any) -> None:
        """Follow attention scores from a float32 island to their softmax, which then reports float32.

        GPT-2 and its descendants raise an error unless it does. No other tensor hides its type, because a
        model that made a buffer of that type would lose bits.
        """
        if not isinstance(result, torch.Tensor) or torch.compiler.is_compiling():
            return
        if kind == "matmul" and self._in_island() and not any(map(is_weight, arguments.floating(args, {}))):
            setattr(result, _SCORES, True)
        elif any(hasattr(value, _SCORES) for value in args[:3]):
            if kind == "softmax":
                setattr(result, _PASSES_FOR_FLOAT32, True)
            elif kind == "elementwise" or name in operations.TAKES_SCALAR or name in operations.VIEWS:
                setattr(result, _SCORES, True)

    def _view(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        result = super()._view(name, func, args, kwargs)
        self._follow_scores(name, None, args, result)
        return result

    def _attribute(self, getter: Any, tensor: torch.Tensor) -> Any:
        value = super()._attribute(getter, tensor)
        is_narrow = isinstance(value, torch.dtype) and value in LARGEST
        if is_narrow and not torch.compiler.is_compiling() and frames.is_checking_recurrent_input():
            return self.wide  # The layer's weights report this type, and its operator will widen the input.
        return torch.float32 if value is torch.float64 and hasattr(tensor, _PASSES_FOR_FLOAT32) else value

    def operand(self, tensor: torch.Tensor) -> torch.Tensor:
        return rounded(self.widen(tensor), self.half_type(), is_weight(tensor))

    def _cast(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """A model's cast to float32 asks for precision, and gets float64. One to a half type rounds."""
        result = func(*args, **kwargs)
        if not is_floating(result) or not is_floating(args[0]):
            return result
        source = self.widen(args[0]).to(result.device)
        return rounded(source, result.dtype, True) if result.dtype in HALF_TYPES else source


def _hardsigmoid(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    result = F.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


def _celu(input: torch.Tensor, alpha: float = 1.0, inplace: bool = False) -> torch.Tensor:
    if not alpha:
        return F.celu(input, alpha)  # for torch's error
    return (torch.ops.aten.elu_ if inplace else torch.ops.aten.elu)(input, alpha, 1, 1 / alpha)


_REPLACED = {"hardsigmoid": _hardsigmoid, "celu": _celu, "celu_": functools.partial(_celu, inplace=True)}
"""torch's own derivatives of these have a float32 constant."""


def _batch_norm(given: Keywords, widen: Any) -> torch.Tensor:
    wide = map_floating(widen, given)
    if not given.get("training"):
        return F.batch_norm(**wide)
    if given["running_mean"] is not None and given["running_var"] is not None:
        # The biased variance, as the other frameworks keep it.
        x, keep = wide["input"].detach(), float32_setting(1 - given.get("momentum", 0.1))
        # `var_mean` misses the exact mean of a few half values, which often lies on a tie of the rounding below.
        axes = [0, *range(2, x.ndim)]
        variance, mean = (x - x.mean(axes, keepdim=True)).square().mean(axes), x.mean(axes)
        for name, seen in (("running_var", variance), ("running_mean", mean)):
            given[name].copy_(rounded(wide[name] * keep + seen * (1 - keep), torch.float32, False))
    return F.batch_norm(**{**wide, "running_mean": None, "running_var": None})


def _instance_norm(given: Keywords, widen: Any) -> torch.Tensor:
    wide = map_floating(widen, given)
    result = F.instance_norm(**wide)
    if given.get("running_mean") is not None:
        given["running_mean"].copy_(wide["running_mean"])
        given["running_var"].copy_(wide["running_var"])
    return result


def _exceeds_float32(args: Arguments, kwargs: Keywords) -> bool:
    """A model that masks with `torch.finfo(scores.dtype).min` gets float64's."""
    return any(arguments.overflows(value, LARGEST[torch.float32]) for value in (*args, *kwargs.values()))


def _with_float32_setting(
    args: Arguments, kwargs: Keywords, position: int, name: str, default: float
) -> Call:
    given = arguments.get(args, kwargs, position, name)
    if not isinstance(given, (int, float, type(None))):
        return args, kwargs
    return arguments.replace(
        args, kwargs, position, name, float32_setting(default if given is None else given)
    )
