"""Paddle's built-in layers in the layout that all frameworks share."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ampbridge.backend import Array, Description, Piece, join_names
from ampbridge_paddle.autocast import interception
from ampbridge_paddle.model import Models
from ampbridge_paddle.private.eager import layer_setting, own_parameters
from ampbridge_paddle.state import to_numpy

_TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
_CONVOLUTIONS = (nn.Conv1D, nn.Conv2D, nn.Conv3D, *_TRANSPOSED)
_BATCH_NORMS = (nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm)
_INSTANCE_NORMS = (nn.InstanceNorm1D, nn.InstanceNorm2D, nn.InstanceNorm3D)
_NORMS = (*_BATCH_NORMS, *_INSTANCE_NORMS, nn.LayerNorm, nn.GroupNorm)
_STACKS = {nn.LSTM: "lstm", nn.GRU: "gru", nn.SimpleRNN: "rnn"}
_CELLS = {nn.LSTMCell: "lstm", nn.GRUCell: "gru", nn.SimpleRNNCell: "rnn"}
_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "output"}


def _channels_last(layer: Any) -> bool:
    return str(layer_setting(layer, "data_format") or layer_setting(layer, "data_layout")).endswith("C")


def _layers(models: Models) -> Iterator[tuple[str, Any, dict[str, float]]]:
    """Yield each layer's name, the layer, and the settings of the attention layer that it is part of.

    The cells inside a recurrent layer are left out, because that layer is described as a whole.
    """
    projections: dict[int, tuple[str, dict[str, float]]] = {}
    inner: set[int] = set()
    time_first: set[int] = set()
    for key, (path, *_) in models.paths.items():
        layer = models.layers[key]
        if isinstance(layer, nn.MultiHeadAttention):
            for attribute, which in _PROJECTIONS.items():
                heads: dict[str, float] = {"heads": layer.num_heads}
                projections[id(getattr(layer, attribute, None))] = join_names(path, which), heads
        elif isinstance(layer, nn.LSTM | nn.GRU | nn.SimpleRNN):
            inner.update(map(id, layer.sublayers()))
        elif isinstance(layer, nn.RNN | nn.BiRNN) and layer.time_major:
            time_first.update(map(id, layer.children()))
        if key not in inner:
            name, settings = projections.get(key, (path, {"time_first": True} if key in time_first else {}))
            yield name, layer, settings


def pieces(models: Models) -> Sequence[Piece]:
    names: dict[int, str] = {}
    for key, (path, *_) in models.paths.items():
        for leaf, tensor in own_parameters(models.layers[key]).items():
            names.setdefault(id(tensor), join_names(path, leaf))
    found = Description(list(models.parameters), models.buffers, lambda tensor: names.get(id(tensor)))
    for name, layer, settings in _layers(models):
        found.visit(name)
        weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
        if isinstance(layer, nn.Linear):
            found.linear(name, weight, bias, out_first=False, settings=settings)
        elif isinstance(layer, _CONVOLUTIONS):
            _convolution(found, name, layer)
        elif isinstance(layer, nn.Embedding):
            found.embedding(name, weight, layer_setting(layer, "padding_idx"), pads_with_zeros=True)
        elif isinstance(layer, _NORMS):
            _norm(found, name, layer, weight, bias)
        elif isinstance(layer, (*_STACKS, *_CELLS)):
            _recurrent(found, name, layer, settings)
        elif isinstance(layer, nn.Pad1D | nn.Pad2D | nn.Pad3D | nn.ZeroPad2D):
            found.pads()
    return found.pieces()


def _convolution(found: Description, name: str, layer: Any) -> None:
    padding = layer_setting(layer, "padding")
    found.convolution(
        name,
        layer.weight,
        layer.bias,
        transposed=isinstance(layer, _TRANSPOSED),
        stride=layer_setting(layer, "stride"),
        dilation=layer_setting(layer, "dilation"),
        padding=padding if isinstance(padding, str) else np.ravel(padding).tolist(),
        padding_mode=layer_setting(layer, "padding_mode"),
        groups=layer_setting(layer, "groups"),
        channels_last=_channels_last(layer),
    )


def _norm(found: Description, name: str, layer: Any, weight: Any, bias: Any) -> None:
    epsilon = layer_setting(layer, "epsilon")
    if isinstance(layer, _BATCH_NORMS):
        tensors = (weight, bias, layer_setting(layer, "mean"), layer_setting(layer, "variance"))
        found.norm(name, "batch_norm", tensors, epsilon=epsilon, momentum=layer_setting(layer, "momentum"))
    elif isinstance(layer, nn.LayerNorm):
        shape = "x".join(map(str, layer_setting(layer, "normalized_shape")))
        found.norm(name, "layer_norm", (weight, bias), epsilon=epsilon, normalized_shape=shape)
    else:
        groups = layer_setting(layer, "num_groups") or layer_setting(layer, "num_features")
        scale = getattr(layer, "scale", weight)
        found.norm(name, "group_norm", (scale, bias), epsilon=epsilon, groups=groups)


def _recurrent(found: Description, name: str, layer: Any, of_owner: dict[str, float]) -> None:
    kind = next(kind for cls, kind in (*_STACKS.items(), *_CELLS.items()) if isinstance(layer, cls))
    cell = next(part for part in layer.sublayers(include_self=True) if isinstance(part, tuple(_CELLS)))
    settings = {"activation": getattr(cell, "activation", "tanh"), "gate_activation": "sigmoid", **of_owner}
    if cell is layer:
        found.gate_rows(name, kind, lambda leaf: getattr(layer, leaf, None), settings)
    else:
        settings["time_first"] = layer.time_major
        found.recurrent_stack(name, kind, layer, layer.num_layers, layer.num_directions, settings)


@contextlib.contextmanager
def evaluating(models: Models) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in models.layers.values()]
    try:
        for layer, _ in modes:
            layer.training = False
        yield
    finally:
        for layer, was_training in modes:
            layer.training = was_training


@contextlib.contextmanager
def capture(models: Models, keep: Callable[[str, Array], None]) -> Iterator[None]:
    def hook(name: str, layer: Any, _inputs: Any, output: Any) -> None:
        if paddle.in_dynamic_mode() and isinstance(output, paddle.Tensor):
            with interception.activated(None):
                value = to_numpy(output)
                keep(name, np.moveaxis(value, -1, 1) if _channels_last(layer) and value.ndim > 2 else value)

    with contextlib.ExitStack() as hooks:
        for name, layer, _ in _layers(models):
            if isinstance(layer, (nn.Linear, nn.Embedding, *_CONVOLUTIONS, *_NORMS)):
                hooks.callback(layer.register_forward_post_hook(functools.partial(hook, name)).remove)
        yield
