"""One small network in each framework: linear, batch norm, ReLU, linear.

Each is written as a user would write it, with no help from ampbridge. The framework's own optimizer is
SGD whose momentum and learning rates are powers of two. Its products are then exact, so its bits do not
depend on whether the CPU fuses a multiplication with an addition.
"""

import numpy as np

SHAPES = {"first.weight": (4, 6), "first.bias": (6,), "head.weight": (6, 2), "head.bias": (2,)}


def fractions(seed, shape, denominator):
    """Multiples of 1 / denominator between -1 and 1, from a generator whose stream NumPy has frozen."""
    integers = np.random.RandomState(seed).randint(-denominator, denominator + 1, shape)
    return (integers / denominator).astype(np.float32)


def starting_weights(seed):
    return {name: fractions([seed, i], shape, 10_000) for i, (name, shape) in enumerate(SHAPES.items())}


class Network:
    def __init__(self, model):
        self.model = model

    def loss(self, x, slope):
        return (self.model(x) * slope).sum()


class Torch(Network):
    @classmethod
    def build(cls, weights):
        import torch

        model = torch.nn.Sequential()
        model.first, model.norm = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6)
        model.relu, model.head = torch.nn.ReLU(), torch.nn.Linear(6, 2)
        model.load_state_dict({name: torch.tensor(value.T) for name, value in weights.items()}, strict=False)
        return cls(model)

    def tensor(self, array):
        import torch

        return torch.tensor(array)

    def own_optimizer(self):
        import torch

        optimizer = torch.optim.SGD(self.model.parameters(), 2**-4, momentum=0.5)
        return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], 0.5)


class Keras(Network):
    @classmethod
    def build(cls, weights):
        import keras

        first, head = keras.layers.Dense(6, name="first"), keras.layers.Dense(2, name="head")
        norm = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name="norm")
        model = keras.Sequential([keras.Input((4,)), first, norm, keras.layers.ReLU(), head])
        for layer in (first, head):
            layer.set_weights([weights[f"{layer.name}.weight"], weights[f"{layer.name}.bias"]])
        return cls(model)

    def tensor(self, array):
        import tensorflow as tf

        return tf.constant(array)

    def loss(self, x, slope):
        import tensorflow as tf

        return tf.reduce_sum(self.model(x, training=True) * slope)

    def own_optimizer(self):
        import keras

        rates = keras.optimizers.schedules.PiecewiseConstantDecay([1], [2**-4, 2**-5])
        return keras.optimizers.SGD(rates, momentum=0.5), None


class Paddle(Network):
    @classmethod
    def build(cls, weights):
        from paddle import nn

        layers = {
            "first": nn.Linear(4, 6),
            "norm": nn.BatchNorm1D(6),
            "relu": nn.ReLU(),
            "head": nn.Linear(6, 2),
        }
        model = nn.Sequential(*layers.items())
        for name, value in weights.items():
            model.state_dict()[name].set_value(value)
        return cls(model)

    def tensor(self, array):
        import paddle

        return paddle.to_tensor(array)

    def own_optimizer(self):
        import paddle

        rates = paddle.optimizer.lr.PiecewiseDecay([2], [2**-4, 2**-5])
        return paddle.optimizer.Momentum(rates, 0.5, parameters=self.model.parameters()), rates


class Tiny(Network):
    @classmethod
    def build(cls, weights):
        import tinynet

        values = {**weights, "norm.weight": np.ones(6), "norm.bias": np.zeros(6)}
        statistics = {"norm.mean": np.zeros(6, np.float32), "norm.variance": np.ones(6, np.float32)}
        parameters = {name: tinynet.Parameter(value) for name, value in values.items()}
        return cls(tinynet.Model(parameters, {name: tinynet.Tensor(v) for name, v in statistics.items()}))

    def tensor(self, array):
        import tinynet

        return tinynet.Tensor(array)

    def loss(self, x, slope):
        hidden = self.model.batch_norm("norm", self.model.linear("first", x)).relu()
        return (self.model.linear("head", hidden) * slope).sum()

    def own_optimizer(self):
        """tinynet has no optimizers, so these are a user's subclasses of the neutral ones."""
        import user_classes

        return user_classes.Adagrad(0.01), user_classes.Harmonic()


NETWORKS = {"torch": Torch, "tensorflow": Keras, "paddle": Paddle, "tiny": Tiny}
