"""The private attributes of Keras's optimizers and of those in `tf.compat.v1.train`."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from ampbridge_tensorflow.private import swapped


def _lr_attribute(optimizer: Any) -> str:
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    return "_lr" if is_v1 and "_lr" in vars(optimizer) else "_learning_rate"


def lr_setting(optimizer: Any) -> Any:
    """Return the number, tensor, variable, schedule or function behind the learning rate, or None."""
    return vars(optimizer).get(_lr_attribute(optimizer))


def using_lr(optimizer: Any, lr: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    """Make an optimizer use this learning rate inside the block."""
    return swapped(optimizer, _lr_attribute(optimizer), lr)


@contextlib.contextmanager
def on_one_device(optimizer: Any, copies: Sequence[tuple[Any, tf.Variable]]) -> Iterator[None]:
    """Hide the strategy from a Keras optimizer, and put each plain variable into its Keras variable.

    The optimizer would otherwise sum the gradients across replicas a second time. Replica threads run one at
    a time, so no other replica sees the swap.
    """
    with contextlib.ExitStack() as stack:
        distribute_lib._push_per_thread_mode(distribute_lib._DefaultReplicaThreadMode())
        stack.callback(distribute_lib._pop_per_thread_mode)
        stack.enter_context(swapped(optimizer, "_distribution_strategy", tf.distribute.get_strategy()))
        for variable, local in copies:
            stack.enter_context(swapped(variable, "_value", local))
        yield


def v1_create_slots(optimizer: Any, variables: list[tf.Variable]) -> None:
    """Create the slots now. The first update, which would create them, comes after the initialiser has run."""
    optimizer._create_slots(variables)


def v1_without_slots(optimizer: Any) -> Any:
    """Return a copy of the optimizer that has no state yet."""
    twin = copy.copy(optimizer)
    twin._slots, twin._non_slot_dict = {}, {}
    return twin


def v1_shared_state(optimizer: Any) -> dict[str, tf.Variable]:
    """Return the variables that belong to no single weight, such as Adam's powers of beta."""
    return {name: variable for (name, _), variable in optimizer._non_slot_dict.items()}
