"""Paddle's layers, activations and losses beside torch's."""

import dataclasses
import inspect
from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as PF
import torch
import torch.nn.functional as F
from paddle import nn as pn
from torch import nn

from porting.frameworks.layers.cases import Case

ROWS, SEQUENCES, OTHERS = (6, 24), (3, 5, 8), (3, 7, 8)
MAPS = {1: (2, 4, 11), 2: (2, 4, 7, 9), 3: (2, 4, 5, 6, 7)}
_rng = np.random.default_rng(3)


class TorchCall(nn.Module):
    """A layer, and how to call it."""

    def __init__(self, call, layer):
        super().__init__()
        self.call, self.layer = call, layer

    def forward(self, *inputs):
        return self.call(self.layer, *inputs)


class PaddleCall(pn.Layer):
    def __init__(self, call, layer):
        super().__init__()
        self.call, self.layer = call, layer

    def forward(self, *inputs):
        return self.call(self.layer, *inputs)


def made(owner, name, args, keywords):
    """Return a layer of torch's or Paddle's, or a function with its settings. Arrays become tensors."""
    tensor = torch.tensor if owner is nn else paddle.to_tensor
    keywords = {key: tensor(x) if isinstance(x, np.ndarray) else x for key, x in keywords.items()}
    if not name.startswith("functional."):
        layer = getattr(owner, name)(*args, **keywords)
        return (
            layer.__call__ if "weight" in keywords else layer
        )  # Only torch keeps a loss's weights as state.
    function = getattr(owner.functional, name.removeprefix("functional."))
    return lambda *inputs: function(*inputs, *args, **keywords)


def pair(names, *args, on=(ROWS,), both=None, t=None, p=None, call=None, p_call=None, **fields):
    """Return the case of torch's and Paddle's name, with `args` and `both` for each, and `t` or `p` for one.

    `call` takes the layer and the inputs. `p_call` stands in for it in Paddle.
    """
    ours, theirs = (names.split() * 2)[:2]

    def original():
        layer = made(nn, ours, args, (both or {}) | (t or {}))
        return TorchCall(call, layer) if call else layer

    def port():
        layer = made(pn, theirs, args, (both or {}) | (p or {}))
        return PaddleCall(p_call or call, layer) if p_call or call else layer

    return Case(ours, theirs, original, port, on, **fields)


def in_dimensions(names, *args, dimensions=(1, 2, 3), **keywords):
    """`#` stands for `2d` and the like in torch's name, and for `2D` in Paddle's."""
    ours, theirs = (names.split() * 2)[:2]
    return [
        pair(f"{ours.replace('#', f'{n}d')} {theirs.replace('#', f'{n}D')}", *args, on=(MAPS[n],), **keywords)
        for n in dimensions
    ]


def takes(function, name):
    return name in inspect.signature(function).parameters


def floats(values):
    return np.asarray(values, np.float32)


# Activations

# After a projection, values have few bits and often lie just where a slope changes. The inputs are moved, so
# that the gradient at 0 counts too.
_CORNERS = [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 6, 12, 20, 25]
MOVED = floats([*_CORNERS, *np.negative(_CORNERS), *_rng.normal(0, 2, 120)]).reshape(ROWS) + 8


def activation(names, *args, **keywords):
    return pair(names, *args, on=(MOVED,), call=lambda layer, x: layer(x - 8), **keywords)


