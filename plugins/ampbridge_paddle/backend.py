"""The Backend interface for Paddle, in all four modes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle

from ampbridge import AmpError, Policy, SettingError, StaticScale, optim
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
    Record,
    Shape,
    StepFunction,
    StepResult,
    Tensor,
    Weight,
    map_nested,
    refusals,
)
from ampbridge_paddle import gradients, layout
from ampbridge_paddle.autocast import interception
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.compiling import CompiledStep, check_mode, current_mode
from ampbridge_paddle.devices import has_half_kernels, on_cpu
from ampbridge_paddle.kernels import fused, numpy_kernels
from ampbridge_paddle.model import Models
from ampbridge_paddle.ops import PaddleOps
from ampbridge_paddle.optimizers import PaddleOptimizer
from ampbridge_paddle.private import eager, ir, tracing
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.replicas import PaddleReplicas, find_wrappers
from ampbridge_paddle.scopes import overriding
from ampbridge_paddle.state import TensorCell, to_numpy


class PaddleBackend(Backend):
    replicas: PaddleReplicas | None
    _in_step = _compiling = False

    def __init__(self, models: Sequence[object], policy: Policy) -> None:
        self._models = Models(models, policy)
        self._mode = current_mode()
        if self._models.parameters and self._models.in_program == (self._mode == "dygraph"):
            raise SettingError(
                "The model was built in another mode than the present one. Build it and make MixedPrecision "
                "both in dygraph, or both under the same program_guard."
            )
        self._on_cpu = on_cpu()
        self._half_kernels = policy.arithmetic == "native" and has_half_kernels(policy.dtype)
        self._exact = policy.arithmetic == "exact"
        self._scales = policy.scale_rule != StaticScale(1.0)
        self.ops = PaddleOps()
        self._wrappers = find_wrappers(self._models)
        self.replicas = PaddleReplicas(self._wrappers, policy, self.ops) if self._wrappers else None
        self.counts_on_host = self.replicas is not None
        self.weights = list(self._models.parameters)
        self._trainable = [t for w, t in self._models.parameters.items() if w.trainable]
        self._dygraph = gradients.DygraphBackward(self._models)
        self._optimizers: list[PaddleOptimizer] = []
        self._prefix = paddle.utils.unique_name.generate("ampbridge")
        self._numbers = itertools.count()

    # Set-up

    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        self._optimizers.append(PaddleOptimizer(optimizer, scheduler, self._models, self._exact))
        return self._optimizers[-1]

    def install(self) -> None:
        interception.search_modules()
        self._models.install()
        if self.replicas is not None:
            self._models.wrappers += self._wrappers
            self.replicas.install()
        for optimizer in self._optimizers:
            optimizer.install(self.cell)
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
        try:
            with interception.activated(self._context(casting)):
                yield
        finally:
            if paddle.in_dynamic_mode():
                self._models.keep_buffer_types()

    def outside(self) -> AbstractContextManager[None]:
        if tracing.in_sot() or (tracing.in_to_static() and not self._compiling):
            raise AmpError("paddle.jit.to_static cannot trace a MixedPrecision. Use amp.compile(loss_fn).")
        return interception.suspended()

    def recording(self) -> AbstractContextManager[Any]:
        return eager.gradient_mode(True)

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
        if not self._in_step:
            # Noticing a change to `grad` means reading it, which only a CPU does without a device sync.
            self._dygraph.await_update(found, expose=self._on_cpu)
        return found

    def _warn_of_hooks(self) -> None:
        if self._scales and not self._models.in_program:
            self._dygraph.warn_of_hooks("it will see gradients that are multiplied by the loss scale")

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

    def run(self, work: Callable[[], Record]) -> Record:
        with overriding(self, _in_step=True):
            return work()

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
        compiled = CompiledStep(step, loss_fn, self._models, options)

        def run(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> StepResult:
            self._dygraph.refuse_foreign_gradients()
            self._dygraph.warn_of_hooks("a compiled step does not call it")
            self._sync_schedulers()
            with overriding(self, _compiling=True):
                result = compiled(batch, weight, scale)
            self._sync_schedulers()
            return result

        return run

    # Results

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return np.asarray(to_numpy(tensor)) if p.is_eager(tensor) else None
