"""Each family of `paddle.vision.models` trains, at most four times as far from float32 as `torch.autocast`."""

import functools
import json

import numpy as np
import paddle
import pytest
from paddle.vision import models

from ampbridge import Policy
from plugins.paddle.support import long_unless
from plugins.paddle.sweeps.architectures import LOSS_SCALE, SIDES, TORCH_DISTANCES, built
from plugins.paddle.sweeps.comparing import distance, in_float32, probed, under

TORCH = json.loads(TORCH_DISTANCES.read_text())
"""For each model and dtype, the distances of the outputs and of the gradient that measure_torch.py found."""
SETTINGS = [("float16", "O2", "native"), ("bfloat16", "O1", "native"), ("float16", "O1", "exact")]


def test_every_family_is_covered():
    def families(names):
        return {getattr(models, name).__module__ for name in names}

    assert families(SIDES) == families(models.__all__)


@functools.lru_cache(maxsize=1)
def reference(name):
    model, images = built(name)

    def loss_fn():
        return probed(model(paddle.to_tensor(images)))

    return model, loss_fn, in_float32(model, loss_fn)


@pytest.mark.parametrize(
    ("name", "dtype", "level", "arithmetic"),
    [
        long_unless(name in ("LeNet", "squeezenet1_1", "shufflenet_v2_x0_25"), name, *settings)
        for name in SIDES
        for settings in SETTINGS
    ],
)
def test_a_model_is_as_near_float32_as_under_torch(name, dtype, level, arithmetic):
    model, loss_fn, true = reference(name)
    found = under(Policy(dtype, level=level, arithmetic=arithmetic, loss_scale=LOSS_SCALE), model, loss_fn)
    ratios = np.array([distance(*pair) for pair in zip(found, true, strict=True)]) / TORCH[name][dtype]
    assert 0.01 < min(ratios) <= max(ratios) <= 4
    # Batch norm makes a deep network's first gradient so sensitive that torch's own distance is near 1,
    # which a gradient of zeros would match.
    assert 0.5 < np.linalg.norm(found[1]) / np.linalg.norm(true[1]) < 2
