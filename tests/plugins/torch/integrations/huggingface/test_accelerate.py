"""A run on what accelerate's `prepare` returns, beside accelerate's own loop."""

import pytest
import torch
import transformers
from accelerate import Accelerator

from ampbridge import MixedPrecision, Policy, SettingError, optim
from trainer_scenarios import FLOAT32, SCALED, Plain, assert_same_bits, prepared, rows, weights

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("error:.*lr_scheduler.step")]
BATCH = transformers.default_data_collator(rows(4))


@pytest.mark.parametrize("scheduler_is_prepared", [True, False])
def test_float32_gives_the_bits_of_accelerates_loop(scheduler_is_prepared):
    accelerator = Accelerator(cpu=True)
    model, optimizer, scheduler = prepared(accelerator, scheduler_is_prepared)
    amp = MixedPrecision(model, optimizer, FLOAT32, scheduler=scheduler)
    twin, optimizer, scheduler = prepared(accelerator, scheduler_is_prepared)
    for _ in range(3):
        amp.step(model, **BATCH)
        accelerator.backward(twin(**BATCH)["loss"])
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert_same_bits(weights(model), weights(twin))


def test_a_skip_holds_a_prepared_scheduler_and_the_checkpoint_needs_no_accelerate():
    model, optimizer, scheduler = prepared(Accelerator(cpu=True))
    amp = MixedPrecision(model, optimizer, SCALED, scheduler=scheduler)
    assert [bool(amp.step(model, scale=scale, **BATCH).applied) for scale in (2**40, 1)] == [False, True]
    assert scheduler.get_last_lr() == [0.05]
    twin = Plain(1)
    plain = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    resumed = MixedPrecision(twin, plain, SCALED, scheduler=torch.optim.lr_scheduler.StepLR(plain, 1, 0.5))
    resumed.load_state_dict(amp.state_dict())
    amp.step(model, **BATCH), resumed.step(twin, **BATCH)
    assert_same_bits(weights(twin), weights(model))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_accelerates_own_mixed_precision_is_refused(precision):
    model, optimizer, _ = prepared(Accelerator(cpu=True, mixed_precision=precision))
    other = Plain()
    for pair in ((model, optimizer), (model, optim.SGD(0.1)), (other, optimizer)):
        with pytest.raises(SettingError, match=f"mixed_precision='{precision}'"):
            MixedPrecision(*pair, SCALED)
    assert MixedPrecision(other, optim.SGD(0.1), SCALED).step(other, **BATCH).applied


def test_accelerates_accumulation_must_be_the_policys():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, scheduler = prepared(accelerator)
    with pytest.raises(SettingError, match="gradient_accumulation_steps=2 and the policy accumulate=1"):
        MixedPrecision(model, optimizer, FLOAT32)
    amp = MixedPrecision(model, optimizer, Policy("float32", accumulate=2), scheduler=scheduler)
    twin, optimizer, scheduler = prepared(accelerator)
    for _ in range(4):
        with accelerator.accumulate(model, twin):
            amp.step(model, **BATCH)
            accelerator.backward(twin(**BATCH)["loss"])
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert_same_bits(weights(model), weights(twin))
