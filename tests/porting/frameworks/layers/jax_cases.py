"""The layers of Flax and Equinox, and the activations and losses of JAX and optax, beside torch's."""

import dataclasses
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import torch
from flax import linen, nnx
from torch import nn

from porting.frameworks.layers.keras_cases import (
    BITS,
    LABELS,
    MAPS,
    ROWS,
    SEQUENCES,
    SHARES,
    TOKENS,
    TorchCall,
    case,
    function,
    unrolled_in_torch,
)

KEY = jax.random.key(0)


def stock(name, *args, **keywords):
    return lambda: getattr(nnx, name)(*args, **keywords, rngs=nnx.Rngs(0))


def ours(name, *args, **keywords):
    return name, partial(getattr(nn, name), *args, **keywords)


def flax(original, name, *args, given=ROWS, about=None, **keywords):
    """torch's layer beside NNX's. A feature map has its channels last."""
    is_map = isinstance(given, tuple) and given in MAPS.values()
    port = stock(name, *args, **keywords)
    return case(original[0], name, original[1], port, given, channels_last=is_map, **(about or {}))


class NnxCall(nnx.Module):
    """Calls `function(*layers, *inputs)`."""

    def __init__(self, function, *builders):
        self.function, self.parts = function, nnx.List([build() for build in builders])

    def __call__(self, *inputs):
        return self.function(*self.parts, *inputs)


def calling(function, *builders):
    return lambda: TorchCall(function, *(build() for build in builders))


# Linear layers and convolutions

UP = "Flax pads the dilated input. For torch's padding p, set padding to kernel_size - 1 - p."
SAME = 'With a stride, padding="SAME" may pad only at the end. Give the padding as a number.'
PROJECTIONS = [
    flax(ours("Linear", 24, 16), "Linear", 24, 16),
    flax(
        ours("Linear", 8, 6, False),
        "LinearGeneral",
        8,
        6,
        use_bias=False,
        given=SEQUENCES,
        about={"variant": "general"},
    ),
    flax(
        ours("Linear", 8, 6),
        "Einsum",
        "btc,dc->btd",
        (6, 8),
        (6,),
        given=SEQUENCES,
        about={"variant": "einsum"},
    ),
    flax(ours("Embedding", 10, 8), "Embed", 10, 8, given=TOKENS),
    *(flax(ours(f"Conv{n}d", 4, 6, 3), "Conv", 4, 6, (3,) * n, padding="VALID", given=MAPS[n]) for n in MAPS),
    *(
        flax(ours("Conv2d", 4, 6, 3, **theirs), "Conv", 4, 6, (3, 3), given=MAPS[2], about=about, **keywords)
        for about, theirs, keywords in (
            ({"variant": "stride"}, {"stride": 2, "padding": 1}, {"strides": 2, "padding": 1}),
            ({"variant": "dilation"}, {"dilation": 2, "padding": 2}, {"kernel_dilation": 2}),
            ({"variant": "groups"}, {"groups": 2, "padding": 1}, {"feature_group_count": 2}),
            ({"variant": "circular"}, {"padding": 1, "padding_mode": "circular"}, {"padding": "CIRCULAR"}),
            ({"variant": "same", "differs": True, "note": SAME}, {"stride": 2, "padding": 1}, {"strides": 2}),
        )
    ),
    *(
        flax(
            ours(f"ConvTranspose{n}d", 4, 6, 3, 2),
            "ConvTranspose",
            4,
            6,
            (3,) * n,
            2,
            padding="VALID",
            given=MAPS[n],
        )
        for n in MAPS
    ),
    flax(
        ours("ConvTranspose2d", 4, 4, 4, 2, 1),
        "ConvTranspose",
        4,
        4,
        (4, 4),
        2,
        padding=2,
        transpose_kernel=True,
        given=MAPS[2],
        about={"variant": "padded", "note": UP},
    ),
]

# Attention

BROADCAST = "Flax shares one dropout mask among samples and heads. Set broadcast_dropout=False."


