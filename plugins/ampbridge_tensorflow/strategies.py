"""Variables and values under a distribution strategy.

Each replica runs the whole step on its own copy of every variable, so all that the step reads or writes is
a plain variable, as it is on one device. Only `replicas.py` crosses from one replica to another.
"""

import contextlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from ampbridge import AmpError, SettingError
from ampbridge_tensorflow import private

_SUPPORTED = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)


def copies_of(variable: Any) -> Sequence[tf.Variable]:
    """One plain variable for each of this process's replicas."""
    return variable.values if isinstance(variable, private.DistributedVariable) else (variable,)


def local(variable: Any) -> tf.Variable:
    """This replica's copy; outside the replicas, the first."""
    if not isinstance(variable, private.DistributedVariable):
        return variable
    return variable.values[private.replica_index()]


def is_read_locally(variable: Any) -> bool:
    """A metric's variable is not: reading it may sum the replicas' copies."""
    return bool(variable.synchronization != tf.VariableSynchronization.ON_READ)


def strategy_of(variable: Any) -> Any:
    return variable.distribute_strategy if isinstance(variable, private.DistributedVariable) else None


def common_strategy(variables: Mapping[str, Any]) -> Any:
    """The strategy that all these variables were made under, or None."""
    strategy = next(filter(None, map(strategy_of, variables.values())), None)
    require_current(strategy)
    if strategy is None:
        return None
    if not isinstance(strategy, _SUPPORTED) or not tf.compat.v1.executing_eagerly_outside_functions():
        raise SettingError(
            f"The model was built under {type(strategy).__name__}. Use tf.distribute.MirroredStrategy or "
            "MultiWorkerMirroredStrategy, outside any v1 graph."
        )
    for name, variable in variables.items():
        if strategy_of(variable) is not strategy:
            raise SettingError(
                f"{name!r} was made outside the strategy's scope. Build the whole model in it."
            )
    return strategy


def require_current(strategy: Any) -> None:
    """Replicas of some other strategy would each update the weights on their own."""
    current = tf.distribute.get_strategy()
    if current is not strategy and current.num_replicas_in_sync > 1:
        raise SettingError(
            f"The model was not built under this {type(current).__name__}. Build it in `with strategy.scope():`."
        )


def in_replica() -> bool:
    """Whether this is inside `strategy.run`."""
    return bool(tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context())


def scope_of(strategy: Any) -> AbstractContextManager[Any]:
    if strategy is None:
        return contextlib.nullcontext()
    if in_replica():
        raise AmpError("Set up, save and load outside strategy.run. Only steps belong inside it.")
    scope: AbstractContextManager[Any] = strategy.scope()
    return scope


def is_per_replica(value: object) -> bool:
    return isinstance(value, tf.distribute.DistributedValues) and not isinstance(value, tf.Variable)


def _parts(value: Any) -> Sequence[Any]:
    return value.values if is_per_replica(value) else (value,)


def _pick(structure: Any, index: int) -> Any:
    return tf.nest.map_structure(lambda v: v.values[index] if is_per_replica(v) else v, structure)


@tf.autograph.experimental.do_not_convert
def seen_from_here(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A report's fields: in a replica its own; outside, what all agree on, and the mean of their losses."""
    if in_replica():
        return dict(_pick(dict(fields), private.replica_index()))
    merged = {name: value if name == "extras" else _pick(value, 0) for name, value in fields.items()}
    if is_per_replica(fields.get("loss")):
        losses = tf.stack(_parts(fields["loss"]))
        shares = tf.stack(_parts(fields.get("share", 1.0))) + tf.zeros_like(losses)
        total = tf.reduce_sum(tf.where(shares > 0, losses * shares, 0.0))
        merged["loss"] = tf.math.divide_no_nan(total, tf.reduce_sum(shares))
    return merged
