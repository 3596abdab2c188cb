"""Finding a model's layers, weights and buffers, and naming them by their place in it.

Keras numbers unnamed layers across the whole process (`dense_3`), so those names differ in a second copy of
a model and are never used. A layer is named by the attribute that holds it. In a Sequential or Functional
model, it is named by the name that the user gave it, or else by its index in `model.layers`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import Buffer, Verdict, Weight, join_names
from ampbridge_tensorflow.autocast.context import WeightTag
from ampbridge_tensorflow.autocast.layers import is_norm
from ampbridge_tensorflow.private import keras_models
from ampbridge_tensorflow.private.variables import ResourceVariable
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import HALF_TYPES, VariableCell, new_cell, require_current_graph, unwrap

_GENERATORS = (keras.random.SeedGenerator, tf.random.Generator)
_OWNERS = (keras.Layer, tf.Module, *_GENERATORS)
_VARIABLES = (keras.Variable, tf.Variable)


@dataclass(eq=False)
class Part:
    """A layer, a module or a random generator."""

    thing: Any
    paths: list[str]
    """All the places that hold it. The first is its name."""


@dataclass(eq=False)
class Found:
    name: str
    variable: Any
    """As the model holds it: a Keras variable or a TensorFlow one."""
    owner: Part


@dataclass
class Structure:
    parts: dict[int, Part] = field(default_factory=dict)
    variables: dict[int, Found] = field(default_factory=dict)
    """By the id of the TensorFlow variable."""

    def add(self, thing: Any, path: str) -> None:
        if id(thing) in self.parts:
            self.parts[id(thing)].paths.append(path)
            return
        part = self.parts[id(thing)] = Part(thing, [path])
        taken: set[str] = set()
        seen: set[int] = set()
        for label, member, is_attribute in _members(thing):
            if id(member) in seen and not is_attribute:
                continue
            seen.add(id(member))
            while label in taken:
                label += "_"
            taken.add(label)
            if isinstance(member, _OWNERS):
                self.add(member, join_names(path, label))
            else:
                self.variables.setdefault(id(unwrap(member)), Found(join_names(path, label), member, part))


def given_name(thing: Any) -> str | None:
    """Its name, unless that looks like one that Keras generated."""
    if not isinstance(thing, keras.Layer | keras.Variable):
        return None
    stem = re.sub(r"_\d+$", "", thing.name).replace("_", "").lower()
    return None if stem == re.sub(r"[\W_]", "", type(thing).__name__).lower() else str(thing.name)


def _members(thing: Any) -> Iterator[tuple[str, Any, bool]]:
    """Label, member, and whether the user put it there. Keras's own lists come last, for what is left."""
    if isinstance(thing, keras.Sequential | keras.Function):
        for index, layer in enumerate(thing.layers):
            yield given_name(layer) or str(index), layer, True
    attributes = list(vars(thing).items())
    for attribute, value in attributes:
        if not keras_models.is_bookkeeping(attribute):
            yield from ((label, member, True) for label, member in _within(attribute.lstrip("_"), value))
    for attribute, value in attributes:
        if keras_models.is_tracking_list(attribute):
            for label, member in _within(attribute.lstrip("_"), value):
                yield given_name(member) or label, member, False


def _within(label: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _OWNERS + _VARIABLES):
        yield label, value
    elif isinstance(value, Mapping | list | tuple) and depth < 8:  # A container may hold itself.
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from _within(join_names(label, str(key)), item, depth + 1)


def structure_of(models: list[Any]) -> Structure:
    """With the variables in each model's own order. Those that the framework does not track come last."""
    structure = Structure()
    for index, model in enumerate(models):
        structure.add(model, str(index) if len(models) > 1 else "")
    own = [v for m in models for v in (m.weights if isinstance(m, keras.Layer) else m.variables)]
    places = {key: place for place, key in enumerate(dict.fromkeys(id(unwrap(v)) for v in own))}
    structure.variables = dict(
        sorted(structure.variables.items(), key=lambda i: places.get(i[0], len(places)))
    )
    return structure


def _is_weight(variable: Any) -> bool:
    """Freezing a Keras layer leaves its TensorFlow variables trainable, which tells them from statistics."""
    return bool(unwrap(variable).dtype.is_floating and (variable.trainable or unwrap(variable).trainable))


def _ancestry(path: str) -> list[str]:
    """The path, and those that hold it, innermost first."""
    steps = path.split(".") if path else []
    return [".".join(steps[:count]) for count in range(len(steps), -1, -1)]


