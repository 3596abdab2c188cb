"""Models as people write them, each made under the Keras policy that is current, with a batch for it."""

import contextlib

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from plugins.tensorflow.helpers import data

WIDTH, HEADS, LENGTH, BATCH = 128, 4, 64, 8
TOKENS = tf.constant(np.random.default_rng(0).integers(1, 100, (BATCH, LENGTH)), tf.int32)
VECTORS = data(BATCH, LENGTH, WIDTH)


def functional(x, body):
    inputs = keras.Input(batch_shape=x.shape, dtype=x.dtype.name)
    return keras.Model(inputs, body(inputs)), x


def subclassed(x, *blocks):
    class Stack(keras.Model):
        def call(self, x, training=False):
            for block in self.blocks:
                x = block(x)
            return x

    model = Stack()
    model.blocks = list(blocks)
    model(x)
    return model, x


def dense():
    return functional(
        data(2048, WIDTH),
        keras.Sequential([*(layers.Dense(WIDTH, "relu") for _ in range(16)), layers.Dense(1)]),
    )


def attention(**settings):
    return layers.MultiHeadAttention(HEADS, WIDTH // HEADS, **settings)


def encoder():
    def body(x):
        for _ in range(2):
            x = layers.LayerNormalization()(layers.Add()([x, attention()(x, x)]))
            x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(x)))
        return x

    return functional(VECTORS, body)


class Block(keras.Layer):
    """Built-in layers with the user's code between them."""

    def __init__(self):
        super().__init__()
        self.attention, self.dropout = attention(dropout=0.1), layers.Dropout(0.1)
        self.up, self.down = layers.Dense(4 * WIDTH), layers.Dense(WIDTH)
        self.first, self.second = layers.LayerNormalization(), layers.LayerNormalization()

    def call(self, x):
        h = self.first(x)
        x = x + self.dropout(self.attention(h, h, use_causal_mask=True))
        return x + self.dropout(self.down(ops.gelu(self.up(self.second(x)))))


class Positions(keras.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = layers.Embedding(100, WIDTH), layers.Embedding(LENGTH, WIDTH)

    def call(self, tokens):
        return self.words(tokens) + self.places(ops.arange(LENGTH))


def decoder():
    return subclassed(TOKENS, Positions(), Block(), Block(), layers.Dense(100))


def decoder_of_vectors():
    return subclassed(VECTORS, Block(), Block())


class OwnBlock(keras.Layer):
    """Attention and a gated unit that are written out."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = layers.Dense(3 * WIDTH), layers.Dense(WIDTH)
        self.up, self.down = self.add_weight((WIDTH, 4 * WIDTH)), self.add_weight((2 * WIDTH, WIDTH))
        self.norm = layers.LayerNormalization()

    def call(self, x):
        heads = (tf.reshape(h, (BATCH, LENGTH, HEADS, -1)) for h in tf.split(self.qkv(x), 3, -1))
        q, k, v = (tf.transpose(h, (0, 2, 1, 3)) for h in heads)
        scores = tf.matmul(q, k, transpose_b=True) / tf.sqrt(tf.cast(WIDTH // HEADS, x.dtype))
        mixed = tf.transpose(tf.nn.softmax(scores) @ v, (0, 2, 1, 3))
        x = self.norm(x + self.out(tf.reshape(mixed, x.shape)))
        gate, value = tf.split(ops.matmul(x, self.up), 2, -1)
        return x + ops.matmul(ops.silu(gate) * value, self.down)


def own_attention():
    return subclassed(TOKENS, Positions(), OwnBlock(), OwnBlock())


def residual():
    def unit(x, **settings):
        return layers.BatchNormalization()(layers.Conv2D(32, 3, padding="same", **settings)(x))

    def body(x):
        x = layers.MaxPooling2D()(layers.ReLU()(unit(layers.Rescaling(1 / 255)(x))))
        for _ in range(2):
            h = layers.DepthwiseConv2D(3, padding="same")(layers.Activation("swish")(unit(x, use_bias=False)))
            squeezed = layers.GlobalAveragePooling2D(keepdims=True)(h)
            h = layers.Multiply()([h, layers.Conv2D(32, 1, activation="sigmoid")(squeezed)])
            x = layers.ReLU()(layers.Add()([x, unit(h)]))
        return layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x))

    return functional(data(BATCH, 32, 32, 3), body)


MODELS = {f.__name__: f for f in (dense, encoder, decoder, decoder_of_vectors, own_attention, residual)}


def passes(model, x, amp=None):
    """A forward and a backward pass, in the form that `footprints` takes."""

    def forward():
        with tf.GradientTape() as tape, amp.autocast() if amp else contextlib.nullcontext():
            y = model(x, training=True) if isinstance(model, keras.Layer) else model(x)
            loss = tf.reduce_mean(tf.square(tf.cast(y, tf.float32) - 1))
        return tape, loss

    return forward, lambda tape, loss: tape.gradient(loss, model.trainable_variables)
