"""Updates without master weights, in memory, launches and waits for the device."""

import gc

import pytest
import torch
from torch import nn

import simulated_cuda
from ampbridge import MixedPrecision, Policy, optim
from ampbridge.conformance.harness import assert_same_state
from simulated_cuda.records import allocated


def second_update(sizes, rounding, optimizer=optim.AdamW):
    """The bytes a parameter that are held when it begins, and its record."""
    gc.collect()
    before, model = allocated(), nn.ParameterList([torch.ones(size, device="cuda") for size in sizes])
    policy = Policy("bfloat16", level="O2", master_weights=False, rounding=rounding, clip_norm=1)
    amp = MixedPrecision(model, optimizer(1e-3, moments="bfloat16"), policy)
    for _ in range(2):
        amp.backward(torch.cat(list(model)).sum())
        held = (allocated() - before) / sum(sizes)
        with simulated_cuda.recorded() as record:
            report = amp.update()
        assert not record.waits, record
    assert report.applied
    return held, record


@pytest.mark.parametrize(("rounding", "allowed"), [("stochastic", 8), ("kahan", 10)])
def test_the_state_and_the_temporaries_are_small(rounding, allowed):
    held, record = second_update([2**23], rounding)
    assert allowed <= held < allowed + 0.15  # The random table has 1 MiB, whatever the model's size.
    assert record.peak < 2 * 2**23


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
@pytest.mark.parametrize("variant", ["torch", "keras"])
def test_launches_do_not_grow_with_the_tensors(rounding, variant):
    def adam(lr, moments):
        return optim.AdamW(lr, variant=variant, moments=moments)

    few, many = (second_update([300_000 // n] * n, rounding, adam)[1] for n in (4, 60))
    assert len(few.launches) == len(many.launches)


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
@pytest.mark.parametrize("variant", ["torch", "keras"])
def test_a_step_that_the_device_skips_changes_nothing(rounding, variant):
    model = nn.ParameterList([torch.randn(1000, device="cuda")])
    policy = Policy("bfloat16", level="O2", master_weights=False, rounding=rounding)
    amp = MixedPrecision(model, optim.AdamW(1e-2, variant=variant, moments="bfloat16"), policy)
    amp.step(lambda: model[0].square().sum())
    before = amp.state_dict()
    assert amp.step(lambda: (model[0] * 0).sqrt().sum()).skipped
    assert_same_state(amp.state_dict(), before, ignoring=("counter/",))
