"""How to build and feed each built-in layer and loss of `paddle.nn`."""

from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import nn

from plugins.paddle.support import normal


class Case(NamedTuple):
    """A layer's arguments, the shapes of its projected inputs, and how to call it if not with just those."""

    args: Any = ()
    shapes: Any = ((3, 4),)
    call: Any = lambda layer, *inputs: layer(*inputs)


SHAPES = {1: (2, 4, 6), 2: (2, 4, 4, 6), 3: (2, 4, 3, 4, 4)}
ROWS, SEQUENCE = (3, 4), SHAPES[1]


def each(names, *case, **keywords):
    return dict.fromkeys(names.split(), Case(*case, **keywords))


def in_dimensions(patterns, args, dimensions=(1, 2, 3), **keywords):
    return {
        pattern.replace("#", f"{n}D"): Case(args(n) if callable(args) else args, [SHAPES[n]], **keywords)
        for pattern in patterns.split()
        for n in dimensions
    }


def given(*constants, first=lambda x: x):
    """Call a loss on its projected inputs, followed by labels."""
    return lambda layer, x, *rest: layer(first(x), *rest, *map(paddle.to_tensor, constants))


def unpooled(layer, x):
    return layer(*getattr(F, f"max_pool{x.ndim - 2}d")(x, 2, return_mask=True))


def aligned(layer, x):
    lengths = [paddle.to_tensor(value, "int32") for value in ([[1, 2], [3, 0]], [4, 3], [2, 1])]
    if isinstance(layer, nn.RNNTLoss):
        return layer(F.log_softmax(x), *lengths)
    return layer(x, lengths[0], *(length.astype("int64") for length in lengths[1:]))


CLASSES, SIGNS, TARGET = [0, 3, 1], [1.0, -1.0, 1.0], normal(*ROWS, seed=5)
FLAGS, CHANCES = (TARGET > 0).astype("float32"), abs(TARGET) / abs(TARGET).sum(1, keepdims=True)

CASES = {
    **each(
        """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax Mish PReLU
        ReLU ReLU6 RReLU SELU Sigmoid Silu Softmax Softplus Softshrink Softsign Swish Tanh Tanhshrink
        ThresholdedReLU Identity Flatten Dropout AlphaDropout"""
    ),
    **each("Softmax2D FeatureAlphaDropout", (), [SHAPES[2]]),
    **each("Maxout PixelShuffle PixelUnshuffle ChannelShuffle Unfold", (2,), [SHAPES[2]]),
    **each("BatchNorm LocalResponseNorm", (4,), [SHAPES[2]]),
    **in_dimensions("Dropout#", (), (2, 3)),
    **in_dimensions("BatchNorm# InstanceNorm#", (4,)),
    **in_dimensions("Conv# Conv#Transpose", (4, 3, 2)),
    **in_dimensions("AvgPool# MaxPool# AdaptiveAvgPool# AdaptiveMaxPool#", (2,)),
    **in_dimensions("MaxUnPool#", (2,), call=unpooled),
    **in_dimensions("FractionalMaxPool#", (2, None, 0.3), (2, 3)),
    **in_dimensions("LPPool#", (2, 2), (1, 2)),
    **in_dimensions("Pad# ZeroPad# CircularPad# ReplicationPad# ReflectionPad#", lambda n: ([1, 2] * n,)),
    **in_dimensions("ConstantPad#", (1, 0.1)),
    "SyncBatchNorm": Case((4,), [SHAPES[2]]),
    "GroupNorm": Case((2, 4), [SHAPES[2]]),
    "LayerNorm": Case((4,)),
    "SpectralNorm": Case((ROWS,)),
    "Fold": Case(([3, 4], 2), [SEQUENCE]),
    "Unflatten": Case((1, [2, 2])),
    "Upsample": Case((None, 1.5, "bicubic"), [SHAPES[2]]),
    **each("UpsamplingNearest2D UpsamplingBilinear2D", (None, 2), [SHAPES[2]]),
    "Linear": Case((4, 3)),
    "Bilinear": Case((4, 4, 2), [ROWS] * 2),
    "Embedding": Case((5, 4), call=lambda layer, x: layer(paddle.to_tensor([0, 3, 3])) * x),
    "Sequential": Case(lambda: [nn.Linear(4, 4), nn.Tanh()]),
    **each("CosineSimilarity PairwiseDistance", (), [ROWS] * 2),
    **each("SimpleRNNCell LSTMCell GRUCell", (4, 3)),
    **each("SimpleRNN LSTM GRU", (6, 3, 2, "bidirect"), [SEQUENCE]),
    "RNN": Case(
        lambda: [nn.GRUCell(6, 3)], [SEQUENCE], lambda layer, x: layer(x, None, paddle.to_tensor([4, 2]))
    ),
    "BiRNN": Case(lambda: [nn.LSTMCell(6, 3), nn.LSTMCell(6, 3)], [SEQUENCE]),
    "MultiHeadAttention": Case((6, 2), [SEQUENCE] * 3),
    "TransformerEncoderLayer": Case((6, 2, 8), [SEQUENCE]),
    "TransformerDecoderLayer": Case((6, 2, 8), [SEQUENCE] * 2),
    "TransformerEncoder": Case(lambda: [nn.TransformerEncoderLayer(6, 2, 8), 2], [SEQUENCE]),
    "TransformerDecoder": Case(lambda: [nn.TransformerDecoderLayer(6, 2, 8), 2], [SEQUENCE] * 2),
    "Transformer": Case(
        (6, 2, 1, 1, 8), [SEQUENCE] * 2, lambda t, x, y: t(x, y, None, t.generate_square_subsequent_mask(4))
    ),
    # Losses
    **each("L1Loss MSELoss SmoothL1Loss", call=given(TARGET)),
    **each("BCEWithLogitsLoss MultiLabelSoftMarginLoss PoissonNLLLoss", call=given(FLAGS)),
    **each("HingeEmbeddingLoss SoftMarginLoss", call=given(2 * FLAGS - 1)),
    **each("CrossEntropyLoss MultiMarginLoss", call=given(CLASSES)),
    **each("MarginRankingLoss", (0.5,), [ROWS] * 2, given(2 * FLAGS - 1)),
    **each("CosineEmbeddingLoss", (), [ROWS] * 2, given(SIGNS)),
    **each("TripletMarginLoss TripletMarginWithDistanceLoss", (), [ROWS] * 3),
    "BCELoss": Case(call=given(FLAGS, first=F.sigmoid)),
    "NLLLoss": Case(call=given(CLASSES, first=F.log_softmax)),
    "KLDivLoss": Case(call=given(CHANCES, first=F.log_softmax)),
    "MultiLabelMarginLoss": Case(call=given([[3, 0, -1, -1], [1, -1, -1, -1], [2, 1, 0, -1]])),
    "GaussianNLLLoss": Case(
        (), [ROWS] * 2, lambda layer, x, v: layer(x, paddle.to_tensor(TARGET), v * v + 1)
    ),
    "HSigmoidLoss": Case((4, 5), call=given([[0], [3], [1]])),
    "AdaptiveLogSoftmaxWithLoss": Case((4, 6, [2], None, None, 2.0), [(4, 4)], given([0, 5, 3, 1])),
    "CTCLoss": Case((), [(4, 2, 5)], aligned),
    "RNNTLoss": Case((), [(2, 4, 3, 5)], aligned),
}

CONTAINERS = {"Layer", "LayerDict", "LayerList", "ParameterDict", "ParameterList", "RNNCellBase"}
"""These have no forward pass."""