def attention(variant, rate=0.0, is_causal=False, about=None, **keywords):
    mask = torch.ones(5, 5, dtype=bool).triu(1) if is_causal else None
    original = calling(
        lambda a, x: a(x, x, x, attn_mask=mask), partial(nn.MultiheadAttention, 8, 2, rate, batch_first=True)
    )
    built = stock(
        "MultiHeadAttention", 2, 8, dropout_rate=rate, decode=False, deterministic=False, **keywords
    )
    port = partial(
        NnxCall, lambda a, x: a(x, mask=nnx.make_causal_mask(x[..., 0]) if is_causal else None), built
    )
    return case(
        "MultiheadAttention",
        "MultiHeadAttention",
        original,
        port,
        SEQUENCES,
        variant=variant,
        **(about or {}),
    )


ATTENTION = [
    attention(""),
    attention("causal", is_causal=True),
    attention("dropout", 0.25, broadcast_dropout=False),
    attention("shared dropout", 0.25, about={"differs": True, "note": BROADCAST}),
]

# Recurrent layers

ONE_BIAS = (
    "It has one bias where torch has two, so the two train alike only if torch's bias_hh is held at zero."
)


def with_one_bias(name, **keywords):
    def build():
        layer = getattr(nn, name)(8, 6, **keywords)
        for leaf, bias in list(layer.named_parameters()):
            if leaf.startswith("bias_hh"):
                delattr(layer, leaf)
                layer.register_buffer(leaf, torch.zeros_like(bias), persistent=False)
        return layer

    return build


def from_state_in_torch(rnn, x):
    state = x[None, :, 0, :6].contiguous()
    outputs, ends = rnn(x, (state, state * 2) if isinstance(rnn, nn.LSTM) else state)
    return outputs + sum(end[0, :, None] for end in (ends if isinstance(ends, tuple) else [ends]))


def from_state_in_nnx(rnn, x):
    state, is_lstm = x[:, 0, :6], "LSTM" in type(rnn.cell).__name__
    ends, outputs = rnn(x, initial_carry=(state * 2, state) if is_lstm else state, return_carry=True)
    return outputs + sum(end[:, None] for end in jax.tree.leaves(ends)[::-1])


def unrolled_in_nnx(cell, x):
    carry, outputs = cell.initialize_carry(x[:, 0].shape, nnx.Rngs(0)), []
    for item in jnp.unstack(x, axis=1):
        carry, output = cell(carry, item)
        outputs.append(output)
    return jnp.stack(outputs, 1)


def recurrent_cases(name, cell_name, suffix=""):
    cell, original = stock(cell_name, 8, 6), partial(with_one_bias, name, batch_first=True)

    def rnn(**keywords):
        return nnx.RNN(cell(), **keywords)

    pairs = {
        "": (original(), rnn),
        "bidirectional": (original(bidirectional=True), lambda: nnx.Bidirectional(rnn(), rnn())),
        "states": (calling(from_state_in_torch, original()), partial(NnxCall, from_state_in_nnx, rnn)),
    }
    for variant, pair in pairs.items():
        yield case(
            name, f"RNN({cell_name})", *pair, SEQUENCES, variant=f"{variant} {suffix}".strip(), note=ONE_BIAS
        )
    loops = calling(unrolled_in_torch, with_one_bias(f"{name}Cell")), partial(NnxCall, unrolled_in_nnx, cell)
    yield case(f"{name}Cell", cell_name, *loops, SEQUENCES, variant=suffix, note=ONE_BIAS)


RECURRENT = [
    *recurrent_cases("LSTM", "LSTMCell"),
    *recurrent_cases("LSTM", "OptimizedLSTMCell", "optimized"),
    *recurrent_cases("GRU", "GRUCell"),
    *recurrent_cases("RNN", "SimpleCell"),
    case(
        "GRU",
        "RNN(GRUCell)",
        calling(lambda rnn, drop, x: drop(rnn(x)[0]), with_one_bias("GRU"), partial(nn.Dropout, 0.3)),
        partial(
            NnxCall,
            lambda rnn, drop, x: drop(rnn(x)),
            lambda: nnx.RNN(stock("GRUCell", 8, 6)(), time_major=True),
            stock("Dropout", 0.3),
        ),
        SEQUENCES,
        variant="time first with dropout",
    ),
]

