"""The whole step as a `paddle.jit.to_static` program.

Full-graph to_static has no `backward()`, but it builds an ordinary PIR program, to which gradient operators
can be appended. Only the loss function goes through its rewriting of Python; the step is plain tracing.
"""

from collections.abc import Callable, Mapping
from typing import Any

import paddle

from ampbridge import AmpError, SettingError
from ampbridge.backend import Fields, StepFunction, Tensor
from ampbridge_paddle.model import Models
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private import tracing

_OPTIONS = ("backend", "build_strategy")


class CompiledStep:
    def __init__(
        self, step: StepFunction, loss_fn: Callable[..., Any], models: Models, options: Mapping[str, Any]
    ) -> None:
        unknown = sorted(
            key
            for key, value in options.items()
            if key not in _OPTIONS and (key, value) != ("full_graph", True)
        )
        if unknown:
            raise SettingError(
                f"to_static takes the options {' and '.join(_OPTIONS)} here, not {unknown[0]!r}."
            )
        self._step, self._loss_fn, self._models = step, loss_fn, models
        # CINN, the default backend where Paddle has it, may fuse a pair of casts away.
        self._options = {"backend": None, **options, "full_graph": True}
        self._functions: dict[tuple[bool, ...], Any] = {}
        self._failure: Exception | None = None
        """What stopped the last trace."""

    def _function(self, rewrite: bool) -> Any:
        @paddle.jit.not_to_static
        def whole_step(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> Fields:
            try:
                if paddle.in_dynamic_mode():
                    raise AmpError(
                        "to_static is switched off, so no program was built. Call "
                        "paddle.jit.enable_to_static(True), or use amp.step."
                    )
                loss_fn = tracing.converted(self._loss_fn) if rewrite else self._loss_fn
                fields = self._step(loss_fn, batch, weight, scale)
            except Exception as error:
                self._failure = error
                raise
            return dict(p.each(p.detach, fields))

        return paddle.jit.to_static(whole_step, **self._options)

    def _call(self, function: Any, arguments: tuple[Any, ...]) -> Fields:
        self._failure = None
        try:
            with paddle.enable_grad(), tracing.without_merging():
                return dict(function(*arguments))
        except Exception:
            if isinstance(self._failure, AmpError):
                raise self._failure from None  # to_static raises a copy with its own text in place of ours.
            raise

    def __call__(self, batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> Fields:
        # to_static keys its programs by the arguments alone.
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
                fields = self._call(plain, (batch, weight, scale))
            except AmpError:
                raise
            except Exception:
                raise first from None
            self._functions[key] = plain
            return fields