ACTIVATIONS = [
    *map(activation, ["CELU", "ELU", "GELU", "GLU", "Hardsigmoid", "Hardswish", "Hardtanh"]),
    *map(activation, ["LeakyReLU", "LogSigmoid", "Mish", "PReLU", "ReLU", "ReLU6", "SELU", "Sigmoid"]),
    *map(activation, ["SiLU Silu", "Softplus", "Softshrink", "Softsign", "Tanh", "Tanhshrink"]),
    activation("SiLU Swish", variant="swish"),
    activation("CELU", 0.7, variant="0.7"),
    activation("ELU", 0.7, variant="0.7"),
    activation("GELU", t={"approximate": "tanh"}, p={"approximate": True}, variant="tanh"),
    activation(
        "Hardshrink",
        differs=True,
        note="Paddle keeps a value that equals the threshold, and torch does not. Raise both thresholds a little.",
        available=bool(PF.hardshrink(paddle.full([], 0.5))),
    ),
    activation("Hardshrink", 0.3, variant="0.3"),
    activation("Hardtanh", -0.3, 0.7, variant="0.3"),
    activation("LeakyReLU", 0.2, variant="0.2"),
    activation("PReLU", 24, variant="channels"),
    activation("Softplus", 0.7, 4.1, variant="0.7"),
    activation("Softshrink", 0.3, variant="0.3"),
    activation("Threshold ThresholdedReLU", 0.7, 0.1),
    activation(
        "functional.rrelu", 0.1, 0.3, False, note="In evaluation. A seed does not reach its random slopes."
    ),
    *(
        pair(f"functional.{name}_", *settings, on=(MOVED,), call=lambda function, x: function(x - 8))
        for name, *settings in [("relu",), ("leaky_relu", 0.2), ("elu", 0.7), ("hardtanh", -0.3, 0.7)]
    ),
    activation("Softmax", -1),
    activation("LogSoftmax", -1),
    pair("Softmax", 1, on=(MAPS[2],), variant="channels"),
    pair("Softmax2d Softmax2D", on=(MAPS[2],)),
]

# Projections

IDS = _rng.integers(0, 9, (4, 6))
LAST = {1: "NLC", 2: "NHWC", 3: "NDHWC"}
PROJECTIONS = [
    pair("Linear", 24, 16),
    pair("Linear", 8, 6, on=(SEQUENCES,), t={"bias": False}, p={"bias_attr": False}, variant="no-bias"),
    pair("Bilinear", 24, 8, 5, on=(ROWS, (6, 8))),
    pair("Embedding", 9, 8, on=(IDS,)),
    pair(
        "Embedding",
        9,
        8,
        2,
        on=(IDS,),
        variant="padding",
        differs=True,
        note="Paddle gives zeros for `padding_idx`, and torch gives that row. They agree while the row is zero.",
    ),
    *in_dimensions("Conv#", 4, 6, 3),
    *in_dimensions("Conv#", 4, 6, 3, 2, 2, 2, 2, variant="strided-dilated-grouped"),
    *in_dimensions("Conv#", 4, 8, 3, both={"groups": 4}, variant="depthwise"),
    *in_dimensions("Conv#", 4, 6, 4, both={"padding": "same"}, variant="same"),
    *(
        case
        for mode in ("reflect", "replicate", "circular")
        for case in in_dimensions("Conv#", 4, 6, 3, both={"padding": 1, "padding_mode": mode}, variant=mode)
    ),
    *(
        pair(
            f"Conv{n}d Conv{n}D",
            4,
            6,
            3,
            on=(MAPS[n],),
            p={"data_format": LAST[n]},
            channels_last=True,
            variant="last",
        )
        for n in MAPS
    ),
    *in_dimensions("ConvTranspose# Conv#Transpose", 4, 6, 3),
    *in_dimensions(
        "ConvTranspose# Conv#Transpose", 4, 6, 3, 2, 1, 1, both={"groups": 2}, variant="strided-grouped"
    ),
    *in_dimensions(
        "ConvTranspose# Conv#Transpose", 4, 4, 3, both={"groups": 4, "dilation": 2}, variant="depthwise"
    ),
]

# Norms


def shifted(layer, x, *rest):
    """For a function that ignores its input's scale. That scale's gradient would be rounding noise."""
    return layer(x + 1, *rest)


def squared(layer, x):
    return layer(x * x + x)


def frozen(case):
    def port():
        layer = case.port()
        for parameter in layer.parameters():
            parameter.stop_gradient = True
        return layer

    return dataclasses.replace(
        case, original=lambda: case.original().requires_grad_(False), port=port, variant="frozen"
    )


