"""The members of `paddle.vision.models` that the sweep trains, and their batches."""

from pathlib import Path

import paddle
from paddle import nn
from paddle.vision import models

from plugins.paddle.support import normal

TORCH_DISTANCES = Path(__file__).with_name("torch_distances.json")
LOSS_SCALE = 1024

SIDES = {
    "LeNet": 28,
    "alexnet": 224,
    "densenet121": 64,
    "googlenet": 224,
    "inception_v3": 107,
    "mobilenet_v1": 64,
    "mobilenet_v2": 64,
    "mobilenet_v3_small": 64,
    "mobilenet_v3_large": 64,
    "resnet18": 64,
    "resnet50": 64,
    "resnext50_32x4d": 64,
    "wide_resnet50_2": 64,
    "shufflenet_v2_x0_25": 64,
    "shufflenet_v2_swish": 64,
    "squeezenet1_0": 48,
    "squeezenet1_1": 48,
    "vgg11": 32,
}
"""Each model, and the side of its images: what its classifier needs, or what leaves batch norm 16 values."""


def built(name):
    """Return a model with seeded weights and no dropout, which no other framework could repeat, and a batch."""
    paddle.seed(0)
    # VGG's classifier would hold 120 million weights.
    model, side = getattr(models, name)(num_classes=0 if name == "vgg11" else 10), SIDES[name]
    for layer in model.sublayers():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    return model, normal(2 if side == 224 else 4, 1 if name == "LeNet" else 3, side, side)