# Norms, pooling and dropout

EPSILON = "Flax's default epsilon is 1e-6. Set epsilon=1e-5."
BATCH = "Flax's default momentum is 0.99. Set momentum=0.9 for torch's 0.1."
NORMS = [
    *(
        flax(ours(f"BatchNorm{n}d", 4), "BatchNorm", 4, momentum=0.9, given=MAPS[n], about={"note": BATCH})
        for n in MAPS
    ),
    flax(ours("LayerNorm", 24), "LayerNorm", 24, epsilon=1e-5),
    flax(ours("LayerNorm", 24, 0.3), "LayerNorm", 24, epsilon=0.3, about={"variant": "large epsilon"}),
    flax(
        ours("LayerNorm", 24),
        "LayerNorm",
        24,
        about={"variant": "defaults", "differs": True, "note": EPSILON},
    ),
    flax(ours("RMSNorm", 24, 0.3), "RMSNorm", 24, epsilon=0.3),
    flax(ours("GroupNorm", 2, 4, 0.3), "GroupNorm", 4, 2, epsilon=0.3, given=MAPS[2]),
    flax(ours("InstanceNorm2d", 4, 0.3, affine=True), "InstanceNorm", 4, epsilon=0.3, given=MAPS[2]),
]
POOLS = [
    function(
        f"{kind}Pool2d",
        port.__name__,
        getattr(nn, f"{kind}Pool2d")(3, 2),
        partial(port, window_shape=(3, 3), strides=(2, 2)),
        MAPS[2],
        channels_last=True,
    )
    for kind, port in (("Max", nnx.max_pool), ("Avg", nnx.avg_pool))
]
DROPOUTS = [
    flax(ours("Dropout", 0.3), "Dropout", 0.3),
    flax(ours("Dropout2d", 0.3), "Dropout", 0.3, broadcast_dims=(1, 2), given=MAPS[2]),
    case(
        "Dropout",
        "Dropout",
        lambda: nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.Dropout(0.3)),
        lambda: nnx.Sequential(stock("Conv", 4, 6, (3, 3))(), stock("Dropout", 0.3)()),
        MAPS[2],
        variant="feature map",
        channels_last=True,
    ),
]

# Activations and losses

TANH = "JAX's default is the tanh approximation. Set approximate=False."
PLAIN = {
    "ReLU": "relu", "ReLU6": "relu6", "SiLU": "silu", "Sigmoid": "sigmoid", "Tanh": "tanh", "ELU": "elu",
    "CELU": "celu", "SELU": "selu", "GLU": "glu", "Mish": "mish", "LogSigmoid": "log_sigmoid",
    "Softplus": "softplus", "Softsign": "soft_sign", "Hardtanh": "hard_tanh", "Hardswish": "hard_swish",
    "Hardsigmoid": "hard_sigmoid", "LeakyReLU": "leaky_relu",
}  # fmt: skip
ACTIVATIONS = [
    *(
        function(name, f"jax.nn.{port}", getattr(nn, name)(), getattr(jax.nn, port))
        for name, port in PLAIN.items()
    ),
    function("ELU", "jax.nn.elu", nn.ELU(0.3), partial(jax.nn.elu, alpha=0.3), variant="alpha"),
    function("CELU", "jax.nn.celu", nn.CELU(0.3), partial(jax.nn.celu, alpha=0.3), variant="alpha"),
    function("GELU", "jax.nn.gelu", nn.GELU(), partial(jax.nn.gelu, approximate=False)),
    function("GELU", "jax.nn.gelu", nn.GELU("tanh"), jax.nn.gelu, variant="tanh"),
    function("GELU", "jax.nn.gelu", nn.GELU(), jax.nn.gelu, variant="defaults", differs=True, note=TANH),
    function("Softmax", "jax.nn.softmax", nn.Softmax(-1), jax.nn.softmax),
    function("LogSoftmax", "jax.nn.log_softmax", nn.LogSoftmax(-1), jax.nn.log_softmax),
    case("PReLU", "PReLU", nn.PReLU, nnx.PReLU),
]