EPSILON = {"t": {"eps": 0.3}, "p": {"epsilon": 0.3}, "variant": "epsilon"}
NORMS = [
    *in_dimensions("BatchNorm#", 4),
    pair("BatchNorm1d BatchNorm1D", 24, variant="rows"),
    pair(
        "BatchNorm2d BatchNorm2D",
        4,
        on=(MAPS[2],),
        t={"eps": 0.3, "momentum": 0.3},
        p={"epsilon": 0.3, "momentum": 0.7, "data_format": "NHWC"},
        channels_last=True,
        variant="momentum",
        note="In every batch norm, Paddle's `momentum` is 1 less torch's.",
    ),
    *in_dimensions("InstanceNorm#", 4, t={"affine": True}),
    pair(
        "InstanceNorm2d InstanceNorm2D",
        4,
        0.3,
        on=(MAPS[2],),
        p={"weight_attr": False, "bias_attr": False},
        variant="plain",
    ),
    pair("GroupNorm", 2, 4, on=(MAPS[2],)),
    pair("GroupNorm", 2, 4, on=(MAPS[1],), **EPSILON),
    pair("LayerNorm", 24),
    pair("LayerNorm", [7, 9], 7e-4, on=(MAPS[2],), call=lambda layer, x: layer(x / 64), variant="epsilon"),
    frozen(pair("LayerNorm", 9, on=(MAPS[2],), call=squared)),
    frozen(pair("GroupNorm", 2, 4, on=(MAPS[2],), call=squared)),
    frozen(pair("BatchNorm2d BatchNorm2D", 4, on=(MAPS[2],), call=squared)),
    frozen(pair("InstanceNorm2d InstanceNorm2D", 4, on=(MAPS[2],), t={"affine": True}, call=squared)),
    pair("LocalResponseNorm", 3, on=(MAPS[2],)),
    pair("LocalResponseNorm", 4, 0.3, 0.6, 1.1, on=(MAPS[1],), variant="constants"),
    pair("functional.normalize", call=shifted),
    pair("functional.normalize", 3, call=shifted, variant="3"),
    pair("CosineSimilarity", on=(ROWS, ROWS), call=shifted),
    pair("PairwiseDistance", on=(ROWS, ROWS)),
    pair("PairwiseDistance", 1.7, 0.01, on=(ROWS, ROWS), variant="1.7"),
]

# Pooling, padding and resizing


def unpooling(functional):
    return lambda layer, x: layer(*getattr(functional, f"max_pool{x.ndim - 2}d")(x, 2, **MASK[functional]))


MASK = {F: {"return_indices": True}, PF: {"return_mask": True}}
_COUNTS = (
    "torch counts the padding, and Paddle does not. Use `exclusive=False`, or `count_include_pad=False`."
)
POOLING = [
    *in_dimensions("MaxPool#", 2),
    *in_dimensions("MaxPool#", 3, 2, 1, both={"ceil_mode": True}, variant="padded"),
    *in_dimensions("AvgPool#", 3),
    *in_dimensions("AvgPool#", 3, 2, 1, variant="padded", differs=True, note=_COUNTS),
    *in_dimensions("AvgPool#", 3, 2, 1, p={"exclusive": False}, variant="counting"),
    *in_dimensions(
        "AvgPool#", 3, 2, 1, t={"count_include_pad": False}, both={"ceil_mode": True}, variant="exclusive"
    ),
    *in_dimensions("AvgPool#", 2, dimensions=(2, 3), both={"divisor_override": 3}, variant="divisor"),
    *in_dimensions("AdaptiveAvgPool#", 3),
    *in_dimensions("AdaptiveAvgPool#", 1, variant="global"),
    *in_dimensions("AdaptiveMaxPool#", 3),
    *in_dimensions("LPPool#", 2, 3, dimensions=(1, 2)),
    *in_dimensions("LPPool#", 1.7, 2, dimensions=(1, 2), call=lambda layer, x: layer(x * x), variant="1.7"),
    *(
        pair(
            f"MaxUnpool{n}d MaxUnPool{n}D",
            2,
            on=((2, 3, 4, 6, 8)[: n + 2],),
            call=unpooling(F),
            p_call=unpooling(PF),
        )
        for n in MAPS
    ),
]

_PADS = {"Reflection": "reflect", "Replication": "replicate", "Circular": "circular", "Zero": "constant"}
PADDING = [
    *(
        pair(f"{kind}Pad{n}d Pad{n}D", [1, 2] * n, on=(MAPS[n],), p={"mode": mode})
        for kind, mode in _PADS.items()
        for n in MAPS
    ),
    *(pair(f"ConstantPad{n}d Pad{n}D", [1, 2] * n, on=(MAPS[n],), both={"value": 0.1}) for n in MAPS),
    pair("ZeroPad2d ZeroPad2D", [1, 2, 0, 3], on=(MAPS[2],), variant="own"),
    pair("functional.pad", [1, 1, 1, 1], both={"value": 0.1}),
]


