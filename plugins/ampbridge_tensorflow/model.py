"""Finding a model's layers, weights and buffers, and naming them by their place in it.

Keras numbers unnamed layers across the whole process (`dense_3`), so those names differ in a second copy of
a model and are never used. A layer is named by the attribute that holds it. In a Sequential or Functional
model, it is named by the name that the user gave it, or else by its index in `model.layers`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ampbridge import Policy, SettingError
from ampbridge.backend import (
    HALF_TYPES,
    Buffer,
    Classifier,
    LayerRecord,
    ParameterRecord,
    Weight,
    join_names,
    refusals,
)
from ampbridge_tensorflow.autocast.context import WeightTag
from ampbridge_tensorflow.private import keras_models
from ampbridge_tensorflow.private.variables import ResourceVariable
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import VariableCell, new_cell, require_current_graph, unwrap

_GENERATORS = (keras.random.SeedGenerator, tf.random.Generator)
_OWNERS = (keras.Layer, tf.Module, *_GENERATORS)
_VARIABLES = (keras.Variable, tf.Variable)


class NamedVariable(NamedTuple):
    """A Keras or TensorFlow variable as the model holds it, with its dotted name and its layer."""

    name: str
    variable: Any
    owner: Any


class Structure:
    """The layers and variables that some models hold now. Modules and random generators count as layers.

    Args:
        models: The models.

    Attributes:
        layers: Each layer with its name, which is the first path that leads to it.
        paths: All the paths that lead to each layer, by its id.
        variables: The variables in each model's own order, by the id of the TensorFlow variable. Those that
            the framework does not track come last.
    """

    def __init__(self, models: Sequence[Any]) -> None:
        self.layers: list[tuple[str, Any]] = []
        self.paths: dict[int, list[str]] = {}
        self.variables: dict[int, NamedVariable] = {}
        for index, model in enumerate(models):
            self._add(model, str(index) if len(models) > 1 else "")
        own = [
            id(unwrap(v)) for m in models for v in (m.weights if isinstance(m, keras.Layer) else m.variables)
        ]
        self.variables = {key: self.variables[key] for key in own if key in self.variables} | self.variables

    def _add(self, layer: Any, path: str) -> None:
        if id(layer) in self.paths:
            self.paths[id(layer)].append(path)
            return
        self.layers.append((path, layer))
        self.paths[id(layer)] = [path]
        taken: set[str] = set()
        seen: set[int] = set()
        for label, member, is_attribute in _members(layer):
            if id(member) in seen and not is_attribute:
                continue
            seen.add(id(member))
            while label in taken:
                label += "_"
            taken.add(label)
            name = join_names(path, label)
            if isinstance(member, _OWNERS):
                self._add(member, name)
            else:
                self.variables.setdefault(id(unwrap(member)), NamedVariable(name, member, layer))


def _given_name(member: Any) -> str | None:
    """Return the name of a layer or variable, unless it looks like one that Keras generated."""
    if not isinstance(member, keras.Layer | keras.Variable):
        return None
    stem = re.sub(r"_\d+$", "", member.name).replace("_", "").lower()
    return None if stem == re.sub(r"[\W_]", "", type(member).__name__).lower() else str(member.name)


def _members(owner: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield each member's label, the member, and whether the user put it there. Keras's own lists come last."""
    if isinstance(owner, keras.Sequential | keras.Function):
        for index, layer in enumerate(owner.layers):
            yield _given_name(layer) or str(index), layer, True
    attributes = list(vars(owner).items())
    for attribute, value in attributes:
        if not keras_models.is_bookkeeping(attribute):
            yield from ((label, member, True) for label, member in _within(attribute.lstrip("_"), value))
    for attribute, value in attributes:
        if attribute in keras_models.TRACKING_LISTS:
            for label, member in _within(attribute.lstrip("_"), value):
                yield _given_name(member) or label, member, False


def _within(label: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _OWNERS + _VARIABLES):
        yield label, value
    elif isinstance(value, Mapping | list | tuple) and depth < 8:  # A container may hold itself.
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from _within(join_names(label, str(key)), item, depth + 1)


def _is_weight(variable: Any) -> bool:
    """Freezing a Keras layer leaves its TensorFlow variables trainable, which tells them from statistics."""
    return bool(unwrap(variable).dtype.is_floating and (variable.trainable or unwrap(variable).trainable))


def _check_layer(name: str, layer: keras.Layer, policy: Policy, *, is_model: bool) -> None:
    if (
        is_model and not layer.built and not layer.weights
    ):  # A built model may hold a layer that it never calls.
        raise refusals.not_built(name or layer.name)
    what = f"The layer {name!r}" if name else "The model"
    if layer.quantization_mode is not None:
        raise SettingError(f"{what} is quantized ({layer.quantization_mode}). Train the float model.")
    if layer.compute_dtype in HALF_TYPES and layer.compute_dtype != policy.dtype:
        raise SettingError(
            f"{what} has the Keras policy {layer.dtype_policy.name!r}, but the run is in "
            f"{policy.dtype}. Use Keras's default policy, or Policy({layer.compute_dtype!r})."
        )


