"""A run's view of its modules: which weights they have, how each is stored, and their names."""

import gc
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import Array, Buffer, Casting, Verdict, Weight, join_names
from ampbridge_torch.autocast import layers
from ampbridge_torch.autocast.context import AutocastContext
from ampbridge_torch.autocast.exact import ExactContext
from ampbridge_torch.autocast.native import NativeContext
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.devices import has_half_kernels
from ampbridge_torch.private.modules import own_parts, saved_buffer_names, unwrap_compiled
from ampbridge_torch.state.cells import BufferCell, ParameterCell, StateCell, state_like, type_name
from ampbridge_torch.state.shards import ShardCell, is_sharded

# By name, so that libraries' own layers such as LlamaRMSNorm count, and a ConvNormActivation does not.
_NORM = re.compile(r"Norm(alization)?(\dd)?$")
RUNS: "weakref.WeakSet[Models]" = weakref.WeakSet()
"""The models of every run that has been set up and not yet exported."""


def _is_norm(module: torch.nn.Module) -> bool:
    return any(
        _NORM.search(cls.__name__) and "Parametriz" not in cls.__name__ for cls in type(module).__mro__
    )


def _convert(parameter: torch.nn.Parameter, dtype: torch.dtype) -> None:
    if parameter.dtype != dtype:
        parameter.data = parameter.data.to(dtype)


