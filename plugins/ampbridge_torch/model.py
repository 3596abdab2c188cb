"""A run's view of its modules: which weights they have, how each is stored, and their names."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils import parametrize

from ampbridge import Policy, SettingError
from ampbridge.backend import (
    OUT_OF_FP8,
    Array,
    Buffer,
    Classifier,
    LayerRecord,
    ParameterRecord,
    Verdict,
    Weight,
    WeightSettings,
    join_names,
    refusals,
    shared_lock,
)
from ampbridge_torch.autocast import layers
from ampbridge_torch.autocast.blocks import Blocks
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.devices import has_half_kernels
from ampbridge_torch.integrations import keras_layers
from ampbridge_torch.placement import home_of
from ampbridge_torch.private.autograd import forget_shape
from ampbridge_torch.private.graphs import static
from ampbridge_torch.private.layouts import Layouts
from ampbridge_torch.private.modules import fingerprint, own_parameters, saved_buffer_names, unwrap_compiled
from ampbridge_torch.state.buffers import BufferCell, Buffers
from ampbridge_torch.state.cells import ParameterCell, TensorCell, state_like, type_name
from ampbridge_torch.state.shards import ShardCell, computing_device, is_sharded

RUNS: "weakref.WeakSet[Models]" = weakref.WeakSet()
"""The models of every run that has been set up and not yet exported."""
RUNS_LOCK = shared_lock()


def _convert(parameter: torch.nn.Parameter, dtype: torch.dtype) -> None:
    if parameter.dtype != dtype:
        parameter.data = parameter.data.to(dtype)


def _root(model: torch.nn.Module) -> torch.nn.Module:
    model = unwrap_compiled(model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = unwrap_compiled(model.module)
    if isinstance(model, torch.jit.ScriptModule | torch.nn.DataParallel):
        raise SettingError(
            f"A {type(model).__name__} runs its layers where autocast cannot reach them. "
            "Pass the plain module; for several devices use DistributedDataParallel."
        )
    return model


def _kept_in_float32(modules: Mapping[torch.nn.Module, str], dtype: str) -> list[str]:
    """The parts of names that a Hugging Face model lists as too sensitive for this half type."""
    lists = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if dtype == "float16" else [])]
    return [f".{part}." for module in modules for name in lists for part in getattr(module, name, None) or ()]


def _is_out_of_fp8(policy: Policy, verdict: Verdict) -> bool:
    return policy.fp8 is not None and verdict in OUT_OF_FP8


class Models:
    """Lists the modules and parameters for the core's classifier, and stores them as it decides.

    After a change, a new one takes over from the `earlier` one. `trained` is as in `Backend.successor`.
    """

    def __init__(
        self,
        models: Sequence[Any],
        policy: Policy,
        *,
        wrapped: bool,
        earlier: "Models | None" = None,
        trained: Collection[str] = (),
    ) -> None:
        paths: dict[torch.nn.Module, list[str]] = {}
        for index, model in enumerate(models):
            for path, module in _root(model).named_modules(remove_duplicate=False):
                if isinstance(module, torch.jit.ScriptModule):
                    raise SettingError(
                        f"The layer {path!r} is TorchScript, which runs where autocast cannot reach it. "
                        "Use the plain module, and amp.compile for speed."
                    )
                paths.setdefault(module, []).append(join_names(str(index) if len(models) > 1 else "", path))
        keras_layers.add_hidden(paths)
        self.modules = {module: names[0] for module, names in paths.items()}
        """Each module once, with its first name."""
        self._earlier, self._trained = earlier, trained
        self._keras = keras_layers.variables(self.modules)
        self._owners = {
            holder: module
            for module in self.modules
            if parametrize.is_parametrized(module)
            for holder in module.parametrizations.values()
        }
        """A parametrized layer keeps its parameters in modules of their own."""
        self._layers, alone = self._records(paths, _kept_in_float32(self.modules, policy.dtype))
        # Converting a parameter that DDP or FSDP2 already holds would silently stop its all-reduce.
        self._classifier: Classifier = Classifier(
            [*self._layers.values(), *alone.values()],
            policy,
            "kept" if wrapped else "preferred",
            earlier=earlier._classifier if earlier else None,
        )
        everything = [parameter for module in self.modules for _, parameter in own_parameters(module)]
        self.device: torch.device = home_of(everything, earlier.device if earlier else None)
        self.computing_device = computing_device(everything, self.device)
        self.is_spread = any(parameter.device != self.device for parameter in everything)
        """Whether some parameters are on other devices. What a run keeps for a weight stays beside it."""
        self._state: dict[torch.Tensor, weakref.WeakSet[TensorCell]] = {
            p: earlier._state[p] for p in everything if earlier is not None and p in earlier._state
        }
        self.parameters: dict[Weight, torch.nn.Parameter] = {}
        self.inherited: dict[Weight, Weight] = {}
        self._came_as: dict[torch.nn.Parameter, torch.dtype] = {}
        self._described: dict[torch.nn.Parameter, ParameterRecord] = {}
        self._buffers: list[Buffer] = []
        self._seen: set[torch.Tensor] = set()
        for module, path in self.modules.items():
            for leaf, parameter in own_parameters(module):
                name = join_names(path, leaf)
                self._add(module, leaf, name, parameter, alone.get(name))
            for leaf in saved_buffer_names(module):
                if torch.nn.parameter.is_lazy(getattr(module, leaf)):
                    raise refusals.not_built(join_names(path, leaf))
                cell = BufferCell(module, leaf, self.device)
                self._buffers.append(Buffer(join_names(path, leaf), cell, undo=True))
        self.buffers = Buffers(self._buffers)
        self._devices: dict[Weight, torch.device] = {w: p.device for w, p in self.parameters.items()}
        if earlier is not None:
            self._refuse_moves(earlier)
        self.weight_of = {p: w for w, p in self.parameters.items()}
        # These two are dicts because dynamo cannot trace a set of tensors.
        self._own = {p: p for p in self.parameters.values()}
        self.rounded = {p: None for w, p in self.parameters.items() if w.half and w.stored.dtype == "float32"}
        """The float32 parameters that the forward pass sees through a half working copy."""
        self.unquantized = {p: None for w, p in self.parameters.items() if _is_out_of_fp8(policy, w.verdict)}
        self._policy = policy
        self.shapes = {weight: parameter.shape for weight, parameter in self.parameters.items()}
        self._has_half_kernels = has_half_kernels(self.computing_device, policy.dtype)
        self._structure: list[Any] = []
        self._kinds: list[Any] = []
        self._tensors = Layouts([])
        self.sharded = any(map(is_sharded, self._came_as))
        self.blocks: Blocks = Blocks() if earlier is None else earlier.blocks
        self._has_wrapped = False
        """Whether the layers carry this run's wrappers, and not those of another run on the same model."""
        self.gradients_thread: int | None = None
        """The thread that is using the parameters' `.grad`, if any is."""
        self.claims = 0
        self._refuse_second_run()

    def _refuse_moves(self, earlier: "Models") -> None:
        """A frozen weight may move, as long as the run's own state need not."""
        for weight, device in self._devices.items():
            old = self.inherited.get(weight)
            has_moved = old is not None and old.trainable and earlier._devices[old] != device
            if has_moved or earlier.device != self.device == device:
                raise refusals.cannot_follow(weight.name, f"moved to {device}")

    def state_cell(self, parameter: torch.Tensor, tensor: torch.Tensor) -> TensorCell:
        """A cell for a `tensor` that is laid out like the parameter, and is to stay so."""
        cell = TensorCell(static(tensor), self._away(parameter))
        self._state.setdefault(parameter, weakref.WeakSet()).add(cell)
        return cell

    def _away(self, parameter: torch.Tensor) -> torch.device | None:
        return None if parameter.device == self.device else self.device

    def claim_gradients(self) -> None:
        """Keep runs in other threads away from the parameters' `.grad`, until `gradients_thread` is None."""
        with RUNS_LOCK:
            self.gradients_thread, self.claims = threading.get_ident(), self.claims + 1

    def _records(
        self, paths: Mapping[torch.nn.Module, list[str]], kept: Sequence[str]
    ) -> tuple[dict[torch.nn.Module, LayerRecord], dict[str, LayerRecord]]:
        """Return each module's record, and one for each single parameter that is to be kept in float32."""

        def is_kept(name: str) -> bool:
            return any(part in f".{name}." for part in kept)

        records = {
            module: LayerRecord(names, type(module), keras_layers.aliases(module), is_kept(names[0]), module)
            for module, names in paths.items()
        }
        leaves = [(m, join_names(paths[m][0], leaf)) for m in paths if kept for leaf, _ in own_parameters(m)]
        return records, {name: LayerRecord([name], type(m), (), True) for m, name in leaves if is_kept(name)}

    def _add(
        self,
        module: torch.nn.Module,
        leaf: str,
        name: str,
        parameter: torch.nn.Parameter,
        layer: LayerRecord | None,
    ) -> None:
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise refusals.not_built(name)
        variable = self._keras.get(parameter)
        is_state = variable is not None and variable.is_state
        if not parameter.is_floating_point() and not parameter.is_complex():
            cell = BufferCell(module, leaf, self.device)
            self._buffers.append(Buffer(name, cell, undo=False, random=is_state, frozen=not is_state))
        elif parameter not in self._seen:
            self._seen.add(parameter)
            if is_state:
                self._buffers.append(Buffer(name, BufferCell(module, leaf, self.device), undo=True))
            else:
                owner = self._owners.get(module, module) if variable is None else variable.layer
                settings = WeightSettings(constraint=None if variable is None else variable.constraint)
                self._add_weight(owner, name, parameter, layer or self._layers[owner], settings)

    def _add_weight(
        self,
        module: torch.nn.Module,
        name: str,
        parameter: torch.nn.Parameter,
        layer: LayerRecord,
        settings: WeightSettings,
    ) -> None:
        earlier, master = self._earlier, None
        old = None if earlier is None else earlier.weight_of.get(parameter)
        trains = parameter.requires_grad or name in self._trained or (old is not None and old.trainable)
        if earlier is not None and old is not None and old.stored.dtype == type_name(parameter.dtype):
            came_as = earlier._came_as[parameter]
            master = old.master if earlier.shapes[old] == parameter.shape else None
        else:
            was_halved = trains and layers.was_halved(module) and parameter.dtype in HALF_TYPES
            came_as = torch.float32 if was_halved else parameter.dtype
        self._came_as[parameter] = came_as
        self._described[parameter] = ParameterRecord(name, layer, type_name(came_as), trains, settings)
        plan = self._classifier.plan(self._described[parameter])
        if plan.needs_master and master is None:
            master = self.state_cell(parameter, state_like(parameter).copy_(parameter.detach()))
        stored = (
            ShardCell(parameter)
            if is_sharded(parameter)
            else ParameterCell(parameter, plan.dtype, self._away(parameter))
        )
        weight = plan.weight(stored, master)
        self.parameters[weight] = parameter
        if old is not None:
            self.inherited[weight] = old

    def _others(self) -> "list[Models]":
        with RUNS_LOCK:
            return [run for run in RUNS if run is not self and run is not self._earlier]

    def _refuse_second_run(self) -> None:
        def held() -> list[str]:
            pairs = (pair for run in self._others() for pair in run.parameters.items())
            return [w.name for w, p in pairs if w.half and w.trainable and p in self._own]

        if held():
            gc.collect()  # The earlier run may be unreachable, and only not collected yet.
        if names := held():
            raise SettingError(f"Another MixedPrecision uses {names[0]!r} at O2. Call its export() first.")

    def install(self) -> None:
        for weight, parameter in self.parameters.items():
            if weight not in self.inherited or not self.inherited[weight].trainable:
                parameter.grad = None
            _convert(parameter, getattr(torch, weight.stored.dtype))
        if self._earlier is not None:
            for weight, old in self.inherited.items():
                if self.shapes[weight] != self._earlier.shapes[old]:
                    forget_shape(self.parameters[weight])
            self._earlier._release({*self._own, *self.modules})
        self._wrap()
        self._structure, self._earlier = fingerprint(self.modules, self.sharded), None
        self._kinds = self._current_kinds()
        device_type = self.computing_device.type
        self.blocks.follow(
            self.modules, self._own, self.rounded, device_type, self._has_half_kernels, self.unquantized
        )
        with RUNS_LOCK:
            RUNS.add(self)

    def _wrap(self, classifier: Classifier | None = None) -> None:
        halved = {p for w, p in self.parameters.items() if w.stored.dtype != type_name(self._came_as[p])}
        for module, layer in self._layers.items():
            verdict = (classifier or self._classifier).verdict(layer)
            layers.wrap(module, verdict, not halved.isdisjoint(module.parameters()))
        self._tell_others()
        self._has_wrapped = True

    @contextlib.contextmanager
    def under(self, policy: Policy | None) -> Iterator[dict[torch.nn.Module, Verdict]]:
        """Cast as a new run with this policy or the run's own would, and yield what it says of each layer."""
        classifier, blocks = (
            self._classifier if policy is None else self._classifier.under(policy),
            self.blocks,
        )
        plans = {p: classifier.plan(record) for p, record in self._described.items()}
        rounded = {p: None for p, plan in plans.items() if plan.half and p.dtype == torch.float32}
        out = {p: None for p, plan in plans.items() if _is_out_of_fp8(policy or self._policy, plan.verdict)}
        has_kernels = (
            has_half_kernels(self.computing_device, policy.dtype) if policy else self._has_half_kernels
        )
        try:
            self.blocks = Blocks()
            self.blocks.follow(self.modules, self._own, rounded, self.computing_device.type, has_kernels, out)
            self._wrap(classifier)
            yield {module: classifier.verdict(layer) for module, layer in self._layers.items()}
        finally:
            self.blocks = blocks
            self._wrap()

    def _tell_others(self) -> None:
        for run in self._others():
            run._has_wrapped &= self.modules.keys().isdisjoint(run.modules)

    def _release(self, staying: Collection[object] = ()) -> None:
        """Give the modules and parameters back as they came, except those that are `staying` in the run."""
        for weight, parameter in self.parameters.items():
            if parameter not in staying and weight.stored.dtype == type_name(parameter.dtype):
                _convert(parameter, self._came_as[parameter])
        for module in self.modules:
            if module not in staying:
                layers.unwrap(module)
        self._tell_others()
        with RUNS_LOCK:
            RUNS.discard(self)

    def restore(self, values: Mapping[Weight, Array]) -> None:
        self._release()
        for weight in self.parameters:
            if weight.trainable:
                weight.stored.load(values[weight])

    def _current_kinds(self) -> list[Any]:
        return [(p.dtype, p.device, p.shape) for p in self._own]

    def check(self) -> None:
        """It runs twice in each step, so it has no loop in Python unless something has changed."""
        if fingerprint(self.modules, self.sharded) != self._structure:
            raise refusals.model_changed()
        if not self._tensors.match(list(self._own)):
            if self._current_kinds() != self._kinds:
                raise refusals.model_changed()
            for weight, parameter in self.parameters.items():
                if not weight.trainable and parameter.requires_grad:
                    raise refusals.unfrozen(weight.name)
                for cell in self._state.get(parameter, ()):
                    cell.follow_layout(parameter)
            self._tensors = Layouts(list(self._own))
        if not self._has_wrapped:
            self._wrap()
