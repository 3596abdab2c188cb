"""The layers of a run's models, with their parameters, their buffers and the names of both."""

import numbers
import operator
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import paddle
from paddle import nn
from paddle.regularizer import L1Decay, L2Decay

from ampbridge import Policy, SettingError
from ampbridge.backend import (
    HALF_TYPES,
    Array,
    Buffer,
    Classifier,
    LayerRecord,
    ParameterRecord,
    Tensor,
    Verdict,
    Weight,
    WeightSettings,
    join_names,
    refusals,
)
from ampbridge_paddle.private import eager, ir, optimizers, places, tracing
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private.stock_dropout import ATTENTION_LAYERS
from ampbridge_paddle.state import BufferCell, ParameterCell, TensorCell

_STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")
"""Paddle keeps these as frozen parameters, although the forward pass updates them."""
_KEEP_STATISTICS = (
    nn.BatchNorm,
    nn.BatchNorm1D,
    nn.BatchNorm2D,
    nn.BatchNorm3D,
    nn.SyncBatchNorm,
    nn.SpectralNorm,
)
"""In these they stay statistics even after a loop has unfrozen all of a model's parameters."""
_RECURRENT = nn.RNNCellBase, nn.RNN, nn.BiRNN, nn.LSTM, nn.GRU, nn.SimpleRNN
_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")
_INSTALLED: "weakref.WeakValueDictionary[int, Models]" = weakref.WeakValueDictionary()


def installed() -> "list[Models]":
    """Return the models of every run that has not ended. Other threads may start and end runs meanwhile."""
    return [models for reference in _INSTALLED.valuerefs() if (models := reference()) is not None]


def identity(tensor: Tensor) -> object:
    """Return a key that tells parameters apart. In programs it is the generated name, which they share."""
    return id(tensor) if p.is_eager(tensor) else ir.state_name(tensor)


def own_settings(parameter: Tensor) -> WeightSettings | None:
    """Return a parameter's `ParamAttr` for a neutral optimizer, or None if only Paddle's can follow it."""
    lr_scale, regularizer, coefficient, _ = optimizers.raw_settings(parameter)
    penalties = {type(None): None, L1Decay: (coefficient, 0.0), L2Decay: (0.0, coefficient)}
    if regularizer not in penalties or not all(isinstance(x, numbers.Real) for x in (lr_scale, coefficient)):
        return None
    return WeightSettings(float(lr_scale), penalties[regularizer])


def is_replicated(layer: Any) -> bool:
    """Return whether it is a DataParallel over several processes. In a single process, that has no group."""
    is_wrapper = issubclass(type(layer), paddle.DataParallel)
    return is_wrapper and getattr(getattr(layer, "group", None), "nranks", 1) > 1


