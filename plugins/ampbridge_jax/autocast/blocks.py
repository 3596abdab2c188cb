"""Opening an autocast block over a run's models."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from ampbridge import AmpError, Policy
from ampbridge.backend import Casting, Masks, Tensor, Weight
from ampbridge_jax.autocast import layers
from ampbridge_jax.autocast.context import Block
from ampbridge_jax.autocast.exact import ExactRules
from ampbridge_jax.autocast.interpreter import Observer
from ampbridge_jax.autocast.native import NativeRules
from ampbridge_jax.autocast.patching import patched
from ampbridge_jax.autocast.rounding import flushed_to_float32
from ampbridge_jax.autocast.values import FLOAT64, FLOATS, Parameter, Statistic, Value, cast
from ampbridge_jax.model import Models, Plan, inventories_of, slot
from ampbridge_jax.private import tracing
from ampbridge_jax.pytrees import nnx_types
from ampbridge_jax.undo import setting, surely


class _Thread(threading.local):
    masks: Masks | None = None
    refreshers: tuple[Callable[[], None], ...] = ()
    """For each `with` block that is open: what makes it see the weights after they have changed."""
    home: tuple[Any, Any] | None = None
    """The innermost such block, and NNX's name for the trace around it."""


THREAD = _Thread()


def stored_as(array: Tensor, dtype: Any) -> Tensor:
    """What a forward pass has written, in the type of its variable."""
    if array.dtype != FLOAT64 or dtype == FLOAT64:
        return array if array.dtype not in FLOATS else cast(array, dtype)
    with jax.enable_x64(True):
        return flushed_to_float32(array).astype(dtype)


class Blocks:
    def __init__(self, models: Models, policy: Policy) -> None:
        self._models, self._policy, self._token = models, policy, object()
        self.plan = Plan(models)
        self.observer: Observer | None = None
        self.shows_float64 = True
        """False once a model has refused the float64 arrays of `exact`."""
        self._compiled: dict[Any, Any] = {}

    @contextlib.contextmanager
    def opened(self, casting: Casting, *, is_step: bool, may_be_copied: bool = False) -> Iterator[Block]:
        """A block whose program `may_be_copied` may call copies of the models that were made before it."""
        reduces = is_step and jax.device_count() > 1 and not self._policy.reduce_in_half
        rules = ExactRules(casting) if casting.exact else NativeRules(casting, reduces_in_float32=reduces)
        block = Block(rules, self.plan.verdicts, shows_float64=casting.exact and self.shows_float64)
        interpreter = block.interpreter
        interpreter.masks, interpreter.observer = THREAD.masks, self.observer
        interpreter.compiled = (
            self._compiled if self.observer is None and not is_step and not may_be_copied else None
        )
        interpreter.warns_of_copies = may_be_copied and bool(casting.allow_layers or casting.deny_layers)
        with block.entered():
            yield block

    @contextlib.contextmanager
    def hooked(self, block: Block, key: object = None, *, may_be_copied: bool = False) -> Iterator[None]:
        """What was traced under another `key` is traced again."""
        casting, is_seeded = block.interpreter.rules.casting, THREAD.masks is not None
        is_observed = self.observer is not None
        if not (
            casting.exact or casting.has_lists or casting.fp8 or is_seeded or is_observed or may_be_copied
        ):
            with setting(layers.THREAD, hooks=None, cache_key=key), surely(layers.CACHE_KEY(key)):
                yield
            return
        adopt = functools.partial(self._adopt, block)
        hooks = layers.Hooks(self._models.layer_objects(), casting.exact, is_seeded, is_observed, adopt)
        key = key, self._token, casting.exact, is_seeded, is_observed
        with (
            hooks.installed(),
            setting(layers.THREAD, hooks=hooks, cache_key=key),
            surely(layers.CACHE_KEY(key)),
        ):
            yield

    def value_of(self, block: Block, weight: Weight, array: Tensor) -> Value:
        rules, (is_rounded, verdict) = block.interpreter.rules, self.plan.weights[weight]
        tag = Parameter(weight.name, is_rounded and rules.casting.half_weights, verdict, array.size)
        with block.aside():
            return rules.parameter(array, tag)

    def mark_buffers(self, block: Block) -> None:
        for array in (slot(buffer.cell).get() for buffer in self._models.buffers):
            if array.dtype in FLOATS:
                block.behind.put(array, Value(array, Statistic()))

    def _adopt(self, block: Block, layer: Any) -> Mapping[str, Any]:
        """Take an NNX module for a model if it has that one's class and weights, as under `nnx.jit` or `nnx.view`."""
        roots, weights = self._models.roots, {weight.name: weight for weight in self._models.weights}
        places = [place for place, root in enumerate(roots) if type(root) is type(layer)]
        if len(places) != 1 or layers.THREAD.hooks is None or layers.THREAD.hooks.depth:
            return {}
        with block.aside():
            (copy,) = inventories_of([layer], ["" if len(roots) == 1 else str(places[0])])
        if not copy.parameters or any(found.name not in weights for found in copy.parameters):
            return {}
        for found in copy.parameters if tracing.current() is block else ():
            if block.behind.get(array := found.cell.get()).tag is None:
                block.behind.put(array, self.value_of(block, weights[found.name], array))
        return copy.layer_objects()

    @contextlib.contextmanager
    def around_model(self, casting: Casting) -> Iterator[None]:
        """The block of `with amp.autocast()`. The models keep their own arrays in it."""
        is_traced = not tracing.is_eager()
        if casting.exact and is_traced and not jax.config.jax_enable_x64:
            raise AmpError(
                "arithmetic='exact' computes in float64, which a function of your own cannot be compiled with "
                "unless JAX's 64-bit mode is on. Call that function inside `with jax.enable_x64(True):`, or put "
                "`with amp.autocast():` around the call."
            )
        cells = [slot(w.stored) for w in self._models.weights] + [slot(b.cell) for b in self._models.buffers]
        types, home = [cell.get().dtype for cell in cells], _name_of_trace()

        def mark(block: Block) -> None:
            self.mark_buffers(block)
            for weight in self._models.weights:
                array = slot(weight.stored).get()
                block.behind.put(array, self.value_of(block, weight, array))

        try:
            with self.opened(casting, is_step=False, may_be_copied=is_traced) as block:
                mark(block)
                refreshers = (*THREAD.refreshers, functools.partial(mark, block))
                with (
                    setting(THREAD, refreshers=refreshers, home=(block, home)),
                    _keeping_nnx_writable(),
                    self.hooked(block, may_be_copied=is_traced),
                ):
                    yield
        finally:
            with tracing.using(tracing.beneath_relays()):
                for cell, dtype in zip(cells, types, strict=True):
                    if cell.get().dtype != dtype:
                        cell.put(stored_as(cell.get(), dtype))


def _name_of_trace() -> Any:
    if not nnx_types("Module"):
        return None
    from ampbridge_jax.private.nnx import current_trace_name

    return current_trace_name()


def _keeping_nnx_writable() -> contextlib.AbstractContextManager[None]:
    """A block has no tracers, so what could be written around it can be written inside it."""
    if not nnx_types("Module"):
        return contextlib.nullcontext()
    from ampbridge_jax.private.nnx import TRACE_NAMER

    def wrap(original: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: THREAD.home[1] if THREAD.home and THREAD.home[0] is tracing.current() else original()

    return patched(*TRACE_NAMER, wrap)