def resizing(mode, n):
    corners = (
        [] if mode in ("nearest", "area") else [("corners", {"size": [9, 4, 13][:n], "align_corners": True})]
    )
    settings = [("size", {"size": [13, 4, 9][:n]}), ("twice", {"scale_factor": 2}), *corners]
    settings += [("factor", {"scale_factor": 1.7})] if mode != "area" else []
    return [
        pair("Upsample", on=(MAPS[n],), both={"mode": mode, **both}, variant=f"{mode}-{n}d-{variant}")
        for variant, both in settings
        if (mode, variant) != ("area", "twice")
    ]


_MODES = [
    ("nearest", 2),
    ("nearest", 3),
    ("linear", 1),
    ("bilinear", 2),
    ("bicubic", 2),
    ("trilinear", 3),
    ("area", 2),
]
RESIZING = [
    *(case for mode, n in _MODES for case in resizing(mode, n)),
    pair(
        "Upsample",
        on=(MAPS[2],),
        both={"size": [13, 4], "mode": "bilinear"},
        p={"data_format": "NHWC"},
        channels_last=True,
        variant="last",
    ),
    pair(
        "Upsample",
        on=(MAPS[2],),
        both={"scale_factor": 2, "mode": "bilinear"},
        p={"align_mode": 1},
        variant="align-mode",
        differs=True,
        note="torch has nothing like `align_mode=1`. Leave it at 0.",
    ),
    pair(
        "functional.interpolate",
        on=(MAPS[2],),
        both={"size": [4, 5], "mode": "bilinear", "antialias": True},
        variant="antialias",
        available=hasattr(pn, "attention"),
    ),
    pair("functional.interpolate", on=(MAPS[2],), both={"scale_factor": [0.6, 1.3], "mode": "bicubic"}),
    pair(
        "functional.interpolate",
        on=(MAPS[2],),
        both={"size": [9, 4], "mode": "bicubic", "antialias": True},
        variant="cubic-antialias",
        available=hasattr(pn, "attention"),
    ),
    pair(
        "functional.interpolate",
        on=(MAPS[2],),
        both={"size": [1, 9], "mode": "bilinear"},
        variant="one-row",
        differs=True,
        note="Paddle resizes an image to one row or column by taking the first, and torch the middle. "
        "They agree with `align_corners=True`.",
    ),
    pair(
        "functional.interpolate",
        on=(MAPS[2],),
        both={"size": [1, 9], "mode": "bilinear", "align_corners": True},
        variant="one-row-corners",
    ),
    pair(
        "functional.interpolate",
        on=(MAPS[2],),
        both={"scale_factor": [1.05, 2], "mode": "bilinear"},
        variant="one-size-kept",
        differs=True,
        note="They may differ where a `scale_factor` is too near 1 to change a size. Give `size` instead.",
    ),
    pair("UpsamplingNearest2d UpsamplingNearest2D", None, 3, on=(MAPS[2],)),
    pair("UpsamplingBilinear2d UpsamplingBilinear2D", None, 3, on=(MAPS[2],)),
    *(
        pair("functional.grid_sample", "bilinear", padding, corners, on=(MAPS[2], GRID), variant=padding)
        for GRID in [floats(_rng.uniform(-1.2, 1.2, (2, 5, 6, 2)))]
        for padding, corners in (("zeros", False), ("border", True), ("reflection", False))
    ),
    pair(
        "functional.grid_sample",
        on=(MAPS[2], floats(_rng.uniform(-1, 1, (2, 5, 6, 2)))),
        t={"align_corners": False},
        variant="defaults",
        differs=True,
        note="`align_corners` is True by default in Paddle, and False in torch. Pass it to both.",
    ),
    *(
        pair("functional.affine_grid", [2, 4, 7, 6], corners, on=((2, 2, 3),), variant=str(corners))
        for corners in (False, True)
    ),
    pair("PixelShuffle", 2, on=(MAPS[2],)),
    pair("PixelUnshuffle", 2, on=((2, 3, 6, 8),)),
    pair("ChannelShuffle", 2, on=(MAPS[2],)),
    pair("Unfold", 3, 1, 1, 2, on=(MAPS[2],)),
    pair("Fold", [4, 5], 2, on=((2, 8, 12),)),
    pair("Flatten", on=(MAPS[2],)),
    pair("Unflatten", 1, [4, 6]),
    pair("Identity"),
]

