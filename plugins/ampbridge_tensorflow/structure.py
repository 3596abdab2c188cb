"""Finding a model's layers and variables, and naming them by their place in it.

Keras numbers unnamed layers across the whole process (`dense_3`), so those names differ in a second copy of
a model and are never used. A layer is named by the attribute that holds it. In a Sequential or Functional
model, it is named by the name that the user gave it, or else by its index in `model.layers`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ampbridge.backend import HALF_TYPES, join_names
from ampbridge_tensorflow.private import keras_models, legacy_keras
from ampbridge_tensorflow.private.variables import KerasVariable
from ampbridge_tensorflow.state.cells import unwrap

GENERATORS = (keras.random.SeedGenerator, tf.random.Generator)
_OWNERS = (keras.Layer, tf.Module, *GENERATORS)
_VARIABLES = (KerasVariable, tf.Variable)


def is_keras(layer: object) -> bool:
    """Whether it is a layer or a model of Keras 3 or of tf-keras."""
    return isinstance(layer, keras.Layer) or legacy_keras.is_layer(layer)


def mixed_dtype(layer: Any) -> str | None:
    """Return the half type of a layer's mixed Keras policy, or None if it has no such policy."""
    policy = layer.dtype_policy if is_keras(layer) else None
    if policy is None or policy.variable_dtype != "float32" or policy.compute_dtype not in HALF_TYPES:
        return None
    return str(policy.compute_dtype)


def keras_policies(layers: Iterable[tuple[str, Any]]) -> list[str]:
    """Return the names of these layers' Keras policies, which a user may change during a run."""
    return [layer.dtype_policy.name for _, layer in layers if isinstance(layer, keras.Layer)]


def outline(models: Sequence[Any]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """Return the ids of the models' layers, and which are trainable. A trace depends on both, weights or none."""
    if all(isinstance(model, keras.Layer) for model in models):  # Keras's own lists are quicker to get.
        layers = [layer for model in models for layer in keras_models.all_layers(model)]
    else:
        layers = [layer for _, layer in Structure(models).layers]
    return tuple(map(id, layers)), tuple(bool(layer.trainable) for layer in layers if is_keras(layer))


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
        own: dict[int, NamedVariable] = {}
        for model in models:
            path = self.paths[id(model)][0]
            for index, variable in enumerate(_listed_by(model)):
                # The model may keep a variable in a container that is not searched. It must still train.
                hidden = NamedVariable(join_names(path, f"variables.{index}"), variable, model)
                own.setdefault(id(unwrap(variable)), self.variables.get(id(unwrap(variable)), hidden))
        self.variables = own | self.variables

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

    def trainable(self) -> set[int]:
        """Return the variables that train. A frozen layer of tf-keras does not mark its variables."""
        frozen = (layer for _, layer in self.layers if legacy_keras.is_layer(layer) and not layer.trainable)
        held = {id(unwrap(variable)) for layer in frozen for variable in layer.weights}
        return {key for key, found in self.variables.items() if found.variable.trainable} - held


def _listed_by(model: Any) -> Sequence[Any]:
    if legacy_keras.is_layer(model):  # It lists frozen layers last, so that its order would change.
        return ()
    return list(model.weights if isinstance(model, keras.Layer) else model.variables)


def _given_name(member: Any) -> str | None:
    """Return the name of a layer or variable, unless it looks like one that Keras generated."""
    if not (is_keras(member) or isinstance(member, KerasVariable)):
        return None
    stem = re.sub(r"_\d+$", "", member.name).replace("_", "").lower()
    if legacy_keras.is_functional(member) and stem == "model":
        return None
    return None if stem == re.sub(r"[\W_]", "", type(member).__name__).lower() else str(member.name)


def _members(owner: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield each member's label, the member, and whether the user put it there. Keras's own lists come last."""
    if isinstance(owner, keras.Sequential | keras.Function) or legacy_keras.is_functional(owner):
        for index, layer in enumerate(owner.layers):
            yield _given_name(layer) or str(index), layer, True
    is_legacy = legacy_keras.is_layer(owner)
    lists = legacy_keras.TRACKING_LISTS if is_legacy else keras_models.TRACKING_LISTS
    copies = (*lists, *legacy_keras.COPIES) if is_legacy else ()
    attributes = list(vars(owner).items())
    for attribute, value in attributes:
        if not keras_models.is_bookkeeping(attribute) and attribute not in copies:
            yield from ((label, member, True) for label, member in _within(attribute.lstrip("_"), value))
    for attribute, value in attributes:
        if attribute in lists:
            for label, member in _within(attribute.lstrip("_"), value):
                yield _given_name(member) or label, member, False


def _within(label: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _OWNERS + _VARIABLES):
        yield label, value
    elif isinstance(value, Mapping | list | tuple) and depth < 8:  # A container may hold itself.
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from _within(join_names(label, str(key)), item, depth + 1)
