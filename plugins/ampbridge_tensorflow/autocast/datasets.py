"""Keeping `tf.data` out of `exact` arithmetic. An input pipeline is no part of the model, and outlives the block.

Its functions are traced without autocast, so they need float32 where the block has float64.
"""

import inspect
from typing import Any

import tensorflow as tf

from ampbridge.backend import Casting
from ampbridge_tensorflow.autocast import scope
from ampbridge_tensorflow.autocast.context import AutocastContext
from ampbridge_tensorflow.autocast.exact import is_widened, narrowed
from ampbridge_tensorflow.autocast.patching import Patches
from ampbridge_tensorflow.private import Function, functions, targets


class _Pipeline(AutocastContext):
    """Casts nothing, except that a tensor which a function captures from the block is float32 again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.narrow_types = ()

    def widen(self, value: Any) -> Any:
        return narrowed(super().widen(value))


@scope.under_autocast
def _call_method(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_widened, tf.nest.flatten((args, kwargs)))):
        args, kwargs = tf.nest.map_structure(narrowed, (args, kwargs))
    return original(*args, **kwargs)


def _wrap_function(original: Function) -> Function:
    def wrap(wrapper: Any, func: Function, *args: Any, **kwargs: Any) -> None:
        converts = not functions.is_autograph_off()

        def traced(*elements: Any) -> Any:
            context = _Pipeline(Casting("float32"), {}, {})
            return scope.call_in(context, functions.with_autograph(func, always=converts), *elements)

        functions.hide_from_autograph(traced)
        scope.call_in(None, original, wrapper, traced if scope.thread.open else func, *args, **kwargs)

    return wrap


PATCHES: Patches = {
    targets.WRAP_DATASET_FUNCTION: _wrap_function,
    **{
        (tf.data.Dataset, name): _call_method
        for name in vars(tf.data.Dataset)
        if not name.startswith("_") and inspect.isfunction(getattr(tf.data.Dataset, name))
    },
}
