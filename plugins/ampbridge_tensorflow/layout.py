"""Keras's built-in layers in the common layout."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from ampbridge.backend import Array, Description, Piece, Shape, join_names
from ampbridge_tensorflow.autocast import scope
from ampbridge_tensorflow.model import Models
from ampbridge_tensorflow.private import keras_models, swapped
from ampbridge_tensorflow.state.cells import unwrap

_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D, *_TRANSPOSED, *_DEPTHWISE, *_SEPARABLE)
_CHANNEL_NORMS = (layers.BatchNormalization, layers.GroupNormalization)
_RMS_NORMS = keras_models.layer_classes("RMSNormalization")
_NORMS = (*_CHANNEL_NORMS, layers.LayerNormalization, *_RMS_NORMS)
_RECORDED = (layers.Dense, layers.EinsumDense, layers.Embedding, *_CONVOLUTIONS, *_NORMS)
_ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention)
_CELLS = {layers.LSTMCell: "lstm", layers.GRUCell: "gru", layers.SimpleRNNCell: "rnn"}
_BOOKKEEPING = ("name", "trainable", "dtype", "data_format", "seed")
_PADS = (layers.ZeroPadding1D, layers.ZeroPadding2D, layers.ZeroPadding3D)


def _layers(models: Models) -> Iterator[tuple[str, Any, dict[str, float]]]:
    """Yield each layer with its name and its attention's settings. A recurrent cell takes its layer's name."""
    by_path = dict(models.layers)
    for path, layer in by_path.items():
        above, _, leaf = path.rpartition(".")
        holder = by_path.get(above) if path else None
        if isinstance(holder, _ATTENTION) and leaf.endswith("_dense"):
            heads = holder.num_heads if isinstance(holder, _ATTENTION[0]) else holder.num_query_heads
            yield join_names(above, leaf.removesuffix("_dense")), layer, {"heads": heads}
        else:
            yield above if isinstance(holder, layers.RNN) and layer is holder.cell else path, layer, {}


def pieces(models: Models) -> Sequence[Piece]:
    """Describe every weight and floating-point buffer of the models in the common layout."""
    names = models.variable_names()
    found = Description(list(models.variables), models.buffers, lambda v: names.get(id(unwrap(v))))
    for name, layer, settings in _layers(models):
        found.visit(name)
        if isinstance(layer, layers.Flatten) and layer.data_format == "channels_first":
            found.reorders(True)  # It moves the channels last before it flattens.
        elif isinstance(layer, layers.Permute):
            found.reorders(None)
        elif isinstance(layer, _PADS):
            found.pads()
        elif isinstance(layer, keras.Layer) and layer.built:
            # If a subclass lacks its built-in parent's variables, those that it has stay undescribed.
            with contextlib.suppress(AttributeError):
                _describe(found, name, layer, settings)
    return found.pieces()


def _describe(found: Description, name: str, layer: Any, settings: dict[str, float]) -> None:
    if isinstance(layer, layers.Dense):
        found.linear(name, layer.kernel, layer.bias, out_first=False, settings=settings)
    elif isinstance(layer, layers.EinsumDense):
        if matrix := _as_matrix(layer):
            view, out_first, _ = matrix
            axes = (1, 0) if out_first else None
            found.reorders(None)
            found.add(name, "linear", "weight", layer.kernel, view, axes=axes, settings=settings)
            found.add(name, "linear", "bias", layer.bias, (view[not out_first],), settings=settings)
    elif isinstance(layer, _SEPARABLE):
        _convolution(found, join_names(name, "depthwise"), layer, layer.depthwise_kernel, None, True)
        _convolution(found, join_names(name, "pointwise"), layer, layer.pointwise_kernel, layer.bias, False)
    elif isinstance(layer, _CONVOLUTIONS):
        _convolution(found, name, layer, layer.kernel, layer.bias, isinstance(layer, _DEPTHWISE))
    elif isinstance(layer, layers.Embedding):
        found.embedding(name, layer.embeddings)
    elif isinstance(layer, _NORMS):
        _norm(found, name, layer)
    elif isinstance(layer, tuple(_CELLS)):
        _recurrent(found, name, layer)


def _as_matrix(layer: Any) -> tuple[Shape, bool, int] | None:
    """Return an einsum kernel's shape as a matrix, whether its outputs come first, and their number of axes.

    Return None unless the equation maps the input's last axes to the output's last axes, each in their order.
    """
    operands, result = layer.equation.replace(" ", "").split("->")
    given, kernel = operands.split(",")
    inputs, outputs = ("".join(c for c in kernel if c in side) for side in (given, result))
    in_order = given.endswith(inputs) and result.endswith(outputs)
    if not (inputs and outputs and in_order and kernel in (inputs + outputs, outputs + inputs)):
        return None
    out_first, shape = kernel.startswith(outputs), tuple(layer.kernel.shape)
    cut = len(outputs if out_first else inputs)
    return (math.prod(shape[:cut]), math.prod(shape[cut:])), out_first, len(outputs)


def _convolution(found: Description, name: str, layer: Any, kernel: Any, bias: Any, depthwise: bool) -> None:
    *window, inputs, outputs = kernel.shape
    pointwise, ones = isinstance(layer, _SEPARABLE) and not depthwise, [1] * len(window)
    if layer.padding == "causal":  # Other frameworks need a padding layer for this.
        found.pads()
    found.convolution(
        name,
        kernel,
        bias,
        transposed=isinstance(layer, _TRANSPOSED),
        stride=ones if pointwise else layer.strides,
        dilation=ones if pointwise else layer.dilation_rate,
        padding=layer.padding,
        groups=inputs if depthwise else getattr(layer, "groups", 1),
        channels_last=layer.data_format == "channels_last",
        window_first=(*window, 1, inputs * outputs) if depthwise else (*window, inputs, outputs),
    )


def _norm(found: Description, name: str, layer: Any) -> None:
    tensors = [getattr(layer, leaf, None) for leaf in ("gamma", "beta", "moving_mean", "moving_variance")]
    if isinstance(layer, _RMS_NORMS):
        found.norm(name, "rms_norm", (layer.scale,), epsilon=layer.epsilon)
    elif isinstance(layer, layers.BatchNormalization):
        found.norm(name, "batch_norm", tensors, epsilon=layer.epsilon, momentum=layer.momentum)
    elif isinstance(layer, layers.GroupNormalization):
        found.norm(name, "group_norm", tensors, epsilon=layer.epsilon, groups=layer.groups)
    else:
        found.norm(name, "layer_norm", tensors, epsilon=layer.epsilon)


def _recurrent(found: Description, name: str, cell: Any) -> None:
    kind = next(kind for cls, kind in _CELLS.items() if isinstance(cell, cls))
    if kind == "gru" and not cell.reset_after:  # Another formula than torch's and Paddle's.
        kind = "gru_reset_before"
    functions = {
        "activation": cell.activation,
        "gate_activation": getattr(cell, "recurrent_activation", None),
    }
    settings = {key: getattr(f, "__name__", type(f).__name__) for key, f in functions.items() if f}
    gates = {"reset_": 1, "update_": 0, "new_": 2} if kind.startswith("gru") else {"": 0}
    biases = ("bias", "recurrent_bias") if kind == "gru" else ("bias",)
    for gate, part in gates.items():
        rest: dict[str, Any] = {"part": part, "parts": len(gates), "settings": settings}
        found.matrix(name, kind, f"{gate}weight", cell.kernel, False, **rest)
        found.matrix(name, kind, f"{gate}recurrent_weight", cell.recurrent_kernel, False, **rest)
        for row, role in enumerate(biases):
            rest |= {"part": row * len(gates) + part, "parts": len(biases) * len(gates)}
            found.add(name, kind, gate + role, cell.bias, None, **rest)


def call_model(model: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call a model for inference. One that takes all its inputs as one list or dict is given that."""
    names = list(inspect.signature(getattr(model, "call", model)).parameters)
    inputs = [name for name in names if name not in ("training", "kwargs")]
    takes_one = (
        isinstance(model, keras.Sequential) or getattr(model, "inputs", None) is not None or len(inputs) == 1
    )
    if takes_one and (len(args) > 1 or (keywords and list(keywords) != inputs)) and "args" not in inputs:
        args, keywords = [dict(keywords) or list(args)], {}
    return model(*args, **keywords, **({"training": False} if "training" in names else {}))


