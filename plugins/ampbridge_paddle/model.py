"""The layers of a run's models, with their parameters, their buffers and the names of both."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import paddle

from ampbridge import Policy, SettingError
from ampbridge.backend import (
    Array,
    Buffer,
    Classifier,
    LayerRecord,
    ParameterRecord,
    Tensor,
    Weight,
    join_names,
    refusals,
)
from ampbridge_paddle.private import eager, ir, tracing
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.state import BufferCell, ParameterCell, TensorCell

_STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")
"""Paddle keeps these as frozen parameters, although the forward pass updates them."""
_INSTALLED: "weakref.WeakValueDictionary[int, Models]" = weakref.WeakValueDictionary()


def installed() -> "list[Models]":
    """Return the models of every run that has not ended. Other threads may start and end runs meanwhile."""
    return [models for reference in _INSTALLED.valuerefs() if (models := reference()) is not None]


def identity(tensor: Tensor) -> object:
    """Return a key that tells parameters apart. In programs it is the generated name, which they share."""
    return id(tensor) if p.is_eager(tensor) else ir.state_name(tensor)


def is_replicated(layer: Any) -> bool:
    """Return whether it is a DataParallel over several processes. In a single process, that has no group."""
    is_wrapper = issubclass(type(layer), paddle.DataParallel)
    return is_wrapper and getattr(getattr(layer, "group", None), "nranks", 1) > 1


class Models:
    """The layers, parameters and buffers of a run's models. Layers are keyed by `id`."""

    def __init__(self, models: Sequence[Any], policy: Policy) -> None:
        self._roots = list(models)
        self.layers: dict[int, Any] = {}
        self.paths: dict[int, list[str]] = {}
        """Each dotted name of a layer. A shared layer has several, and its tensors take the first."""
        self.wrappers: list[Any] = []
        """The DataParallel layers among them, which add nothing to a name."""
        for index, root in enumerate(models):
            self._visit(root, str(index) if len(models) > 1 else "")
        self.in_program = not all(map(p.is_eager, eager.all_parameters(*self._roots)))
        records = {key: LayerRecord(self.paths[key], type(layer)) for key, layer in self.layers.items()}
        layers = list(records.values())
        self._classifier = Classifier(layers, policy, "refused" if self.in_program else "widened")
        self.verdicts = {key: self._classifier.verdict(record) for key, record in records.items()}

        self.parameters: dict[Weight, Tensor] = {}
        self.buffers: list[Buffer] = []
        self._half_dtypes: dict[Weight, str] = {}
        """The dtypes of the parameters that arrived in half precision, which `restore` gives back."""
        seen: set[object] = set()
        for key, layer in self.layers.items():
            for name, parameter in eager.own_parameters(layer).items():
                if identity(parameter) not in seen:
                    seen.add(identity(parameter))
                    self._add_parameter(records[key], join_names(self.paths[key][0], name), parameter)
            for name, buffer in eager.own_buffers(layer).items():
                self._add_buffer(layer, name, buffer)
        self._ours = self._keys(self.parameters)
        self._rounded = self._keys(weight for weight in self.parameters if weight.half)
        self._met: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.visited: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def _visit(self, layer: Any, path: str) -> None:
        if type(layer).__name__.endswith("TranslatedLayer"):
            raise SettingError(
                "A model from paddle.jit.load is a finished program, which autocast cannot reach. "
                "Build the layers in Python and load their state dict."
            )
        self.layers[id(layer)] = layer
        self.paths.setdefault(id(layer), []).append(path)
        inner = eager.wrapped_layer(layer) if isinstance(layer, paddle.DataParallel) else None
        if inner is not None:
            self.wrappers.append(layer)
        for name, child in eager.children(layer).items():
            self._visit(child, path if child is inner else join_names(path, name))

    def _add_parameter(self, layer: LayerRecord, name: str, parameter: Tensor) -> None:
        if not eager.is_built(parameter):
            raise refusals.not_built(name, "Call initialize() on each parameter made under LazyGuard.")
        dtype = p.dtype_of(parameter)
        is_statistic = name.rpartition(".")[2] in _STATISTICS and parameter.stop_gradient
        if is_statistic or dtype.startswith(("int", "uint", "bool")):
            self.buffers.append(Buffer(name, TensorCell(parameter), is_statistic))
            return
        plan = self._classifier.plan(ParameterRecord(name, layer, dtype, not parameter.stop_gradient))
        weight = plan.weight(ParameterCell(parameter))
        self.parameters[weight] = parameter
        if dtype != plan.dtype:
            self._half_dtypes[weight] = dtype

    def _add_buffer(self, layer: Any, name: str, buffer: Tensor) -> None:
        if not p.is_eager(buffer) and ir.state_name(buffer) is None:
            return  # The program works it out on every run.
        is_listed = any(getattr(known.cell, "tensor", None) is buffer for known in self.buffers)
        if eager.is_built(buffer) and not is_listed:
            cell = BufferCell(layer, name) if p.is_eager(buffer) else TensorCell(buffer)
            undo = cell.dtype in (*p.FLOATING_TYPES, "int32", "int64")
            self.buffers.append(Buffer(join_names(self.paths[id(layer)][0], name), cell, undo))

    def _keys(self, weights: Iterable[Weight]) -> set[object]:
        """Return the weights' identities, and their generated names, under which to_static meets them."""
        return {key for w in weights for key in (identity(self.parameters[w]), self.parameters[w].name)}

    def is_parameter(self, tensor: Tensor) -> bool:
        """Return whether it is any model's parameter, as a GAN's loss runs through another run's model."""
        if type(tensor) is not paddle.pir.Value:
            return eager.is_parameter(tensor)
        name = ir.state_name(tensor)
        return name is not None and (name in self._ours or tracing.is_parameter(tensor))

    def meet(self, layer: Any) -> None:
        """Learn which tensors are a layer's parameters. It may be outside the run, as a teacher is."""
        if id(layer) not in self.layers and id(layer) not in self._met:
            self._met[id(layer)] = layer
            eager.mark_parameters(layer)

    def visit(self, parameter: Tensor) -> None:
        """Remember a parameter that a forward pass used, if it is another model's and gets gradients."""
        if id(parameter) not in self._ours and p.is_eager(parameter) and not parameter.stop_gradient:
            self.visited[id(parameter)] = parameter

    def require_known(self, wrapper: Any) -> None:
        """Refuse a DataParallel that set-up did not see, since it would reduce the gradients a second time."""
        if any(wrapper is known for known in self.wrappers):
            return
        if any(id(t) in self._ours and not t.stop_gradient for t in wrapper.parameters()):
            raise refusals.wrapped_late()

    def is_rounded(self, parameter: Tensor) -> bool:
        return identity(parameter) in self._rounded

    def install(self) -> None:
        eager.mark_parameters(*self._roots)
        for weight, parameter in self.parameters.items():
            if p.is_eager(parameter):
                eager.take_gradient(parameter)
            if weight in self._half_dtypes:
                eager.set_storage(parameter, p.cast(parameter.detach(), "float32"))
        self._signature = self._current_signature()
        _INSTALLED[id(self)] = self

    def restore(self, values: Mapping[Weight, Array]) -> None:
        for weight, parameter in self.parameters.items():
            weight.stored.load(values[weight])
            if weight in self._half_dtypes:
                eager.set_storage(parameter, p.to_half(parameter.detach(), self._half_dtypes[weight]))
        _INSTALLED.pop(id(self), None)

    def keep_buffer_types(self) -> None:
        for buffer in self.buffers:
            if isinstance(buffer.cell, BufferCell):
                buffer.cell.keep_type()

    def _current_signature(self) -> list[tuple[int, str]]:
        return [(id(parameter), p.dtype_of(parameter)) for parameter in eager.all_parameters(*self._roots)]

    def check(self) -> None:
        if self._current_signature() != self._signature:
            raise refusals.model_changed()
        for weight, parameter in self.parameters.items():
            if not parameter.stop_gradient and not weight.trainable:
                raise refusals.unfrozen(weight.name)