# Dropout

DROPOUT = [
    pair("Dropout", 0.3),
    pair("Dropout", 0.3, on=(MAPS[2],), variant="maps"),
    pair(
        "Dropout",
        0.3,
        p={"mode": "downscale_in_infer"},
        variant="downscale",
        differs=True,
        note='With `mode="downscale_in_infer"`, Paddle scales in evaluation and not in training. Use the default mode.',
    ),
    pair(
        "Dropout1d Dropout",
        0.3,
        on=(MAPS[1],),
        p={"axis": [0, 1]},
        note="Give Paddle's `Dropout` `axis=[0, 1]`.",
    ),
    pair(
        "Dropout1d functional.dropout1d",
        both={"p": 0.3},
        on=((6, 8, 5),),
        variant="shared",
        differs=True,
        note="Paddle's `dropout1d` drops the same channels in the whole batch.",
        available=hasattr(PF, "dropout1d"),
    ),
    *in_dimensions("Dropout#", 0.3, dimensions=(2, 3)),
    pair(
        "Dropout2d Dropout2D",
        0.3,
        on=(MAPS[2],),
        p={"data_format": "NHWC"},
        channels_last=True,
        variant="last",
    ),
    pair("AlphaDropout", 0.3),
    pair("FeatureAlphaDropout", 0.3, on=(MAPS[2],)),
]

# Attention

FIRST = {"batch_first": True}
PRESENT = np.arange(7) < np.array([[7], [4], [2]])


def thrice(layer, x):
    return layer(x, x, x)


def stacked(owner, kind, **keywords):
    layer = getattr(owner, f"Transformer{kind}Layer")(8, 2, 16, 0.0, **keywords)
    return getattr(owner, f"Transformer{kind}")(layer, 2, owner.LayerNorm(8))


def heads_second(function, *inputs):
    """Call Paddle's attention, which takes (batch, time, head, features), on torch's layout."""
    return function(*(x.transpose([0, 2, 1, 3]) for x in inputs[:3]), *inputs[3:]).transpose([0, 2, 1, 3])


HEADS = ((2, 3, 5, 6),) * 3
_AXES = "Paddle takes (batch, time, head, features), and torch (batch, head, time, features)."
_SCALED = partial(pair, "functional.scaled_dot_product_attention", p_call=heads_second, note=_AXES)
ATTENTION = [
    pair("MultiheadAttention MultiHeadAttention", 8, 2, on=(SEQUENCES,), t=FIRST, call=thrice),
    pair(
        "MultiheadAttention MultiHeadAttention",
        8,
        2,
        0.3,
        on=(SEQUENCES,),
        t=FIRST,
        call=thrice,
        variant="dropout",
    ),
    pair(
        "MultiheadAttention MultiHeadAttention",
        8,
        2,
        on=(SEQUENCES, (3, 7, 6), (3, 7, 4)),
        both={"kdim": 6, "vdim": 4},
        t=FIRST,
        variant="cross",
    ),
    pair(
        "MultiheadAttention MultiHeadAttention",
        8,
        2,
        on=(SEQUENCES, OTHERS, PRESENT),
        t=FIRST,
        call=lambda layer, x, y, present: layer(x, y, y, key_padding_mask=~present),
        p_call=lambda layer, x, y, present: layer(x, y, y, present.unsqueeze([1, 2])),
        variant="mask",
        note="In Paddle a boolean mask is True where attention is allowed, and in torch where it is not.",
    ),
    _SCALED(on=HEADS),
    _SCALED(on=(*HEADS, (2, 3, 5, 5)), variant="mask"),
    _SCALED(on=HEADS, both={"is_causal": True}, variant="causal", available=hasattr(pn, "attention")),
    _SCALED(on=HEADS, both={"dropout_p": 0.3}, variant="dropout"),
    *(
        case
        for kind, on in (("Encoder", (SEQUENCES,)), ("Decoder", (SEQUENCES, OTHERS)))
        for name in [f"Transformer{kind}"]
        for case in (
            pair(f"{name}Layer", 8, 2, 16, 0.0, on=on, t=FIRST),
            pair(f"{name}Layer", 8, 2, 16, 0.2, on=on, t=FIRST, variant="dropout"),
            pair(
                f"{name}Layer",
                *(8, 2, 16, 0.0, "gelu"),
                on=on,
                both={"layer_norm_eps": 1e-3},
                t={"norm_first": True, **FIRST},
                p={"normalize_before": True},
                variant="norm-first",
            ),
            Case(name, name, partial(stacked, nn, kind, **FIRST), partial(stacked, pn, kind), on),
        )
    ),
    pair("Transformer", 8, 2, 1, 1, 16, 0.1, on=(OTHERS, SEQUENCES), t=FIRST, variant="dropout"),
    pair(
        "Transformer",
        *(8, 2, 1, 1, 16, 0.0),
        on=(OTHERS, SEQUENCES),
        t={"norm_first": True, **FIRST},
        p={"normalize_before": True},
    ),
]