class Models:
    """A run's models, as they were at set-up.

    Args:
        models: The built models, layers or modules.
        policy: The run's policy.

    Attributes:
        layers: Each layer, module and random generator, with its name.
        verdicts: What the policy's layer lists say about each listed layer, by its id.
        strategy: The distribution strategy that the models were built under, or None.
        variables: The variable of each weight, as the models hold it.
        buffers: The other variables that a checkpoint holds.
        tags: What autocast needs to know about each variable, by its id. A buffer has None.
    """

    def __init__(self, models: Sequence[Any], policy: Policy) -> None:
        if keras.backend.backend() != "tensorflow" and any(isinstance(m, keras.Layer) for m in models):
            raise SettingError(
                f"Keras is on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow before importing it."
            )
        structure = Structure(models)
        self._roots, self.layers = list(models), structure.layers
        records: dict[int, LayerRecord] = {}
        for name, layer in self.layers:
            if is_keras := isinstance(layer, keras.Layer):
                _check_layer(name, layer, policy, is_model=any(layer is model for model in models))
            # Reversed, so that a shared layer follows the first place that holds it, as its sublayers do.
            paths = structure.paths[id(layer)][::-1]
            records[id(layer)] = LayerRecord(paths, type(layer), [layer.name] if is_keras else [])
        classifier = Classifier(list(records.values()), policy, "kept")
        self.verdicts = {key: v for key, record in records.items() if (v := classifier.verdict(record))}
        self.strategy = strategies.common_strategy(
            {name: unwrap(v) for name, v, _ in structure.variables.values() if _is_weight(v)}
        )
        self.variables: dict[Weight, Any] = {}
        self.buffers: list[Buffer] = []
        self.tags: dict[int, WeightTag | None] = {}
        for found in structure.variables.values():
            self._add(found, classifier, records[id(found.owner)])
        self._weight_ids = self._current_weight_ids()

    def _add(self, found: NamedVariable, classifier: Classifier, layer: LayerRecord) -> None:
        name, variable, tag = found.name, unwrap(found.variable), None
        if not isinstance(strategies.local(variable), ResourceVariable):
            raise SettingError(
                f"{name!r} is a {type(variable).__name__}, and only plain resource variables can be cast. "
                "Build the model with resource variables on, under a mirrored strategy or none."
            )
        cell = VariableCell(variable)
        if _is_weight(found.variable):
            plan = classifier.plan(ParameterRecord(name, layer, cell.dtype, found.variable.trainable))
            require_current_graph(f"The weight {name!r}", variable)
            # The core takes the stored value wherever it is not the master's rounding, so zeros will do.
            master = new_cell(cell.shape, "float32", strategy=self.strategy) if plan.needs_master else None
            self.variables[plan.weight(cell, master)] = found.variable
            tag = WeightTag(plan.half, None if callable(found.owner) else classifier.verdict(layer))
        elif variable.dtype != tf.string and variable.shape.is_fully_defined():
            self.buffers.append(Buffer(name, cell, undo=not isinstance(found.owner, _GENERATORS)))
        self.tags |= {id(copy): tag for copy in (variable, *strategies.copies_of(variable))}

    def variable_names(self) -> dict[int, str]:
        """Return the name of each variable that the models hold now, by the id of the TensorFlow variable."""
        return {key: found.name for key, found in Structure(self._roots).variables.items()}

    def _current_weight_ids(self) -> set[int]:
        if all(isinstance(root, keras.Layer) for root in self._roots):  # Keras's own list is quicker to get.
            return {id(unwrap(v)) for root in self._roots for v in root.weights if _is_weight(v)}
        return {key for key, found in Structure(self._roots).variables.items() if _is_weight(found.variable)}

    def check(self) -> None:
        """Raise an AmpError if the strategy is another, or a weight was added, replaced or unfrozen."""
        strategies.require_current(self.strategy)
        for weight, variable in self.variables.items():
            if variable.trainable and not weight.trainable:
                raise refusals.unfrozen(weight.name)
        if self._current_weight_ids() != self._weight_ids:
            now = self.variable_names()
            new = [name for key, name in now.items() if key not in self.tags]
            gone = [w.name for w, variable in self.variables.items() if id(unwrap(variable)) not in now]
            raise refusals.model_changed(next(iter(new + gone), None))

    def frozen(self) -> tuple[bool, ...]:
        """Return whether each weight is frozen now. A trace is valid only while this stays the same."""
        return tuple(not variable.trainable for variable in self.variables.values())
