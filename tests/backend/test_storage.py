"""Each rule for storing a weight, seen through a run. One float16 step below 1 is 2**-11."""

import dataclasses

import numpy as np
import pytest

from ampbridge import Policy, optim

SMALL = 2**-13


@pytest.fixture
def run_with(harness, mix_in):
    def make(kind):
        masters = kind in ("float32", "half_with_master")

        @mix_in
        class StoresHalf:
            def __init__(self, models, policy):
                super().__init__(models, policy)
                if kind.startswith("half"):
                    self.parameters = {self.halved(w, p): p for w, p in self.parameters.items()}
                    self.weights = list(self.parameters)

            def halved(self, weight, parameter):
                master = self.cell("master", parameter.shape, "float32", parameter.value) if masters else None
                parameter.value = parameter.value.astype(np.float16)
                return dataclasses.replace(weight, master=master)

        policy = Policy("float16", level="O2", master_weights=masters, loss_scale=1)
        return harness.dictated(policy, optim.SGD(SMALL))

    return make


@pytest.mark.parametrize(
    ("kind", "master", "parameter"),
    [
        ("float32", 1 - 3 * SMALL, 1 - 3 * SMALL),
        ("half_with_master", 1 - 3 * SMALL, 1 - 2**-11),
        ("half", 1, 1),
        ("rounded", 1, 1),
    ],
)
def test_an_update_and_a_load_write_by_the_same_rule(run_with, kind, master, parameter):
    run = run_with(kind)
    for _ in range(3):
        run.step(1)
    assert (run["w"], run.model.parameters["w"].value.item()) == (master, parameter)
    run.amp.model_state.write({"w": np.float32([2 + SMALL])})
    assert run["w"] == (2 if master == 1 else 2 + SMALL)
    assert run.model.parameters["w"].value.item() == (2 + SMALL if kind == "float32" else 2)


def test_a_value_that_the_user_writes_to_a_half_parameter_replaces_its_master(run_with):
    run = run_with("half_with_master")
    run.model.parameters["w"].value = np.float16([0.5])
    run.step(1)
    assert run["w"] == 0.5 - SMALL