# Recurrent layers


def with_states(layer, x, *states):
    """Start from given states, and let the final ones count."""
    out, last = layer(x, states if len(states) > 1 else states[0])
    return out + sum(state.sum(0) for state in (last if len(states) > 1 else [last]))


def unrolled(lstm, of_paddle):
    """Call a cell for each time step."""

    def call(cell, x):
        state, total = None, 0
        for time in range(x.shape[1]):
            state = cell(x[:, time], state)[1] if of_paddle else cell(x[:, time], state)
            total = total + (state[0] + state[1] if lstm else state)
        return total

    return call


def with_lengths(layer, x):
    packed = nn.utils.rnn.pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(layer(packed)[0], batch_first=True)


LENGTHS = [3, 5, 2]
BOTH_WAYS = {"t": {"bidirectional": True, **FIRST}, "p": {"direction": "bidirect"}}


def recurrent(ours, theirs):
    layer, cell = partial(pair, f"{ours} {theirs}", 8, 6), partial(pair, f"{ours}Cell {theirs}Cell", 8, 6)
    on, lstm, make = (SEQUENCES,), ours == "LSTM", getattr(pn, f"{theirs}Cell")
    return [
        layer(on=on, t=FIRST),
        layer(2, on=on, **BOTH_WAYS, variant="stack"),
        layer(3, on=on, both={"dropout": 0.3}, **BOTH_WAYS, variant="dropout"),
        layer(2, on=on, both={"dropout": 0.3}, p={"time_major": True}, variant="time-first-dropout"),
        layer(
            2,
            on=(SEQUENCES, *[(2, 5, 6)] * (1 + lstm)),
            p={"time_major": True},
            call=with_states,
            variant="states",
        ),
        layer(
            2,
            on=(SEQUENCES, np.array(LENGTHS, np.int32)),
            both={"dropout": 0.3},
            **BOTH_WAYS,
            call=lambda layer, x, lengths: with_lengths(layer, x),
            p_call=lambda layer, x, lengths: layer(x, None, lengths),
            variant="lengths-dropout",
        ),
        Case(
            ours, "RNN", lambda: getattr(nn, ours)(8, 6, **FIRST), lambda: pn.RNN(make(8, 6)), on, "of-cell"
        ),
        Case(
            ours,
            "BiRNN",
            lambda: getattr(nn, ours)(8, 6, **BOTH_WAYS["t"]),
            lambda: pn.BiRNN(make(8, 6), make(8, 6)),
            on,
            "of-cells",
        ),
        cell(on=((5, 8),)),
        cell(on=on, call=unrolled(lstm, False), p_call=unrolled(lstm, True), variant="unrolled"),
    ]


RECURRENT = [
    *recurrent("RNN", "SimpleRNN"),
    *recurrent("LSTM", "LSTM"),
    *recurrent("GRU", "GRU"),
    pair(
        "RNN SimpleRNN",
        8,
        6,
        on=(SEQUENCES,),
        t={"nonlinearity": "relu", **FIRST},
        p={"activation": "relu"},
        variant="relu",
    ),
    pair(
        "LSTM",
        8,
        6,
        on=(SEQUENCES,),
        both={"proj_size": 4},
        t=FIRST,
        variant="projected",
        mapping={"layer.weight_hr_l0": ("layer.0.cell.weight_ho", "transposed")},
    ),
]

# Losses

