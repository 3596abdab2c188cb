"""Flax NNX's stock layers."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from flax import nnx

from ampbridge.backend import join_names
from ampbridge_jax.layout.sheet import GATES, Sheet, padding_of

NameOf: TypeAlias = Callable[[Any], str | None]
_NORMS = (nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.BatchNorm)
_CELLS = {nnx.LSTMCell: "lstm", nnx.OptimizedLSTMCell: "lstm", nnx.GRUCell: "gru", nnx.SimpleCell: "rnn"}
_LSTM_LAYERS = (("ii", "hi"), ("if_", "hf"), ("ig", "hg"), ("io", "ho"))


def is_cell(layer: Any) -> bool:
    return isinstance(layer, tuple(_CELLS))


def usual_rank(layer: Any) -> tuple[Any, int] | None:
    """One of a stock layer's variables, and the number of axes that it has unless it is stacked."""
    if isinstance(layer, nnx.Linear):
        return layer.kernel, 2
    if isinstance(layer, nnx.LinearGeneral):
        return layer.kernel, len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
    if isinstance(layer, nnx.Einsum | nnx.Conv | nnx.ConvTranspose):
        return layer.kernel, len(layer.kernel_shape)
    if isinstance(layer, nnx.Embed):
        return layer.embedding, 2
    if isinstance(layer, _NORMS):
        return next((v for v in _norm_variables(layer) if v is not None), None), 1
    return None


def describe(sheet: Sheet, name: str, layer: Any, name_of: NameOf) -> None:
    kernel, bias = (name_of(getattr(layer, leaf, None)) for leaf in ("kernel", "bias"))
    if isinstance(layer, nnx.Linear):
        sheet.linear(name, kernel, bias)
    elif isinstance(layer, nnx.LinearGeneral) and not layer.batch_axis:
        sheet.general(name, kernel, bias, len(layer.in_features))
    elif isinstance(layer, nnx.Einsum) and (matrix := _as_matrix(layer.einsum_str)):
        sheet.general(name, kernel, bias, matrix[0], out_first=matrix[1])
    elif isinstance(layer, nnx.Conv) and np.all(np.equal(layer.input_dilation or 1, 1)):
        _convolution(sheet, name, layer, kernel, bias)
    elif isinstance(layer, nnx.ConvTranspose):
        _transposed(sheet, name, layer, kernel, bias)
    elif isinstance(layer, nnx.Embed):
        sheet.embedding(name, name_of(layer.embedding))
    elif isinstance(layer, nnx.MultiHeadAttention):
        for leaf in ("query", "key", "value", "out"):
            own, called = getattr(layer, leaf), join_names(name, leaf.replace("out", "output"))
            tensors, cut = (name_of(own.kernel), name_of(own.bias)), len(own.in_features)
            sheet.general(join_names(name, leaf), *tensors, cut, called=called, heads=layer.num_heads)
    elif isinstance(layer, _NORMS):
        _norm(sheet, name, layer, [name_of(variable) for variable in _norm_variables(layer)])
    elif isinstance(layer, nnx.PReLU):
        sheet.slope(name, name_of(layer.negative_slope))
    elif isinstance(layer, nnx.Bidirectional):
        for leaf, called in (("forward_rnn", "l0"), ("backward_rnn", "l0_reverse")):
            if isinstance(own := getattr(layer, leaf), nnx.RNN) and is_cell(own.cell):
                path = join_names(name, leaf, "cell")
                _cell(sheet, path, join_names(name, called), own.cell, name_of, layer.time_major)
    elif isinstance(layer, nnx.RNN) and is_cell(layer.cell) and not sheet.is_inner(join_names(name, "cell")):
        _cell(sheet, join_names(name, "cell"), name, layer.cell, name_of, layer.time_major)
    elif is_cell(layer):
        _cell(sheet, name, name, layer, name_of, False)


def _as_matrix(equation: str) -> tuple[int, bool] | None:
    """Where the kernel is cut, and whether its outputs come first, if it maps the last axes to the last axes."""
    operands, result = equation.split("->")
    given, kernel = operands.split(",")
    inputs, outputs = ("".join(c for c in kernel if c in side) for side in (given, result))
    in_order = given.endswith(inputs) and result.endswith(outputs)
    if not (inputs and outputs and in_order and kernel in (inputs + outputs, outputs + inputs)):
        return None
    out_first = kernel.startswith(outputs)
    return len(outputs if out_first else inputs), out_first