class Models:
    def __init__(self, models: Sequence[Any], policy: Policy) -> None:
        self._roots, self._policy, self._casting = list(models), policy, policy.casting
        if keras.backend.backend() != "tensorflow" and any(isinstance(m, keras.Layer) for m in models):
            raise SettingError(
                f"Keras is on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow before importing it."
            )
        structure = structure_of(self._roots)
        self._parts = list(structure.parts.values())
        for part in self._parts:
            self._check_layer(part)
        self.modules = [part.thing for part in self._parts if isinstance(part.thing, tf.Module)]
        self.verdicts = self._judge()

        self.strategy = strategies.common_strategy(
            {f.name: unwrap(f.variable) for f in structure.variables.values() if _is_weight(f.variable)}
        )
        self.variables: dict[Weight, Any] = {}
        """As the models hold them."""
        self.buffers: list[Buffer] = []
        self.tags: dict[int, WeightTag | None] = {}
        for found in structure.variables.values():
            self._add(found)
        self._layout = self._current_layout()

    def _check_layer(self, part: Part) -> None:
        layer, name = part.thing, part.paths[0]
        if not isinstance(layer, keras.Layer):
            return
        what = f"The layer {name!r}" if name else "The model"
        # A built model may hold a layer that it never calls.
        if not layer.built and not layer.weights and any(layer is root for root in self._roots):
            raise SettingError(f"{what} is not built, so it has no weights. Run one batch through it first.")
        if layer.quantization_mode is not None:
            raise SettingError(f"{what} is quantized ({layer.quantization_mode}). Train the float model.")
        if layer.compute_dtype in ("float16", "bfloat16") and layer.compute_dtype != self._policy.dtype:
            raise SettingError(
                f"{what} has the Keras policy {layer.dtype_policy.name!r}, but the run is in "
                f"{self._policy.dtype}. Use Keras's default policy, or Policy({layer.compute_dtype!r})."
            )

    def _judge(self) -> dict[int, Verdict]:
        """A layer is known by its paths and its Keras name, and follows the nearest listed one."""
        names = {path: {path} for part in self._parts for held in part.paths for path in _ancestry(held)}
        for part in self._parts:
            for path in part.paths:
                names[path] |= {
                    *part.paths,
                    *([part.thing.name] if isinstance(part.thing, keras.Layer) else []),
                }
        self._casting.check_layers(sorted(set().union(*names.values())))
        verdicts: dict[int, Verdict] = {}
        for part in self._parts:
            listed = (self._casting.verdict(names[path]) for path in _ancestry(part.paths[0]))
            if verdict := next(filter(None, listed), None):
                verdicts[id(part.thing)] = verdict
        return verdicts

    def _add(self, found: Found) -> None:
        name, variable, owner = found.name, unwrap(found.variable), found.owner.thing
        if not isinstance(strategies.local(variable), ResourceVariable):
            raise SettingError(
                f"{name!r} is a {type(variable).__name__}, and only plain resource variables can be cast. "
                "Build the model with resource variables on, under a mirrored strategy or none."
            )
        if not _is_weight(found.variable):
            self._set_tag(variable, None)
            if variable.dtype != tf.string and variable.shape.is_fully_defined():
                undo = not isinstance(owner, _GENERATORS)
                self.buffers.append(Buffer(name, VariableCell(variable), undo))
            return
        self._check_weight(name, variable)
        norm, verdict, trainable = is_norm(owner), self.verdicts.get(id(owner)), found.variable.trainable
        is_half = variable.dtype in HALF_TYPES
        half = is_half or self._casting.rounds_weight(in_norm=norm, layer=verdict)
        # The core takes the stored value wherever it is not the master's rounding, so zeros will do.
        needs_master = is_half and trainable and self._policy.master_weights
        master = new_cell(tuple(variable.shape), "float32", strategy=self.strategy) if needs_master else None
        spared = norm or "bias" in name.rpartition(".")[2]
        self.variables[Weight(name, VariableCell(variable), master, half, trainable, spared)] = found.variable
        self._set_tag(variable, WeightTag(half, None if callable(owner) else verdict))

    def _set_tag(self, variable: tf.Variable, tag: WeightTag | None) -> None:
        self.tags |= {id(copy): tag for copy in (variable, *strategies.copies_of(variable))}

    def _check_weight(self, name: str, variable: tf.Variable) -> None:
        policy, dtype = self._policy, variable.dtype.base_dtype
        if dtype != tf.float32 and not (self._casting.half_weights and dtype.name == policy.dtype):
            cure = f"use Policy({dtype.name!r}, level='O2'), or " if dtype in HALF_TYPES else ""
            raise SettingError(
                f"The weight {name!r} is {dtype.name}, which {policy.dtype} at {policy.level} cannot train: "
                f"{cure}build the model in float32."
            )
        require_current_graph(f"The weight {name!r}", variable)

    def by_path(self) -> dict[str, Any]:
        """Every layer, module and random generator, by its name."""
        return {part.paths[0]: part.thing for part in self._parts}

    def variable_names(self) -> dict[int, str]:
        """By the id of the TensorFlow variable."""
        return {key: found.name for key, found in structure_of(self._roots).variables.items()}

    def _current_layout(self) -> list[int]:
        """Keras's own list is quicker to get than the whole structure."""
        if all(isinstance(root, keras.Layer) for root in self._roots):
            return [id(unwrap(v)) for root in self._roots for v in root.weights if _is_weight(v)]
        return [
            key for key, found in structure_of(self._roots).variables.items() if _is_weight(found.variable)
        ]

    def check(self) -> None:
        strategies.require_current(self.strategy)
        cure = "Call amp.export(), and make a new MixedPrecision."
        for weight, variable in self.variables.items():
            if variable.trainable and not weight.trainable:
                raise AmpError(
                    f"{weight.name!r} was unfrozen after set-up, so it has no state to train. {cure}"
                )
        if set(self._current_layout()) != set(self._layout):
            now = structure_of(self._roots).variables
            new = [found.name for key, found in now.items() if key not in self.tags]
            gone = [w.name for w, variable in self.variables.items() if id(unwrap(variable)) not in now]
            name = next(iter(new + gone), "a buffer")
            raise AmpError(f"The model changed after set-up: {name!r} was added, built or replaced. {cure}")

    def frozen(self) -> tuple[bool, ...]:
        """Which weights are frozen now. A trace is only good while this stays the same."""
        return tuple(not variable.trainable for variable in self.variables.values())