CLASSES, WEIGHTS = _rng.integers(0, 24, 6), floats(_rng.uniform(0.5, 2, 24))
FLAGS, SIGNS = floats(_rng.integers(0, 2, ROWS)), floats(_rng.choice([-1, 1], ROWS))
CHANCES, COUNTS = floats(_rng.dirichlet(np.ones(24), 6)), floats(_rng.integers(1, 6, ROWS))
POSITIVE = floats(_rng.uniform(0.05, 0.95, ROWS))
EACH = {"reduction": "none"}


def of_sigmoid(layer, x, labels):
    return layer(x.sigmoid(), labels)


def aligned(layer, x, *rest):
    return layer(F.log_softmax(x, -1), *rest)


_LABELS = np.array([[1, 2, 2], [3, 1, 0]], np.int32), np.array([7, 5]), np.array([3, 2])
_MARGIN_LABELS = np.where(np.arange(24) < np.arange(1, 7)[:, None], np.argsort(POSITIVE), -1)
LOSSES = [
    pair("L1Loss", on=(ROWS, ROWS)),
    pair("MSELoss", on=(ROWS, ROWS)),
    pair("MSELoss", on=(ROWS, ROWS), both={"reduction": "sum"}, variant="sum"),
    pair("HuberLoss SmoothL1Loss", on=(ROWS, ROWS)),
    pair("HuberLoss SmoothL1Loss", on=(ROWS, ROWS), both={"delta": 0.3, **EACH}, variant="0.3"),
    pair("SmoothL1Loss", on=(ROWS, ROWS)),
    pair(
        "SmoothL1Loss",
        on=(ROWS, ROWS),
        t={"beta": 0.3},
        p={"delta": 0.3},
        variant="huber",
        differs=True,
        note="Paddle's is the Huber loss, which is `delta` times torch's. Use `is_huber=False`.",
    ),
    pair(
        "SmoothL1Loss",
        on=(ROWS, ROWS),
        t={"beta": 0.3},
        p={"delta": 0.3, "is_huber": False},
        variant="0.3",
        available=takes(pn.SmoothL1Loss, "is_huber"),
    ),
    pair("CrossEntropyLoss", on=(ROWS, CLASSES)),
    pair("CrossEntropyLoss", on=(ROWS, CLASSES), both={"weight": WEIGHTS}, variant="weights"),
    pair("CrossEntropyLoss", on=(ROWS, CLASSES), both={"ignore_index": int(CLASSES[0])}, variant="ignoring"),
    pair(
        "CrossEntropyLoss",
        on=(ROWS, np.where(np.arange(6) < 2, -100, CLASSES)),
        variant="ignoring-negative",
        differs=True,
        note="With a negative `ignore_index`, such as the default, Paddle's mean counts the ignored labels. "
        'Use one that is not negative, or `reduction="sum"`.',
    ),
    pair(
        "CrossEntropyLoss",
        on=(ROWS, np.where(np.arange(6) < 2, -100, CLASSES)),
        both={"reduction": "sum"},
        variant="sum",
    ),
    pair("CrossEntropyLoss", on=(ROWS, CHANCES), p={"soft_label": True}, variant="soft"),
    pair("CrossEntropyLoss", on=(ROWS, CLASSES), both={"label_smoothing": 0.1}, variant="smoothing"),
    pair(
        "CrossEntropyLoss",
        on=(ROWS, CHANCES),
        both={"label_smoothing": 0.3},
        p={"soft_label": True},
        variant="soft-smoothing",
    ),
    pair(
        "CrossEntropyLoss",
        on=(ROWS, CLASSES),
        both={"label_smoothing": 0.1, "weight": WEIGHTS},
        variant="weighted-smoothing",
        differs=True,
        note="With soft or smoothed labels, Paddle applies `weight` to a whole sample, and torch to each class.",
    ),
    pair("CrossEntropyLoss", on=(MAPS[2], _rng.integers(0, 4, (2, 7, 9))), p={"axis": 1}, variant="maps"),
    pair("NLLLoss", on=(ROWS, CLASSES)),
    pair(
        "NLLLoss",
        on=(ROWS, CLASSES),
        both={"weight": WEIGHTS, "ignore_index": int(CLASSES[0])},
        variant="weights",
    ),
    pair("BCELoss", on=(ROWS, FLAGS), call=of_sigmoid),
    pair("BCELoss", on=(ROWS, CHANCES), call=of_sigmoid, both={"weight": WEIGHTS}, variant="weights"),
    pair("BCEWithLogitsLoss", on=(ROWS, FLAGS)),
    pair(
        "BCEWithLogitsLoss",
        on=(ROWS, CHANCES),
        both={"weight": WEIGHTS, "pos_weight": WEIGHTS},
        variant="weights",
    ),
    pair("KLDivLoss", on=(ROWS, CHANCES), both={"reduction": "batchmean"}),
    pair(
        "KLDivLoss", on=(ROWS, np.log(CHANCES)), both={"reduction": "sum", "log_target": True}, variant="logs"
    ),
    pair("PoissonNLLLoss", on=(ROWS, COUNTS)),
    pair("PoissonNLLLoss", False, True, on=(POSITIVE + 1, COUNTS), variant="full"),
    pair("GaussianNLLLoss", on=(ROWS, ROWS, POSITIVE)),
    pair(
        "GaussianNLLLoss",
        on=(ROWS, ROWS, POSITIVE),
        both={"full": True},
        t={"eps": 0.3},
        p={"epsilon": 0.3},
        variant="full",
    ),
    pair("HingeEmbeddingLoss", 0.7, on=(ROWS, SIGNS)),
    pair("MarginRankingLoss", 0.3, on=(ROWS, ROWS, SIGNS)),
    pair("SoftMarginLoss", on=(ROWS, SIGNS)),
    pair("MultiLabelSoftMarginLoss", on=(ROWS, FLAGS), both={"weight": WEIGHTS}),
    pair("MultiMarginLoss", on=(ROWS, CLASSES)),
    pair("MultiMarginLoss", 2, 0.7, on=(ROWS, CLASSES), both={"weight": WEIGHTS}, variant="0.7"),
    pair("MultiLabelMarginLoss", on=(ROWS, _MARGIN_LABELS), available=hasattr(pn, "MultiLabelMarginLoss")),
    pair(
        "CosineEmbeddingLoss",
        0.1,
        on=(ROWS, ROWS, floats([1, -1] * 3)),
        call=shifted,
        note="Paddle adds 1e-11 to each squared norm, and torch 1e-12, which shows for short vectors.",
    ),
    pair("TripletMarginLoss", on=(ROWS,) * 3),
    pair("TripletMarginLoss", 0.7, 1.7, 0.01, True, on=(ROWS,) * 3, variant="0.7"),
    pair("TripletMarginWithDistanceLoss", on=(ROWS,) * 3, both={"margin": 0.7}),
    pair(
        "CTCLoss",
        on=((7, 2, 5), *_LABELS),
        call=aligned,
        p_call=lambda layer, *inputs: layer(*inputs),
        note="Paddle takes logits, and torch their log-softmax.",
    ),
]

