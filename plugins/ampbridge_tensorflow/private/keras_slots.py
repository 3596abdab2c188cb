"""The state of a Keras optimizer, and building it again for other variables, which Keras does not offer."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from keras.src.utils import tracking

from ampbridge_tensorflow.private import swapped
from ampbridge_tensorflow.private.keras_models import is_bookkeeping
from ampbridge_tensorflow.private.variables import KerasVariable

AVERAGES = "model_variables_moving_average"
"""The slot of `use_ema`."""


def _key(variable: Any) -> int:
    return id(variable.value if isinstance(variable, KerasVariable) else variable)


def _is_variable(value: object) -> bool:
    return isinstance(value, KerasVariable)


class State(NamedTuple):
    """An optimizer's attributes, and all its variables in the order in which Keras saves them."""

    attributes: dict[str, Any]
    variables: list[KerasVariable]

    @classmethod
    def of(cls, optimizer: Any) -> "State":
        """Return the optimizer's present state."""
        attributes = vars(optimizer).items()
        own = {
            name: value for name, value in attributes if name != "_tracker" and not name.startswith("_self_")
        }
        return cls(own, optimizer.variables)

    def put_into(self, optimizer: Any) -> None:
        """Make this the optimizer's state."""
        optimizer._tracker.stored_ids["variables"] = set(map(id, self.variables))
        # By assignment, so that `tf.train.Checkpoint` follows. It refuses a list that was changed in place.
        with tracking.DotNotTrackScope():
            for name, value in {**self.attributes, "_variables": list(self.variables)}.items():
                if value is not vars(optimizer).get(name):
                    setattr(optimizer, name, value)
        optimizer._tracker.config["variables"] = _is_variable, optimizer._variables

    @property
    def built_for(self) -> list[Any]:
        """The variables that it has slots for."""
        return list(self.attributes["_trainable_variables"])

    def columns(self) -> dict[str, list[Any]]:
        """Return the attributes that list one slot for each of `built_for`."""
        count = len(self.built_for)
        return {
            name: value
            for name, value in self.attributes.items()
            if isinstance(value, list) and len(value) == count and not is_bookkeeping(name)
        }

    def places(self) -> dict[int, int]:
        """Return the position of each of `built_for`, by the id of the TensorFlow variable."""
        return {_key(variable): place for place, variable in enumerate(self.built_for)}

    def slots(self, variables: Sequence[Any]) -> list[dict[str, KerasVariable]]:
        """Find each variable's slots by position. A slot's own name holds a layer name that Keras generated."""
        places, columns = self.places(), self.columns()
        rows = (
            {name.lstrip("_"): column[places[_key(v)]] for name, column in columns.items()} for v in variables
        )
        return [{name: slot for name, slot in row.items() if isinstance(slot, KerasVariable)} for row in rows]


def rebuilt(optimizer: Any, variables: list[Any], *, keep: bool) -> State:
    """Return the state that a built optimizer would have for these variables. The optimizer keeps its own.

    With `keep`, the state that it already has for them is part of the result.
    """
    old, twin = State.of(optimizer), object.__new__(type(optimizer))
    listed = list(old.variables)
    tracker = tracking.Tracker({"variables": (_is_variable, listed)})
    vars(twin).update(
        old.attributes, built=False, _trainable_variables_indices={}, _variables=listed, _tracker=tracker
    )
    twin.build(variables)
    new = State.of(twin)
    for name, value in new.attributes.items():
        if isinstance(value, list | dict) and value is not old.attributes.get(name):
            new.attributes[name] = list(value) if isinstance(value, list) else dict(value)
    # Keras starts `use_ema`'s averages from the weights at its very first step only.
    for average, variable in zip(new.columns().get(f"_{AVERAGES}", ()), variables, strict=False):
        if average is not None:
            average.assign(variable)
    kept = _take_over(old, new) if keep else {}
    remade = {id(slot) for column in old.columns().values() for slot in column} | set(map(id, kept.values()))
    from_constructor = [variable for variable in old.variables if id(variable) not in remade]
    from_build = [kept.get(id(variable), variable) for variable in new.variables[len(old.variables) :]]
    return State(new.attributes, from_constructor + from_build)


def _take_over(old: State, new: State) -> dict[int, KerasVariable]:
    """Put the old variables in the places of their new counterparts, and return them by those ones' ids."""
    kept = {}

    def restore(holder: Any, key: Any, before: Any) -> None:
        now = holder[key]
        both = isinstance(now, KerasVariable) and isinstance(before, KerasVariable)
        if both and now is not before and now.shape == before.shape:
            holder[key] = kept[id(now)] = before

    old_places, old_columns = old.places(), old.columns()
    for name, column in new.columns().items():
        for key, place in new.places().items():
            if key in old_places and name in old_columns:
                restore(column, place, old_columns[name][old_places[key]])
    for name, value in list(new.attributes.items()):
        before = old.attributes.get(name)
        restore(new.attributes, name, before)  # Such as Nadam's product of momenta.
        if isinstance(value, dict) and isinstance(before, dict) and not is_bookkeeping(name):
            for key in list(value):
                restore(value, key, before.get(key))
    return kept


def share_decay_exemption(optimizer: Any, variable: Any, master: Any) -> None:
    """If `exclude_from_weight_decay` names a half variable, make it name that variable's master too."""
    listed = getattr(optimizer, "_exclude_from_weight_decay", None)
    if listed is None:
        return
    pattern = optimizer._exclude_from_weight_decay_pattern
    if optimizer._var_key(variable) in listed or (pattern is not None and pattern.search(variable.name)):
        listed.add(optimizer._var_key(master))


def averages_by_variable(optimizer: Any) -> AbstractContextManager[None]:
    """Inside the block, `use_ema` writes each average into its own variable at the end of `fit`.

    Keras pairs them with the model's trainable weights by position, which is wrong once a layer is frozen.
    """
    if not getattr(optimizer, "use_ema", False):
        return contextlib.nullcontext()
    finalize = optimizer.finalize_variable_values
    return swapped(optimizer, "finalize_variable_values", lambda _: finalize(State.of(optimizer).built_for))
