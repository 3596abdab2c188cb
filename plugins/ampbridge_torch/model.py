"""A run's view of its modules: which weights they have, how each is stored, and their names."""

import gc
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ampbridge import Policy, SettingError
from ampbridge.backend import (
    Array,
    Buffer,
    Casting,
    Classifier,
    LayerRecord,
    ParameterRecord,
    Weight,
    join_names,
    refusals,
)
from ampbridge_torch.autocast import layers
from ampbridge_torch.autocast.context import AutocastContext
from ampbridge_torch.autocast.exact import ExactContext
from ampbridge_torch.autocast.native import NativeContext
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.devices import has_half_kernels
from ampbridge_torch.private.modules import own_parts, saved_buffer_names, unwrap_compiled
from ampbridge_torch.state.cells import BufferCell, ParameterCell, TensorCell, state_like, type_name
from ampbridge_torch.state.shards import ShardCell, is_sharded

RUNS: "weakref.WeakSet[Models]" = weakref.WeakSet()
"""The models of every run that has been set up and not yet exported."""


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


class Models:
    """Lists the modules and parameters for the core's classifier, and stores them as it decides."""

    def __init__(self, models: Sequence[Any], policy: Policy, *, wrapped: bool) -> None:
        paths: dict[torch.nn.Module, list[str]] = {}
        for index, model in enumerate(models):
            for path, module in _root(model).named_modules(remove_duplicate=False):
                paths.setdefault(module, []).append(join_names(str(index) if len(models) > 1 else "", path))
        self.modules = {module: names[0] for module, names in paths.items()}
        """Each module once, with its first name."""
        self._layers = {module: LayerRecord(names, type(module)) for module, names in paths.items()}
        # Converting a parameter that DDP or FSDP2 already holds would silently stop its all-reduce.
        self._classifier = Classifier(list(self._layers.values()), policy, "kept" if wrapped else "preferred")
        self.parameters: dict[Weight, torch.nn.Parameter] = {}
        self._came_as: dict[torch.nn.Parameter, torch.dtype] = {}
        self._buffers: list[tuple[str, BufferCell]] = []
        for module, path in self.modules.items():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter not in self._came_as:
                    self._add(module, join_names(path, name), parameter)
            for name in saved_buffer_names(module):
                self._buffers.append((join_names(path, name), BufferCell(module, name)))
        devices = {parameter.device for parameter in self.parameters.values()}
        if len(devices) > 1:
            raise SettingError(f"The weights are on {sorted(map(str, devices))}; move them to one device.")
        self.device = devices.pop() if devices else torch.device("cpu")
        self.weight_of = {p: w for w, p in self.parameters.items()}
        # These two are dicts because dynamo cannot trace a set of tensors.
        self._own = {p: p for p in self.parameters.values()}
        self.rounded = {p: None for w, p in self.parameters.items() if w.half and w.stored.dtype == "float32"}
        """The float32 parameters that the forward pass sees through a half working copy."""
        self._has_half_kernels = has_half_kernels(self.device, policy.dtype)
        self._layout: list[Any] = []
        self._sharded = any(map(is_sharded, self._came_as))
        self._refuse_second_run()

    def _add(self, module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise refusals.not_built(name)
        if not parameter.is_floating_point() and not parameter.is_complex():
            self._buffers.append((name, BufferCell(module, name.rpartition(".")[2])))
            return
        was_halved = layers.was_halved(module) and parameter.dtype in HALF_TYPES
        came_as = self._came_as[parameter] = torch.float32 if was_halved else parameter.dtype
        record = ParameterRecord(name, self._layers[module], type_name(came_as), parameter.requires_grad)
        plan = self._classifier.plan(record)
        master = TensorCell(state_like(parameter).copy_(parameter.detach())) if plan.needs_master else None
        cell = ShardCell(parameter) if is_sharded(parameter) else ParameterCell(parameter, plan.dtype)
        self.parameters[plan.weight(cell, master)] = parameter

    def _refuse_second_run(self) -> None:
        def held() -> list[str]:
            return [w.name for run in RUNS for w, p in run.parameters.items() if w.half and p in self._own]

        if held():
            gc.collect()  # The earlier run may be unreachable, and only not collected yet.
        if names := held():
            raise SettingError(f"Another MixedPrecision uses {names[0]!r} at O2. Call its export() first.")

    def install(self) -> None:
        for weight, parameter in self.parameters.items():
            parameter.grad = None
            _convert(parameter, getattr(torch, weight.stored.dtype))
        halved = {parameter for parameter, dtype in self._came_as.items() if parameter.dtype != dtype}
        for module, layer in self._layers.items():
            layers.wrap(module, self._classifier.verdict(layer), not halved.isdisjoint(module.parameters()))
        self._layout = self._current_layout()
        RUNS.add(self)

    def restore(self, values: Mapping[Weight, Array]) -> None:
        for weight, parameter in self.parameters.items():
            _convert(parameter, self._came_as[parameter])
            weight.stored.load(values[weight])
        for module in self.modules:
            layers.unwrap(module)
        RUNS.discard(self)

    def autocast_context(self, casting: Casting) -> AutocastContext:
        kind = ExactContext if casting.exact else NativeContext
        rounded = self.rounded if casting.half_weights else {}
        return kind(casting, self.device.type, self._own, rounded, self._has_half_kernels)

    def buffers(self) -> list[Buffer]:
        return [Buffer(key, cell, cell.rolls_back) for key, cell in self._buffers if cell.tensor is not None]

    def keep_buffer_types(self) -> None:
        for _, cell in self._buffers:
            cell.keep_type()

    def _current_layout(self) -> list[Any]:
        """Fingerprint the model without walking `parameters()`, which would slow a small model's step."""
        parts = [id(part) for module in self.modules for part in own_parts(module, self._sharded)]
        return [parts, [(p.dtype, p.device) for p in self._came_as]]

    def check(self) -> None:
        if self._current_layout() != self._layout:
            raise refusals.model_changed()
        for weight, parameter in self.parameters.items():
            if not weight.trainable and parameter.requires_grad:
                raise refusals.unfrozen(weight.name)