def layer_text(layer: Any) -> str:
    """Return a layer's class, with those entries of its configuration that can change its result."""
    try:
        config = layer.get_config() if isinstance(layer, keras.Layer) else {}
    except (NotImplementedError, TypeError, ValueError):  # A user's layer need not be serialisable.
        config = {}
    plain = {key: value for key, value in config.items() if isinstance(value, float | int | str | tuple)}
    shown = [f"{key}={value!r}" for key, value in plain.items() if key not in _BOOKKEEPING]
    return f"{type(layer).__name__}({', '.join(shown)})"


def _channels_first(layer: Any, output: Array) -> Array:
    if isinstance(layer, _CONVOLUTIONS) and layer.data_format == "channels_last":
        return np.moveaxis(output, -1, 1)
    if isinstance(layer, _CHANNEL_NORMS) and output.ndim > 2:
        return np.moveaxis(output, layer.axis, 1)
    if isinstance(layer, layers.EinsumDense) and (matrix := _as_matrix(layer)):
        return output.reshape(*output.shape[: -matrix[2]], -1)
    return output


def _watching(name: str, layer: Any, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
    """Wrap a layer to report its output, since Keras has no forward hooks.

    The output is taken before the layer's activation, which is a separate layer in other frameworks.
    """

    def show(output: Any) -> Any:
        if isinstance(output, tf.Tensor) and not tf.is_symbolic_tensor(output):
            value = np.array(output, None if output.dtype == tf.float64 else np.float32)
            scope.call_in(None, keep, name, _channels_first(layer, value))
        return output

    call, activation = layer.call, getattr(layer, "activation", None)
    if activation is None:
        return swapped(layer, "call", wraps(call)(lambda *args, **kwargs: show(call(*args, **kwargs))))
    return swapped(layer, "activation", wraps(activation)(lambda x: activation(show(x))))


@contextlib.contextmanager
def capture(models: Models, keep: Callable[[str, Array], None]) -> Iterator[None]:
    """Inside the block, pass each built-in layer's name and output to `keep`, with channels first."""
    with contextlib.ExitStack() as watches:
        for name, layer, _ in _layers(models):
            if isinstance(layer, _RECORDED):
                seen_as = join_names(name, "pointwise") if isinstance(layer, _SEPARABLE) else name
                watches.enter_context(_watching(seen_as, layer, keep))
        yield
