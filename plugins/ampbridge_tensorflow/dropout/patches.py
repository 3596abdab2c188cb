"""The patches by which the dropout of TensorFlow, Keras and tf-keras takes seeded masks under autocast."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ampbridge import AmpError
from ampbridge.backend import float32_setting
from ampbridge_tensorflow.autocast import scope
from ampbridge_tensorflow.autocast.patching import Patches
from ampbridge_tensorflow.compiling import in_v1_graph
from ampbridge_tensorflow.dropout import drawing, seeding
from ampbridge_tensorflow.dropout.seeding import Seeding
from ampbridge_tensorflow.private import Function, Target, functions, keras_models, legacy_keras, targets

_ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_SATURATION = -1.7580993408473766
"""SELU's lower bound, which alpha dropout gives a dropped element."""


def _seeding_for(rate: Any) -> Seeding | None:
    """Return what a dropout at this rate draws from, or None if it is left to the framework."""
    current = seeding.thread.seeding
    if current is None or (scope.thread.context is None and scope.thread.policy is None):
        return None
    if not (0 < float(rate) <= 1 if isinstance(rate, numbers.Real) else tf.is_tensor(rate)):
        return None
    if current.unsupported is not None:
        raise AmpError(
            f"Dropout inside {current.unsupported} cannot be seeded. Move it outside, or leave seed out of "
            "the policy."
        )
    if not current.is_here():
        return None
    if in_v1_graph():
        raise AmpError(
            "A v1 graph would give seeded dropout the same masks in every run of this autocast block. Use "
            "amp.step, or put the block in a tf.function."
        )
    return current


def _drop(original: Callable[[], Any], x: Any, rate: Any, noise_shape: Any) -> Any:
    if not isinstance(rate, numbers.Real) and tf.is_tensor(rate) and tf.executing_eagerly():
        rate = float(rate.numpy())
    current = _seeding_for(rate)
    if current is None:
        return original()
    x = tf.convert_to_tensor(x)
    if not x.dtype.is_floating:
        return original()
    rate = rate if tf.is_tensor(rate) else float(rate)
    keeps, scale = scope.without_casting(drawing.kept, current, x, rate, noise_shape)
    factor = tf.cast(scale, x.dtype) if tf.is_tensor(scale) else tf.convert_to_tensor(scale, x.dtype)
    dropped = tf.where(keeps, x * factor, tf.convert_to_tensor(0.0, x.dtype))
    dropped.set_shape(x.shape)
    return dropped


def _tensorflow(original: Function, x: Any, rate: Any, noise_shape: Any, **rest: Any) -> Any:
    """A stateless dropout is left alone, because its caller's seed or sampler says which mask it wants."""
    stock = functools.partial(original, x, rate, noise_shape, **rest)
    is_refused = isinstance(rate, numbers.Real) and rate == 1
    return stock() if is_refused or rest["default_name"] != "dropout" else _drop(stock, x, rate, noise_shape)


def _keras(original: Function, inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Any:
    return _drop(lambda: original(inputs, rate, noise_shape, seed), inputs, rate, noise_shape)


def _legacy(original: Function, generator: Any, inputs: Any, rate: Any, noise_shape: Any = None) -> Any:
    return _drop(lambda: original(generator, inputs, rate, noise_shape), inputs, rate, noise_shape)


def _alpha(original: Function, layer: Any, inputs: Any, training: Any = None) -> Any:
    def dropped() -> tf.Tensor:
        current = _seeding_for(layer.rate)
        if current is None:
            return original(layer, inputs, training=True)
        x, rate = tf.convert_to_tensor(inputs), float32_setting(layer.rate)
        keeps, _ = scope.without_casting(drawing.kept, current, x, rate, layer.noise_shape)
        gain = ((1 - rate) * (1 + rate * _SATURATION**2)) ** -0.5
        return (
            tf.where(keeps, x, tf.convert_to_tensor(_SATURATION, x.dtype)) * gain - gain * _SATURATION * rate
        )

    if not 0 < layer.rate < 1:
        return original(layer, inputs, training=training)
    if legacy_keras.is_layer(layer):
        return legacy_keras.in_training(dropped, inputs, training)
    return dropped() if training else inputs


def _attention(cls: Any, original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`original` is inherited, and another patch may replace that at any time."""
    with seeding.noting(in_attention=True):
        return super(cls, layer).__call__(*args, **kwargs)


def _rnn(
    original: Function,
    layer: Any,
    sequences: Any,
    initial_state: Any = None,
    mask: Any = None,
    training: Any = False,
) -> Any:
    with seeding.noting(in_evaluated_rnn=not training):
        return original(layer, sequences, initial_state, mask, training)


def _cell_mask(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Keras makes a cell's masks in evaluation too, where they go unused and must take no site."""
    current = seeding.thread.seeding
    call = functools.partial(original, *args, **kwargs)
    return seeding.unseeded(call) if current is not None and current.in_evaluated_rnn else call()


def _vectorized(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with seeding.noting(unsupported="tf.vectorized_map, or a TimeDistributed layer of unknown length,"):
        return original(*args, **kwargs)


def _by(action: Function) -> Callable[[Function], Function]:
    """Turn `action(original, *arguments)` into a patch."""

    def replace(original: Function) -> Function:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return action(original, *args, **kwargs)

        functions.hide_from_autograph(replacement)
        return replacement

    return replace


def patches() -> Patches:
    """Return what an autocast block replaces in a seeded pass."""
    attention = (*keras_models.layer_classes(*_ATTENTION), *legacy_keras.attention_classes())
    alpha = (*keras_models.layer_classes("AlphaDropout"), *legacy_keras.alpha_dropout_classes())
    actions: dict[Target, Function] = {
        targets.DROPOUT: _tensorflow,
        targets.KERAS_DROPOUT: _keras,
        **dict.fromkeys(targets.KERAS_CELL_MASKS, _cell_mask),
        targets.TRACE_TO_VECTORIZE: _vectorized,
        (keras.layers.RNN, "call"): _rnn,
        **{(cls, "dropout"): _legacy for cls in legacy_keras.generator_classes()},
        **{(cls, "call"): _alpha for cls in alpha},
        **{(cls, "__call__"): functools.partial(_attention, cls) for cls in attention},
    }
    return {target: _by(action) for target, action in actions.items()}
