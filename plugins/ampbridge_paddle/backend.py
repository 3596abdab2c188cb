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
    KernelOffer,
    MicroBatch,
    NativeOptimizer,
    Piece,
    Shape,
    StepFunction,
    StepResult,
    Tensor,
    Weight,
    map_nested,
    refusals,
)
from ampbridge_paddle import gradients, layout, scopes
from ampbridge_paddle.autocast import interception
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.compiling import CompiledStep, check_mode, current_mode
from ampbridge_paddle.devices import has_half_kernels, on_cpu
from ampbridge_paddle.kernels import fused, numpy_kernels
from ampbridge_paddle.model import Models, own_settings
from ampbridge_paddle.ops import PaddleOps
from ampbridge_paddle.optimizers import PaddleOptimizer
from ampbridge_paddle.private import eager, ir, tracing
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.replicas import PaddleReplicas, find_wrappers
from ampbridge_paddle.scopes import overriding
from ampbridge_paddle.state import TensorCell, to_numpy

_WHOLE_STEP = object()
"""The `tape` of a forward pass that the core runs, after whose backward pass no code of the user's follows."""


class PaddleBackend(Backend):
    replicas: PaddleReplicas | None
    _compiling = False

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
        self._on_cpu = on_cpu()
        self._half_kernels = policy.arithmetic == "native" and has_half_kernels(policy.dtype)
        self._exact = policy.arithmetic == "exact"
        self.ops = PaddleOps()
        self._wrappers: list[Any] = find_wrappers(self._models, earlier._wrappers if earlier else ())
        self.replicas = PaddleReplicas(self._wrappers, policy, self.ops) if self._wrappers else None
        self.counts_on_host = self.replicas is not None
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
        dtype = "float32" if dtype in HALF_TYPES else dtype
        if not self._models.in_program:
            return TensorCell(p.full(shape, fill, dtype))
        # Paddle saves a variable under its name, and the core's name may hold any character.
        name = f"{self._prefix}.{name.partition('/')[0]}_{next(self._numbers)}"
        return TensorCell(ir.create_state(name, shape, dtype, fill))

    def kernel_offers(self, optimizer: optim.Optimizer) -> Sequence[KernelOffer]:
        # Only a neutral optimizer asks, so this is where one learns of settings that it cannot follow.
        for weight, parameter in self._models.parameters.items():
            if weight.trainable and own_settings(parameter) is None:
                raise SettingError(
                    f"The weight {weight.name!r} has a regularizer or a learning rate that only Paddle's own "
                    "optimizers can follow. Use one of those, or L1Decay or L2Decay and a plain number."
                )
        return fused.offers(optimizer, self.ops, self._exact) if self._on_cpu else []

    def clear_all(self, cells: Sequence[Cell]) -> None:
        if self._is_eager_on_cpu():
            for cell in cells:
                cell.read().zero_()
        else:
            super().clear_all(cells)

    def add_scaled(
        self, sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
    ) -> Sequence[Weight]:
        return fused.add_scaled(sums, gradients, factor) if self._is_eager_on_cpu() else list(gradients)

    def pieces(self) -> Sequence[Piece]:
        return layout.pieces(self._models)

    def capture(self, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
        return layout.capture(self._models, keep)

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
        return AutocastContext(casting, self._models, self._half_kernels)

    @contextlib.contextmanager
    def autocast(self, casting: Casting) -> Iterator[None]:
        self._check_same_mode()
        context = self._context(casting)
        try:
            with interception.activated(context):
                yield
        finally:
            context.origins.clear()
            if paddle.in_dynamic_mode():
                self._models.keep_buffer_types()

    def outside(self) -> AbstractContextManager[None]:
        if tracing.in_sot() or (tracing.in_to_static() and not self._compiling):
            raise AmpError("paddle.jit.to_static cannot trace a MixedPrecision. Use amp.compile(loss_fn).")
        return interception.suspended()

    @contextlib.contextmanager
    def recording(self) -> Iterator[object]:
        with eager.gradient_mode(True):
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
        return map_nested(lambda x: p.detach(p.local(x)) if p.is_tensor(x) else x, extras, named=True)

    def _is_eager_on_cpu(self, tensors: Sequence[Tensor] = ()) -> bool:
        return self._on_cpu and paddle.in_dynamic_mode() and all(p.dtype_of(t) == "float32" for t in tensors)

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        if not self._is_eager_on_cpu(tensors):
            return super().sums_of_squares(tensors)
        sums = [numpy_kernels.sum_of_squares(tensor, self._exact) for tensor in tensors]
        return eager.from_array(np.array(sums, np.float64))

    def peaks(self, tensors: Sequence[Tensor]) -> Tensor:
        if not self._is_eager_on_cpu(tensors):
            return super().peaks(tensors)
        return eager.from_array(np.array([numpy_kernels.max_abs(t) for t in tensors], np.float32))

    # Running the step

    def tracing(self) -> bool:
        return self._models.in_program or not paddle.in_dynamic_mode()

    def peek(self, flag: Tensor) -> bool | None:
        return bool(flag.item()) if self._on_cpu and p.is_eager(flag) else None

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
            with overriding(self, _compiling=True):
                result = compiled(batch, weight, scale)
            self._sync_schedulers()
            return result

        return run

    # Results

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return np.asarray(to_numpy(tensor)) if p.is_eager(tensor) else None
