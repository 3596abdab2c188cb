"""Some models of one framework, with or without a run, as the porting tools handle them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import HALF_TYPES, Array, Framework, refusals
from ampbridge.backend.discovery import plugins
from ampbridge.mixed_precision import MixedPrecision
from ampbridge.spec.errors import SettingError
from ampbridge.spec.policy import Policy
from ampbridge.training.generators import save_generators
from ampbridge.training.model_state import ModelState
from ampbridge.training.state import RunState


class Subject:
    """If a run holds the models, their tensors are its masters. `caller` is the public function, for messages."""

    def __init__(self, given: Any, caller: str) -> None:
        if isinstance(given, MixedPrecision):
            self.models, runs = given.models, [given] if given.is_running else []
        else:
            self.models = tuple(given) if isinstance(given, list | tuple) and given else (given,)
            # Only under O2 can a run hold other values than the model's own.
            runs = [run for run in runs_of(self.models) if run.policy.casting.half_weights]
        if runs and runs[0].awaits_update:
            raise refusals.update_missing(caller)
        framework = plugins().for_models(self.models)
        self.framework = framework.name
        self.state = runs[0].model_state if runs else _inspect(framework, self.models, caller)
        if not self.state.names():
            raise SettingError(
                "One of the models has no weights. Build it first, by running a batch through it."
            )

    def tensors(self, value: Any) -> Any:
        """The value with a tensor in the place of each array, also inside lists, tuples and mappings."""
        if isinstance(value, Mapping):
            return {key: self.tensors(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.tensors, value))
        if not isinstance(value, np.ndarray):
            return value
        return self.state.backend.tensor_of(value.astype(np.float32) if value.dtype == np.float64 else value)

    def rewrite(self, values: Mapping[str, Array]) -> None:
        """Write those of the values that the tensors do not hold already."""
        changed = [n for n, value in values.items() if self.state.read([n])[n].tobytes() != value.tobytes()]
        if changed:
            self.state.write({name: values[name] for name in changed})

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """At the end of this context every tensor and every random generator is as it was."""
        before, restore_generators = self.state.read(self.state.names()), save_generators(self.state.backend)
        try:
            yield
        finally:
            self.rewrite(before)
            restore_generators()


def runs_of(models: Sequence[Any]) -> list[MixedPrecision]:
    return [run for run in MixedPrecision.running() if list(map(id, run.models)) == list(map(id, models))]


def as_arrays(value: Any) -> Any:
    """The value with an array in the place of each framework's tensor."""
    if isinstance(value, Mapping):
        return {key: as_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(as_arrays, value))
    return np.asarray(value) if hasattr(value, "__array__") else value


def _inspect(framework: Framework, models: Sequence[Any], caller: str) -> ModelState:
    """A backend takes only weights that its policy could train, so look for a policy that fits the models."""
    plain, errors = Policy("float32", arithmetic="exact"), []
    halves = (Policy(dtype, level="O2", master_weights=False) for dtype in HALF_TYPES)
    for policy in (plain, Policy("float32"), *halves):
        try:
            state = RunState(framework.backend(models, policy), Policy("float32"))
        except SettingError as error:
            errors.append(error)
        else:
            break
    else:
        cure = " If it is being trained, you can also pass its MixedPrecision in its place."
        raise SettingError(
            f"{caller} cannot use this model. {errors[1]}{cure * (caller == 'copy_weights')}"
        ) from errors[1]
    return (ModelState if policy.dtype == "float32" else _HalfModelState)(lambda: state)


class _HalfModelState(ModelState):
    """Models that came in half and have no run. Only an installed backend can write to their weights."""

    def write(self, values: Mapping[str, Array]) -> None:
        weights = {weight.name: weight for weight in self.backend.weights}
        every = self.read(weights.keys() - values.keys()) | dict(values)
        self.backend.install()
        self.backend.restore({weight: every[name] for name, weight in weights.items()})
        super().write({name: value for name, value in values.items() if name not in weights})
