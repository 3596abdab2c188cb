"""What the tests of porting, copying weights and moving runs share."""

import contextlib

import keras
import numpy as np
import torch

from support import ROOT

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


def run_page_here(page, folder):
    """Run a page's Python blocks in this process, since another would spend longer on importing frameworks."""
    blocks = (ROOT / page).read_text().split("```python\n")[1:]
    assert blocks
    with contextlib.chdir(folder):
        exec("\n".join(block.partition("```")[0] for block in blocks), {})
