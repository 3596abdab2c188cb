"""The Backend for PyTorch. It hands each job to the module of that name."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar, cast

import torch

from ampbridge import AmpWarning, Policy, SettingError
from ampbridge.backend import (
    Array,
    Buffer,
    Casting,
    Cell,
    CompiledFunction,
    DrawKey,
    Draws,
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
from ampbridge.optim import Optimizer
from ampbridge_torch import layout, probing
from ampbridge_torch.autocast.arguments import is_floating
from ampbridge_torch.autocast.blocks import RAN_TWICE
from ampbridge_torch.autocast.context import active_contexts, entered_contexts, suspended
from ampbridge_torch.compiling import CompiledStep, naming_first
from ampbridge_torch.dropout.mode import Source, current_masks
from ampbridge_torch.gradients import BackwardPass
from ampbridge_torch.integrations import accelerate
from ampbridge_torch.kernels.chunks import without_aliasing
from ampbridge_torch.kernels.draws import QuickDraws, philox_draws
from ampbridge_torch.kernels.paths import TorchFastPaths
from ampbridge_torch.model import Models
from ampbridge_torch.optimizers.adapter import TorchOptimizer
from ampbridge_torch.placement import is_capturing, on_host, save_generators
from ampbridge_torch.private import graphs, modes
from ampbridge_torch.replicas.base import TorchReplicas
from ampbridge_torch.replicas.ddp import DdpReplicas
from ampbridge_torch.replicas.wrappers import find_wrappers, replicas_of
from ampbridge_torch.state.cells import ParameterCell, TensorCell, state_like, to_numpy
from ampbridge_torch.state.reports import watched
from ampbridge_torch.state.shards import ShardCell, is_sharded, shard_of, sharded_like

T = TypeVar("T")
_WHOLE_STEP = object()
"""The `tape` of a forward pass that the core runs, after whose backward pass no code of the user's follows."""