class Models:
    def __init__(self, models: Sequence[Any], policy: Policy, *, may_halve: bool = True) -> None:
        self._may_halve = may_halve
        self._policy, self._casting = policy, policy.casting
        self.roots = [self._root(model) for model in models]
        self._names: dict[torch.nn.Module, list[str]] = {}
        for index, root in enumerate(self.roots):
            for path, module in root.named_modules(remove_duplicate=False):
                name = join_names(str(index) if len(models) > 1 else "", path)
                self._names.setdefault(module, []).append(name)
        self._casting.check_layers([name for names in self._names.values() for name in names])
        self._verdicts: dict[torch.nn.Module, Verdict] = {}
        for root in self.roots:
            self._judge(root, None)

        self.parameters: dict[Weight, torch.nn.Parameter] = {}
        self._came_as: dict[torch.nn.Parameter, torch.dtype] = {}
        self._buffers: list[tuple[str, BufferCell]] = []
        for module, (path, *_) in self._names.items():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter not in self._came_as:
                    self._add(module, join_names(path, name), parameter)
            for name in saved_buffer_names(module):
                self._buffers.append((join_names(path, name), BufferCell(module, name)))
        self.device = self._device()
        self._refuse_second_run()
        # These two are dicts because dynamo cannot trace a set of tensors.
        self._own = {p: p for p in self.parameters.values()}
        self.rounded = {p: None for w, p in self.parameters.items() if w.half and w.stored.dtype == "float32"}
        """The float32 parameters that the forward pass sees through a half working copy."""
        self._has_half_kernels = has_half_kernels(self.device, policy.dtype)
        self._layout: list[Any] = []
        self._sharded = any(map(is_sharded, self._came_as))

    @staticmethod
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

    def _judge(self, module: torch.nn.Module, inherited: Verdict) -> None:
        verdict = self._verdicts[module] = self._casting.verdict(self._names[module]) or inherited
        for child in module.children():
            self._judge(child, verdict)

    def _add(self, module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        policy = self._policy
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise SettingError(
                f"The model is not built: {name!r} has no values. Run one batch through it first."
            )
        if not parameter.is_floating_point() and not parameter.is_complex():
            self._buffers.append((name, BufferCell(module, name.rpartition(".")[2])))
            return
        came_as = (
            torch.float32 if layers.was_halved(module) and parameter.dtype in HALF_TYPES else parameter.dtype
        )
        if came_as != torch.float32 and not (
            self._casting.half_weights and type_name(came_as) == policy.dtype
        ):
            cure = f"use Policy({type_name(came_as)!r}, level='O2'), or " if came_as in HALF_TYPES else ""
            raise SettingError(
                f"The weight {name!r} is {type_name(came_as)}, which {policy.dtype} at {policy.level} cannot "
                f"train: {cure}convert the model with model.float()."
            )
        self._came_as[parameter] = came_as
        norm, trainable = _is_norm(module), parameter.requires_grad
        half = came_as in HALF_TYPES or self._casting.rounds_weight(
            in_norm=norm, layer=self._verdicts[module]
        )
        # A frozen weight has no master to come back from, so it stays as it is and is rounded on use.
        stored = getattr(torch, policy.dtype) if half and trainable and self._may_halve else came_as
        master = None
        if stored in HALF_TYPES and trainable and policy.master_weights:
            master = StateCell(state_like(parameter).copy_(parameter.detach()))
        cell = ShardCell(parameter) if is_sharded(parameter) else ParameterCell(parameter, stored)
        spared = norm or "bias" in name.rpartition(".")[2]
        self.parameters[Weight(name, cell, master, half, trainable, spared)] = parameter

    def _device(self) -> torch.device:
        devices = {parameter.device for parameter in self.parameters.values()}
        if len(devices) > 1:
            raise SettingError(f"The weights are on {sorted(map(str, devices))}; move them to one device.")
        return devices.pop() if devices else torch.device("cpu")

    def _refuse_second_run(self) -> None:
        def held() -> list[str]:
            halved = (
                w.name for run in RUNS for w, p in run.parameters.items() if w.half and p in self._came_as
            )
            return list(halved)

        if held():
            gc.collect()  # The earlier run may be unreachable, and only not collected yet.
        if names := held():
            raise SettingError(
                f"Another MixedPrecision is using {names[0]!r} at O2. Call its export() first."
            )

    def install(self) -> None:
        halved = set()
        for weight, parameter in self.parameters.items():
            parameter.grad = None
            _convert(parameter, getattr(torch, weight.stored.dtype))
            if parameter.dtype != self._came_as[parameter]:
                halved.add(parameter)
        for module, verdict in self._verdicts.items():
            layers.wrap(module, verdict, any(parameter in halved for parameter in module.parameters()))
        self._layout = self._current_layout()
        RUNS.add(self)

    def restore(self, values: Mapping[Weight, Array]) -> None:
        for weight, parameter in self.parameters.items():
            _convert(parameter, self._came_as[parameter])
            weight.stored.load(values[weight])
        for module in self._names:
            layers.unwrap(module)
        RUNS.discard(self)

    def autocast_context(self, casting: Casting) -> AutocastContext:
        kind = ExactContext if casting.exact else NativeContext
        rounded = self.rounded if casting.half_weights else {}
        return kind(casting, self.device.type, self._own, rounded, self._has_half_kernels)

    def buffers(self) -> list[Buffer]:
        return [
            Buffer(
                name,
                cell,
                cell.tensor.dtype != torch.bool and not isinstance(cell.tensor, torch.nn.Parameter),
            )
            for name, cell in self._buffers
            if cell.tensor is not None
        ]

    def keep_buffer_types(self) -> None:
        for _, cell in self._buffers:
            cell.keep_type()

    def modules(self) -> dict[torch.nn.Module, str]:
        """Each module once, with its first name."""
        return {module: names[0] for module, names in self._names.items()}

    def _current_layout(self) -> list[Any]:
        """Fingerprint the model without walking `parameters()`, which would slow a small model's step."""
        parts = [id(part) for module in self._names for part in own_parts(module, self._sharded)]
        return [parts, [(p.dtype, p.device) for p in self._came_as]]

    def check(self) -> None:
        cure = "Call amp.export() before such a change, and make a new MixedPrecision after it."
        if self._current_layout() != self._layout:
            raise AmpError(f"A weight or layer was added, replaced, converted or moved after set-up. {cure}")
        for weight, parameter in self.parameters.items():
            if not weight.trainable and parameter.requires_grad:
                raise AmpError(f"The weight {weight.name!r} was unfrozen after set-up. {cure}")