class Models:
    """The layers, parameters and buffers of a run's models. Layers are keyed by `id`.

    After a change, a new one takes over from the `earlier` one. `trained` is as in `Backend.successor`.
    """

    def __init__(
        self,
        models: Sequence[Any],
        policy: Policy,
        earlier: "Models | None" = None,
        trained: Collection[str] = (),
    ) -> None:
        self._roots, self._policy, self._earlier, self._trained = list(models), policy, earlier, trained
        self.layers: dict[int, Any] = {}
        self.paths: dict[int, list[str]] = {}
        """Each dotted name of a layer. A shared layer has several, and its tensors take the first."""
        self.wrappers: list[Any] = []
        """The DataParallel layers among them, which add nothing to a name."""
        for index, root in enumerate(models):
            self._visit(root, str(index) if len(models) > 1 else "")
        self.in_program = not all(map(p.is_eager, eager.all_parameters(*self._roots)))
        kept = self._kept_in_float32()
        records = {
            key: LayerRecord(self.paths[key], type(layer), keeps_float32=key in kept, layer=layer)
            for key, layer in self.layers.items()
        }
        self._records = list(records.values())
        self._classifier: Classifier = Classifier(
            self._records, policy, "widened", earlier=earlier._classifier if earlier else None
        )
        self.verdicts = {key: self._classifier.verdict(record) for key, record in records.items()}
        self.ordinary = {key for key, verdict in self.verdicts.items() if verdict is None}
        """The layers whose call autocast need not see."""
        self.ordinary -= set(map(id, self.wrappers) if policy.fp8 is None else self.layers)
        if policy.arithmetic == "exact":
            self.ordinary -= {key for key, layer in self.layers.items() if isinstance(layer, _RECURRENT)}

        self.parameters: dict[Weight, Tensor] = {}
        self.weight_of: dict[object, Weight] = {}
        """The weights, by the `identity` of their parameters."""
        self.inherited: dict[Weight, Weight] = {}
        self.buffers: list[Buffer] = []
        self._half_dtypes: dict[Weight, str] = {}
        """The dtypes of the trainable parameters that arrived in half precision, which `restore` gives back."""
        self.known: set[object] = set()
        """The identities of all that Paddle calls parameters, which includes running statistics."""
        for key, layer in self.layers.items():
            for name, parameter in eager.own_parameters(layer).items():
                if identity(parameter) not in self.known:
                    self.known.add(identity(parameter))
                    self._add_parameter(records[key], join_names(self.paths[key][0], name), parameter)
            for name, buffer in eager.own_buffers(layer).items():
                self._add_buffer(layer, name, buffer)
        self.shapes = {weight: weight.stored.shape for weight in self.parameters}
        self.by_id = {id(parameter): parameter for parameter in self.parameters.values()}
        self.place = self._find_place()
        self._ours = self._keys(self.parameters)
        self._rounded = self._keys(weight for weight in self.parameters if weight.half)
        self._listed = {key: w.verdict for w in self.parameters if w.verdict for key in self._keys([w])}
        attention = (layer for layer in self.layers.values() if isinstance(layer, tuple(ATTENTION_LAYERS)))
        packed = (eager.own_parameters(layer).get("in_proj_weight") for layer in attention)
        self._packed = self._keys(self.weight_of[identity(t)] for t in packed if t is not None)
        is_float32 = {id(t): w for w, t in self.parameters.items() if w.stored.dtype == "float32"}
        self.unrounded = {key for key, weight in is_float32.items() if not weight.half}
        """The ids of the eager parameters that read as they are."""
        self._met: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.visited: weakref.WeakValueDictionary[int, Tensor] = (
            earlier.visited if earlier else weakref.WeakValueDictionary()
        )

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

    def _find_place(self) -> places.Place:
        """Return where the run computes: with the weights that train, and on an accelerator if any is there."""
        tensors = [t for w, t in self.parameters.items() if w.trainable] or list(self.parameters.values())
        if self.in_program or not tensors:
            return places.default()
        return places.of(next((t for t in tensors if not t.place.is_cpu_place()), tensors[0]))

    def _kept_in_float32(self) -> set[int]:
        """Return the layers that Paddle's own mark or a PaddleNLP model's list of names keeps in float32."""
        lists = (getattr(layer, "_keep_in_fp32_modules", None) or () for layer in self.layers.values())
        parts = {f".{part}." for listed in lists for part in listed}
        return {
            key
            for key, layer in self.layers.items()
            if eager.is_excluded(layer)
            or any(part in f".{path}." for path in self.paths[key] for part in parts)
        }

    def _add_parameter(self, layer: LayerRecord, name: str, parameter: Tensor) -> None:
        if not eager.is_built(parameter):
            raise refusals.not_built(name, "Call initialize() on each parameter made under LazyGuard.")
        dtype = p.dtype_of(parameter)
        is_statistic = name.rpartition(".")[2] in _STATISTICS
        is_statistic &= parameter.stop_gradient or issubclass(layer.layer_type, _KEEP_STATISTICS)
        if is_statistic or dtype.startswith(("int", "uint", "bool")):
            self.buffers.append(Buffer(name, TensorCell(parameter), is_statistic, frozen=not is_statistic))
            return
        earlier = self._earlier
        old = earlier.weight_of.get(identity(parameter)) if earlier else None
        if earlier and old and dtype == "float32":
            dtype = earlier._half_dtypes.get(old, dtype)
        trains = not parameter.stop_gradient or name in self._trained or (old is not None and old.trainable)
        if trains and self._policy.clip_norm is not None and not getattr(parameter, "need_clip", True):
            raise SettingError(
                f"The weight {name!r} has need_clip=False, but clip_norm clips all gradients by one norm. "
                "Set need_clip, or leave clip_norm out and clip in edit_gradients=."
            )
        record = ParameterRecord(name, layer, dtype, trains, own_settings(parameter) or WeightSettings())
        classifier = self._classifier
        if trains and self.in_program and dtype in HALF_TYPES:  # A program's variable cannot be widened.
            classifier = Classifier(self._records, self._policy, "refused")
        plan = classifier.plan(record)
        weight = plan.weight(ParameterCell(parameter, plan.dtype))
        self.parameters[weight], self.weight_of[identity(parameter)] = parameter, weight
        if old is not None:
            self.inherited[weight] = old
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

    def verdict_on(self, parameter: Tensor) -> Verdict:
        """Return what the policy's lists say of the layer that a parameter belongs to."""
        return self._listed.get(identity(parameter))

    def is_packed(self, parameter: Tensor) -> bool:
        """Return whether it holds the projections of the query, the key and the value, one below the other."""
        return identity(parameter) in self._packed

    def owns(self, value: object) -> bool:
        """Return whether it is one of the run's eager parameters."""
        return id(value) in self._ours

    def install(self) -> None:
        eager.mark_parameters(*self._roots)
        for weight, parameter in self.parameters.items():
            if p.is_eager(parameter) and not (weight in self.inherited and self.inherited[weight].trainable):
                eager.take_gradient(parameter)
            if weight in self._half_dtypes:
                eager.set_storage(parameter, p.cast(parameter.detach(), "float32"))
        if self._earlier is not None:
            self._earlier._release(staying=self.weight_of)
        self._signature, self._earlier = self._current_signature(), None
        _INSTALLED[id(self)] = self

    def restore(self, values: Mapping[Weight, Array]) -> None:
        for weight in self.parameters:
            if weight.trainable:
                weight.stored.load(values[weight])
        self._release()

    def _release(self, staying: Collection[object] = ()) -> None:
        """Give the parameters back in the dtypes that they came in, except those `staying` in the run."""
        for weight, dtype in self._half_dtypes.items():
            parameter = self.parameters[weight]
            if identity(parameter) not in staying and p.dtype_of(parameter) == "float32":
                eager.set_storage(parameter, p.to_half(parameter.detach(), dtype))
        _INSTALLED.pop(id(self), None)

    def keep_buffer_types(self) -> None:
        for buffer in self.buffers:
            if isinstance(buffer.cell, BufferCell):
                buffer.cell.keep_type()

    def _current_signature(self) -> list[object]:
        """Return all that a `Models` is made from, cheaply, since every step asks for it."""
        tensors = () if self.in_program else self.parameters.values()
        forms = list(map(_DTYPE_AND_SHAPE, tensors))
        return [eager.parts_of(self.layers.values()), forms, optimizers.all_settings(tensors)]

    def frozen_now(self) -> list[Weight]:
        return [w for w, parameter in self.parameters.items() if w.trainable and parameter.stop_gradient]

    def check(self) -> None:
        if self._current_signature() != self._signature:
            raise refusals.model_changed()
        for weight, parameter in self.parameters.items():
            if not parameter.stop_gradient and not weight.trainable:
                raise refusals.unfrozen(weight.name)
