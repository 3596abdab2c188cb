"""The same small models in each framework, made of its own layers, with the same layer names."""

import importlib

import numpy as np


class Torch:
    def __init__(self):
        self.math = self.torch = importlib.import_module("torch")
        self.nn = self.torch.nn
        self.relu, self.mean, self.norm = self.torch.relu, self.torch.mean, self.nn.LayerNorm
        self.dropout, self.batch_norm, self.seed = (
            self.nn.Dropout,
            self.nn.BatchNorm1d,
            self.torch.manual_seed,
        )

    def tensor(self, array):
        return self.torch.tensor(np.asarray(array, np.float32))

    def random(self):
        return self.torch.rand(())

    def dense(self, kernel, bias):
        layer = self.nn.Linear(*kernel.shape)
        layer.load_state_dict({"weight": self.tensor(kernel.T), "bias": self.tensor(bias)})
        return layer

    def decoder(self, table):
        """A product with the weight of an embedding."""
        inner = self.nn.Embedding.from_pretrained(self.tensor(table), freeze=False)
        return self.layer(lambda own, x: x @ own.inner.weight.T, inner=inner)

    def attention(self, width, rate):
        layer = self.nn.MultiheadAttention(width, 2, rate, batch_first=True)
        return self.layer(lambda own, x: own.inner(x, x, x)[0], inner=layer)

    def layer(self, function, **children):
        layer = type("Custom", (self.nn.Module,), {"forward": lambda own, x: function(own, x)})()
        for name, child in children.items():
            setattr(layer, name, child)
        return layer

    def built(self, model, x):
        return model


class Paddle(Torch):
    def __init__(self):
        self.math = self.paddle = importlib.import_module("paddle")
        self.nn = self.paddle.nn
        self.relu, self.mean, self.norm = self.nn.functional.relu, self.paddle.mean, self.nn.LayerNorm
        self.dropout, self.batch_norm, self.seed = self.nn.Dropout, self.nn.BatchNorm1D, self.paddle.seed

    def tensor(self, array):
        return self.paddle.to_tensor(np.asarray(array, np.float32))

    def random(self):
        return self.paddle.rand([])

    def dense(self, kernel, bias):
        layer = self.nn.Linear(*kernel.shape)
        layer.set_state_dict({"weight": self.tensor(kernel), "bias": self.tensor(bias)})
        return layer

    def decoder(self, table):
        inner = self.nn.Embedding(*table.shape)
        inner.set_state_dict({"weight": self.tensor(table)})
        return self.layer(lambda own, x: x @ own.inner.weight.T, inner=inner)

    def attention(self, width, rate):
        return self.layer(lambda own, x: own.inner(x), inner=self.nn.MultiHeadAttention(width, 2, rate))

    def layer(self, function, **children):
        layer = type("Custom", (self.nn.Layer,), {"forward": lambda own, x: function(own, x)})()
        for name, child in children.items():
            setattr(layer, name, child)
        return layer


class TensorFlow:
    def __init__(self):
        self.tf, self.keras = importlib.import_module("tensorflow"), importlib.import_module("keras")
        self.math, self.layers = self.keras.ops, self.keras.layers
        self.relu, self.mean = self.tf.nn.relu, self.tf.reduce_mean

    def seed(self, seed):
        self.keras.utils.clear_session(free_memory=False)  # Keras 3.6 keeps its global generator otherwise.
        self.keras.utils.set_random_seed(seed)

    def tensor(self, array):
        return self.tf.constant(np.asarray(array, np.float32))

    def random(self):
        return self.tf.random.uniform(()) + self.keras.random.uniform(())

    def dense(self, kernel, bias):
        layer = self.layers.Dense(len(bias))
        layer.build((None, len(kernel)))
        layer.set_weights([kernel, bias])
        return layer

    def decoder(self, table):
        inner = self.layers.Embedding(*table.shape, weights=[table], name="inner")
        return self.layer(
            lambda own, x: self.tf.matmul(x, own.inner.embeddings, transpose_b=True), inner=inner
        )

    def norm(self, width):
        return self.layers.LayerNormalization(epsilon=1e-5)

    def dropout(self, rate):
        return self.layer(lambda own, x: own.inner(x, training=True), inner=self.layers.Dropout(rate))

    def batch_norm(self, width):
        return self.layer(lambda own, x: own.inner(x, training=True), inner=self.layers.BatchNormalization())

    def attention(self, width, rate):
        inner = self.layers.MultiHeadAttention(2, width // 2, dropout=rate)
        return self.layer(lambda own, x: own.inner(x, x, training=True), inner=inner)

    def layer(self, function, **children):
        methods = {"call": lambda own, x: function(own, x), "build": lambda own, shape: None}
        layer = type("Custom", (self.keras.Layer,), methods)()
        for name, child in children.items():
            setattr(layer, name, child)
        return layer

    def built(self, model, x):
        model(x)
        return model


class Jax:
    """Flax NNX."""

    def __init__(self):
        self.math, self.nnx = importlib.import_module("jax.numpy"), importlib.import_module("flax.nnx")
        self.relu, self.mean = self.nnx.relu, self.math.mean

    def seed(self, seed):
        self.rngs = self.nnx.Rngs(seed)

    def tensor(self, array):
        return self.math.asarray(np.asarray(array, np.float32))

    def random(self):
        """JAX has no global generator."""
        return self.tensor(0)

    def dense(self, kernel, bias):
        initial = {"kernel_init": lambda *_: self.tensor(kernel), "bias_init": lambda *_: self.tensor(bias)}
        return self.nnx.Linear(*kernel.shape, **initial, rngs=self.rngs)

    def decoder(self, table):
        inner = self.nnx.Embed(*table.shape, embedding_init=lambda *_: self.tensor(table), rngs=self.rngs)
        return self.layer(lambda own, x: own.inner.attend(x), inner=inner)

    def norm(self, width):
        return self.nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=self.rngs)

    def dropout(self, rate):
        return self.nnx.Dropout(rate, rngs=self.rngs)

    def batch_norm(self, width):
        return self.nnx.BatchNorm(width, use_fast_variance=False, rngs=self.rngs)

    def attention(self, width, rate):
        inner = self.nnx.MultiHeadAttention(
            2, width, dropout_rate=rate, decode=False, deterministic=False, rngs=self.rngs
        )
        return self.layer(lambda own, x: own.inner(x), inner=inner)

    def layer(self, function, **children):
        layer = type("Custom", (self.nnx.Module,), {"__call__": lambda own, x: function(own, x)})()
        for name, child in children.items():
            setattr(layer, name, child)
        return layer

    def built(self, model, x):
        return model


BUILDERS = {"torch": Torch, "paddle": Paddle, "tensorflow": TensorFlow, "jax": Jax}
