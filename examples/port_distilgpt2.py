"""Check a Keras port of distilgpt2, with dropout on. Needs `pip install transformers`.

GPT-2 keeps its matrices in a layer of its own, with query, key and value fused, so this port needs a mapping.
With --mistake, one block uses the exact gelu in place of GPT-2's tanh approximation.
"""

import functools
import sys

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import layers, ops
from transformers import AutoModelForCausalLM, AutoTokenizer

import ampbridge

NAME = "distilbert/distilgpt2"
original = AutoModelForCausalLM.from_pretrained(NAME).train()
config = original.config


class Block(keras.Layer):
    def __init__(self, approximate):
        super().__init__()
        width, heads = config.n_embd, config.n_head
        self.ln_1, self.ln_2 = (
            layers.LayerNormalization(epsilon=config.layer_norm_epsilon) for _ in range(2)
        )
        self.attention = layers.MultiHeadAttention(heads, width // heads, dropout=config.attn_pdrop)
        self.up = layers.Dense(4 * width, functools.partial(keras.activations.gelu, approximate=approximate))
        self.down = layers.Dense(width)
        self.dropout = layers.Dropout(config.resid_pdrop)

    def call(self, x):
        normed = self.ln_1(x)
        x = x + self.dropout(self.attention(normed, normed, use_causal_mask=True))
        return x + self.dropout(self.down(self.up(self.ln_2(x))))


class Port(keras.Model):
    def __init__(self, exact_gelu_in):
        super().__init__()
        self.wte = layers.Embedding(config.vocab_size, config.n_embd)
        self.wpe = layers.Embedding(config.n_positions, config.n_embd)
        self.dropout = layers.Dropout(config.embd_pdrop)
        self.blocks = [Block(approximate=number != exact_gelu_in) for number in range(config.n_layer)]
        self.ln_f = layers.LayerNormalization(epsilon=config.layer_norm_epsilon)

    def call(self, ids):
        x = self.dropout(self.wte(ids) + self.wpe(ops.arange(ops.shape(ids)[1])))
        for block in self.blocks:
            x = block(x)
        return tf.matmul(self.ln_f(x), self.wte.embeddings, transpose_b=True)


port = Port(exact_gelu_in=3 if "--mistake" in sys.argv else None)
port(np.zeros((1, 4), "int64"))

mapping = {}
for number in range(config.n_layer):
    ours, theirs = f"transformer.h.{number}", f"blocks.{number}"
    mapping[f"{ours}.attn.c_attn"] = [f"{theirs}.attention.{part}" for part in ("query", "key", "value")]
    mapping[f"{ours}.attn.c_proj"] = f"{theirs}.attention.output"
    mapping[f"{ours}.mlp.c_fc"], mapping[f"{ours}.mlp.c_proj"] = f"{theirs}.up", f"{theirs}.down"


def original_loss(ids, following):
    return torch.nn.functional.cross_entropy(original(ids).logits.flatten(0, 1), following.flatten())


def port_loss(ids, following):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(following, port(ids, training=True)))


text = (
    "The train leaves at six. A cold wind blew all night, and the fog lifted late. Stir the sauce slowly. "
    * 30
)
tokens = np.array(AutoTokenizer.from_pretrained(NAME)(text)["input_ids"][: 20 * 2 * 17]).reshape(20, 2, 17)
batches = [(rows[:, :-1], rows[:, 1:]) for rows in tokens]
# The default policy matches too, except that bfloat16 keeps the float64 noise of gelu's far tail in some gradients.
policy = ampbridge.Policy("float16", level="O2", loss_scale=256, clip_norm=1.0)
print(
    ampbridge.check_port(
        (original, original_loss), (port, port_loss), batches, policy=policy, mapping=mapping
    )
)
