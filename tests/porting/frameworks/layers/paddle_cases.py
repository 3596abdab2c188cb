"""Paddle's layers, activations and losses beside torch's."""

from paddle import nn as pn
from torch import nn

from porting.frameworks.layers.cases import Case

CASES = [
    Case("Linear", "Linear", lambda: nn.Linear(24, 16), lambda: pn.Linear(24, 16)),
    Case("Conv2d", "Conv2D", lambda: nn.Conv2d(3, 5, 3), lambda: pn.Conv2D(3, 5, 3), ((2, 3, 8, 9),)),
]
