"""Variables and values under a distribution strategy.

Each replica runs the whole step on its own copy of every variable. So the step only reads and writes plain
variables, as it does on one device, and all communication between replicas is in `replicas.py`.
"""

import contextlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import tensorflow as tf

from ampbridge import AmpError, SettingError
from ampbridge_tensorflow.private.variables import DistributedVariable, replica_index

_SUPPORTED = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)


def copies_of(variable: Any) -> Sequence[tf.Variable]:
    """Return one plain variable for each of this process's replicas."""
    return variable.values if isinstance(variable, DistributedVariable) else (variable,)


def local(variable: Any) -> tf.Variable:
    """Return this replica's copy of a variable. Outside the replicas, that is the first copy."""
    return variable.values[replica_index()] if isinstance(variable, DistributedVariable) else variable


def strategy_of(variable: Any) -> Any:
    """Return the strategy that a variable was made under, or None."""
    return variable.distribute_strategy if isinstance(variable, DistributedVariable) else None


def common_strategy(variables: Mapping[str, Any]) -> Any:
    """Return the strategy that all these variables were made under, or None. Refuse a mixture."""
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
    """Refuse to run under another strategy, whose replicas would each update the weights on their own."""
    current = tf.distribute.get_strategy()
    if current is not strategy and current.num_replicas_in_sync > 1:
        raise SettingError(
            f"The model was not built under this {type(current).__name__}. Build it in `with strategy.scope():`."
        )


def in_replica() -> bool:
    """Whether the caller is inside `strategy.run`."""
    return bool(tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context())


def scope_of(strategy: Any) -> AbstractContextManager[Any]:
    """Return `strategy.scope()`, or a context that does nothing if the strategy is None."""
    if strategy is None:
        return contextlib.nullcontext()
    if in_replica():
        raise AmpError("Set up, save and load outside strategy.run. Only steps belong inside it.")
    return cast(AbstractContextManager[Any], strategy.scope())


def is_per_replica(value: object) -> bool:
    """Whether it holds one tensor for each replica."""
    return isinstance(value, tf.distribute.DistributedValues) and not isinstance(value, tf.Variable)
