"""Check ports of MiniLM that are made of built-in layers. Needs `pip install transformers`.

    python examples/port_minilm.py keras|paddle|jax [--mistake]

All train with dropout and padding. With --mistake, a norm of the Keras port keeps Keras's default epsilon, a block
of the Paddle port uses relu, and a block of the Flax NNX port keeps JAX's default gelu.
"""

import sys

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import ampbridge

NAME, MISTAKE = "sentence-transformers/all-MiniLM-L6-v2", "--mistake" in sys.argv
original = AutoModel.from_pretrained(NAME, add_pooling_layer=False).train()
config = original.config
WIDTH, HEADS, EPSILON = config.hidden_size, config.num_attention_heads, config.layer_norm_eps
TABLES = {
    "words": config.vocab_size,
    "types": config.type_vocab_size,
    "positions": config.max_position_embeddings,
}


def original_loss(ids, mask, target):
    states = original(input_ids=ids, attention_mask=mask).last_hidden_state
    return torch.mean((states[:, 0] - target) ** 2)


def in_keras():
    import keras
    from keras import layers, ops

    ids, mask = keras.Input((None,), dtype="int64"), keras.Input((None,), dtype="int64")
    words, types, positions = (layers.Embedding(size, WIDTH, name=name) for name, size in TABLES.items())
    x = words(ids) + types(ids * 0) + positions(ops.cumsum(ids * 0 + 1, axis=1) - 1)
    x = layers.Dropout(0.1)(layers.LayerNormalization(epsilon=EPSILON)(x))
    for block in range(config.num_hidden_layers):
        attention = layers.MultiHeadAttention(HEADS, WIDTH // HEADS, dropout=0.1)
        attended = attention(x, x, attention_mask=ops.expand_dims(mask, 1) > 0)
        x = layers.LayerNormalization(epsilon=EPSILON)(x + layers.Dropout(0.1)(attended))
        mixed = layers.Dense(WIDTH)(layers.Dense(config.intermediate_size, "gelu")(x))
        epsilon = 1e-3 if MISTAKE and block == 3 else EPSILON
        x = layers.LayerNormalization(epsilon=epsilon)(x + layers.Dropout(0.1)(mixed))
    port = keras.Model([ids, mask], x)
    return port, lambda ids, mask, target: ops.mean((port([ids, mask], training=True)[:, 0] - target) ** 2)


def in_paddle():
    import paddle
    from paddle import nn

    class Port(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.types, self.positions = (nn.Embedding(size, WIDTH) for size in TABLES.values())
            self.norm, self.dropout = nn.LayerNorm(WIDTH, EPSILON), nn.Dropout(0.1)
            activations = [
                "relu" if MISTAKE and block == 3 else "gelu" for block in range(config.num_hidden_layers)
            ]
            self.blocks = nn.LayerList(
                nn.TransformerEncoderLayer(
                    WIDTH, HEADS, config.intermediate_size, 0.1, name, act_dropout=0, layer_norm_eps=EPSILON
                )
                for name in activations
            )

        def forward(self, ids, mask):
            x = self.words(ids) + self.types(ids * 0) + self.positions(paddle.arange(ids.shape[1]))
            x = self.dropout(self.norm(x))
            for block in self.blocks:
                x = block(x, mask[:, None, None, :] > 0)
            return x

    port = Port()
    return port, lambda ids, mask, target: paddle.mean((port(ids, mask)[:, 0] - target) ** 2)


def in_jax():
    import jax.numpy as jnp
    from flax import nnx

    rngs = nnx.Rngs(0)

    class Block(nnx.Module):
        def __init__(self, approximate):
            self.attention = nnx.MultiHeadAttention(
                HEADS, WIDTH, dropout_rate=0.1, broadcast_dropout=False, decode=False, rngs=rngs
            )
            self.up = nnx.Linear(WIDTH, config.intermediate_size, rngs=rngs)
            self.down = nnx.Linear(config.intermediate_size, WIDTH, rngs=rngs)
            self.first, self.second = (nnx.LayerNorm(WIDTH, epsilon=EPSILON, rngs=rngs) for _ in range(2))
            self.dropout, self.approximate = nnx.Dropout(0.1, rngs=rngs), approximate

        def __call__(self, x, mask):
            x = self.first(x + self.dropout(self.attention(x, mask=mask)))
            return self.second(x + self.dropout(self.down(nnx.gelu(self.up(x), self.approximate))))

    class Port(nnx.Module):
        def __init__(self):
            self.words, self.types, self.positions = (
                nnx.Embed(size, WIDTH, rngs=rngs) for size in TABLES.values()
            )
            self.norm, self.dropout = (
                nnx.LayerNorm(WIDTH, epsilon=EPSILON, rngs=rngs),
                nnx.Dropout(0.1, rngs=rngs),
            )
            self.blocks = nnx.List(Block(MISTAKE and block == 3) for block in range(config.num_hidden_layers))

        def __call__(self, ids, mask):
            x = self.words(ids) + self.types(ids * 0) + self.positions(jnp.arange(ids.shape[1]))
            x = self.dropout(self.norm(x))
            for block in self.blocks:
                x = block(x, mask[:, None, None, :] > 0)
            return x

    port = Port()
    port.train()
    return port, lambda ids, mask, target: jnp.mean((port(ids, mask)[:, 0] - target) ** 2)


words = [
    "the",
    "train",
    "leaves",
    "at",
    "six",
    "and",
    "a",
    "cold",
    "wind",
    "blew",
    "all",
    "night",
    "so",
    "stir",
    "the",
    "sauce",
    "slowly",
]
rng, tokenizer, batches = np.random.default_rng(0), AutoTokenizer.from_pretrained(NAME), []
for _ in range(20):
    sentences = [" ".join(rng.choice(words, rng.integers(3, 12))) for _ in range(4)]
    # JAX compiles each operation again for each length.
    tokens = tokenizer(
        sentences, padding=True, pad_to_multiple_of=16 if "jax" in sys.argv else None, return_tensors="np"
    )
    batches.append((tokens["input_ids"], tokens["attention_mask"], rng.normal(size=(4, WIDTH))))

port = in_paddle() if "paddle" in sys.argv else in_jax() if "jax" in sys.argv else in_keras()
print(ampbridge.check_port((original, original_loss), port, batches, optimizer=ampbridge.optim.AdamW(1e-4)))