def loss(name, port, target, *, variant="", **keywords):
    """Each gives one value for each element or sample."""
    original = getattr(nn, name)(reduction="none", **keywords)
    own = partial(getattr(optax, port), **keywords)
    return function(name, f"optax.{port}", original, own, ROWS, target, variant=variant)


LOSSES = [
    loss("CrossEntropyLoss", "softmax_cross_entropy_with_integer_labels", LABELS),
    loss("CrossEntropyLoss", "softmax_cross_entropy", SHARES, variant="shares"),
    loss("BCEWithLogitsLoss", "sigmoid_binary_cross_entropy", BITS),
    loss("MSELoss", "squared_error", ROWS),
    loss("HuberLoss", "huber_loss", ROWS, delta=0.7),
]

# Equinox


def equinox(original, name, *args, given=ROWS, about=None, **keywords):
    has_key = name not in ("LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm", "Dropout") and "Pool" not in name
    port = partial(getattr(eqx.nn, name), *args, **keywords, **({"key": KEY} if has_key else {}))
    return case(original[0], name, original[1], port, given, **(about or {}))


class EquinoxCall(eqx.Module):
    """Calls `function(layer, x, key)`."""

    function: object = eqx.field(static=True)
    inner: eqx.Module

    def __call__(self, x, *, key):
        return self.function(self.inner, x, key)


def scanned_in_equinox(cell, x, key):
    def turn(state, item):
        state = cell(item, state)
        return state, state[0] if isinstance(state, tuple) else state

    zeros = jnp.zeros(6, x.dtype)
    return jax.lax.scan(turn, (zeros, zeros) if isinstance(cell, eqx.nn.LSTMCell) else zeros, x)[1]


def equinox_attention(rate, variant):
    biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
    original = calling(lambda a, x: a(x, x, x), partial(nn.MultiheadAttention, 8, 2, rate, batch_first=True))

    def port():
        layer = eqx.nn.MultiheadAttention(2, 8, dropout_p=rate, key=KEY, **biases)
        return EquinoxCall(lambda a, x, key: a(x, x, x, key=key), layer)

    return case("MultiheadAttention", "MultiheadAttention", original, port, SEQUENCES, variant=variant)


def equinox_cell(name, original, note, **keywords):
    def port():
        return EquinoxCall(scanned_in_equinox, getattr(eqx.nn, name)(8, 6, key=KEY, **keywords))

    return case(name, name, calling(unrolled_in_torch, original), port, SEQUENCES, note=note)


