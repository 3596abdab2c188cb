"""Noticing within microseconds that nothing in some Keras models has changed. Listing them anew takes far longer."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import keras

from ampbridge_tensorflow.private import keras_models
from ampbridge_tensorflow.private.variables import KerasVariable

_MEMBERS = operator.attrgetter(*keras_models.TRACKING_LISTS)
_OF_LAYER = operator.attrgetter("_trainable", "_dtype_policy")
_OF_VARIABLE = operator.attrgetter("_trainable", "_constraint", "_value")
_OF_GENERATOR = operator.attrgetter("state")


def _is_like(base: type, cls: type) -> bool:
    """Whether a class keeps the properties of one of Keras's that read the attributes above."""
    names = ("constraint", "dtype_policy", "trainable", "variables")
    return issubclass(cls, base) and all(
        getattr(cls, n) is getattr(base, n) for n in names if hasattr(base, n)
    )


class Snapshot:
    """Which layers and variables some models hold, and the settings of those that a trace depends on.

    Args:
        models: The models. Unless they are Keras's and list their variables as Keras does, it is never current.
        others: Further layers and variables to watch, which Keras may not list.
    """

    def __init__(self, models: Sequence[Any], others: Sequence[Any] = ()) -> None:
        self._then: list[Any] | None = None
        if not all(isinstance(model, keras.Layer) for model in models):
            return
        layers = chain(*map(keras_models.all_layers, models), others)
        self._layers = list({id(x): x for x in layers if isinstance(x, keras.Layer)}.values())
        variables = chain(
            *(model.variables for model in models), (x for x in others if isinstance(x, KerasVariable))
        )
        self._variables = list({id(x): x for x in variables}.values())
        self._generators = [generator for layer in self._layers for generator in layer._seed_generators]
        if all(_is_like(keras.Layer, cls) for cls in set(map(type, self._layers))) and all(
            _is_like(KerasVariable, cls) for cls in set(map(type, self._variables))
        ):
            self._then = self._now()

    def _now(self) -> list[Any]:
        # Each layer comes before its members, so one that moves to the next layer is noticed.
        members = (chain((layer,), *_MEMBERS(layer)) for layer in self._layers)
        settings = chain(map(_OF_LAYER, self._layers), map(_OF_VARIABLE, self._variables))
        return [*chain.from_iterable(chain(members, settings)), *map(_OF_GENERATOR, self._generators)]

    def is_current(self) -> bool:
        """Whether all of that is surely as it was."""
        if self._then is None:
            return False
        now = self._now()
        return len(now) == len(self._then) and all(map(operator.is_, now, self._then))
