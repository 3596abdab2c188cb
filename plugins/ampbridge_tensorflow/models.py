"""A run's view of its models: which variables are weights, which are buffers, and what the lists say."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import Buffer, Verdict, Weight
from ampbridge_tensorflow import private, strategies
from ampbridge_tensorflow.layers import is_norm
from ampbridge_tensorflow.region import Role
from ampbridge_tensorflow.structure import Found, Part, stored, structure_of
from ampbridge_tensorflow.tensors import HALF_TYPES, VariableCell, new_cell, require_current_graph

_GENERATORS = (keras.random.SeedGenerator, tf.random.Generator)


def _is_weight(variable: Any) -> bool:
    """Freezing a Keras layer leaves its TensorFlow variables trainable, which tells them from statistics."""
    return bool(stored(variable).dtype.is_floating and (variable.trainable or stored(variable).trainable))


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
            {f.name: stored(f.variable) for f in structure.variables.values() if _is_weight(f.variable)}
        )
        self.variables: dict[Weight, Any] = {}
        """As the models hold them."""
        self.buffers: list[Buffer] = []
        self.roles: dict[int, Role | None] = {}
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
        name, variable, owner = found.name, stored(found.variable), found.owner.thing
        if not isinstance(strategies.local(variable), private.Variable):
            raise SettingError(
                f"{name!r} is a {type(variable).__name__}, and only plain resource variables can be cast. "
                "Build the model with resource variables on, under a mirrored strategy or none."
            )
        if not _is_weight(found.variable):
            self._assign_role(variable, None)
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
        self._assign_role(variable, Role(half, None if callable(owner) else verdict))

    def _assign_role(self, variable: tf.Variable, role: Role | None) -> None:
        self.roles |= {id(copy): role for copy in (variable, *strategies.copies_of(variable))}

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
            return [id(stored(v)) for root in self._roots for v in root.weights if _is_weight(v)]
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
            new = [found.name for key, found in now.items() if key not in self.roles]
            gone = [w.name for w, variable in self.variables.items() if id(stored(variable)) not in now]
            name = next(iter(new + gone), "a buffer")
            raise AmpError(f"The model changed after set-up: {name!r} was added, built or replaced. {cure}")

    def frozen(self) -> tuple[bool, ...]:
        """Which weights are frozen now. A trace is only good while this stays the same."""
        return tuple(not variable.trainable for variable in self.variables.values())