def _window(layer: Any) -> tuple[dict[str, Any], list[int]]:
    """The stride and the dilation, and how far the window reaches."""
    rank = len(layer.kernel_size)
    stride, dilation = (
        np.broadcast_to(x or 1, rank).tolist() for x in (layer.strides, layer.kernel_dilation)
    )
    reach = [(size - 1) * gap + 1 for size, gap in zip(layer.kernel_size, dilation, strict=True)]
    return {"stride": stride, "dilation": dilation}, reach


def _convolution(sheet: Sheet, name: str, layer: Any, kernel: str | None, bias: str | None) -> None:
    (settings, reach), padding = _window(layer), layer.padding
    if padding == "CAUSAL":  # Other frameworks need a padding layer for this.
        sheet.found.pads()
    elif padding in ("CIRCULAR", "REFLECT"):
        settings["padding_mode"], padding = padding.lower(), [((size - 1) // 2, size // 2) for size in reach]
    padding = padding_of([padding] * len(reach) if isinstance(padding, int) else padding)
    sheet.flax_convolution(
        name, kernel, bias, transposed=False, padding=padding, groups=layer.feature_group_count, **settings
    )


def _transposed(sheet: Sheet, name: str, layer: Any, kernel: str | None, bias: str | None) -> None:
    (settings, reach), padding = _window(layer), layer.padding
    if not isinstance(
        padding, str
    ):  # Flax's is added to the dilated input, and the others' is cut from the output.
        each = [padding] * len(reach) if isinstance(padding, int) else padding
        padding = [size - 1 - int(np.ravel(ends)[0]) for size, ends in zip(reach, each, strict=True)]
    flipped = not layer.transpose_kernel
    sheet.flax_convolution(
        name, kernel, bias, transposed=True, flipped=flipped, padding=padding, groups=1, **settings
    )


def _norm_variables(layer: Any) -> list[Any]:
    return [getattr(layer, leaf, None) for leaf in ("scale", "bias", "mean", "var")]


def _norm(sheet: Sheet, name: str, layer: Any, tensors: list[str | None]) -> None:
    if isinstance(layer, nnx.BatchNorm):
        sheet.norm(name, "batch_norm", tensors, layer.axis, epsilon=layer.epsilon, momentum=layer.momentum)
    elif isinstance(layer, nnx.GroupNorm | nnx.InstanceNorm):
        groups = layer.num_groups if isinstance(layer, nnx.GroupNorm) else layer.num_features
        axis = int(np.ravel(getattr(layer, "feature_axes", -1))[0])
        sheet.norm(name, "group_norm", tensors, axis, epsilon=layer.epsilon, groups=groups)
    else:
        sheet.norm(
            name,
            "rms_norm" if isinstance(layer, nnx.RMSNorm) else "layer_norm",
            tensors,
            epsilon=layer.epsilon,
        )


def _cell(sheet: Sheet, path: str, layer: str, cell: Any, name_of: NameOf, time_first: bool) -> None:
    def tensors(leaf: str) -> tuple[str | None, str | None]:
        return name_of(getattr(cell, leaf).kernel), name_of(getattr(cell, leaf).bias)

    kind = next(kind for cls, kind in _CELLS.items() if isinstance(cell, cls))
    functions = {"activation": cell.activation_fn, "gate_activation": getattr(cell, "gate_fn", None)}
    settings: dict[str, Any] = {
        key: getattr(f, "__name__", type(f).__name__) for key, f in functions.items() if f
    }
    settings["time_first"] = time_first
    if getattr(cell, "residual", False):
        settings["activation"] += " of a residual sum"
    sheet.inner.update(join_names(path, leaf) for leaf in ("", *vars(cell)))
    if len(sheet.shape(tensors("ii" if isinstance(cell, nnx.LSTMCell) else "dense_i")[0])) != 2:
        return
    if isinstance(cell, nnx.LSTMCell):
        for gate, (inputs, hidden) in zip(GATES[kind], _LSTM_LAYERS, strict=True):
            sheet.gate(layer, kind, gate, tensors(inputs), tensors(hidden), settings)
    else:
        (weight, bias), (recurrent, other_bias) = tensors("dense_i"), tensors("dense_h")
        roles = {"weight": weight, "recurrent_weight": recurrent, "bias": bias or other_bias}
        sheet.gates(layer, kind, roles, settings, out_first=False)
