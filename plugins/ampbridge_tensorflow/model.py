"""A run's weights and buffers, and how the models differ from them now."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ampbridge import Policy, SettingError
from ampbridge.backend import (
    HALF_TYPES,
    OUT_OF_FP8,
    Buffer,
    Classifier,
    LayerRecord,
    ParameterRecord,
    Tensor,
    Weight,
    WeightSettings,
    is_norm,
    refusals,
)
from ampbridge_tensorflow.autocast.context import WeightTag
from ampbridge_tensorflow.private import keras_models
from ampbridge_tensorflow.private.snapshots import Snapshot
from ampbridge_tensorflow.private.variables import ResourceVariable
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import VariableCell, new_cell, require_current_graph, unwrap
from ampbridge_tensorflow.structure import (
    GENERATORS,
    NamedVariable,
    Structure,
    is_keras,
    keras_policies,
    outline,
)


def _is_weight(variable: Any) -> bool:
    """Freezing a Keras layer leaves its TensorFlow variables trainable, which tells them from statistics."""
    return bool(unwrap(variable).dtype.is_floating and (variable.trainable or unwrap(variable).trainable))


def _is_mixed(layer: Any) -> bool:
    return is_keras(layer) and layer.compute_dtype in HALF_TYPES and layer.variable_dtype == "float32"


def _check_layer(name: str, layer: Any, policy: Policy, *, is_model: bool) -> None:
    if is_model and not layer.built:  # A built model may hold a layer that it never calls.
        variables = Structure([layer]).variables.values()
        if not any(_is_weight(found.variable) for found in variables):
            raise refusals.not_built(name or layer.name)
    what = f"The layer {name!r}" if name else "The model"
    if getattr(layer, "quantization_mode", None) is not None:
        raise SettingError(f"{what} is quantized ({layer.quantization_mode}). Train the float model.")
    if _is_mixed(layer) and layer.compute_dtype != policy.dtype:
        raise SettingError(
            f"{what} has the Keras policy {layer.dtype_policy.name!r}, but the run is in "
            f"{policy.dtype}. Use Keras's default policy, or Policy({layer.compute_dtype!r})."
        )


def _islands(structure: Structure, *, several: bool) -> set[int]:
    """Return the float32 layers of the models that are otherwise mixed, such as `Dense(dtype="float32")`.

    Under Keras's default policy, a layer that asked for float32 cannot be told from the others.
    """

    def root(layer: Any) -> str:
        return structure.paths[id(layer)][0].partition(".")[0] if several else ""

    owners = [found.owner for found in structure.variables.values() if _is_weight(found.variable)]
    mixed_models = {root(owner) for owner in owners if _is_mixed(owner)}
    around_mixed = {
        ".".join(path.split(".")[:depth])
        for _, layer in structure.layers
        if _is_mixed(layer)
        for path in structure.paths[id(layer)]
        for depth in range(path.count(".") + 2)
    }
    return {
        id(layer)
        for name, layer in structure.layers
        if is_keras(layer) and layer.compute_dtype == "float32"
        if root(layer) in mixed_models and name not in around_mixed
    }


def _settings(variable: Any) -> WeightSettings:
    constraint, shape = variable.constraint, tuple(variable.shape)

    def constrain(value: Tensor) -> Tensor:
        return tf.reshape(constraint(tf.reshape(tf.cast(value, tf.float32), shape)), tf.shape(value))

    return WeightSettings(constraint=None if constraint is None else constrain)


class _Status(NamedTuple):
    """What a user may change about a variable that the models hold."""

    is_weight: bool
    trainable: bool
    constraint: object


class Models:
    """A run's models, as they were at set-up or after their last change.

    Args:
        models: The built models, layers or modules.
        policy: The run's policy.
        earlier: The same models before they changed. Their trainable weights stay so, and keep their masters.
        trained: The names of further weights to treat as trainable.

    Attributes:
        roots: The models.
        layers: Each layer, module and random generator, with its name.
        verdicts: What the policy's layer lists say about each listed layer, by its id.
        islands: The ids of the layers that the models themselves keep in float32.
        strategy: The distribution strategy that the models were built under, or None.
        variables: The variable of each weight, as the models hold it.
        inherited: For each weight that `earlier` had too, the weight that it was there.
        buffers: The other variables that a checkpoint holds.
        tags: What autocast needs to know about each variable, by its id. A buffer has None.
        frozen: The trainable weights that were frozen at the last check. A trace depends on them.
        trainable_layers: Each Keras layer's `trainable` at the last check, which a forward pass may read.
    """

    def __init__(
        self,
        models: Sequence[Any],
        policy: Policy,
        earlier: "Models | None" = None,
        trained: Collection[str] = (),
    ) -> None:
        if keras.backend.backend() != "tensorflow" and any(isinstance(m, keras.Layer) for m in models):
            raise SettingError(
                f"Keras is on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow before importing it."
            )
        structure = Structure(models)
        self.roots, self.layers, self._is_successor = list(models), structure.layers, earlier is not None
        islands = _islands(structure, several=len(models) > 1)
        records: dict[int, LayerRecord] = {}
        for name, layer in self.layers:
            if is_keras(layer):
                _check_layer(name, layer, policy, is_model=any(layer is model for model in models))
            # Reversed, so that a shared layer follows the first place that holds it, as its sublayers do.
            paths, aliases = structure.paths[id(layer)][::-1], [layer.name] if is_keras(layer) else []
            records[id(layer)] = LayerRecord(paths, type(layer), aliases, id(layer) in islands, layer)
        # A weight that was added with `autocast=False` counts as a float32 layer of its own.
        uncast = {
            key: LayerRecord([name], type(owner), keeps_float32=True)
            for key, (name, variable, owner) in structure.variables.items()
            if keras_models.is_never_cast(variable) and not is_norm(type(owner))
        }
        classifier = Classifier(
            [*records.values(), *uncast.values()],
            policy,
            "kept",
            earlier=earlier._classifier if earlier else None,
        )
        self._classifier: Classifier = classifier
        self.verdicts = {key: v for key, record in records.items() if (v := classifier.verdict(record))}
        self.islands = {key for key in islands if self.verdicts[key] == "deny"}
        self.strategy = strategies.common_strategy(
            {name: unwrap(v) for name, v, _ in structure.variables.values() if _is_weight(v)}
        )
        self.variables: dict[Weight, Any] = {}
        self.inherited: dict[Weight, Weight] = {}
        self.buffers: list[Buffer] = []
        self.tags: dict[int, WeightTag | None] = {}
        self._weights: dict[int, Weight] = {}
        trainable = structure.trainable()
        for key, found in structure.variables.items():
            variable, tag = unwrap(found.variable), None
            if not isinstance(strategies.local(variable), ResourceVariable):
                raise SettingError(
                    f"{found.name!r} is a {type(variable).__name__}, and only plain resource variables can be "
                    "cast. Build the model with resource variables on, under a mirrored strategy or none."
                )
            before = earlier._weights.get(key) if earlier else None
            if before is not None or _is_weight(found.variable):
                if key in trainable and getattr(found.variable, "overwrite_with_gradient", False):
                    raise SettingError(
                        f"{found.name!r} has overwrite_with_gradient, but its new value would be unscaled, clipped "
                        "and averaged like a gradient. Create it with trainable=False, and assign it in the layer."
                    )
                layer = uncast.get(key, records[id(found.owner)])
                trains = (
                    key in trainable or found.name in trained or (before is not None and before.trainable)
                )
                weight = self._add_weight(found, classifier, layer, before, trainable=trains)
                is_called = callable(found.owner) and key not in uncast
                frozen_half = not trains and weight.stored.dtype in HALF_TYPES
                own = None if is_called or weight.verdict == "half" else weight.verdict
                tag = WeightTag(weight.half, own, frozen_half, weight.verdict in OUT_OF_FP8)
            elif variable.dtype != tf.string and variable.shape.is_fully_defined():
                random = isinstance(found.owner, GENERATORS)
                self.buffers.append(Buffer(found.name, VariableCell(variable), not random, random))
            self.tags |= {id(copy): tag for copy in (variable, *strategies.copies_of(variable))}
        self._at_set_up, self._keras_policies = self._statuses(), keras_policies(self.layers)
        self.frozen = self._frozen_in(self._at_set_up)
        self._layer_ids, self.trainable_layers = outline(self.roots)
        self._checked: Snapshot | None = self._snapshot()
        """The models at the last check, if that looked at everything and found no change."""

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.roots, [*(layer for _, layer in self.layers), *self.variables.values()])

    def _add_weight(
        self,
        found: NamedVariable,
        classifier: Classifier,
        layer: LayerRecord,
        before: Weight | None,
        *,
        trainable: bool,
    ) -> Weight:
        cell = VariableCell(found.variable)
        plan = classifier.plan(
            ParameterRecord(found.name, layer, cell.dtype, trainable, _settings(found.variable))
        )
        require_current_graph(f"The weight {found.name!r}", cell.variable)
        master = before.master if before else None
        if plan.needs_master and master is None:
            # The core takes the stored value wherever it is not the master's rounding, so zeros will do.
            master = new_cell(cell.shape, "float32", strategy=self.strategy)
            if self._is_successor:  # But an optimizer's average starts from the master itself.
                master.load(cell.numpy())
        weight = self._weights[id(cell.variable)] = plan.weight(cell, master)
        self.variables[weight] = found.variable
        if before is not None:
            self.inherited[weight] = before
        return weight

    def variable_names(self) -> dict[int, str]:
        """Return the name of each variable that the models hold now, by the id of the TensorFlow variable."""
        return {key: found.name for key, found in Structure(self.roots).variables.items()}

    def _statuses(self) -> dict[int, _Status]:
        if all(isinstance(root, keras.Layer) for root in self.roots):  # Keras's own lists are quicker to get.
            variables = {id(unwrap(v)): v for root in self.roots for v in root.variables}
            trainable = {key for key, variable in variables.items() if variable.trainable}
        else:
            structure = Structure(self.roots)
            variables = {key: found.variable for key, found in structure.variables.items()}
            trainable = structure.trainable()
        return {
            key: _Status(key in self._weights or _is_weight(v), key in trainable, v.constraint)
            for key, v in variables.items()
        }

    def _trains(self, key: int, statuses: dict[int, _Status]) -> bool:
        """Keras does not list a plain TensorFlow variable, which then speaks for itself."""
        return bool((statuses.get(key) or self.variables[self._weights[key]]).trainable)

    def _frozen_in(self, statuses: dict[int, _Status]) -> frozenset[Weight]:
        return frozenset(
            w for key, w in self._weights.items() if w.trainable and not self._trains(key, statuses)
        )

    def check(self, *, buffers_too: bool) -> None:
        """Note which weights are frozen. Raise an AmpError if the strategy is another, or the models changed."""
        strategies.require_current(self.strategy)
        if self._checked is not None and self._checked.is_current():
            return
        self._checked = None
        now, then = self._statuses(), self._at_set_up
        for key, weight in self._weights.items():
            if not weight.trainable and self._trains(key, now):
                raise refusals.unfrozen(weight.name)
        for key, status in (now | then).items():
            if key in now and key in then:
                changed = (
                    now[key].is_weight != status.is_weight or now[key].constraint is not status.constraint
                )
            else:
                changed = status.is_weight or buffers_too
            if changed:
                gone = self._weights[key].name if key in self._weights else None
                raise refusals.model_changed(self.variable_names().get(key, gone))
        ids, self.trainable_layers = outline(self.roots)
        if buffers_too and (ids, keras_policies(self.layers)) != (self._layer_ids, self._keras_policies):
            raise refusals.model_changed(None)
        self.frozen = self._frozen_in(now)
        self._checked = self._snapshot() if buffers_too else None
