"""The built-in layers of Flax NNX in the common layout."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Array, Description, Piece, join_names
from ampbridge_jax.model import Models, slot
from ampbridge_jax.pytrees import nnx_types


def pieces(models: Models) -> Sequence[Piece]:
    names = {slot(w.stored).place: w.name for w in models.weights}
    names |= {slot(b.cell).place: b.name for b in models.buffers}
    found, layers = (
        Description(models.weights, models.buffers, lambda v: names.get(id(v))),
        models.layer_objects(),
    )
    for name, layer in layers.items():
        found.visit(name)
        if not _is_in_attention(layers, name):
            _describe(found, name, layer)
    return found.pieces()


def _is_in_attention(layers: Mapping[str, Any], name: str) -> bool:
    holder, _, own = name.rpartition(".")
    return own in ("query", "key", "value", "out") and isinstance(
        layers.get(holder), nnx_types("MultiHeadAttention")
    )


def _describe(found: Description, name: str, layer: Any) -> None:
    if isinstance(layer, nnx_types("Linear")):
        found.linear(name, layer.kernel, layer.bias, out_first=False)
    elif isinstance(layer, nnx_types("Embed")):
        found.embedding(name, layer.embedding)
    elif isinstance(layer, nnx_types("Conv")):
        rank = len(layer.kernel.shape) - 2
        padding = (
            layer.padding if isinstance(layer.padding, str) else np.broadcast_to(layer.padding, rank).tolist()
        )
        found.convolution(
            name,
            layer.kernel,
            layer.bias,
            transposed=False,
            stride=np.broadcast_to(layer.strides or 1, rank).tolist(),
            dilation=np.broadcast_to(layer.kernel_dilation or 1, rank).tolist(),
            padding=padding,
            groups=layer.feature_group_count,
            channels_last=True,
            window_first=layer.kernel.shape,
        )
    elif isinstance(layer, nnx_types("LayerNorm")):
        found.norm(name, "layer_norm", (layer.scale, layer.bias), epsilon=layer.epsilon)
    elif isinstance(layer, nnx_types("BatchNorm")):
        tensors = layer.scale, layer.bias, layer.mean, layer.var
        found.norm(name, "batch_norm", tensors, epsilon=layer.epsilon, momentum=layer.momentum)


def captured(layers: Mapping[str, Any], name: str, layer: Any, output: Array) -> Iterator[tuple[str, Array]]:
    """The `Piece.layer` of a built-in layer, and its output with the channels first."""
    if isinstance(layer, nnx_types("MultiHeadAttention")):
        yield join_names(name, "output"), output
    elif isinstance(layer, nnx_types("Conv", "BatchNorm")):
        yield name, np.moveaxis(output, -1, 1)
    elif isinstance(layer, nnx_types("Linear", "Embed", "LayerNorm")):
        yield name, output


@contextlib.contextmanager
def evaluating(models: Models) -> Iterator[None]:
    layers = [layer for layer in models.layer_objects().values() if isinstance(layer, nnx_types("Module"))]
    modes = [
        (vars(m), key, vars(m)[key])
        for m in layers
        for key in ("deterministic", "use_running_average")
        if key in vars(m)
    ]
    try:
        for attributes, key, _ in modes:
            attributes[key] = True
        yield
    finally:
        for attributes, key, value in modes:
            attributes[key] = value
