"""Finding a model's layers and variables, and naming them by their place in it.

Keras numbers unnamed layers across the whole process (`dense_3`), so those names differ in a second copy of
a model and are never used. A part is named by the attribute that holds it; in a Sequential or Functional
model, by the name that the user gave it, or else by its index in `model.layers`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from ampbridge.backend import join_names
from ampbridge_tensorflow import private

_OWNERS = (keras.Layer, tf.Module, keras.random.SeedGenerator, tf.random.Generator)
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
                self.variables.setdefault(id(stored(member)), Found(join_names(path, label), member, part))


def stored(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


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
        if not private.is_bookkeeping(attribute):
            yield from ((label, member, True) for label, member in _within(attribute.lstrip("_"), value))
    for attribute, value in attributes:
        if private.is_tracking_list(attribute):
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
    places = {key: place for place, key in enumerate(dict.fromkeys(id(stored(v)) for v in own))}
    structure.variables = dict(
        sorted(structure.variables.items(), key=lambda i: places.get(i[0], len(places)))
    )
    return structure
