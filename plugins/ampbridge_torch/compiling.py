"""The whole step under torch.compile."""

import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampbridge import AmpWarning, SettingError
from ampbridge.backend import Fields, StepFunction, Tensor
from ampbridge_torch import private
from ampbridge_torch.devices import has_cpp_compiler


def compile_step(
    step: StepFunction,
    loss_fn: Callable[..., Any],
    mode: str | None,
    options: Mapping[str, Any],
    device: torch.device,
) -> Callable[[tuple[Any, ...], Tensor, Tensor], Fields]:
    if mode not in (None, "compile"):
        raise SettingError(f"torch has the modes eager and compile; got {mode!r}.")
    if "backend" not in options and device.type == "cpu" and not has_cpp_compiler():
        warnings.warn(
            "There is no C++ compiler for inductor, so the step is compiled with aot_eager, which gives the "
            "same results and no speed-up. Install g++, or pass backend='aot_eager' to say that this is meant.",
            AmpWarning,
            stacklevel=4,
        )
        options = {**options, "backend": "aot_eager"}

    def whole(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> Fields:
        return step(loss_fn, batch, weight, scale)

    # Dynamo counts compilations for each code object, and past a few it silently stays eager.
    own = types.FunctionType(whole.__code__.replace(), whole.__globals__, closure=whole.__closure__)
    try:
        compiled = torch.compile(own, **options)
    except (TypeError, RuntimeError) as error:
        raise SettingError(f"torch.compile refuses the options {dict(options)}: {error}") from error

    def run(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> Fields:
        with private.tracing_autograd(), private.keeping_roundings(), torch.enable_grad():
            fields: Fields = compiled(batch, weight, scale)
        return fields

    return run
