"""Keras's layers, activations and losses beside torch's."""

import dataclasses
from functools import partial

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import activations as ka
from keras import layers as kl
from keras import losses, ops
from torch import nn
from torch.nn import functional as F

from porting.frameworks.layers.cases import Case

RNG = np.random.default_rng(3)
ROWS, SEQUENCES = (4, 24), (3, 5, 8)
MAPS = {1: (2, 4, 11), 2: (2, 4, 8, 9), 3: (2, 4, 5, 6, 7)}
LABELS = RNG.integers(0, 24, 4)
BITS = RNG.integers(0, 2, ROWS).astype(np.float32)
SHARES = (RNG.multinomial(64 - 24, [1 / 24] * 24, 4) + 1).astype(np.float32) / 64
"""Distributions without zeros, whose sums are exactly 1."""


class TorchCall(nn.Module):
    """Calls `function(*layers, *inputs)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


class KerasCall(keras.Layer):
    """Calls `function(*layers, *inputs)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.parts = function, list(layers)

    def build(self, *_):
        """The first call builds the layers."""

    def call(self, x, *rest, training=None):
        return self.function(*self.parts, x, *rest)


def case(torch_name, port_name, original, port, *inputs, **rest):
    return Case(torch_name, port_name, original, port, inputs or (ROWS,), **rest)


def layer(torch_name, port_name, ours=(), theirs=(), *inputs, **rest):
    """Two layers by their class names. Arguments are a tuple, which may end in a dict of keywords."""

    def builder(module, name, given):
        *args, keywords = given if given and isinstance(given[-1], dict) else (*given, {})
        return lambda: getattr(module, name)(*args, **keywords)

    return case(
        torch_name, port_name, builder(nn, torch_name, ours), builder(kl, port_name, theirs), *inputs, **rest
    )


def spatial(torch_name, port_name, rank, ours=(), theirs=(), **rest):
    """The same for feature maps. A `*` in a name stands for the number of their axes."""
    names = torch_name.replace("*", f"{rank}d"), port_name.replace("*", f"{rank}D")
    return layer(*names, ours, theirs, MAPS[rank], channels_last=True, **rest)


def function(torch_name, port_name, original, port, *inputs, **rest):
    return case(torch_name, port_name, lambda: original, lambda: port, *inputs, **rest)


def on_images(torch_name, port_name, original, port, shape=MAPS[2], **rest):
    return case(torch_name, port_name, original, port, shape, channels_last=True, **rest)


def in_turn(*layers):
    return keras.Sequential(list(layers))


def shifted(normalise):
    """Without the shift the gradient of the input's gain is 0, and only its rounding errors would be compared."""
    return lambda x: normalise(x + 1)


# Linear layers and convolutions

SAME = 'With a stride, padding="same" may pad only at the end. Use ZeroPadding and padding="valid".'
CROP = 'For torch\'s padding, use padding="valid" and then Cropping.'
TOKENS = RNG.integers(0, 10, (4, 6))
PROJECTIONS = [
    layer("Linear", "Dense", (24, 16), (16,)),
    layer("Linear", "Dense", (8, 16, False), (16, {"use_bias": False}), SEQUENCES, variant="no bias"),
    layer(
        "Linear",
        "EinsumDense",
        (8, 6),
        ("abc,cd->abd", (5, 6), {"bias_axes": "d"}),
        SEQUENCES,
        variant="einsum",
    ),
    layer("Embedding", "Embedding", (10, 8), (10, 8), TOKENS),
    layer("Identity", "Identity"),
    *(spatial("Conv*", "Conv*", n, (4, 6, 3), (6, 3)) for n in MAPS),
    *(spatial("ConvTranspose*", "Conv*Transpose", n, (4, 6, 3, 2), (6, 3, 2)) for n in MAPS),
    *(
        spatial("Conv*", "Conv*", n, (4, 6, 3, ours), (6, 3, theirs), variant=variant)
        for n in MAPS
        for variant, ours, theirs in (
            ("stride", {"stride": 2, "bias": False}, {"strides": 2, "use_bias": False}),
            ("dilation", {"dilation": 2, "padding": 2}, {"dilation_rate": 2, "padding": "same"}),
            ("groups", {"groups": 2}, {"groups": 2}),
        )
    ),
    spatial("Conv*", "Conv*", 2, (4, 6, 3, 2, 1), (6, 3, 2, "same"), variant="same", differs=True, note=SAME),
    on_images(
        "Conv2d",
        "Conv2D",
        lambda: nn.Conv2d(4, 6, 3, 2, 1),
        lambda: in_turn(kl.ZeroPadding2D(1), kl.Conv2D(6, 3, 2)),
        variant="padded",
    ),
    layer(
        "Conv2d",
        "Conv2D",
        (4, 6, 3),
        (6, 3, {"data_format": "channels_first"}),
        MAPS[2],
        variant="channels first",
    ),
    on_images(
        "Conv1d",
        "Conv1D",
        lambda: nn.Sequential(nn.ZeroPad1d((2, 0)), nn.Conv1d(4, 6, 3)),
        lambda: kl.Conv1D(6, 3, padding="causal"),
        MAPS[1],
        variant="causal",
    ),
    *(
        spatial(
            "Conv*",
            "DepthwiseConv*",
            n,
            (4, 8, 3, {"groups": 4}),
            (3, {"depth_multiplier": 2}),
            variant="depthwise",
        )
        for n in (1, 2)
    ),
    *(
        on_images(
            f"Conv{n}d",
            f"SeparableConv{n}D",
            lambda conv=conv: nn.Sequential(conv(4, 4, 3, groups=4, bias=False), conv(4, 6, 1)),
            partial(getattr(kl, f"SeparableConv{n}D"), 6, 3),
            MAPS[n],
            variant="separable",
        )
        for n, conv in ((1, nn.Conv1d), (2, nn.Conv2d))
    ),
    spatial("ConvTranspose*", "Conv*Transpose", 2, (4, 6, 4, 2, 1), (6, 4, 2, "same"), variant="even window"),
    spatial(
        "ConvTranspose*",
        "Conv*Transpose",
        2,
        (4, 6, 3, 2, 1, 1),
        (6, 3, 2, "same"),
        variant="same",
        differs=True,
        note=CROP,
    ),
    on_images(
        "ConvTranspose2d",
        "Conv2DTranspose",
        lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1),
        lambda: in_turn(kl.Conv2DTranspose(6, 3, 2), kl.Cropping2D(((1, 0), (1, 0)))),
        variant="cropped",
    ),
]

# Attention

VISIBLE = np.arange(7) < np.array([[7], [4], [2]])


def attention(variant, ours, theirs, *inputs, port="MultiHeadAttention", dropout=0.0, bias=True):
    shape = (2, 4) if port == "MultiHeadAttention" else (4, 2, 2)
    return case(
        "MultiheadAttention",
        port,
        lambda: TorchCall(ours, nn.MultiheadAttention(8, 2, dropout, bias, batch_first=True)),
        lambda: KerasCall(theirs, getattr(kl, port)(*shape, dropout=dropout, use_bias=bias)),
        *(inputs or [SEQUENCES]),
        variant=variant,
    )


def heads_first(x):
    return x.transpose(1, 2)


SELF = (lambda attend, x: attend(x, x, x)), (lambda attend, x: attend(x, x))
ATTENTION = [
    attention("", *SELF),
    attention("no bias", *SELF, bias=False),
    attention("dropout", *SELF, dropout=0.3),
    attention("grouped", *SELF, port="GroupQueryAttention"),
    attention("grouped dropout", *SELF, port="GroupQueryAttention", dropout=0.3),
    attention(
        "causal",
        lambda attend, x: attend(x, x, x, attn_mask=torch.ones(5, 5, dtype=torch.bool).triu(1)),
        lambda attend, x: attend(x, x, use_causal_mask=True),
    ),
    attention(
        "cross",
        lambda attend, x, memory, visible: attend(x, memory, memory, key_padding_mask=~visible),
        lambda attend, x, memory, visible: attend(x, memory, attention_mask=visible[:, None]),
        SEQUENCES,
        (3, 7, 8),
        VISIBLE,
    ),
    *(
        function(
            "functional.scaled_dot_product_attention",
            "ops.dot_product_attention",
            lambda *qkv, c=causal: heads_first(
                F.scaled_dot_product_attention(*map(heads_first, qkv), is_causal=c)
            ),
            lambda *qkv, c=causal: ops.dot_product_attention(*qkv, is_causal=c),
            *[(2, 5, 3, 6)] * 3,
            variant="causal" * causal,
            note="Keras has the heads after the positions.",
        )
        for causal in (False, True)
    ),
    case(
        "functional.scaled_dot_product_attention",
        "Attention",
        lambda: lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.3, scale=1.0),
        lambda: KerasCall(lambda attend, q, k, v: attend([q, v, k]), kl.Attention(dropout=0.3)),
        *[SEQUENCES] * 3,
        variant="one head",
        note="The layer Attention does not scale its scores, as with scale=1.",
    ),
]

# Recurrent layers

ONE_BIAS = "Keras has one bias where torch has two, so the two train alike only without biases."
RECURRENT_KINDS = (
    ("LSTM", "LSTM", False),
    ("GRU", "GRU", True),
    ("GRU", "GRU", False),
    ("RNN", "SimpleRNN", False),
)


def unrolled_in_torch(cell, x):
    state, outputs = None, []
    for item in x.unbind(1):
        state = cell(item, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs, 1)


def unrolled_in_keras(cell, x):
    state, outputs = cell.get_initial_state(x.shape[0]), []
    for item in tf.unstack(x, axis=1):
        output, state = cell(item, state)
        outputs.append(output)
    return tf.stack(outputs, 1)


def from_state_in_torch(rnn, x):
    state = x[None, :, 0, :6].contiguous()
    outputs, ends = rnn(x, (state, state * 2) if isinstance(rnn, nn.LSTM) else state)
    return outputs + sum(end[0, :, None] for end in (ends if isinstance(ends, tuple) else [ends]))


def from_state_in_keras(rnn, x):
    state = x[:, 0, :6]
    outputs, *ends = rnn(x, initial_state=[state, state * 2] if isinstance(rnn, kl.LSTM) else [state])
    return outputs + sum(end[:, None] for end in ends)


def recurrent_cases(name, port_name, bias):
    ours = partial(getattr(nn, name), 8, 6, bias=bias, batch_first=True)
    theirs = partial(getattr(kl, port_name), 6, use_bias=bias, return_sequences=True)
    our_cell = partial(getattr(nn, f"{name}Cell"), 8, 6, bias=bias)
    their_cell = partial(getattr(kl, f"{port_name}Cell"), 6, use_bias=bias)
    pairs = {
        "": (ours, theirs),
        "unrolled": (ours, partial(theirs, unroll=True)),
        "bidirectional": (partial(ours, bidirectional=True), lambda: kl.Bidirectional(theirs())),
        "stacked": (partial(ours, 2), lambda: kl.RNN([their_cell(), their_cell()], return_sequences=True)),
        "states": (
            lambda: TorchCall(from_state_in_torch, ours()),
            lambda: KerasCall(from_state_in_keras, theirs(return_state=True)),
        ),
    }
    note, suffix = "" if name == "GRU" else ONE_BIAS, "" if bias else " no bias"
    stacks = "For num_layers, give RNN a list of cells. Two Keras layers in a row are two torch layers."
    for variant, pair in pairs.items():
        said = stacks if variant == "stacked" else note
        yield case(name, port_name, *pair, SEQUENCES, variant=(variant + suffix).strip(), note=said)
    yield case(
        f"{name}Cell",
        f"{port_name}Cell",
        lambda: TorchCall(unrolled_in_torch, our_cell()),
        lambda: KerasCall(unrolled_in_keras, their_cell()),
        SEQUENCES,
        variant=suffix.strip(),
        note=note,
    )


RECURRENT = [
    *(found for kind in RECURRENT_KINDS for found in recurrent_cases(*kind)),
    layer(
        "RNN",
        "SimpleRNN",
        (8, 6, 1, "relu", False, True),
        (6, "relu", False, {"return_sequences": True}),
        SEQUENCES,
        variant="relu",
    ),
]

# Norms

EPSILON = "Keras's default epsilon is 1e-3. Set epsilon=1e-5."
BATCH = "Keras's defaults differ. Set epsilon=1e-5, and momentum=0.9 for torch's 0.1."
TORCHS = {"epsilon": 1e-5}
NORMS = [
    *(
        spatial("BatchNorm*", "BatchNormalization", n, (4,), (TORCHS | {"momentum": 0.9},), note=BATCH)
        for n in MAPS
    ),
    layer("BatchNorm1d", "BatchNormalization", (24,), (TORCHS | {"momentum": 0.9},), (9, 24), variant="rows"),
    spatial("BatchNorm*", "BatchNormalization", 2, (4,), variant="defaults", differs=True, note=BATCH),
    layer("LayerNorm", "LayerNormalization", (24,), (TORCHS,)),
    layer(
        "LayerNorm",
        "LayerNormalization",
        ((5, 8),),
        (TORCHS | {"axis": (1, 2)},),
        SEQUENCES,
        variant="two axes",
    ),
    layer("LayerNorm", "LayerNormalization", (24,), variant="defaults", differs=True, note=EPSILON),
    spatial("GroupNorm", "GroupNormalization", 2, (2, 4), (2, TORCHS)),
    spatial(
        "GroupNorm", "GroupNormalization", 2, (2, 4), (2,), variant="defaults", differs=True, note=EPSILON
    ),
    *(
        spatial(
            "InstanceNorm*",
            "GroupNormalization",
            n,
            (4, {"affine": True}),
            (-1, TORCHS),
            note="Set groups=-1 and epsilon=1e-5.",
        )
        for n in MAPS
    ),
    on_images(
        "LocalResponseNorm",
        "tf.nn.local_response_normalization",
        lambda: nn.LocalResponseNorm(3, 0.3, 0.7, 1.1),
        lambda: partial(
            tf.nn.local_response_normalization, depth_radius=1, bias=1.1, alpha=0.3 / 3, beta=0.7
        ),
        note="Set depth_radius to size // 2 for an odd size, and divide alpha by the size.",
    ),
    on_images(
        "LocalResponseNorm",
        "tf.nn.local_response_normalization",
        lambda: nn.LocalResponseNorm(3, 0.3, 0.7, 1.1),
        lambda: partial(tf.nn.local_response_normalization, depth_radius=1, bias=1.1, alpha=0.3, beta=0.7),
        variant="alpha",
        differs=True,
        note="Set depth_radius to size // 2 for an odd size, and divide alpha by the size.",
    ),
    case(
        "functional.normalize",
        "UnitNormalization",
        lambda: shifted(F.normalize),
        lambda: KerasCall(lambda norm, x: norm(x + 1), kl.UnitNormalization()),
    ),
    function(
        "functional.normalize",
        "ops.normalize",
        shifted(F.normalize),
        shifted(ops.normalize),
        variant="function",
    ),
    *(
        function(
            "functional.batch_norm",
            name,
            lambda x, mean, variance: F.batch_norm(x, mean[0], variance[0], eps=0.3),
            port,
            ROWS,
            ROWS,
            SHARES,
            variant=name,
        )
        for name, port in {
            "ops.batch_normalization": lambda x, m, v: ops.batch_normalization(
                x, m[0], v[0], -1, epsilon=0.3
            ),
            "tf.nn.batch_normalization": lambda x, m, v: tf.nn.batch_normalization(
                x, m[0], v[0], None, None, 0.3
            ),
        }.items()
    ),
    layer(
        "RMSNorm",
        "RMSNormalization",
        (24, 0.3),
        ({"epsilon": 0.3},),
        note="The default epsilons differ. Give both the same.",
    ),
    function(
        "functional.layer_norm",
        "ops.layer_normalization",
        lambda x: F.layer_norm(x, (24,), eps=0.3),
        lambda x: ops.layer_normalization(x, epsilon=0.3),
    ),
    function(
        "functional.rms_norm",
        "ops.rms_normalization",
        lambda x: F.rms_norm(x, (24,), eps=0.3),
        lambda x: ops.rms_normalization(x, epsilon=0.3),
    ),
]

# Pooling, padding and rearranging

PADDED = 'padding="same" leaves the padding out of the mean, as count_include_pad=False does.'
TIES = "Global pooling shares the gradient among equal maxima, where torch gives it to the first."


def global_pooling(kind, port_kind, n, note=""):
    pool = getattr(nn, f"Adaptive{kind}Pool{n}d")
    port_name = f"Global{port_kind}Pooling{n}D"
    return on_images(
        pool.__name__,
        port_name,
        partial(pool, 1),
        partial(getattr(kl, port_name), keepdims=True),
        MAPS[n],
        variant="global",
        note=note,
    )


def padding(torch_name, mode, **more):
    return function(
        torch_name,
        "ops.pad",
        getattr(nn, torch_name)((1, 2, 2, 0), *more.values()),
        lambda x: ops.pad(x, ((0, 0), (0, 0), (2, 0), (1, 2)), mode, **more),
        MAPS[2],
    )


def shuffle(x):
    """Put each pixel's channels in TensorFlow's order: (row, column, channel) for torch's (channel, row, column)."""
    return tf.nn.depth_to_space(tf.gather(x, np.arange(8).reshape(2, 4).T.ravel(), axis=-1), 2)


def unshuffle(x):
    return tf.gather(tf.nn.space_to_depth(x, 2), np.arange(8).reshape(4, 2).T.ravel(), axis=-1)


ORDER = "The channels are ordered by row, column and channel, and in torch by channel, row and column. Permute them."
ARRANGING = [
    *(spatial("MaxPool*", "MaxPooling*", n, (3, 2), (3, 2)) for n in MAPS),
    *(spatial("AvgPool*", "AveragePooling*", n, (3, 2), (3, 2)) for n in MAPS),
    spatial("MaxPool*", "MaxPooling*", 2, (3, 1, 1), (3, 1, "same"), variant="padded"),
    spatial(
        "MaxPool*",
        "MaxPooling*",
        2,
        (3, 2, 1),
        (3, 2, "same"),
        variant="same",
        differs=True,
        note='With a stride, padding="same" may pad only at the end. Pad with -inf first, or with zeros after a ReLU.',
    ),
    on_images(
        "MaxPool2d",
        "MaxPooling2D",
        lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        lambda: in_turn(kl.ReLU(), kl.ZeroPadding2D(1), kl.MaxPooling2D(3, 2)),
        variant="after relu",
    ),
    spatial(
        "AvgPool*", "AveragePooling*", 2, (3, 1, 1), (3, 1, "same"), variant="same", differs=True, note=PADDED
    ),
    spatial("AvgPool*", "AveragePooling*", 2, (3, 1, 1, False, False), (3, 1, "same"), variant="padded"),
    *(global_pooling("Avg", "Average", n) for n in MAPS),
    *(global_pooling("Max", "Max", n, TIES) for n in MAPS),
    *(spatial("AdaptiveAvgPool*", "AdaptiveAveragePooling*", n, (4,), (4,)) for n in MAPS),
    *(spatial("AdaptiveMaxPool*", "AdaptiveMaxPooling*", n, (4,), (4,)) for n in MAPS),
    *(spatial("ZeroPad*", "ZeroPadding*", n, (2,), (2,)) for n in MAPS),
    spatial("ZeroPad*", "Cropping*", 2, (-1,), (1,), variant="negative"),
    padding("ConstantPad2d", "constant", constant_values=0.3),
    padding("ReflectionPad2d", "reflect"),
    layer(
        "Flatten",
        "Flatten",
        (),
        (),
        SEQUENCES,
        note="Permute a feature map first, if its channels are elsewhere.",
    ),
    layer("Unflatten", "Reshape", (1, (4, 6)), ((4, 6),)),
    on_images(
        "PixelShuffle", "tf.nn.depth_to_space", lambda: nn.PixelShuffle(2), lambda: shuffle, (2, 8, 3, 4)
    ),
    on_images(
        "PixelShuffle",
        "tf.nn.depth_to_space",
        lambda: nn.PixelShuffle(2),
        lambda: partial(tf.nn.depth_to_space, block_size=2),
        (2, 8, 3, 4),
        variant="order",
        differs=True,
        note=ORDER,
    ),
    on_images(
        "PixelUnshuffle",
        "tf.nn.space_to_depth",
        lambda: nn.PixelUnshuffle(2),
        lambda: unshuffle,
        (2, 2, 4, 6),
        note=ORDER,
    ),
    function("Unfold", "ops.unfold", nn.Unfold(3, 1, 1, 2), lambda x: ops.unfold(x, 3, 1, 1, 2), MAPS[2]),
    function("Fold", "ops.fold", nn.Fold((4, 5), 2), lambda x: ops.fold(x, (4, 5), 2), (2, 8, 12)),
]

# Resizing

CUBIC = "The two use different cubic kernels. They agree with antialias=True in both."
NEAREST = (
    'Resizing to the nearest pixel is torch\'s mode "nearest-exact". It is "nearest" only for whole factors.'
)


def resizing(mode, method, size, antialias=False, **rest):
    return on_images(
        "functional.interpolate",
        "tf.image.resize",
        lambda: partial(F.interpolate, size=size, mode=mode, antialias=antialias),
        lambda: partial(tf.image.resize, size=size, method=method, antialias=antialias),
        variant=f"{mode} {size[0]}x{size[1]}" + " antialias" * antialias,
        **rest,
    )


RESIZING = [
    *(
        spatial("Upsample", "UpSampling*", n, ({"scale_factor": 2},), (2,), variant=f"nearest {n}d")
        for n in MAPS
    ),
    spatial(
        "Upsample",
        "UpSampling*",
        2,
        (None, 3, "bilinear"),
        (3, {"interpolation": "bilinear"}),
        variant="bilinear",
    ),
    spatial("Upsample", "Resizing", 2, ((11, 7), None, "bilinear"), (11, 7), variant="to a size"),
    *(
        resizing("bilinear", "bilinear", size, antialias)
        for size in ((13, 20), (5, 4))
        for antialias in (False, True)
    ),
    *(resizing("bicubic", "bicubic", size, True) for size in ((13, 20), (5, 4))),
    resizing("bicubic", "bicubic", (13, 20), differs=True, note=CUBIC),
    resizing("nearest-exact", "nearest", (13, 5)),
    resizing("nearest", "nearest", (13, 5), differs=True, note=NEAREST),
    on_images(
        "functional.interpolate",
        "ops.image.resize",
        lambda: partial(F.interpolate, size=(13, 5), mode="bilinear"),
        lambda: partial(ops.image.resize, size=(13, 5)),
        variant="keras",
    ),
    on_images(
        "UpsamplingBilinear2d",
        "tf.compat.v1.image.resize_bilinear",
        lambda: nn.UpsamplingBilinear2d((13, 20)),
        lambda: partial(tf.compat.v1.image.resize_bilinear, size=(13, 20), align_corners=True),
        note="Set align_corners=True.",
    ),
]

# Activations


def activation(torch_name, port_name, *args, port=None, **rest):
    """A torch layer beside the function of `keras.activations` that takes the same arguments."""
    port = port or (lambda x: getattr(ka, port_name)(x, *args))
    return case(
        torch_name, f"activations.{port_name}", partial(getattr(nn, torch_name), *args), lambda: port, **rest
    )


SLOPE = "The default slope is 0.3 in the layer and 0.2 in the function. Set negative_slope=0.01."
ACTIVATIONS = [
    layer("ReLU", "ReLU"),
    layer("ReLU6", "ReLU", (), (6,), variant="layer"),
    layer("LeakyReLU", "LeakyReLU", (0.2,), (0.2,)),
    layer("LeakyReLU", "LeakyReLU", variant="defaults", differs=True, note=SLOPE),
    layer("ELU", "ELU", (0.7,), (0.7,)),
    layer("PReLU", "PReLU", (24,), note="At exactly 0 the gradient is 0, where torch's is the slope."),
    layer("Softmax", "Softmax", (-1,)),
    layer("Softmax", "Softmax", (1,), (1,), SEQUENCES, variant="axis"),
    activation("ReLU6", "relu6"),
    activation("LeakyReLU", "leaky_relu", 0.3, variant="function"),
    activation("ELU", "elu", 0.7, variant="function"),
    activation(
        "SELU", "selu", note="At exactly 0 the gradient is that from the right, and torch's from the left."
    ),
    activation("CELU", "celu", 0.7, note="At exactly 0 the gradient is 2, where torch's is 1."),
    activation("GELU", "gelu"),
    activation("GELU", "gelu", "tanh", port=partial(ka.gelu, approximate=True), variant="tanh"),
    function(
        "GELU",
        "ops.gelu",
        F.gelu,
        ops.gelu,
        variant="ops",
        differs=True,
        note="ops.gelu is the tanh form, unless it is given approximate=False.",
    ),
    function("GELU", "ops.gelu", F.gelu, partial(ops.gelu, approximate=False), variant="ops exact"),
    activation("SiLU", "silu"),
    activation("Mish", "mish"),
    activation("Sigmoid", "sigmoid"),
    activation("LogSigmoid", "log_sigmoid"),
    activation("Hardsigmoid", "hard_sigmoid"),
    activation("Hardswish", "hard_silu"),
    activation("Tanh", "tanh"),
    activation("Hardtanh", "hard_tanh", note="At exactly -1 and 1 the gradient is 1, where torch's is 0."),
    activation("Tanhshrink", "tanh_shrink"),
    activation("Softplus", "softplus", note="Above 20 torch returns its input, which is up to 2e-9 less."),
    activation("Softsign", "softsign"),
    activation("Softshrink", "soft_shrink", 0.3),
    activation("Hardshrink", "hard_shrink", 0.3),
    activation("Threshold", "threshold", 0.3, 0.1),
    activation("GLU", "glu"),
    activation("LogSoftmax", "log_softmax", -1),
]

# Losses


def loss(torch_name, port_name, ours, theirs, target=ROWS, before=(None, None), **rest):
    """Keras's losses take the target first. `before` holds each side's function of the prediction."""
    first, second = (prepare or (lambda x: x) for prepare in before)
    return case(
        torch_name,
        port_name,
        lambda: lambda x, y: getattr(nn, torch_name)(**ours)(first(x), y),
        lambda: lambda x, y: getattr(losses, port_name)(**theirs)(y, second(x)),
        ROWS,
        target,
        **rest,
    )


def plain(probabilities):
    """Drop the logits that Keras keeps with a sigmoid's or a softmax's result, and keep clear of its clipping."""
    return probabilities * 0.75 + 0.25 / 24


LOGITS, SMOOTH = {"from_logits": True}, {"label_smoothing": 0.1}
FROM_LOGITS = "Set from_logits=True."
LOSSES = [
    loss("MSELoss", "MeanSquaredError", {}, {}),
    loss("L1Loss", "MeanAbsoluteError", {}, {}),
    loss("HuberLoss", "Huber", {"delta": 0.3}, {"delta": 0.3}),
    loss("SmoothL1Loss", "Huber", {}, {}, note="Divide Huber(beta) by beta."),
    loss("CrossEntropyLoss", "SparseCategoricalCrossentropy", {}, LOGITS, LABELS, note=FROM_LOGITS),
    loss("CrossEntropyLoss", "CategoricalCrossentropy", {}, LOGITS, SHARES, variant="shares"),
    loss("CrossEntropyLoss", "CategoricalCrossentropy", SMOOTH, LOGITS | SMOOTH, SHARES, variant="smoothing"),
    loss(
        "CrossEntropyLoss",
        "SparseCategoricalCrossentropy",
        SMOOTH,
        LOGITS | SMOOTH,
        LABELS,
        variant="sparse smoothing",
    ),
    loss(
        "CrossEntropyLoss",
        "SparseCategoricalCrossentropy",
        {"ignore_index": LABELS[0]},
        LOGITS | {"ignore_class": LABELS[0]},
        LABELS,
        variant="ignored",
    ),
    loss(
        "CrossEntropyLoss",
        "SparseCategoricalCrossentropy",
        {"reduction": "sum"},
        LOGITS | {"reduction": "sum"},
        LABELS,
        variant="sum",
    ),
    function(
        "CrossEntropyLoss",
        "tf.nn.sparse_softmax_cross_entropy_with_logits",
        nn.CrossEntropyLoss(reduction="none"),
        lambda x, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y, x),
        ROWS,
        LABELS,
        variant="tf",
    ),
    loss(
        "NLLLoss",
        "SparseCategoricalCrossentropy",
        {},
        {},
        LABELS,
        (partial(F.log_softmax, dim=-1), ops.softmax),
        note="Keras takes probabilities, and torch their logarithms.",
    ),
    loss("BCEWithLogitsLoss", "BinaryCrossentropy", {}, LOGITS, BITS, note=FROM_LOGITS),
    function(
        "BCEWithLogitsLoss",
        "tf.nn.weighted_cross_entropy_with_logits",
        partial(F.binary_cross_entropy_with_logits, reduction="none", pos_weight=torch.tensor(2.5)),
        lambda x, y: tf.nn.weighted_cross_entropy_with_logits(y, x, 2.5),
        ROWS,
        BITS,
        variant="weighted",
        note="The weighted form of tf.nn has no gradient at a logit of exactly 0.",
    ),
    loss("MultiLabelSoftMarginLoss", "BinaryCrossentropy", {}, LOGITS, BITS, note=FROM_LOGITS),
    loss(
        "BCELoss",
        "BinaryCrossentropy",
        {},
        {},
        BITS,
        (lambda x: plain(x.sigmoid()), lambda x: plain(ops.sigmoid(x))),
        note="Keras clips probabilities at 1e-7 from 0 and 1, and torch clips their logarithms at -100.",
    ),
    loss("BCELoss", "BinaryCrossentropy", {}, {}, BITS, (torch.sigmoid, ops.sigmoid), variant="sigmoid"),
    loss(
        "KLDivLoss",
        "KLDivergence",
        {"reduction": "batchmean"},
        {},
        SHARES,
        (lambda x: plain(x.softmax(-1)).log(), lambda x: plain(ops.softmax(x))),
        note='Keras takes probabilities, clips them at 1e-7, and reduces as reduction="batchmean" does.',
    ),
    loss(
        "PoissonNLLLoss",
        "Poisson",
        {"log_input": False, "eps": 1e-7},
        {},
        BITS,
        (torch.exp, ops.exp),
        note="It is torch's with log_input=False and eps=1e-7.",
    ),
    function(
        "PoissonNLLLoss",
        "tf.nn.log_poisson_loss",
        nn.PoissonNLLLoss(reduction="none"),
        lambda x, y: tf.nn.log_poisson_loss(y, x),
        ROWS,
        BITS,
        variant="log",
    ),
    function(
        "MarginRankingLoss",
        "Hinge",
        lambda x, other, y: F.margin_ranking_loss(x, other, y, 1.0),
        lambda x, other, y: losses.Hinge()(y, x - other),
        ROWS,
        ROWS,
        BITS * 2 - 1,
        note="Give Hinge the difference. Its margin is 1.",
    ),
    function(
        "CosineSimilarity",
        "losses.cosine_similarity",
        lambda x, y: F.cosine_similarity(x + 1, y),
        lambda x, y: -losses.cosine_similarity(y, x + 1),
        ROWS,
        ROWS,
        note="Keras's has the opposite sign.",
    ),
    function(
        "CTCLoss",
        "CTC",
        lambda x, y: F.ctc_loss(
            x.log_softmax(-1).transpose(0, 1), y, [5] * 3, [2] * 3, reduction="none"
        ).mean(),
        lambda x, y: losses.CTC()(y, x),
        SEQUENCES,
        RNG.integers(1, 8, (3, 2)),
        note="Keras takes logits with the batch first, and does not divide by the targets' lengths.",
    ),
]

# Dropout

DROPOUTS = [
    layer("Dropout", "Dropout", (0.3,), (0.3,)),
    function(
        "functional.dropout", "tf.nn.dropout", partial(F.dropout, p=0.3), partial(tf.nn.dropout, rate=0.3)
    ),
    function(
        "functional.dropout",
        "random.dropout",
        partial(F.dropout, p=0.3),
        partial(keras.random.dropout, rate=0.3),
        variant="keras",
    ),
    on_images(
        "Dropout",
        "Dropout",
        lambda: nn.Sequential(nn.Conv2d(4, 6, 3), nn.Dropout(0.3)),
        lambda: in_turn(kl.Conv2D(6, 3), kl.Dropout(0.3)),
        variant="feature map",
    ),
    *(spatial("Dropout*", "SpatialDropout*", n, (0.3,), (0.3,)) for n in MAPS),
    layer("AlphaDropout", "AlphaDropout", (0.3,), (0.3,)),
]

QUICK = {
    "MultiheadAttention-dropout",
    "LSTM-states no bias",
    "GRU",
    "GRUCell",
    "LocalResponseNorm",
    "functional.layer_norm",
    "Upsample-bilinear",
    "functional.interpolate-bicubic 5x4 antialias",
    "ELU-function",
    "CrossEntropyLoss-smoothing",
    "Dropout-feature map",
    "AlphaDropout",
}
"""The cases that `make test` runs."""


def convolves_channels_first():
    try:
        ops.conv(
            tf.ones((1, 1, 1, 1), tf.float64), tf.ones((1, 1, 1, 1), tf.float64), data_format="channels_first"
        )
    except tf.errors.UnimplementedError:
        return False
    return True


def attends_rightly():
    """Keras 3.6 squares the scores, where it means to scale them."""
    keys = tf.reshape([-1.0, 1.0], (1, 2, 1, 1))
    return bool(ops.dot_product_attention(tf.ones((1, 1, 1, 1)), keys, keys) > 0.5)


def averages_without_epsilon():
    """Keras 3.6 adds an epsilon to the number of labels that are not ignored."""
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=1, dtype="float64")
    return abs(float(loss(np.zeros(1), np.zeros((1, 2)))) - np.log(2)) < 1e-12


def is_in_this_keras(found):
    """Older releases lack some layers, functions and arguments."""
    if found.id == "CrossEntropyLoss-sparse smoothing":
        return "label_smoothing" in losses.SparseCategoricalCrossentropy.__init__.__code__.co_varnames
    if found.id == "Conv2d-channels first":
        return convolves_channels_first()
    if found.id == "CrossEntropyLoss-ignored":
        return averages_without_epsilon()
    if found.port_name == "ops.dot_product_attention":
        return attends_rightly()
    module, _, name = found.port_name.rpartition(".")
    owners = {"": (kl, losses), "ops": (ops,), "activations": (ka,)}.get(module)
    return owners is None or any(hasattr(owner, name) for owner in owners)


GROUPS = PROJECTIONS, ATTENTION, RECURRENT, NORMS, ARRANGING, RESIZING, ACTIVATIONS, LOSSES, DROPOUTS
CASES = [
    dataclasses.replace(found, long=found.id not in QUICK, available=is_in_this_keras(found))
    for group in GROUPS
    for found in group
]
