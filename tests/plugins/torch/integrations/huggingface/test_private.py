"""What private/huggingface.py takes for granted of transformers and accelerate."""

import inspect

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from ampbridge_torch.private import huggingface as private
from trainer_scenarios import STOCK, Plain, arguments, build, prepared

pytestmark = pytest.mark.cpu


def test_the_overrides_take_the_trainers_arguments():
    assert {name for name in vars(private.TrainerHooks) if name[1] != "_"} == set(private.TRAINER_METHODS)
    for name in private.TRAINER_METHODS:
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (private.TrainerHooks, STOCK))
        assert list(ours.parameters) == list(theirs.parameters), name


def test_the_trainer_calls_them_in_this_order(tmp_path):
    def noting(name):
        return lambda self, *args, **kwargs: calls.append(name) or getattr(STOCK, name)(self, *args, **kwargs)

    calls, kind = [], type("Noting", (STOCK,), {name: noting(name) for name in private.TRAINER_METHODS})
    build(STOCK, Plain(), arguments(tmp_path, max_steps=1, save_strategy="steps")).train()
    build(kind, Plain(), arguments(tmp_path, max_steps=2, save_strategy="steps")).train(True)
    assert calls == [
        "_load_from_checkpoint",
        "_prepare_for_training",
        "_load_optimizer_and_scheduler",
        "_clip_grad_norm",
        "_get_grad_norm",
        "_save_optimizer_and_scheduler",
    ]


def test_accelerates_settings_are_read_without_setting_them_up():
    def read():
        return private.accelerates_precision(AcceleratorState), private.accelerates_accumulation(
            GradientState
        )

    assert read() == ("no", 1)
    Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=3)
    assert read() == ("bf16", 3)


def test_the_marks_on_a_prepared_model():
    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), Plain()
    assert (private.is_prepared(model), private.has_accelerates_autocast(model)) == (False, False)
    accelerator.prepare(model)
    assert (private.is_prepared(model), private.has_accelerates_autocast(model)) == (True, True)
    private.forget_prepared(accelerator.unwrap_model(model, keep_fp32_wrapper=False))
    assert (private.is_prepared(model), private.has_accelerates_autocast(model)) == (False, False)
    assert private.has_accelerates_autocast(accelerator.prepare(model))


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_the_marks_on_a_prepared_optimizer():
    accelerator = Accelerator(cpu=True)
    _, optimizer, scheduler = prepared(accelerator, scheduler_is_prepared=False)
    private.set_skipped(optimizer, True)
    assert accelerator.optimizer_step_was_skipped
    with pytest.raises(UserWarning):
        torch.optim.lr_scheduler.StepLR(optimizer, 1).step()
    private.mark_stepped(optimizer)
    scheduler.step()