# `make test` has one case of each thing that the plugin mends, and a few of the layers that most models use.
SHORT = str.split(
    """Conv2d ConvTranspose1d BatchNorm2d-momentum GroupNorm-epsilon LayerNorm-frozen LocalResponseNorm-constants
    functional.normalize-3 TransformerEncoderLayer-dropout functional.scaled_dot_product_attention-dropout
    LSTM-dropout GRU-of-cell LSTMCell GRUCell-unrolled Dropout2d AlphaDropout AvgPool2d-counting AvgPool2d-padded
    AdaptiveAvgPool1d LPPool2d-1.7 Upsample-bilinear-2d-size Upsample-bicubic-2d-factor
    functional.interpolate-antialias CELU-0.7 Hardsigmoid Hardtanh-0.3 Hardshrink-0.3 LeakyReLU-0.2 ReLU SELU
    Softplus-0.7 Softshrink-0.3 Threshold functional.rrelu functional.leaky_relu_ HuberLoss-0.3
    CrossEntropyLoss-smoothing MultiMarginLoss"""
)
_ALL = (
    PROJECTIONS
    + NORMS
    + ATTENTION
    + RECURRENT
    + DROPOUT
    + POOLING
    + PADDING
    + RESIZING
    + ACTIVATIONS
    + LOSSES
)
CASES = [dataclasses.replace(case, long=case.id not in SHORT) for case in _ALL]
