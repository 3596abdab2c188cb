"""The Backend for JAX. It hands each job to the module of that name."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import (
    Array,
    Backend,
    Buffer,
    Casting,
    Cell,
    CompiledFunction,
    DrawKey,
    Draws,
    KernelOffer,
    Masks,
    NativeOptimizer,
    Piece,
    Probe,
    Reader,
    Record,
    Report,
    Shape,
    StepFunction,
    StepResult,
    Tensor,
    Weight,
    refusals,
)
from ampbridge_jax import draws, kernels, probing
from ampbridge_jax.autocast import blocks, layers
from ampbridge_jax.autocast.blocks import Blocks
from ampbridge_jax.autocast.values import FLOAT32, cast
from ampbridge_jax.compiling import Cells, CompiledStep
from ampbridge_jax.devices import is_cpu
from ampbridge_jax.gradients import ForwardPass, Tape
from ampbridge_jax.layout import running
from ampbridge_jax.layout.describing import Layout
from ampbridge_jax.model import Models, Plan, slot
from ampbridge_jax.ops import JaxOps
from ampbridge_jax.private import tracing
from ampbridge_jax.replicas import home_of, is_on_mesh, meshed, placed_like
from ampbridge_jax.report import JaxReport
from ampbridge_jax.state import Box, Slot, to_numpy
from ampbridge_jax.undo import save_modes, setting, surely


class _Thread(threading.local):
    made: list[Slot] | None = None
    """While a step is traced: the cells that have been made in it."""
    in_users_trace = is_set_up = False
    has_x64: bool | None = None
    """Inside `outside`: whether the user has 64-bit types on."""


THREAD = _Thread()


class JaxBackend(Backend):
    seeds_dropout, differentiates_values = True, False

    def __init__(
        self,
        models: Sequence[object],
        policy: Policy,
        earlier: "JaxBackend | None" = None,
        trained: Collection[str] = (),
    ) -> None:
        self._policy, self._earlier, self._exact = policy, earlier, policy.arithmetic == "exact"
        self.models: Models = Models(models, policy, earlier.models if earlier else None, trained)
        self.ops, self.weights, self.inherited = (
            JaxOps(exact=self._exact),
            self.models.weights,
            self.models.inherited,
        )
        arrays = [slot(weight.stored).get() for weight in self.weights]
        self._home, self.blocks = home_of(arrays), Blocks(self.models, policy)
        # XLA fuses each weight's update by itself. `exact`'s is long, and is packed so that it compiles quickly.
        self.pack_limit = self.pack_limit if self._exact and not any(map(is_on_mesh, arrays)) else 0
        self.may_change = True
        self._optimizers: list[Any] = []
        self._has_neutral_optimizer = self._is_compiled = self._is_unrounded = False
        self._listed: Cells | None = None
        self._cells_made = 0
        self._loss: Tensor = None

    # Set-up

    def attach_state(self, cells: Callable[[], Mapping[str, Cell]]) -> None:
        self._cells: Any = weakref.WeakMethod(
            cells
        )  # A cycle would keep a dropped run's state on the device.

    def all_cells(self) -> dict[str, Slot]:
        return {key: slot(cell) for key, cell in self._cells()().items()}

    def _sorted_cells(self) -> Cells:
        if self._listed is None or self._listed.revision != self._cells_made:
            still = {w.stored for w in self.weights if not w.trainable}
            still |= {buffer.cell for buffer in self.buffers() if not (buffer.undo or buffer.random)}
            cells = self.all_cells().values()
            self._listed = Cells(
                [c for c in cells if c not in still], [c for c in cells if c in still], self._cells_made
            )
        return self._listed

    def kernel_offers(self, optimizer: object) -> Sequence[KernelOffer]:
        self._has_neutral_optimizer = True
        return []

    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        from ampbridge_jax.optimizers import OptaxOptimizer, refuse_scheduler, warn_of_overlap

        refuse_scheduler(scheduler)
        earlier = self._earlier._optimizers[len(self._optimizers)] if self._earlier else None
        own = weakref.proxy(self)
        last_loss = (lambda: own._loss) if self._policy.accumulate == 1 else None
        self._optimizers.append(
            adapter := OptaxOptimizer(optimizer, self.models, earlier, last_loss, has_x64())
        )
        if earlier is None and adapter.weights in [other.weights for other in self._optimizers[:-1]]:
            warn_of_overlap()
        return adapter

    def successor(self, trained: Collection[str]) -> Self | None:
        if not self.may_change or self.tracing():
            return None
        successor = type(self)(self.models.roots, self._policy, self, trained)
        successor.blocks.shows_float64, successor._is_compiled = self.blocks.shows_float64, self._is_compiled
        return successor

    def frozen_now(self) -> Collection[Weight]:
        return self.models.frozen_now()

    def _moving(self) -> list[Weight]:
        """NNX freezes a weight by leaving it out of the optimizer's `wrt`, so such a one needs no gradient."""
        frozen, held = (
            set(self.frozen_now()),
            {w for optimizer in self._optimizers for w in optimizer.weights},
        )
        is_all_held = self._has_neutral_optimizer or not self._optimizers
        return [w for w in self.weights if w.trainable and w not in frozen and (is_all_held or w in held)]

    def install(self) -> None:
        self.models.install()
        for optimizer in self._optimizers:
            optimizer.install()
        self._earlier = None

    def restore(self, values: Mapping[Weight, Array]) -> None:
        self.models.restore(values)

    def cell(self, name: str, shape: Shape, dtype: str, fill: float = 0) -> Cell:
        with tracing.using():
            array = jax.device_put(np.full(shape, fill, jnp.dtype(dtype)), self._home)
        self._cells_made += 1
        if THREAD.made is None or THREAD.is_set_up:
            return Box(array)
        THREAD.made.append(_Newborn(array))
        return THREAD.made[-1]

    def cell_like(self, name: str, weight: Weight) -> Cell:
        like = slot(weight.stored).get()
        return Box(placed_like(jnp.zeros_like(like, FLOAT32), like))

    def half_cell_like(self, name: str, weight: Weight, dtype: str) -> Cell:
        like = slot(weight.stored).get()
        return Box(placed_like(jnp.zeros_like(like, jnp.dtype(dtype)), like))

    philox_draws = staticmethod(draws.philox_draws)

    def quick_draws(self, key: DrawKey, site: int, weight: Weight) -> Draws:
        return draws.quick_draws(key, site, weight.stored.shape)

    def buffers(self) -> Sequence[Buffer]:
        return self.models.buffers

    def check_models(self) -> None:
        self.models.check()

    # Layout

    def pieces(self) -> Sequence[Piece]:
        return Layout(self.models).pieces

    def _watching(self, **duty: Any) -> AbstractContextManager[None]:
        before, watcher = self.blocks.observer, probing.Watcher(self.models.layer_objects())
        vars(watcher).update(vars(before) if before else {}, **duty)
        return setting(self.blocks, observer=watcher)

    def capture(self, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
        return self._watching(keep=keep, layout=Layout(self.models))

    def tensor_of(self, array: Array) -> Tensor:
        with jax.enable_x64(has_x64()):
            return jnp.array(array)

    def evaluating(self) -> AbstractContextManager[None]:
        return running.evaluating(self.models)

    call_model, layer_text = staticmethod(running.call_model), staticmethod(running.layer_text)

    # Forward and backward

    def autocast(self, casting: Casting) -> AbstractContextManager[None]:
        return self.blocks.around_model(casting)

    def dropping(self, masks: Masks) -> AbstractContextManager[None]:
        return setting(blocks.THREAD, masks=masks)

    def current_masks(self) -> Masks | None:
        return blocks.THREAD.masks

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        # The run's own state must stay concrete even where the user's function is being traced.
        is_users = not self.tracing() and (THREAD.in_users_trace or not tracing.is_eager())
        with (
            tracing.using(tracing.beneath_relays()) if self.tracing() else tracing.using(),
            setting(THREAD, in_users_trace=is_users, has_x64=has_x64()),
            setting(layers.THREAD, hooks=None),
            surely(jax.enable_x64(True)) if self._exact else nullcontext(),
        ):
            yield
        if THREAD.has_x64 is None:
            for refresh in blocks.THREAD.refreshers:
                refresh()

    def unrounded(self) -> AbstractContextManager[None]:
        return setting(self, _is_unrounded=True)

    def run_forward(
        self, loss_fn: Callable[..., tuple[Tensor, Any]], batch: tuple[Any, ...], casting: Casting
    ) -> tuple[Tensor, Any, Any]:
        return self._forward(loss_fn, batch, casting, self._moving())

    def evaluate(self, function: Callable[..., tuple[None, Any]], arguments: tuple[Any, ...]) -> Any:
        """Return the extras of a forward pass that nothing differentiates."""
        return self._forward(function, arguments, self._policy.casting, [])[1]

    def _forward(
        self, loss_fn: Callable[..., Any], batch: tuple[Any, ...], casting: Casting, moving: Sequence[Weight]
    ) -> tuple[Tensor, Any, Tape]:
        forward = ForwardPass(self.models, self.blocks, casting, batch, has_x64=has_x64())
        with setting(blocks.THREAD, refreshers=()), self._meshed():
            return forward.run(loss_fn, moving, unrounded=self._is_unrounded)

    def _meshed(self) -> AbstractContextManager[Any]:
        return meshed(slot(w.stored).get() for w in self.weights) if tracing.is_eager() else nullcontext()

    def scalar(self, value: object, what: str) -> Tensor:
        if not isinstance(value, jax.Array) or value.size != 1:
            raise refusals.not_a_scalar(what, "JAX", value, is_tensor=isinstance(value, jax.Array))
        return value.reshape(())

    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Tape, retain_graph: bool = False
    ) -> list[Tensor | None]:
        if not jnp.issubdtype(loss.dtype, jnp.floating):
            raise SettingError(
                f"The loss must be a floating-point number to have a gradient; got {loss.dtype}."
            )
        self._loss = cast(loss, FLOAT32).reshape(())
        with jax.enable_x64(True) if casting.exact else nullcontext(), self._meshed():
            found = tape.gradients(scale)
        return [found.get(weight) for weight in self.weights if weight.trainable]

    def global_norm(self, tensors: Sequence[Tensor], divisor: Tensor) -> tuple[Tensor, Tensor] | None:
        norm, overflowed = kernels.global_norm(list(tensors), divisor)
        return norm, overflowed

    def require_diagnosable(self) -> None:
        self._refuse_users_trace("amp.diagnose")

    @contextlib.contextmanager
    def trial(self, policy: Policy | None, probe: Probe) -> Iterator[Self]:
        restore_training_modes = running.save_training_modes(self.models)
        try:
            with setting(self.blocks, plan=Plan(self.models, policy)), self._watching(probe=probe):
                yield self
        finally:
            restore_training_modes()

    values_of = staticmethod(probing.values_of)

    # Running the step

    def tracing(self) -> bool:
        return THREAD.made is not None

    @contextlib.contextmanager
    def traced(self) -> Iterator[list[Slot]]:
        """A context in which the cells may hold tracers. It yields the cells that are made in it."""
        made: list[Slot] = []
        try:
            with setting(THREAD, made=made):
                yield made
        finally:
            self._loss = None
            for cell in made:
                assert isinstance(cell, _Newborn)
                cell.put(cell.first)

    @staticmethod
    def traced_set_up() -> AbstractContextManager[None]:
        """A context in which a run is set up on what may be tracers, as under `jax.jit(amp.init)`."""
        return setting(THREAD, made=[], is_set_up=True)

    @staticmethod
    def without_users_x64() -> AbstractContextManager[None]:
        """A context in which 64-bit types are on for `exact` alone."""
        return setting(THREAD, has_x64=False)

    def peek(self, flag: Tensor) -> bool | None:
        """Once steps are compiled, reading would keep the host from running ahead of the device."""
        return None if self.tracing() or self._is_compiled or not is_cpu() else bool(flag)

    save_modes = staticmethod(save_modes)

    def _refuse_users_trace(self, what: str) -> None:
        if THREAD.in_users_trace and not self.tracing():
            raise AmpError(
                f"{what} changes the run in place, so it cannot be inside a jit, scan or grad of your own. Use "
                "amp.compile(loss_fn), or ampbridge_jax.Functional, whose step is a pure function."
            )

    def run(self, work: Callable[[], Record]) -> Record:
        self._refuse_users_trace("A step")
        return work()

    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> CompiledFunction:
        if mode not in (None, "jit"):
            raise SettingError(f"jax has the modes eager and jit, and only jit takes options; got {mode!r}.")
        compiled = CompiledStep(step, loss_fn, options, self.models, self._sorted_cells, self.traced)
        self._is_compiled = True
        return lambda batch, weight, scale: self.run(functools.partial(compiled, batch, weight, scale))

    def report(self, fields: StepResult, reader: Reader) -> Report:
        return JaxReport.of(fields, reader)

    to_numpy = staticmethod(to_numpy)


class _Newborn(Box):
    """A cell that was made while a step was traced. It goes back to its `first` value when the trace ends."""

    def __init__(self, array: Tensor) -> None:
        super().__init__(array)
        self.first = array


def has_x64() -> bool:
    return bool(jax.config.jax_enable_x64) if THREAD.has_x64 is None else THREAD.has_x64
