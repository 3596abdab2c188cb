"""Check that paddle.vision's ResNet-50 trains as microsoft/resnet-50 does. Needs `pip install transformers`.

The two share no layer name and declare their shortcuts in different places, and still need no mapping.
With --mistake, one batch norm is given torch's momentum, which Paddle defines the other way round.
"""

import sys

import numpy as np
import paddle
import torch
from transformers import ResNetForImageClassification

import ampbridge

original = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()
port = paddle.vision.models.resnet50()
if "--mistake" in sys.argv:
    port.layer3[2].bn2 = paddle.nn.BatchNorm2D(256, momentum=0.1)

rng = np.random.default_rng(0)
batches = [(rng.normal(size=(4, 3, 64, 64)), rng.integers(0, 1000, 4)) for _ in range(20)]

result = ampbridge.check_port(
    (original, lambda images, labels: torch.nn.functional.cross_entropy(original(images).logits, labels)),
    (port, lambda images, labels: paddle.nn.functional.cross_entropy(port(images), labels)),
    batches,
)
print(result)
