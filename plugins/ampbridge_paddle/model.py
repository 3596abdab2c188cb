"""A run's view of its layers: which weights and buffers they have, and their names."""

import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import Array, Buffer, Tensor, Verdict, Weight, join_names
from ampbridge_paddle.private import eager, ir, operators, tracing
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.state import BufferCell, ParameterCell, TensorCell

# By name, so that libraries' own layers such as LlamaRMSNorm count, and a ConvNormActivation does not.
_NORM = re.compile(r"Norm(alization)?(\d[Dd])?$")
_STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")
"""Paddle keeps these as frozen parameters, although the forward pass updates them."""
INSTALLED: "weakref.WeakSet[Models]" = weakref.WeakSet()
"""Those that are installed."""


def identity(tensor: Tensor) -> object:
    """What tells parameters apart. In programs it is the generated name, which they share."""
    return id(tensor) if p.is_eager(tensor) else ir.state_name(tensor)


def _is_norm(layer: Any) -> bool:
    return any(_NORM.search(cls.__name__) for cls in type(layer).__mro__)


def is_replicated(layer: Any) -> bool:
    """Whether it is a DataParallel over several processes. In a single one, that has no group."""
    is_wrapper = issubclass(type(layer), paddle.DataParallel)
    return is_wrapper and getattr(getattr(layer, "group", None), "nranks", 1) > 1


