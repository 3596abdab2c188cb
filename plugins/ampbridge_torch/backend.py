"""The Backend interface for PyTorch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import (
    Array,
    Backend,
    Buffer,
    Casting,
    Cell,
    Fields,
    Kernel,
    NativeOptimizer,
    Piece,
    Shape,
    StepFunction,
    Tensor,
    Weight,
)
from ampbridge.optim import Optimizer
from ampbridge_torch import kernels, layout, norms, private
from ampbridge_torch.compiling import CompiledStep
from ampbridge_torch.devices import has_half_kernels, reads_freely
from ampbridge_torch.exact import ExactRegion
from ampbridge_torch.models import RUNS, Models
from ampbridge_torch.native import NativeRegion
from ampbridge_torch.optimizers import TorchOptimizer
from ampbridge_torch.region import Region, each, suspended
from ampbridge_torch.replicas import TorchReplicas, engines_of, replicas_of
from ampbridge_torch.shards import ShardCell, is_sharded
from ampbridge_torch.strips import unshared
from ampbridge_torch.tensors import StateCell, TorchOps, state_like, to_numpy, watched

VERSION = str(torch.__version__)


class TorchBackend(Backend):
    counts_on_host = exact_kernels = True
    replicas: TorchReplicas | None

    def __init__(self, models: Sequence[object], policy: Policy) -> None:
        wrappers = engines_of(models)
        # Halving a weight that an engine has already wrapped would silently stop its reduction.
        self._models = Models(models, policy, may_halve=not wrappers)
        self.policy = policy
        self._exact = policy.arithmetic == "exact"
        self._device = self._models.device
        self._kernels = has_half_kernels(self._device, policy.dtype)
        self.ops = TorchOps(self._device)
        self.weights = list(self._models.parameters)
        self._trainable = {w.name: p for w, p in self._models.parameters.items() if w.trainable}
        self._rounded = {  # Not a set, which dynamo cannot trace.
            p: None for w, p in self._models.parameters.items() if w.half and w.stored.dtype == "float32"
        }
        self._parameters = {p: p for p in self._models.parameters.values()}
        self._optimizers: list[TorchOptimizer] = []
        self._left: list[tuple[int, int] | None] | None = None
        self._own_compile = False
        self.replicas = replicas_of(wrappers, self._models, policy, self._rounded)
        self._unwrapped = None if wrappers else models
        self.reads_freely = reads_freely(self._device)
        if not self.reads_freely:  # There a kernel's launch costs more than a copy.
            self.pack_limit = 2**24

    # Set-up

    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        self._optimizers.append(TorchOptimizer(optimizer, scheduler, self._models, self._exact))
        return self._optimizers[-1]

    def install(self) -> None:
        self._models.install()
        for optimizer in self._optimizers:
            optimizer.install()
        if self.replicas is not None:
            self.replicas.install()

    def restore(self, values: Mapping[Weight, Array]) -> None:
        if self.replicas is not None:
            self.replicas.restore()
        self._models.restore(values)
        for optimizer in self._optimizers:
            optimizer.restore()

    def cell(self, name: str, shape: Shape, dtype: str, fill: float = 0) -> Cell:
        return StateCell(torch.full(shape, fill, dtype=getattr(torch, dtype), device=self._device))

    def cell_like(self, name: str, weight: Weight) -> Cell:
        parameter = self._models.parameters[weight]
        if is_sharded(parameter):
            return ShardCell(torch.zeros_like(parameter.detach(), dtype=torch.float32))
        return StateCell(state_like(parameter).zero_())

    def write_all(self, cells: Sequence[Cell], values: Sequence[Tensor]) -> None:
        if torch.compiler.is_compiling():
            super().write_all(cells, values)
        else:
            private.copy_all([cell.read() for cell in cells], list(values))

    def clear_all(self, cells: Sequence[Cell]) -> None:
        if torch.compiler.is_compiling():
            super().clear_all(cells)
        else:
            private.zero_all([cell.read() for cell in cells])

    def _is_eager_on_host(self) -> bool:
        return self.reads_freely and not torch.compiler.is_compiling()

    def add_scaled(
        self, sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
    ) -> Sequence[Weight]:
        if not self._is_eager_on_host():
            return list(gradients)
        return kernels.add_scaled(sums, gradients, float(factor))

    def possibly_written(self, weights: Sequence[Weight]) -> Sequence[Weight]:
        return kernels.possibly_written(weights) if self._is_eager_on_host() else weights

    def kernel(self, optimizer: Optimizer) -> Kernel | None:
        return kernels.for_optimizer(optimizer, self)

    def pieces(self) -> Sequence[Piece]:
        return layout.pieces(self._models)

    def capture(self, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
        return layout.capture(self._models, keep)

    def buffers(self) -> Sequence[Buffer]:
        return self._models.buffers()

    def check_models(self) -> None:
        if self._unwrapped is not None:  # Once, at the first step.
            models, self._unwrapped = self._unwrapped, None
            if engines_of(models):
                self._unwrapped = models
                raise AmpError(
                    "The model was wrapped for replicas after set-up. Wrap it first, and pass the wrapper."
                )
        self._models.check()
        for optimizer in self._optimizers:
            optimizer.check()

    # Forward and backward

    def _region(self, casting: Casting) -> Region:
        rounded = self._rounded if casting.half_weights else {}
        if casting.exact:
            return ExactRegion(casting, self._device.type, self._parameters, rounded)
        return NativeRegion(casting, self._device.type, self._parameters, rounded, self._kernels)

    @contextlib.contextmanager
    def autocast(self, casting: Casting) -> Iterator[None]:
        half = None if casting.dtype == "float32" else getattr(torch, casting.dtype)
        # The cache would keep casts of weights that an update inside the region has changed.
        switch = torch.autocast(self._device.type, half, enabled=half is not None, cache_enabled=False)
        if torch.compiler.is_compiling() and self._own_compile:
            with switch, self._region(casting):
                yield
        else:
            with self.outside(), private.keeping_roundings(), switch, self._region(casting):
                yield
        self._models.keep_buffer_types()

    def outside(self) -> AbstractContextManager[None]:
        return suspended(self._device.type, forgetting=True)

    @contextlib.contextmanager
    def unrounded(self) -> Iterator[None]:
        working = {p: p.data for p in self._trainable.values()}
        try:
            for parameter in working:
                parameter.data = parameter.data.float()
            yield
        finally:
            for parameter, data in working.items():
                parameter.data = data

    def recording(self) -> AbstractContextManager[Any]:
        enabled: AbstractContextManager[Any] = torch.enable_grad()
        return enabled

    def scalar(self, value: object, what: str) -> Tensor:
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            got = (
                f"shape {tuple(value.shape)}"
                if isinstance(value, torch.Tensor)
                else f"a {type(value).__name__}"
            )
            raise SettingError(f"{what} must be a torch tensor of one element, such as a mean; got {got}.")
        return value.detach().reshape(()).to(self._device)

    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Any, retain_graph: bool = False
    ) -> list[Tensor | None]:
        parameters = list(self._trainable.values())
        if not torch.compiler.is_compiling():
            self._refuse_foreign_gradients()
        if not loss.requires_grad and self.replicas is None:
            return [None] * len(parameters)
        with torch.enable_grad():
            scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)).sum() * scale
        if torch.compiler.is_compiling():
            live = [p for p in parameters if p.requires_grad]
            found = dict(zip(live, torch.autograd.grad(scaled, live, allow_unused=True), strict=True))
            return [_dense(found.get(p)) for p in parameters]
        self._run_backward(scaled, casting, retain_graph)
        gradients = [p.grad for p in parameters]
        self._left = [_stamp(gradient) for gradient in gradients]
        if self.replicas is not None:
            gradients = self.replicas.gradients()
        return unshared([_dense(gradient) for gradient in gradients])

    def _run_backward(self, scaled: Tensor, casting: Casting, retain: bool) -> None:
        """`backward`, not `autograd.grad`: that one bypasses DDP's hooks and re-entrant checkpoints."""
        others = [p for run in RUNS if run is not self._models for p in run.parameters.values()]
        ours = set(self._trainable.values()) if others else set()
        # A generator's loss runs through the discriminator, whose own run must not find those gradients.
        borrowed = [(p, p.grad) for p in others if p not in ours]
        for parameter, _ in borrowed:
            parameter.grad = None
        try:
            with private.keeping_roundings(), self._region(casting):
                if self.replicas is None:
                    scaled.backward(retain_graph=retain)
                else:
                    self.replicas.differentiate(scaled, retain)
        except BaseException:
            self._drop_gradients()
            raise
        finally:
            for parameter, gradient in borrowed:
                parameter.grad = gradient

    def _drop_gradients(self) -> None:
        self._left = None
        for parameter in self._trainable.values():
            parameter.grad = None

    def _refuse_foreign_gradients(self) -> None:
        for name, parameter in self._trainable.items():
            if parameter.grad is not None:
                self._drop_gradients()
                raise AmpError(
                    f"{name!r} has a gradient from a loss that was never scaled. Use amp.backward(loss) in "
                    "place of loss.backward(). The gradients have been cleared."
                )

    def clear_gradients(self) -> None:
        if torch.compiler.is_compiling():
            return
        if self._left is None:
            self._refuse_foreign_gradients()
            return
        now = [_stamp(parameter.grad) for parameter in self._trainable.values()]
        changed = [name for name, a, b in zip(self._trainable, self._left, now, strict=True) if a != b]
        self._drop_gradients()
        if changed:
            raise AmpError(
                f"The scaled gradient of {changed[0]!r} was changed after amp.backward, so this micro-batch "
                "is dropped. Add losses with amp.backward, clip with Policy(clip_norm=...), and edit "
                "amp.gradients()."
            )

    def detach(self, extras: Any) -> Any:
        return _detached(extras)

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        if torch.compiler.is_compiling() or (self._exact and not self.reads_freely):
            return super().sums_of_squares(tensors)
        if self._exact:
            return norms.wide_sums_of_squares(tensors)
        return norms.sums_of_squares(tensors, self.reads_freely)

    def peaks(self, tensors: Sequence[Tensor]) -> Tensor:
        if torch.compiler.is_compiling():
            return super().peaks(tensors)
        return norms.peaks(tensors, self.reads_freely)

    # Running the step

    def tracing(self) -> bool:
        return bool(torch.compiler.is_compiling())

    def peek(self, flag: Tensor) -> bool | None:
        return bool(flag) if self._is_eager_on_host() else None

    def run(self, work: Callable[[], Fields]) -> Fields:
        # A user's own torch.compile lacks the settings that keep the roundings, so it is left out.
        return _eagerly(work)() if torch.compiler.is_compiling() else work()

    def run_update(self, update: Callable[[Fields], Fields], inputs: Fields) -> Fields:
        if not torch.compiler.is_compiling():
            return update(inputs)
        if not self._own_compile:
            return _eagerly(update)(inputs)
        # Dynamo cannot hold a torch optimizer's step in the graph, so it is handed out to run afterwards.
        return {"afterwards": (update, inputs)} if self._optimizers else update(inputs)

    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> Callable[[tuple[Any, ...], Tensor, Tensor], Fields]:
        if mode not in (None, "compile"):
            raise SettingError(f"torch has the modes eager and compile; got {mode!r}.")
        if self.replicas is not None:  # The engines' hooks run in an eager backward pass only.
            if options.get("fullgraph"):
                raise SettingError("With replicas only the loss function is compiled. Leave out fullgraph.")
            options = {**options, "fullgraph": False}
        compiled = CompiledStep(step, loss_fn, options, self._device)

        def run(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> Fields:
            self._refuse_foreign_gradients()
            self._own_compile = True
            try:
                fields = compiled(batch, weight, scale)
            finally:
                self._own_compile = False
            if "afterwards" in fields:
                update, inputs = fields.pop("afterwards")
                fields |= update({**inputs, "gradients": unshared(inputs["gradients"])})
            return fields

        return run

    # Results

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return to_numpy(tensor)

    def watch(self, tensor: Tensor, on_read: Callable[[], None]) -> Tensor:
        return watched(tensor, on_read)


def _eagerly(function: Callable[..., Fields]) -> Callable[..., Fields]:
    disabled: Callable[..., Fields] = torch.compiler.disable(function)
    return disabled


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), private.version_of(gradient))


def _dense(gradient: Tensor | None) -> Tensor | None:
    """A sparse gradient's repeated rows are merged in float32."""
    return gradient.float().to_dense() if gradient is not None and gradient.is_sparse else gradient


def _detached(value: Any) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[_detached(item) for item in value])
    return each(lambda tensor: tensor.detach(), value)
