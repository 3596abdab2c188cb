"""Keras's layers, activations and losses beside torch's."""

from keras import layers as kl
from torch import nn

from porting.frameworks.layers.cases import Case

CASES = [
    Case("Linear", "Dense", lambda: nn.Linear(24, 16), lambda: kl.Dense(16)),
    Case(
        "Conv2d",
        "Conv2D",
        lambda: nn.Conv2d(3, 5, 3),
        lambda: kl.Conv2D(5, 3),
        ((2, 3, 8, 9),),
        channels_last=True,
    ),
]
