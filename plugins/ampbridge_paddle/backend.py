"""The Backend interface for Paddle, in all four modes."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
import paddle

from ampbridge import AmpError, Policy, SettingError, optim
from ampbridge.backend import (
    HALF_TYPES,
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
    MicroBatch,
    NativeOptimizer,
    Piece,
    Probe,
    Shape,
    StepFunction,
    StepResult,
    Tensor,
    Weight,
    map_nested,
    refusals,
)
from ampbridge_paddle import draws, gradients, layout, probing, scopes
from ampbridge_paddle.autocast import interception
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.autocast.half_kernels import HalfKernelContext
from ampbridge_paddle.compiling import CompiledStep, check_mode, current_mode
from ampbridge_paddle.devices import has_half_kernels
from ampbridge_paddle.dropout import stand_ins
from ampbridge_paddle.dropout.masks import Source
from ampbridge_paddle.kernels import chunked, fused, in_programs, low_precision, numpy_kernels
from ampbridge_paddle.model import Models, is_replicated, own_settings
from ampbridge_paddle.ops import PaddleOps
from ampbridge_paddle.optimizers import PaddleOptimizer
from ampbridge_paddle.private import eager, ir, places, tracing
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.replicas import PaddleReplicas, find_wrappers
from ampbridge_paddle.scopes import overriding
from ampbridge_paddle.state import ProgramCell, TensorCell, to_numpy

_WHOLE_STEP = object()
"""The `tape` of a forward pass that the core runs, after whose backward pass no code of the user's follows."""


