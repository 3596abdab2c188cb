"""A neutral optimizer obeys what a model says about one of its weights."""

import dataclasses

import numpy as np
import pytest

from ampbridge import Policy, optim
from ampbridge.backend import WeightSettings


@pytest.mark.parametrize(
    ("settings", "optimizer", "expected"),
    [
        (WeightSettings(lr_scale=0), optim.SGD(0.1, weight_decay=1), [2, -2, 0]),
        (
            WeightSettings(lr_scale=2),
            optim.SGD(0.1, groups=[optim.Group("w", lr_scale=2)]),
            [1.6, -2.4, -0.4],
        ),
        (WeightSettings(penalty=(0, 0.5)), optim.SGD(0.1, weight_decay=9), [1.8, -2, -0.1]),
        (WeightSettings(penalty=(3, 0)), optim.SGD(0.1), [1.6, -1.8, -0.1]),
        (WeightSettings(penalty=(3, 0)), optim.AdamW(0.1, weight_decay=1), [1.7, -1.7, -0.1]),
        (WeightSettings(constraint=lambda w: np.maximum(w, 0)), optim.SGD(0.1), [1.9, 0, 0]),
    ],
)
def test_a_weights_own_settings(harness, mix_in, settings, optimizer, expected):
    @mix_in
    class WithSettings:
        def __init__(self, *arguments):
            super().__init__(*arguments)
            (weight,) = (w for w in self.weights if w.name == "w")
            vars(weight).update(vars(dataclasses.replace(weight, settings=settings)))

    run = harness.dictated(Policy("float32"), optimizer, {"w": [2, -2, 0], "plain": 0})
    run.step([1, 1, 1], 1)
    assert (run["w"], run["plain"]) == (pytest.approx(expected), pytest.approx(-0.1))
