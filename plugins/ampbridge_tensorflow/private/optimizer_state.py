"""The private attributes of Keras's optimizers and of those in `tf.compat.v1.train`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib


def lr_setting(optimizer: Any) -> Any:
    """Return the variable, schedule or function behind a Keras optimizer's current `learning_rate`."""
    return optimizer._learning_rate


def set_lr_setting(optimizer: Any, setting: Any) -> None:
    """Replace what `lr_setting` returns, without Keras tracking the new value."""
    vars(optimizer)["_learning_rate"] = setting


def built_for(optimizer: Any) -> list[Any]:
    """Return the variables that a Keras optimizer has state for, in the order of its slots."""
    return list(optimizer._trainable_variables)


@contextlib.contextmanager
def on_one_device(optimizer: Any, copies: Sequence[tuple[Any, tf.Variable]]) -> Iterator[None]:
    """Hide the strategy from a Keras optimizer, and put each plain variable into its Keras variable.

    The optimizer would otherwise sum the gradients across replicas a second time. Replica threads run one at
    a time, so no other replica sees the swap.
    """
    strategy, mirrored = optimizer._distribution_strategy, [(v, v._value) for v, _ in copies]
    distribute_lib._push_per_thread_mode(distribute_lib._DefaultReplicaThreadMode())
    try:
        vars(optimizer)["_distribution_strategy"] = tf.distribute.get_strategy()
        for variable, copy in copies:
            variable._value = copy
        yield
    finally:
        for variable, value in mirrored:
            variable._value = value
        vars(optimizer)["_distribution_strategy"] = strategy
        distribute_lib._pop_per_thread_mode()


def v1_lr_attribute(optimizer: Any) -> str | None:
    """Return the name of the attribute that holds a v1 optimizer's learning rate, if it has one."""
    return next((name for name in ("_lr", "_learning_rate") if name in vars(optimizer)), None)


def v1_create_slots(optimizer: Any, variables: list[tf.Variable]) -> None:
    """Create the slots now. The first update, which would create them, comes after the initialiser has run."""
    optimizer._create_slots(variables)


def v1_shared_state(optimizer: Any) -> dict[str, tf.Variable]:
    """Return the variables that belong to no single weight, such as Adam's powers of beta."""
    return {name: variable for (name, _), variable in optimizer._non_slot_dict.items()}
