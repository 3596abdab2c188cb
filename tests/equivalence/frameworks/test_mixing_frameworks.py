import keras
import paddle
import pytest
import torch

import replica_scenarios
from ampbridge import MixedPrecision, Policy, SettingError, optim
from ampbridge.backend.discovery import plugins
from ampbridge.conformance.harness import Harness

MODELS = {
    "torch": lambda: torch.nn.Linear(1, 1),
    "tensorflow": lambda: keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
    "paddle": lambda: paddle.nn.Linear(1, 1),
}
OPTIMIZERS = {
    "torch": lambda: torch.optim.SGD(MODELS["torch"]().parameters()),
    "tensorflow": keras.optimizers.SGD,
    "paddle": lambda: paddle.optimizer.SGD(parameters=MODELS["paddle"]().parameters()),
}
PAIRS = [(a, b) for a in MODELS for b in MODELS if a != b]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_an_optimizer_or_a_model_of_another_framework_is_refused(ours, theirs):
    with pytest.raises(SettingError, match=f"belongs to {ours}, but the optimizer belongs to {theirs}"):
        MixedPrecision(MODELS[ours](), OPTIMIZERS[theirs](), Policy("float16"))
    with pytest.raises(SettingError, match="one MixedPrecision for each"):
        MixedPrecision([MODELS[ours](), MODELS[theirs]()], optim.SGD(), Policy("float16"))


def test_what_two_replicas_must_equal_is_the_same_in_all_three():
    """Each plugin's tests show that two replicas give the bits of this run in one process."""
    ends = []
    for name in MODELS:
        with plugins().workloads[name].kit(plugins().frameworks[name].modes[0]) as kit:
            run = Harness(kit).network(replica_scenarios.policy_for(1), optim.AdamW(0.01))
            ends.append(
                (replica_scenarios.train(run, replica_scenarios.DATA), replica_scenarios.masters(run))
            )
    assert ends[0] == ends[1] == ends[2]