MODE = (
    'Set mode="batch" and momentum=0.9. It trains alike, and for inference it scales its running statistics.'
)
NO_BIAS = "Two of its gates have one bias where torch has two, so the two train alike only without biases."
EQUINOX = [
    equinox(ours("Linear", 24, 16), "Linear", 24, 16),
    equinox(ours("Embedding", 10, 8), "Embedding", 10, 8, given=TOKENS[0]),
    *(
        equinox(
            ours(f"Conv{n}d", 4, 6, 3, 2, 1, groups=2), f"Conv{n}d", 4, 6, 3, 2, 1, groups=2, given=MAPS[n]
        )
        for n in MAPS
    ),
    equinox(ours("ConvTranspose2d", 4, 6, 3, 2, 1, 1), "ConvTranspose2d", 4, 6, 3, 2, 1, 1, given=MAPS[2]),
    equinox(ours("ConvTranspose1d", 4, 8, 3, groups=4), "ConvTranspose1d", 4, 8, 3, groups=4, given=MAPS[1]),
    equinox(ours("LayerNorm", (5, 8), 0.3), "LayerNorm", (5, 8), 0.3, given=SEQUENCES),
    equinox(ours("RMSNorm", 24, 0.3), "RMSNorm", 24, 0.3, use_bias=False),
    equinox(ours("GroupNorm", 2, 4, 0.3), "GroupNorm", 2, 4, 0.3, given=MAPS[2]),
    equinox(
        ours("BatchNorm2d", 4, 0.3),
        "BatchNorm",
        4,
        "batch",
        0.3,
        momentum=0.9,
        mode="batch",
        given=MAPS[2],
        about={"note": MODE},
    ),
    case("PReLU", "PReLU", nn.PReLU, lambda: EquinoxCall(lambda layer, x, key: layer(x), eqx.nn.PReLU())),
    equinox(ours("Dropout", 0.3), "Dropout", 0.3),
    equinox(ours("MaxPool2d", 3, 2), "MaxPool2d", 3, 2, given=MAPS[2]),
    equinox(ours("AvgPool2d", 3, 2), "AvgPool2d", 3, 2, given=MAPS[2]),
    equinox_attention(0.0, ""),
    equinox_attention(0.25, "dropout"),
    equinox_cell("LSTMCell", with_one_bias("LSTMCell"), ONE_BIAS),
    equinox_cell("GRUCell", partial(nn.GRUCell, 8, 6, False), NO_BIAS, use_bias=False),
]

# Linen


def in_linen(original, port, given=ROWS):
    is_map = isinstance(given, tuple) and given in MAPS.values()
    return case(original[0], type(port).__name__, original[1], lambda: port, given, channels_last=is_map)


LINEN = [
    in_linen(ours("Linear", 24, 16), linen.Dense(16)),
    in_linen(ours("Embedding", 10, 8), linen.Embed(10, 8), TOKENS),
    in_linen(ours("Conv1d", 4, 6, 3, padding=1), linen.Conv(6, 3), MAPS[1]),
    in_linen(ours("ConvTranspose2d", 4, 6, 3, 2), linen.ConvTranspose(6, (3, 3), 2, "VALID"), MAPS[2]),
    in_linen(
        ours("ConvTranspose1d", 4, 6, 3, 2),
        linen.ConvTranspose(6, 3, 2, "VALID", transpose_kernel=True),
        MAPS[1],
    ),
    in_linen(ours("LayerNorm", 24, 0.3), linen.LayerNorm(0.3)),
    in_linen(ours("RMSNorm", 24, 0.3), linen.RMSNorm(0.3)),
    in_linen(ours("GroupNorm", 2, 4, 0.3), linen.GroupNorm(2, epsilon=0.3), MAPS[2]),
    in_linen(ours("BatchNorm2d", 4), linen.BatchNorm(False, momentum=0.9), MAPS[2]),
    in_linen(ours("PReLU"), linen.PReLU()),
    in_linen(ours("Dropout", 0.3), linen.Dropout(0.3, deterministic=False)),
    in_linen(
        ("MultiheadAttention", ATTENTION[2].original),
        linen.MultiHeadDotProductAttention(
            2, dropout_rate=0.25, broadcast_dropout=False, deterministic=False
        ),
        SEQUENCES,
    ),
    in_linen(
        ("LSTM", with_one_bias("LSTM", batch_first=True)), linen.RNN(linen.OptimizedLSTMCell(6)), SEQUENCES
    ),
    in_linen(("RNN", with_one_bias("RNN", batch_first=True)), linen.RNN(linen.SimpleCell(6)), SEQUENCES),
]

QUICK = {"nnx-LSTM-states", "nnx-ConvTranspose1d", "equinox-MultiheadAttention-dropout"}


def marked(name, cases):
    return [dataclasses.replace(found, long=f"{name}-{found.id}" not in QUICK) for found in cases]


GROUPS = PROJECTIONS, ATTENTION, RECURRENT, NORMS, POOLS, DROPOUTS, ACTIVATIONS, LOSSES
NNX = marked("nnx", [found for group in GROUPS for found in group])
EQUINOX, LINEN = marked("equinox", EQUINOX), marked("linen", LINEN)
