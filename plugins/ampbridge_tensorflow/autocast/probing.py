"""Showing each call of a layer to the probe of `amp.diagnose`. Keras has no hooks, and nor has a tensor."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ampbridge.backend import HALF_TYPES, Array, Probe, Side, Verdict
from ampbridge_tensorflow.autocast import halves, scope
from ampbridge_tensorflow.private import Function, functions, keras_models, tapes


class _Watch(NamedTuple):
    probe: Probe
    names: Mapping[int, str]
    verdicts: Mapping[int, Verdict]


class _Thread(threading.local):
    watch: _Watch | None = None


_thread = _Thread()


@contextlib.contextmanager
def watching(probe: Probe, names: Mapping[int, str], verdicts: Mapping[int, Verdict]) -> Iterator[None]:
    """Report the layers whose ids have `names`. A `tf.function` runs eagerly meanwhile, or it would hide them."""
    was_eager = tf.config.functions_run_eagerly()
    try:
        _thread.watch = _Watch(probe, names, verdicts)
        tf.config.run_functions_eagerly(True)
        yield
    finally:
        _thread.watch = None
        tf.config.run_functions_eagerly(was_eager)


def values_of(value: Any) -> Array | None:
    if not isinstance(value, tf.Tensor) or tf.is_symbolic_tensor(value) or not value.dtype.is_numeric:
        return None
    return np.asarray(value.numpy(), np.float32 if value.dtype.name in HALF_TYPES else None)


def probed(call: Function) -> Function:
    """Wrap a patched `__call__` of a class of layers."""

    @functools.wraps(call)
    def replacement(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = _thread.watch
        if (
            watch is None
            or id(layer) not in watch.names
            or not watch.probe.is_open
            or not tf.executing_eagerly()
        ):
            return call(layer, *args, **kwargs)
        probe, name = watch.probe, watch.names[id(layer)]
        probe.enter(name, layer, watch.verdicts.get(id(layer)) == "deny")
        args, kwargs = _shown(probe, "input", (args, kwargs))
        result = _shown(probe, "output", call(layer, *args, **kwargs))
        probe.leave(name)
        return result

    functions.hide_from_autograph(replacement)
    return replacement


def _shown(probe: Probe, side: Side, structure: Any) -> Any:
    """Return the structure with a stand-in for each tensor that has a gradient. The same tensor gets the same one."""
    taps: dict[int, tuple[tf.Tensor, list[Callable[[Array], None]]]] = {}

    def show(value: Any) -> Any:
        if (array := values_of(value)) is None or value.dtype.is_complex:
            return value
        see_gradient = probe.see(side, array)
        if not value.dtype.is_floating or not tapes.is_differentiated(value):
            return value
        if id(value) not in taps:
            receivers: list[Callable[[Array], None]] = []
            taps[id(value)] = scope.without_casting(_tapped, value, receivers), receivers
        taps[id(value)][1].append(see_gradient)
        return taps[id(value)][0]

    flat = tf.nest.flatten(structure)
    shown = [show(value) for value in flat]
    return _replaced(structure, {id(a): b for a, b in zip(flat, shown, strict=True) if a is not b})


def _replaced(structure: Any, taps: Mapping[int, tf.Tensor]) -> Any:
    """A container without any such tensor is passed on as it is, since a layer may fill it."""
    if not tf.nest.is_nested(structure):
        return taps.get(id(structure), structure)
    if not any(id(value) in taps for value in tf.nest.flatten(structure)):
        return structure
    if type(structure) in (list, tuple):
        return type(structure)([_replaced(item, taps) for item in structure])
    return tf.nest.map_structure(lambda value: taps.get(id(value), value), structure)


def _tapped(tensor: tf.Tensor, receivers: list[Callable[[Array], None]]) -> tf.Tensor:
    def backward(gradient: Any) -> list[Any]:
        if (array := values_of(gradient)) is not None:
            for see in receivers:
                see(array)
        return [gradient]

    copy = tapes.unrecorded(tf.raw_ops.Identity, input=tensor)
    tapes.record([copy], [tensor], backward)
    return keras_models.with_mask_of(tensor, halves.with_marks_of(tensor, copy))
