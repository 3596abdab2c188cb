"""Paddle's modes, and the whole step as a `paddle.jit.to_static` program.

Full-graph to_static has no `backward()`, but it builds an ordinary PIR program, to which gradient operators
can be appended. Only the loss function goes through its rewriting of Python; the step is traced as it is.
"""

from collections.abc import Callable, Mapping
from typing import Any, cast

import paddle

from ampbridge import AmpError, SettingError
from ampbridge.backend import StepFunction, StepResult, Tensor
from ampbridge_paddle.model import Models
from ampbridge_paddle.private import eager, operators, tracing
from ampbridge_paddle.private import primitives as p

_OPTIONS = ("backend", "build_strategy")


def current_mode() -> str:
    return "dygraph" if paddle.in_dynamic_mode() else "static" if operators.in_legacy_ir() else "pir"


def check_mode(asked: str | None, built_in: str, options: Mapping[str, Any]) -> None:
    """Refuse a mode or options that `amp.compile` cannot serve for a model that was built in `built_in`."""
    in_program = built_in != "dygraph"
    if asked not in (None, built_in if in_program else "to_static") or (in_program and options):
        allowed = f"{built_in!r}, with no options" if in_program else "'to_static' or 'dygraph'"
        raise SettingError(
            f"mode must be {allowed} for this model; got {asked!r}. The modes 'static' and 'pir' are for a "
            "model built under program_guard, where amp.step appends the step to the program."
        )


class CompiledStep:
    def __init__(
        self, step: StepFunction, loss_fn: Callable[..., Any], models: Models, options: Mapping[str, Any]
    ) -> None:
        for key, value in sorted(options.items()):
            if key not in _OPTIONS and (key, value) != ("full_graph", True):
                raise SettingError(f"to_static takes the options {' and '.join(_OPTIONS)} here, not {key!r}.")
        self._step, self._loss_fn, self._models = step, loss_fn, models
        # CINN, the default backend where Paddle has it, may fuse a pair of casts away.
        self._options = {"backend": None, **options, "full_graph": True}
        self._functions: dict[tuple[bool, ...], Any] = {}
        self._failure: Exception | None = None
        """The exception that stopped the last trace."""

    def _function(self, rewrite: bool) -> Any:
        @paddle.jit.not_to_static
        def whole_step(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> Any:
            try:
                if paddle.in_dynamic_mode():
                    raise AmpError(
                        "to_static is switched off, so no program was built. Call "
                        "paddle.jit.enable_to_static(True), or use amp.step."
                    )
                loss_fn = tracing.converted(self._loss_fn) if rewrite else self._loss_fn
                result = self._step(loss_fn, batch, weight, scale)
            except Exception as error:
                self._failure = error
                raise
            return dict(p.map_tensors(p.detach, result))

        return paddle.jit.to_static(whole_step, **self._options)

    def _call(self, function: Any, arguments: tuple[Any, ...]) -> StepResult:
        self._failure, layers = None, self._models.layers.values()
        try:
            with eager.gradient_mode(True), tracing.without_passes(), tracing.leaving_alone(layers):
                return cast(StepResult, dict(function(*arguments)))
        except Exception:
            if isinstance(self._failure, AmpError):
                raise self._failure from None  # to_static raises a copy with its own text in place of ours.
            raise

    def __call__(self, batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> StepResult:
        # to_static caches programs by their arguments alone, and would miss a change of mode or a freeze.
        key = (
            *(layer.training for layer in self._models.layers.values()),
            *(parameter.stop_gradient for parameter in self._models.parameters.values()),
        )
        if key not in self._functions:
            self._functions[key] = self._function(rewrite=True)
        try:
            return self._call(self._functions[key], (batch, weight, scale))
        except Exception as first:
            if self._failure is None or isinstance(first, AmpError):
                raise
            # The rewriting rejects some ordinary Python, such as zip(strict=True), that traces as it is.
            plain = self._function(rewrite=False)
            try:
                result = self._call(plain, (batch, weight, scale))
            except AmpError:
                raise
            except Exception:
                raise first from None
            self._functions[key] = plain
            return result