class TorchBackend(TorchFastPaths):
    counts_on_host = seeds_dropout = True
    memory_errors = (MemoryError, torch.OutOfMemoryError)
    replicas: TorchReplicas | None

    def __init__(
        self,
        models: Sequence[object],
        policy: Policy,
        earlier: "TorchBackend | None" = None,
        trained: Collection[str] = (),
    ) -> None:
        self._roots, self._policy, self._earlier = models, policy, earlier
        accelerate.refuse_conflicts(() if earlier else models, None, policy)
        self._wrappers: list[Any] = find_wrappers(models) if earlier is None else earlier._wrappers
        self._models: Models = Models(
            models,
            policy,
            wrapped=bool(self._wrappers),
            earlier=earlier._models if earlier else None,
            trained=trained,
        )
        device, exact = self._models.device, policy.arithmetic == "exact"
        super().__init__(
            device,
            on_host=on_host(device),
            exact=exact,
            sharded=self._models.sharded,
            spread=self._models.is_spread,
        )
        if exact and not self.ops.has_float64:
            raise SettingError(
                f"arithmetic='exact' computes in float64, which {device} lacks. Use 'native', or the CPU."
            )
        self.weights, self.inherited = list(self._models.parameters), self._models.inherited
        self._trainable = {w: p for w, p in self._models.parameters.items() if w.trainable}
        self._optimizers: list[TorchOptimizer] = []
        self._draws: QuickDraws | None = None
        self._in_compiled_step = False
        self._cells_from_graph: list[TensorCell] = []
        """Cells that a compiled step has just made, whose memory may still be the graph's."""
        self.replicas = replicas_of(self._wrappers, self._models, policy)
        self._dropout: Source = Source(
            self._models.modules, 0 if self.replicas is None else self.replicas.rank
        )
        if earlier is not None:  # The models may have changed between a forward pass and its backward pass.
            self._dropout.may_be_recomputed = earlier._dropout.may_be_recomputed
        warns: bool = policy.scales_loss if earlier is None else earlier._backward.warns
        self._backward: BackwardPass = BackwardPass(self._models, self.replicas, warns)
        self._may_be_wrapped: bool = earlier._may_be_wrapped if earlier else not self._wrappers

    # Set-up

    def attach_state(self, cells: Callable[[], Mapping[str, Cell]]) -> None:
        self._cells: Any = weakref.WeakMethod(
            cells
        )  # A cycle would keep a dropped run's state on the device.

    def successor(self, trained: Collection[str]) -> Self | None:
        if self.replicas is not None and not self.replicas.may_change():
            return None
        return type(self)(self._roots, self._policy, self, trained)

    def frozen_now(self) -> Collection[Weight]:
        return [weight for weight, parameter in self._trainable.items() if not parameter.requires_grad]

    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        accelerate.refuse_conflicts((), None if self._earlier else optimizer, self._policy)
        before = [] if self._earlier is None else self._earlier._optimizers
        earlier = before[len(self._optimizers)] if before else None
        taken = {parameter for adapter in before for parameter in adapter.parameters()}
        self._optimizers.append(
            TorchOptimizer(optimizer, scheduler, self._models, self._exact, earlier, taken)
        )
        return self._optimizers[-1]

    def install(self) -> None:
        earlier = None if self._earlier is None else self._earlier.replicas
        if earlier is not None:
            earlier.restore()
        self._models.install()
        for optimizer in self._optimizers:
            optimizer.install()
        if self.replicas is not None:
            self.replicas.install(earlier)
        self._earlier = None
        self._backward.warn_of_hooks()

    def restore(self, values: Mapping[Weight, Array]) -> None:
        if self.replicas is not None:
            self.replicas.restore()
        self._models.restore(values)
        for optimizer in self._optimizers:
            optimizer.restore()

    def cell(self, name: str, shape: Shape, dtype: str, fill: float = 0) -> Cell:
        tensor = torch.full(shape, fill, dtype=getattr(torch, dtype), device=self._device)
        if not torch.compiler.is_compiling():
            return TensorCell(graphs.static(tensor))
        self._cells_from_graph.append(TensorCell(tensor))
        return self._cells_from_graph[-1]

    def cell_like(self, name: str, weight: Weight) -> Cell:
        parameter = self._models.parameters[weight]
        if is_sharded(parameter):
            return ShardCell(torch.zeros_like(parameter.detach(), dtype=torch.float32))
        return self._models.state_cell(parameter, state_like(parameter).zero_())

    def half_cell_like(self, name: str, weight: Weight, dtype: str) -> Cell:
        parameter = self._models.parameters[weight]
        zeros = torch.zeros_like(parameter.detach(), dtype=getattr(torch, dtype))
        return ShardCell(zeros) if is_sharded(parameter) else self._models.state_cell(parameter, zeros)

    def _draws_for(self, optimizer: Optimizer) -> QuickDraws | None:
        is_drawn = self._policy.rounding == "stochastic" or optimizer.moments != "float32"
        if is_drawn and not self._exact and self._draws is None:
            self._draws = QuickDraws(self._policy.seed or 0, self._trainable)
        return self._draws

    def quick_draws(self, key: DrawKey, site: int, weight: Weight) -> Draws | None:
        return None if self._draws is None else self._draws.of(key, site, weight)

    philox_draws = staticmethod(philox_draws)

    def shard_of(self, weight: Weight, whole: Tensor) -> Tensor:
        return shard_of(sharded_like(self._models.parameters[weight], whole)) if self._sharded else whole

    def pieces(self) -> Sequence[Piece]:
        return layout.pieces(self._models)

    def capture(self, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
        return layout.capture(self._models, keep)

    def tensor_of(self, array: Array) -> Tensor:
        return torch.tensor(array.copy(), device=self._models.computing_device)

    def evaluating(self) -> AbstractContextManager[None]:
        return layout.evaluating(self._models)

    def layer_text(self, layer: Any) -> str:
        return f"{type(layer).__name__}({layer.extra_repr()})"

    def buffers(self) -> Sequence[Buffer]:
        return self._models.buffers.present()

    def buffers_revision(self) -> int | None:
        return self._models.buffers.revision()

    def check_models(self) -> None:
        self._models.check()
        for optimizer in self._optimizers:
            optimizer.check()

    # Forward and backward

    @contextlib.contextmanager
    def autocast(self, casting: Casting) -> Iterator[None]:
        blocks = self._models.blocks
        context = blocks.context(casting)
        if torch.compiler.is_compiling() and self._in_compiled_step:
            with context.switch(), context:
                yield
        else:
            with modes.keeping_interrupts(), contextlib.ExitStack() as stack:
                for manager in blocks.forward(context):
                    stack.enter_context(manager)
                try:
                    yield
                except GeneratorExit:
                    # A block that Ctrl-C abandoned was taken off then, and must not take off a later one.
                    if context not in entered_contexts():
                        stack.pop_all()
                    raise
        self._models.buffers.keep_types()

    def dropping(self, masks: Masks) -> AbstractContextManager[None]:
        return self._dropout.dropping(masks)

    current_masks = staticmethod(current_masks)

    def second_chance(self, casting: Casting) -> Callable[[Exception], Warning | None] | None:
        if torch.compiler.is_compiling():
            return None
        restore_generators = save_generators(self._device)

        def prepare(error: Exception) -> Warning | None:
            if not isinstance(error, RuntimeError) or not self._models.blocks.may_have_missed(casting, error):
                return None
            restore_generators()
            return AmpWarning(RAN_TWICE.format(str(error).partition("\n")[0]))

        return prepare

    def outside(self) -> AbstractContextManager[None]:
        return suspended(self._models.computing_device.type, dropping_copies=True)

    @contextlib.contextmanager
    def unrounded(self) -> Iterator[None]:
        working = {p: p.data for w, p in self._models.parameters.items() if w.trainable}
        try:
            for parameter in working:
                parameter.data = parameter.data.float()
            yield
        finally:
            for parameter, data in working.items():
                parameter.data = data

    @contextlib.contextmanager
    def recording(self) -> Iterator[object]:
        with torch.enable_grad():
            yield _WHOLE_STEP

    def scalar(self, value: object, what: str) -> Tensor:
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            raise refusals.not_a_scalar(what, "torch", value, is_tensor=isinstance(value, torch.Tensor))
        return value.detach().reshape(()).to(self._device)

    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Any, retain_graph: bool = False
    ) -> list[Tensor | None]:
        exposed = tape is not _WHOLE_STEP
        if torch.compiler.is_compiling():
            return self._backward.run(loss, scale, casting, retain_graph, exposed=exposed)
        self._refuse_late_wrapper()
        with self._dropout.backward():
            return self._backward.run(loss, scale, casting, retain_graph, exposed=exposed)

    def require_diagnosable(self) -> None:
        if self._wrappers and not isinstance(self.replicas, DdpReplicas):
            raise refusals.cannot_diagnose("a model that FSDP2 has sharded")
        if self._wrappers and any(isinstance(m, torch.nn.SyncBatchNorm) for m in self._models.modules):
            raise refusals.cannot_diagnose("SyncBatchNorm, which waits for the other replicas")

    @contextlib.contextmanager
    def trial(self, policy: Policy | None, probe: Probe) -> Iterator[Self]:
        models, backward = self._models, self._backward
        with contextlib.ExitStack() as stack:
            verdicts = stack.enter_context(models.under(policy))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(probing.keeping_buffers(models.modules))
            stack.enter_context(probing.without_collectives(self._wrappers))
            hooks = probing.LayerHooks(probe, models.computing_device.type, stack)
            for module, name in models.modules.items():
                hooks.attach(module, name, verdicts[module])
            stack.callback(setattr, self, "_backward", backward)
            self._backward = probing.TrialBackward(models)
            yield self

    def save_generators(self) -> Callable[[], None]:
        devices = {parameter.device for parameter in self._models.parameters.values()}
        return probing.save_all_generators(devices, self._models.modules)

    def set_gradients_aside(self) -> Callable[[], None]:
        return probing.save_gradients(self._models.parameters.values())

    values_of = staticmethod(probing.values_of)

    def _refuse_late_wrapper(self) -> None:
        """Look once, at the first backward pass."""
        if self._may_be_wrapped and find_wrappers(self._roots):
            raise refusals.wrapped_late()
        self._may_be_wrapped = False

    def clear_gradients(self) -> None:
        if not torch.compiler.is_compiling():
            self._backward.clear()

    def detach(self, extras: Any) -> Any:
        return map_nested(lambda leaf: leaf.detach() if is_floating(leaf) else leaf, extras, named=True)

    # Running the step

    def tracing(self) -> bool:
        return bool(torch.compiler.is_compiling())

    def peek(self, flag: Tensor) -> bool | None:
        return bool(flag) if self._is_eager_on_host() else None

    def defers_alarms(self) -> bool:
        return not torch.compiler.is_compiling() and not is_capturing(self._device)

    def save_modes(self) -> Callable[[], None]:
        restore, contexts = modes.save(self._models.computing_device.type), active_contexts()

        def restore_all() -> None:
            restore()
            self._in_compiled_step = False
            for context in contexts:
                context.suspended = False

        return restore_all

    def untraced(self, work: Callable[[], T]) -> T:
        # A user's own torch.compile lacks the settings that keep the roundings, so it is left out.
        if torch.compiler.is_compiling():
            return cast(T, torch.compiler.disable(work)())
        with modes.keeping_interrupts():
            if not torch.is_inference_mode_enabled():
                return work()
            with torch.inference_mode(False), torch.no_grad():  # State that is made here must stay writable.
                return work()

    def run_update(self, update: Callable[[MicroBatch], StepResult], inputs: MicroBatch) -> StepResult:
        if not torch.compiler.is_compiling():
            return update(inputs)
        if not self._in_compiled_step:
            return cast(StepResult, torch.compiler.disable(update)(inputs))
        # Dynamo cannot hold a torch optimizer's step in the graph, so it is handed out to run afterwards.
        deferred: Any = {"afterwards": (update, inputs)}
        return deferred if self._optimizers else update(inputs)

    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> CompiledFunction:
        if mode not in (None, "compile"):
            if mode not in graphs.compile_modes():
                raise SettingError(
                    f"torch has the modes eager and compile, and those of torch.compile "
                    f"({', '.join(graphs.compile_modes())}); got {mode!r}."
                )
            options = {**options, "mode": mode}
        if self.replicas is not None:  # DDP's and FSDP2's hooks run in an eager backward pass only.
            if options.get("fullgraph"):
                raise SettingError("With replicas only the loss function is compiled. Leave out fullgraph.")
            options = {**options, "fullgraph": False}
        kept = [cell for cell in self._cells()().values() if type(cell) in (TensorCell, ParameterCell)]
        compiled = CompiledStep(
            naming_first(step, kept), loss_fn, options, self._models.computing_device.type == "cpu"
        )
        replays = self._models.computing_device.type == "cuda" and graphs.replays(options)

        def run(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> StepResult:
            self._refuse_late_wrapper()
            self._backward.refuse_unscaled_gradients()
            if replays:
                torch.compiler.cudagraph_mark_step_begin()
            self._in_compiled_step = True
            try:
                fields: Any = compiled(batch, weight, scale, self._backward.hooked())
            finally:
                self._in_compiled_step = False
            while self._cells_from_graph:
                cell = self._cells_from_graph.pop()
                cell.tensor = graphs.static(cell.tensor.clone())
            if "afterwards" in fields:
                update, inputs = fields.pop("afterwards")
                fields |= update({**inputs, "gradients": without_aliasing(inputs["gradients"])})
            return cast(StepResult, map_nested(_copied, fields, named=True) if replays else fields)

        return run

    to_numpy = staticmethod(to_numpy)
    watch = staticmethod(watched)


def _copied(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
