"""The step under torch.compile. If it does not fit one graph, only the loss function is compiled."""

import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch

from ampbridge import AmpWarning, SettingError
from ampbridge.backend import StepFunction, StepResult, Tensor
from ampbridge_torch.devices import has_cpp_compiler
from ampbridge_torch.private import compiler

_NO_COMPILER = (
    "There is no C++ compiler for inductor, so the step is compiled with aot_eager, which is no "
    "faster than eager. Install g++, or pass backend='aot_eager' to say that this is meant."
)
_BROKEN_GRAPH = (
    "The step does not fit one graph ({}), so the loss function is compiled in parts and the "
    "update runs eagerly. fullgraph=True shows the cause; fullgraph=False accepts this."
)
_NO_WHOLE_STEP = (
    f"torch {torch.__version__} cannot put a backward pass into a graph; one graph for the whole step needs "
    "torch 2.11 or later. Only the loss function can be compiled, with an eager update, and fullgraph=False "
    "accepts this."
)


class CompiledStep:
    """`fullgraph=True` insists on one graph, and `fullgraph=False` asks for the loss function alone."""

    def __init__(
        self, step: StepFunction, loss_fn: Callable[..., Any], options: Mapping[str, Any], on_cpu: bool
    ) -> None:
        if "backend" not in options and on_cpu and not has_cpp_compiler():
            warnings.warn(_NO_COMPILER, AmpWarning, stacklevel=5)
            options = {**options, "backend": "aot_eager"}
        if options.get("fullgraph") is not False and not compiler.can_trace_autograd():
            if options.get("fullgraph"):
                raise SettingError(f"fullgraph=True is refused: {_NO_WHOLE_STEP}")
            warnings.warn(_NO_WHOLE_STEP, AmpWarning, stacklevel=5)
            options = {**options, "fullgraph": False}
        self._step, self._insist = step, options.get("fullgraph")
        self._whole = _compiled(lambda *inputs: step(loss_fn, *inputs), {**options, "fullgraph": True})
        self._loss_fn = _compiled(lambda *batch: loss_fn(*batch), {**options, "fullgraph": False})
        self._in_one_graph = self._insist is not False

    def __call__(
        self, batch: tuple[Any, ...], weight: Tensor, scale: Tensor, hooked: str | None
    ) -> StepResult:
        """`hooked` names a parameter with a gradient hook, which only an eager backward pass would call."""
        if hooked is not None and self._insist:
            raise SettingError(
                f"One graph would leave out the gradient hook on {hooked!r}. Leave out fullgraph."
            )
        if hooked is not None or not self._in_one_graph:
            return self._step(self._loss_fn, batch, weight, scale)
        try:
            with compiler.tracing_autograd(), compiler.preserving_casts(), torch.enable_grad():
                return cast(StepResult, self._whole(batch, weight, scale))
        except compiler.tracing_errors() as error:  # Tracing comes first, so nothing has run yet.
            if self._insist:
                raise
            reason = str(error).strip().partition("\n")[0]
        # An error of the loss function's own comes out of this call, as it would eagerly.
        result = self._step(self._loss_fn, batch, weight, scale)
        self._in_one_graph = False
        warnings.warn(_BROKEN_GRAPH.format(reason), AmpWarning, stacklevel=5)
        return result


def naming_first(step: StepFunction, cells: Sequence[Any]) -> StepFunction:
    """Have dynamo meet the run's tensors in a list.

    On each call it fetches a tensor by the path that it first took there. Through a dict whose keys are
    weights, that takes time in proportion to the dict's size.
    """

    def run(loss_fn: Callable[..., Any], batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> StepResult:
        if torch.compiler.is_compiling():
            for cell in cells:
                cell.tensor.dim()
        return step(loss_fn, batch, weight, scale)

    return run


def _compiled(function: Any, options: Mapping[str, Any]) -> Any:
    # Dynamo counts compilations for each code object, and past a few it stays eager.
    own = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    try:
        return torch.compile(own, **options)
    except (TypeError, RuntimeError) as error:
        raise SettingError(f"torch.compile refuses these options: {error}") from error
