"""The stored checkpoints of runs without masters go on as the unbroken runs do."""

import numpy as np
import pytest
import torch

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.conformance.harness import assert_same_state
from support import DATA

SAVED_AFTER = 3


def run(rounding, steps, checkpoint=None):
    model = torch.nn.Linear(4, 4, bias=False)
    model.weight.data.copy_(torch.arange(-8, 8).view(4, 4) / 8)
    settings = {"level": "O2", "master_weights": False, "arithmetic": "exact", "fp8": "rowwise", "seed": 7}
    policy = Policy("bfloat16", rounding=rounding, **settings)
    amp = MixedPrecision(model, optim.AdamW(1e-3, moments="bfloat16"), policy)
    if checkpoint:
        amp.load(checkpoint)
    for step in steps:
        amp.step(lambda x: model(x).square().mean(), (torch.arange(8).view(2, 4) - step) / 4)
    return amp


@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
def test_version_2_still_opens(rounding):
    resumed = run(rounding, range(SAVED_AFTER, 6), DATA / "formats" / f"checkpoint-2-{rounding}.safetensors")
    unbroken, unloaded = run(rounding, range(6)), run(rounding, range(SAVED_AFTER, 6))
    assert_same_state(resumed.state_dict(), unbroken.state_dict())
    assert not np.array_equal(unloaded.master_weights()["weight"], unbroken.master_weights()["weight"])
