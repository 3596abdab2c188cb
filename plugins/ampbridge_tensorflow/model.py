"""A run's weights and buffers, and how the models differ from them now."""

from collections.abc import Sequence
from typing import Any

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
    refusals,
)
from ampbridge_tensorflow.autocast.context import WeightTag
from ampbridge_tensorflow.private.variables import ResourceVariable
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import VariableCell, new_cell, require_current_graph, unwrap
from ampbridge_tensorflow.structure import GENERATORS, NamedVariable, Structure, is_keras


def _is_weight(variable: Any) -> bool:
    """Freezing a Keras layer leaves its TensorFlow variables trainable, which tells them from statistics."""
    return bool(unwrap(variable).dtype.is_floating and (variable.trainable or unwrap(variable).trainable))


def _check_layer(name: str, layer: Any, policy: Policy, *, is_model: bool) -> None:
    # A built model may hold a layer that it never calls.
    if (
        is_model
        and not layer.built
        and not any(_is_weight(v) for _, v, _ in Structure([layer]).variables.values())
    ):
        raise refusals.not_built(name or layer.name)
    what = f"The layer {name!r}" if name else "The model"
    if getattr(layer, "quantization_mode", None) is not None:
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
            if is_keras(layer):
                _check_layer(name, layer, policy, is_model=any(layer is model for model in models))
            # Reversed, so that a shared layer follows the first place that holds it, as its sublayers do.
            paths = structure.paths[id(layer)][::-1]
            records[id(layer)] = LayerRecord(paths, type(layer), [layer.name] if is_keras(layer) else [])
        classifier = Classifier(list(records.values()), policy, "kept")
        self.verdicts = {key: v for key, record in records.items() if (v := classifier.verdict(record))}
        self.strategy = strategies.common_strategy(
            {name: unwrap(v) for name, v, _ in structure.variables.values() if _is_weight(v)}
        )
        self.variables: dict[Weight, Any] = {}
        self.buffers: list[Buffer] = []
        self.tags: dict[int, WeightTag | None] = {}
        trainable = structure.trainable()
        for key, found in structure.variables.items():
            self._add(found, classifier, records[id(found.owner)], trainable=key in trainable)
        self._is_keras_3 = all(isinstance(root, keras.Layer) for root in models)
        self._frozen: frozenset[Weight] = frozenset()
        self._weight_ids = set(self._current_weights())

    def _add(
        self, found: NamedVariable, classifier: Classifier, layer: LayerRecord, *, trainable: bool
    ) -> None:
        name, variable, tag = found.name, unwrap(found.variable), None
        if not isinstance(strategies.local(variable), ResourceVariable):
            raise SettingError(
                f"{name!r} is a {type(variable).__name__}, and only plain resource variables can be cast. "
                "Build the model with resource variables on, under a mirrored strategy or none."
            )
        cell = VariableCell(variable)
        if _is_weight(found.variable):
            plan = classifier.plan(ParameterRecord(name, layer, cell.dtype, trainable))
            require_current_graph(f"The weight {name!r}", variable)
            # The core takes the stored value wherever it is not the master's rounding, so zeros will do.
            master = new_cell(cell.shape, "float32", strategy=self.strategy) if plan.needs_master else None
            self.variables[plan.weight(cell, master)] = found.variable
            tag = WeightTag(plan.half, None if callable(found.owner) else classifier.verdict(layer))
        elif variable.dtype != tf.string and variable.shape.is_fully_defined():
            self.buffers.append(Buffer(name, cell, undo=not isinstance(found.owner, GENERATORS)))
        self.tags |= {id(copy): tag for copy in (variable, *strategies.copies_of(variable))}

    def variable_names(self) -> dict[int, str]:
        """Return the name of each variable that the models hold now, by the id of the TensorFlow variable."""
        return {key: found.name for key, found in Structure(self._roots).variables.items()}

    def _current_weights(self) -> dict[int, bool]:
        """Return whether each weight that the models hold now is trainable, by its id."""
        if self._is_keras_3:  # Keras's own list is quicker to get.
            return {id(unwrap(v)): v.trainable for root in self._roots for v in root.weights if _is_weight(v)}
        structure = Structure(self._roots)
        trainable = structure.trainable()
        return {
            key: key in trainable for key, found in structure.variables.items() if _is_weight(found.variable)
        }

    def check(self) -> None:
        """Raise an AmpError if the strategy is another, or a weight was added, replaced or unfrozen."""
        strategies.require_current(self.strategy)
        current = self._current_weights()
        trains = {w: current.get(id(unwrap(v)), v.trainable) for w, v in self.variables.items()}
        for weight in self.variables:
            if trains[weight] and not weight.trainable:
                raise refusals.unfrozen(weight.name)
        if current.keys() != self._weight_ids:
            now = self.variable_names()
            new = [name for key, name in now.items() if key not in self.tags]
            gone = [w.name for w, variable in self.variables.items() if id(unwrap(variable)) not in now]
            raise refusals.model_changed(next(iter(new + gone), None))
        self._frozen = frozenset(w for w in self.variables if w.trainable and not trains[w])

    def frozen(self) -> frozenset[Weight]:
        """Return the weights that the last check found frozen since set-up. A trace depends on them."""
        return self._frozen