class PaddleBackend(Backend):
    replicas: PaddleReplicas | None
    seeds_dropout = True
    _compiling = _is_recording = False
    _has_waited = False
    """Whether the host has read the gradients' norm. An accelerator is then idle, and more reads cost little."""

    def __init__(
        self,
        models: Sequence[object],
        policy: Policy,
        earlier: "PaddleBackend | None" = None,
        trained: Collection[str] = (),
    ) -> None:
        self._roots, self._policy, self._earlier = models, policy, earlier
        self._models: Models = Models(models, policy, earlier._models if earlier else None, trained)
        self._mode = current_mode()
        if self._models.parameters and self._models.in_program == (self._mode == "dygraph"):
            raise SettingError(
                "The model was built in another mode than the present one. Build it and make MixedPrecision "
                "both in dygraph, or both under the same program_guard."
            )
        self._place, self._exact = self._models.place, policy.arithmetic == "exact"
        self._on_cpu = places.is_cpu(self._place)
        is_real = (
            not self._exact and policy.dtype in HALF_TYPES and has_half_kernels(policy.dtype, self._place)
        )
        # Paddle's own AMP does not reach the legacy IR.
        self._context_type = HalfKernelContext if is_real and self._mode != "static" else AutocastContext
        self.ops = PaddleOps(self._place)
        self._wrappers: list[Any] = find_wrappers(self._models, earlier._wrappers if earlier else ())
        self.replicas = (
            PaddleReplicas(self._wrappers, policy, self.ops, self._place) if self._wrappers else None
        )
        self.counts_on_host = not self._models.in_program
        self.weights, self.inherited = list(self._models.parameters), self._models.inherited
        self._trainable = [t for w, t in self._models.parameters.items() if w.trainable]
        self._dygraph: gradients.DygraphBackward = gradients.DygraphBackward(
            self._models, earlier._dygraph if earlier else None
        )
        self._optimizers: list[PaddleOptimizer] = []
        self._prefix = paddle.utils.unique_name.generate("ampbridge")
        self._numbers = itertools.count()

    # Set-up

    def successor(self, trained: Collection[str]) -> Self | None:
        if self._models.in_program:
            return None
        self._sync_schedulers()
        return type(self)(self._roots, self._policy, self, trained)

    def frozen_now(self) -> Collection[Weight]:
        return self._models.frozen_now()

    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        before = self._earlier._optimizers if self._earlier else []
        earlier = before[len(self._optimizers)] if before else None
        taken = {id(parameter) for adapter in before for parameter in adapter.held()}
        self._optimizers.append(
            PaddleOptimizer(optimizer, scheduler, self._models, self._exact, earlier, taken)
        )
        return self._optimizers[-1]

    def install(self) -> None:
        interception.search_modules()
        if self._policy.seed is not None:
            stand_ins.search_modules()
        for optimizer in self._optimizers:
            optimizer.replace_parameters()
        self._models.install()
        if self.replicas is not None:
            self._models.wrappers += self._wrappers
            self.replicas.install()
        if self._earlier is not None and self._earlier.replicas is not None:
            self._earlier.replicas.restore()
            joined = [t for w, t in self._models.parameters.items() if w not in self.inherited]
            self._earlier.replicas.share_first(joined)
        for optimizer in self._optimizers:
            optimizer.install(self.cell)
        self._earlier = None
        self._warn_of_hooks()

    def restore(self, values: Mapping[Weight, Array]) -> None:
        self._models.restore(values)
        if self.replicas is not None:
            self.replicas.restore()
        self._sync_schedulers()

    def _sync_schedulers(self) -> None:
        for optimizer in self._optimizers:
            optimizer.sync_scheduler()

    def cell(self, name: str, shape: Shape, dtype: str, fill: float = 0) -> Cell:
        return self._cell(name, shape, "float32" if dtype in HALF_TYPES else dtype, fill)

    def half_cell_like(self, name: str, weight: Weight, dtype: str) -> Cell:
        return self._cell(name, weight.stored.shape, dtype, 0)

    def _cell(self, name: str, shape: Shape, dtype: str, fill: float) -> Cell:
        if not self._models.in_program:
            return TensorCell(p.full(shape, fill, dtype, self._place))
        # Paddle saves a variable under its name, and the core's name may hold any character.
        name = f"{self._prefix}.{name.partition('/')[0]}_{next(self._numbers)}"
        return ProgramCell(ir.create_state(name, shape, dtype, fill))

    def kernel_offers(self, optimizer: optim.Optimizer) -> Sequence[KernelOffer]:
        # Only a neutral optimizer asks, so this is where one learns of settings that it cannot follow.
        for weight, parameter in self._models.parameters.items():
            if weight.trainable and own_settings(parameter) is None:
                raise SettingError(
                    f"The weight {weight.name!r} has a regularizer or a learning rate that only Paddle's own "
                    "optimizers can follow. Use one of those, or L1Decay or L2Decay and a plain number."
                )
        for_large = (chunked.offers, low_precision.offers) if self._on_cpu else ()
        return [
            *(
                offer
                for offers in for_large
                for offer in offers(optimizer, self.weights, self.ops, self._exact)
            ),
            *fused.offers(optimizer, self._place),
            *in_programs.offers(optimizer, self.ops, self._place),
        ]

    def philox_draws(self, key: DrawKey, sites: Sequence[tuple[int, int]]) -> Draws:
        return draws.philox_draws(key, sites, self._place)

    def quick_draws(self, key: DrawKey, site: int, weight: Weight) -> Draws | None:
        return draws.quick_draws(key, site, weight.stored.shape, self._place)

    def clear_all(self, cells: Sequence[Cell]) -> None:
        if paddle.in_dynamic_mode():
            for cell in cells:
                cell.read().zero_()
        else:
            super().clear_all(cells)

    def add_scaled(
        self, sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
    ) -> Sequence[Weight]:
        if not paddle.in_dynamic_mode():
            return list(gradients)
        return fused.add_scaled(sums, gradients, factor, self._place)

    def move_averages(
        self, averages: Mapping[Weight, Cell], share: float, gate: Tensor | None
    ) -> Sequence[Weight]:
        if gate is not None or not paddle.in_dynamic_mode() or self._on_cpu:
            return list(averages)
        return fused.move_averages(averages, share, self._place)

    def pieces(self) -> Sequence[Piece]:
        return layout.pieces(self._models)

    def capture(self, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
        return layout.capture(self._models, keep)

    def tensor_of(self, array: Array) -> Tensor:
        return paddle.to_tensor(array.copy(), place=self._place)

    def evaluating(self) -> AbstractContextManager[None]:
        return layout.evaluating(self._models)

    def layer_text(self, layer: Any) -> str:
        return f"{type(layer).__name__}({layer.extra_repr()})"

    def buffers(self) -> Sequence[Buffer]:
        return self._models.buffers

    def check_models(self) -> None:
        self._check_same_mode()
        self._models.check()
        for optimizer in self._optimizers:
            optimizer.check()

    def _check_same_mode(self) -> None:
        if not self._compiling and (now := current_mode()) != self._mode:
            raise AmpError(f"This run was set up in {self._mode} mode, but Paddle is in {now}. Switch back.")

    # Forward and backward

    def _context(self, casting: Casting) -> AutocastContext:
        return self._context_type(casting, self._models)

    @contextlib.contextmanager
    def autocast(self, casting: Casting) -> Iterator[None]:
        self._check_same_mode()
        context = self._context(casting)
        context.is_in_step = self._is_recording
        try:
            with interception.activated(context):
                yield
        finally:
            context.origins.clear()
            if paddle.in_dynamic_mode():
                self._models.keep_buffer_types()

    def dropping(self, masks: Masks) -> AbstractContextManager[None]:
        return stand_ins.dropping(Source(masks, 0 if self.replicas is None else self.replicas.rank))

    def current_masks(self) -> Masks | None:
        return stand_ins.current_masks()

    def outside(self) -> AbstractContextManager[None]:
        if tracing.in_sot() or (tracing.in_to_static() and not self._compiling):
            raise AmpError("paddle.jit.to_static cannot trace a MixedPrecision. Use amp.compile(loss_fn).")
        return interception.suspended()

    @contextlib.contextmanager
    def recording(self) -> Iterator[object]:
        with eager.gradient_mode(True), overriding(self, _is_recording=True):
            yield _WHOLE_STEP

    def scalar(self, value: Any, what: str) -> Tensor:
        if not p.is_tensor(value) or any(size != 1 for size in value.shape):
            raise refusals.not_a_scalar(what, "Paddle", value, is_tensor=p.is_tensor(value))
        return p.reshape(p.detach(p.local(value)), ())

    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Any, retain_graph: bool = False
    ) -> list[Tensor | None]:
        scaled = gradients.scaled_loss(p.local(loss), scale)
        if not paddle.in_dynamic_mode():
            return gradients.in_program(scaled, self._trainable)
        self._warn_of_hooks()
        self._has_waited = False
        with contextlib.nullcontext() if self._policy.seed is None else stand_ins.backward_pass():
            found = self._dygraph.backward(scaled, self._context(casting), retain_graph)
        if tape is not _WHOLE_STEP:
            # Noticing a change to `grad` means reading it, which only a CPU does without a device sync.
            self._dygraph.await_update(found, expose=self._on_cpu)
        return found

    def _warn_of_hooks(self) -> None:
        if self._policy.scales_loss and not self._models.in_program:
            self._dygraph.warn_of_hooks(refusals.scaled_hook)

    def clear_gradients(self) -> None:
        if paddle.in_dynamic_mode():
            self._dygraph.clear()

    def detach(self, extras: Any) -> Any:
        def detached(x: Tensor) -> Tensor:
            is_narrow = (
                self._context_type is HalfKernelContext and p.is_dense(x) and p.dtype_of(x) in HALF_TYPES
            )
            return p.detach(p.cast(p.local(x), "float32") if is_narrow else p.local(x))

        return map_nested(lambda x: detached(x) if p.is_tensor(x) else x, extras, named=True)

    def require_diagnosable(self) -> None:
        layers = self._models.layers.values()
        if self._wrappers and any(isinstance(layer, paddle.nn.SyncBatchNorm) for layer in layers):
            raise refusals.cannot_diagnose("SyncBatchNorm, which waits for the other replicas")

    @contextlib.contextmanager
    def trial(self, policy: Policy | None, probe: Probe) -> Iterator[Self]:
        interception.search_modules()  # Without a run, nothing has yet.
        backend = self if policy is None else type(self)(self._roots, policy)
        models = backend._models
        models.wrappers = self._models.wrappers
        with contextlib.ExitStack() as stack:
            stack.enter_context(probing.keeping_buffers(models.layers.values()))
            hooks = probing.LayerHooks(probe, stack)
            for key, layer in models.layers.items():
                if not is_replicated(layer):
                    hooks.attach(layer, models.paths[key][0], models.verdicts[key])
            yield backend

    def save_generators(self) -> Callable[[], None]:
        return probing.save_generators(self._place)

    def set_gradients_aside(self) -> Callable[[], None]:
        return probing.save_gradients(list(filter(p.is_eager, self._models.parameters.values())))

    values_of = staticmethod(probing.values_of)

    def _are_eager_float32(self, tensors: Sequence[Tensor]) -> bool:
        return paddle.in_dynamic_mode() and set(map(p.dtype_of, tensors)) <= {"float32"}

    def _are_in_native_pir(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether it pays to measure these by fewer operators. A program is slow to prepare."""
        return not self._exact and current_mode() == "pir" and all(0 not in t.shape for t in tensors)

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        if self._are_in_native_pir(tensors):
            return p.concat([p.sum_of_squares(p.cast(tensor, "float64")) for tensor in tensors])
        if not self._are_eager_float32(tensors) or (self._exact and not self._on_cpu):
            return super().sums_of_squares(tensors)
        if self._exact:
            sums = np.array([numpy_kernels.sum_of_squares(tensor, exact=True) for tensor in tensors])
        else:
            sums, self._has_waited = fused.sums_of_squares(tensors, self._place), True
        return eager.from_array(sums, self._place)

    def reaches(self, cells: Sequence[Cell], limit: float) -> Tensor:
        values = [cell.read() for cell in cells]
        if not (self._on_cpu or self._has_waited) or not self._are_eager_float32(values):
            return super().reaches(cells, limit)
        # No element is larger than its tensor's norm, which takes one launch to find.
        found = fused.sums_of_squares(values, self._place) >= (limit / 2) ** 2
        if found.any():
            found[found] = self.peaks(list(itertools.compress(values, found))).numpy() >= np.float32(limit)
        return eager.from_array(found, self._place)

    def peaks(self, tensors: Sequence[Tensor]) -> Tensor:
        if self._are_in_native_pir(tensors):
            return p.stack([p.largest_magnitude(tensor) for tensor in tensors])
        if not self._on_cpu or not self._are_eager_float32(tensors):
            return super().peaks(tensors)
        found = np.array([numpy_kernels.max_abs(tensor) for tensor in tensors], np.float32)
        return eager.from_array(found, self._place)

    # Running the step

    def tracing(self) -> bool:
        return self._models.in_program or not paddle.in_dynamic_mode()

    def defers_alarms(self) -> bool:
        return not self.tracing()

    def peek(self, flag: Tensor) -> bool | None:
        return bool(flag.item()) if (self._on_cpu or self._has_waited) and p.is_eager(flag) else None

    def save_modes(self) -> Callable[[], None]:
        end_scopes, with_gradient = scopes.save(), paddle.is_grad_enabled()

        def restore() -> None:
            end_scopes()
            paddle.set_grad_enabled(with_gradient)

        return restore

    def run_step(self, work: CompiledFunction, batch: tuple[Any, ...], weight: Any, scale: Any) -> StepResult:
        with interception.wrappers_in_place():  # Installed once, for both the forward and the backward pass.
            return super().run_step(work, batch, weight, scale)

    def run_update(self, update: Callable[[MicroBatch], StepResult], inputs: MicroBatch) -> StepResult:
        with ir.optimizer_role():
            return update(inputs)

    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> CompiledFunction:
        check_mode(mode, self._mode if self._models.in_program else "dygraph", options)
        if self._models.in_program:
            return lambda batch, weight, scale: step(loss_fn, batch, weight, scale)
        if self.replicas is not None:
            raise SettingError(
                "to_static cannot hold DataParallel's reduction. Use amp.step, or compile with mode='dygraph'."
            )
        for optimizer in self._optimizers:
            optimizer.require_traceable()
        compiled = CompiledStep(step, loss_fn, self._models, options)

        def run(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> StepResult:
            self._dygraph.refuse_foreign_gradients()
            self._dygraph.warn_of_hooks(gradients.uncalled_hook)
            self._sync_schedulers()
            # One program serves every micro-batch of a window.
            with overriding(self, _compiling=True, counts_on_host=False), places.as_default(self._place):
                result = compiled(batch, weight, scale)
            self._sync_schedulers()
            return result

        return run

    # Results

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return np.asarray(to_numpy(tensor)) if p.is_eager(tensor) else None
