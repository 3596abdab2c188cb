"""What `amp.compile` returns: one compiled step for each way in which it is called."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ampbridge.backend import CompiledFunction, Report, StepResult
from ampbridge.training import arguments
from ampbridge.training.loop import Loop
from ampbridge.training.run import Run


class CompiledLoss:
    def __init__(
        self, loop: Loop, run: Run, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> None:
        arguments.require_function(loss_fn)
        loop.require_running()
        run.setup.framework.require_mode(mode)
        self._loop, self._run, self._loss_fn, self._mode, self._options = loop, run, loss_fn, mode, options
        self._is_eager = mode == run.setup.framework.modes[0] and not options
        self._variants: dict[Hashable, CompiledFunction] = {}
        self._made_for: tuple[int, int] | None = None
        if not self._is_eager:
            self._variant((), None)  # The backend refuses a wrong mode or option now.

    def _variant(self, names: tuple[str, ...], only: int | None) -> CompiledFunction:
        step = self._run.step
        if self._made_for != (now := (self._run.generation, step.counts.revision)):
            self._variants, self._made_for = {}, now
        key = names, only, step.shows_gradients, step.counts.frozen
        if key not in self._variants:
            whole = self._loop.passes.whole
            self._variants[key] = step.backend.compile(
                whole if only is None else functools.partial(whole, only=only),
                arguments.with_keywords(self._loss_fn, names),
                self._mode,
                self._options,
            )
        return self._variants[key]

    def step(
        self, batch: tuple[Any, ...], keywords: Mapping[str, Any], weight: Any, scale: Any, optimizer: Any
    ) -> Report:
        if self._is_eager:
            return self._loop.step(self._loss_fn, batch, keywords, weight, scale, optimizer)
        passes, names, values = self._loop.passes, tuple(keywords), (*batch, *keywords.values())

        def work(only: int | None) -> StepResult:
            step, share, outside_scale = self._run.step, passes.weight(weight), passes.scale(scale)
            if not step.backend.tracing():
                # A trace would take the gradients of a micro-batch of weight 0 for real ones.
                if step.backend.counts_on_host and step.accumulator and passes.is_weightless(share):
                    forward = arguments.with_keywords(self._loss_fn, names)
                    return passes.whole(forward, values, share, outside_scale, only)
                step.rollback.compiled = True
                step.alarms.counters.keep_on_device()
            variant = self._variant(names, only)
            self._run.guard.phase = "compiled"
            return variant(values, share, outside_scale)

        return self._loop.stepping(work, optimizer)