class Models:
    def __init__(self, models: Sequence[Any], policy: Policy) -> None:
        self._policy, self._casting, self._roots = policy, policy.casting, list(models)
        self.layers: dict[int, Any] = {}
        self.wrappers: list[Any] = []
        """The DataParallel layers among them, which add nothing to a name."""
        self._names: dict[int, list[str]] = {}
        for index, root in enumerate(models):
            self._visit(root, str(index) if len(models) > 1 else "")
        self._casting.check_layers([name for names in self._names.values() for name in names])
        self.verdicts: dict[int, Verdict] = {}
        for root in models:
            self._judge(root, None)

        self.parameters: dict[Weight, Tensor] = {}
        self.buffers: list[Buffer] = []
        self._came_as: dict[Weight, str] = {}
        seen: set[object] = set()
        for key, layer in self.layers.items():
            for name, parameter in eager.own_parameters(layer).items():
                if identity(parameter) not in seen:
                    seen.add(identity(parameter))
                    self._add(layer, join_names(self._names[key][0], name), parameter)
            for name, buffer in eager.own_buffers(layer).items():
                self._add_buffer(layer, name, buffer)
        self.in_program = not all(map(p.is_eager, self.parameters.values()))
        self._ours = self._keys(self.parameters)
        self._rounded = self._keys([weight for weight in self.parameters if weight.half])
        self._layout = self._current_layout()

    def _visit(self, layer: Any, path: str) -> None:
        if type(layer).__name__.endswith("TranslatedLayer"):
            raise SettingError(
                "A model from paddle.jit.load is a finished program, which autocast cannot reach. "
                "Build the layers in Python and load their state dict."
            )
        self.layers[id(layer)] = layer
        self._names.setdefault(id(layer), []).append(path)
        inner = eager.wrapped_layer(layer) if isinstance(layer, paddle.DataParallel) else None
        if inner is not None:
            self.wrappers.append(layer)
        for name, child in eager.children(layer).items():
            self._visit(child, path if child is inner else join_names(path, name))

    def _judge(self, layer: Any, inherited: Verdict) -> None:
        verdict = self.verdicts[id(layer)] = self._casting.verdict(self._names[id(layer)]) or inherited
        for child in layer.children():
            self._judge(child, verdict)

    def _add(self, layer: Any, name: str, parameter: Tensor) -> None:
        if not eager.is_built(parameter):
            raise SettingError(
                f"The model is not built: {name!r} has no values. Call initialize() on each parameter that "
                "was made under LazyGuard."
            )
        leaf, dtype, policy = name.rpartition(".")[2], p.dtype_of(parameter), self._policy
        is_statistic = leaf in _STATISTICS and parameter.stop_gradient
        if is_statistic or dtype.startswith(("int", "uint", "bool")):
            self.buffers.append(Buffer(name, TensorCell(parameter), is_statistic))
            return
        fits = self._casting.half_weights and dtype == policy.dtype and p.is_eager(parameter)
        if dtype != "float32" and not fits:
            cure = f"use Policy({dtype!r}, level='O2') in dygraph, or " if dtype in p.HALF_TYPES else ""
            raise SettingError(
                f"The weight {name!r} is {dtype}, which {policy.dtype} at {policy.level} cannot train: "
                f"{cure}build the model in float32."
            )
        norm = _is_norm(layer)
        half = fits or self._casting.rounds_weight(in_norm=norm, layer=self.verdicts[id(layer)])
        trainable = not parameter.stop_gradient
        weight = Weight(name, ParameterCell(parameter), None, half, trainable, norm or "bias" in leaf)
        self.parameters[weight], self._came_as[weight] = parameter, dtype

    def _add_buffer(self, layer: Any, name: str, buffer: Tensor) -> None:
        if not p.is_eager(buffer) and ir.state_name(buffer) is None:
            return  # The program works it out on every run.
        if eager.is_built(buffer) and not any(
            getattr(b.cell, "tensor", None) is buffer for b in self.buffers
        ):
            cell = BufferCell(layer, name) if p.is_eager(buffer) else TensorCell(buffer)
            undo = cell.dtype in (*p.FLOATING_TYPES, "int32", "int64")
            self.buffers.append(Buffer(join_names(self._names[id(layer)][0], name), cell, undo))

    def _keys(self, weights: Any) -> set[object]:
        """to_static meets an eager parameter under its name."""
        return {key for w in weights for key in (identity(self.parameters[w]), self.parameters[w].name)}

    def paths(self) -> dict[int, str]:
        """The first name of each of `layers`."""
        return {key: self._names[key][0] for key in self.layers}

    def is_parameter(self, tensor: Tensor) -> bool:
        """Of any model: a generator's loss runs through a discriminator that another run trains."""
        if type(tensor) is not paddle.pir.Value:
            return issubclass(type(tensor), operators.PARAMETER_TYPES)
        name = ir.state_name(tensor)
        return name is not None and (name in self._ours or tracing.is_parameter(tensor))

    def require_known(self, wrapper: Any) -> None:
        """A DataParallel that set-up did not see would reduce gradients behind the step's back."""
        if any(wrapper is known for known in self.wrappers):
            return
        if any(id(t) in self._ours and not t.stop_gradient for t in wrapper.parameters()):
            raise AmpError(
                "The model was wrapped in DataParallel after set-up. Wrap it first, then make MixedPrecision."
            )

    def is_rounded(self, parameter: Tensor) -> bool:
        return identity(parameter) in self._rounded

    def install(self) -> None:
        for weight, parameter in self.parameters.items():
            if p.is_eager(parameter):
                eager.take_gradient(parameter)
            if self._came_as[weight] != "float32":
                eager.set_storage(parameter, p.cast(parameter.detach(), "float32"))
        self._layout = self._current_layout()
        INSTALLED.add(self)

    def restore(self, values: Mapping[Weight, Array]) -> None:
        for weight, parameter in self.parameters.items():
            weight.stored.load(values[weight])
            if self._came_as[weight] != "float32":
                eager.set_storage(parameter, p.to_half(parameter.detach(), self._came_as[weight]))
        INSTALLED.discard(self)

    def keep_buffer_types(self) -> None:
        for buffer in self.buffers:
            if isinstance(buffer.cell, BufferCell):
                buffer.cell.keep_type()

    def _current_layout(self) -> list[tuple[int, str]]:
        layers = (layer for root in self._roots for layer in root.sublayers(include_self=True))
        return [(id(t), p.dtype_of(t)) for layer in layers for t in eager.own_parameters(layer).values()]

    def check(self) -> None:
        cure = "Call amp.export() before such a change, and make a new MixedPrecision after it."
        if self._current_layout() != self._layout:
            raise AmpError(f"A weight was added, replaced or converted after set-up. {cure}")
        for weight, parameter in self.parameters.items():
            if not parameter.stop_gradient and not weight.trainable:
                raise AmpError(f"The weight {weight.name!r} was unfrozen after set-up. {cure}")
