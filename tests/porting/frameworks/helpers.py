"""What the tests of copying weights and of moving runs share."""

import keras
import numpy as np
import torch

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def scrambled(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                values = torch.tensor(normal(*tensor.shape)) / 2
                tensor.copy_(values.abs() + 0.5 if "running_var" in name else values)
    return model


def built(*layers, shape=(3,)):
    return keras.Sequential([keras.Input(shape), *layers])
