"""Seeded dropout written out from docs/spec.md, for the torch plugin's tests and their replicas."""

import math

import numpy as np
import torch

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.backend import host_words

SEED = 2**62 + 7


def factors(shape, rate, site=0, step=1, replica=0):
    """What dropout multiplies a tensor by, in float64."""
    rate = float(np.float32(rate))
    kept = host_words(math.prod(shape), SEED, replica, step, site) >= math.floor(rate * 2**32)
    return torch.tensor(kept.reshape(shape) / (1 - rate))


def seeded(model=None, dtype="float32", arithmetic="exact", **settings):
    policy = Policy(dtype, arithmetic=arithmetic, seed=SEED, **{"loss_scale": 8} | settings)
    return MixedPrecision(torch.nn.Linear(1, 1) if model is None else model, optim.SGD(0.1), policy)


def assert_alike(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def assert_masked_by(found, expected):
    assert torch.equal(found != 0, expected != 0)
