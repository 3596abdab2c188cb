"""Under `exact`, one call of a built-in recurrent layer or cell is one projection, with no rounding inside."""

import functools
import re
from typing import Any

import numpy as np
import tensorflow as tf

from ampbridge.backend import map_nested
from ampbridge_tensorflow.autocast import scope
from ampbridge_tensorflow.autocast.builtin import map_tensors
from ampbridge_tensorflow.autocast.context import AutocastContext
from ampbridge_tensorflow.private import Function
from ampbridge_tensorflow.state.cells import current_graph

_CALLS = re.compile(r"(tf_)?keras\.src\.\S+ (RNN|StackedRNNCells|(LSTM|GRU|SimpleRNN)(Cell)?)")


@functools.cache
def _is_stock(cls: type) -> bool:
    owner = next((base for base in cls.__mro__ if "call" in vars(base)), cls)
    return _CALLS.fullmatch(f"{owner.__module__} {owner.__name__}") is not None


def is_projection(layer: Any) -> bool:
    """Whether it is a recurrent layer or cell whose call runs only Keras's own LSTM, GRU or plain cells."""
    if not _is_stock(layer.__class__):
        return False
    return all(map(is_projection, [layer.cell] if hasattr(layer, "cell") else getattr(layer, "cells", ())))


def _as_tensor(context: AutocastContext, value: Any) -> Any:
    """Convert an array or a variable. A tensor is left as it is, with its Keras mask."""
    if isinstance(value, np.ndarray):
        return tf.constant(value)
    return value if isinstance(value, tf.Tensor) else context.widen(value)


def call(context: AutocastContext, original: Function, layer: Any, args: Any, kwargs: Any) -> Any:
    """Call such a layer with its inputs, states and weights rounded, and round its results."""
    home = current_graph()
    operands: dict[object, tf.Tensor] = {}

    def read(variable: tf.Variable) -> tf.Tensor:
        """Each time step gets the same tensor, so that their gradients are summed before they are rounded."""
        key = variable.ref()
        operand = operands[key] if key in operands else context.operand(context.working_copy(variable))
        if current_graph() is home:  # Keras runs the first step before it traces the loop.
            operands[key] = operand
        return operand

    def take(value: Any) -> Any:
        tensors = map_nested(lambda x: _as_tensor(context, x), value)
        return map_tensors(lambda x: context.operand(context.widen(x)), tensors)

    args, kwargs = take(args), {key: value if key == "mask" else take(value) for key, value in kwargs.items()}
    results = scope.call_in(context.uncast().entered(reader=read), original, layer, *args, **kwargs)
    rounded: dict[int, tf.Tensor] = {}

    def give(result: tf.Tensor) -> tf.Tensor:
        """A cell's output is its new state, whereas a layer's output and its final state are two results."""
        if id(result) not in rounded or hasattr(layer, "cell"):
            rounded[id(result)] = context.to_half(context.widen(result))
        return rounded[id(result)]

    return map_tensors(give, results)
