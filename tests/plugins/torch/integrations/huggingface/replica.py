"""One of two processes under torchrun. It prints the name of each scenario that it has passed."""

import dataclasses
import gc
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator

from ampbridge import MixedPrecision, Policy, SettingError
from trainer_scenarios import (
    FLOAT32,
    SCALED,
    STOCK,
    Overflow,
    Plain,
    arguments,
    assert_same_bits,
    assert_trained_alike,
    build,
    language_model,
    logged,
    ours,
    prepared,
    rows,
    trained,
    weights,
    with_lora,
)

# An epoch has four micro-batches in each process, so its second window is short.
WINDOWS = {"gradient_accumulation_steps": 3, "max_grad_norm": 0.7, "warmup_steps": 1, "ddp_backend": "gloo"}


def assert_replicas_agree(model):
    for parameter in model.parameters():
        both = [torch.empty_like(parameter) for _ in range(2)]
        torch.distributed.all_gather(both, parameter.detach())
        assert_same_bits(*both)


def like_stock(folder, make=language_model, policy=FLOAT32, times=1, **changes):
    changes |= WINDOWS | {"eval_strategy": "epoch"}
    trainer = ours(make(), folder, policy, **changes)
    trainer.evaluate()
    reference = build(STOCK, make(), arguments(folder, **changes))
    for _ in range(times):
        assert_trained_alike(trained(trainer), trained(reference))
    assert_replicas_agree(trainer.model)


def resumes_after_one_rank_overflowed(folder, make=language_model, policy=SCALED):
    def run(seed, *checkpoint):
        overflow = Overflow(2) if torch.distributed.get_rank() == 1 else Overflow()
        saving = {"save_strategy": "steps", "save_steps": 1}
        trainer = trained(ours(make(seed, 0.2), folder, policy, overflow, **WINDOWS, **saving), *checkpoint)
        torch.distributed.barrier()
        return trainer

    whole = run(0)
    assert logged(whole, "skipped_steps") == [0, 1, 1, 1]
    assert logged(whole, "loss_scale") == [1024, 512, 512, 512]
    assert_replicas_agree(whole.model)
    assert_same_bits(weights(run(1, str(folder / "checkpoint-3")).model), weights(whole.model))


def second_trainer(folder):
    first = trained(ours(language_model(), folder, SCALED, **WINDOWS))
    before = weights(first.model)
    second = trained(ours(first.model, folder, SCALED, **WINDOWS))
    assert not torch.equal(second.model.lm_head.weight, before["model.embed_tokens.weight"])
    assert_replicas_agree(second.model)
    with pytest.raises(SettingError, match="save_on_each_node"):
        ours(Plain(), folder, save_on_each_node=True, **WINDOWS)


def accelerates_loop(folder):
    accelerator = Accelerator(cpu=True)
    batch = transformers.default_data_collator(rows(4)[accelerator.process_index :: 2])
    model, optimizer, scheduler = prepared(accelerator)
    amp = MixedPrecision(model, optimizer, FLOAT32, scheduler=scheduler)
    twin, optimizer, its_scheduler = prepared(accelerator)
    for _ in range(3):
        amp.step(model, **batch)
        accelerator.backward(twin(**batch)["loss"])
        optimizer.step(), its_scheduler.step(), optimizer.zero_grad()
    assert scheduler.get_last_lr() == its_scheduler.get_last_lr() == [0.1 / 2**6]
    assert_same_bits(weights(model), weights(twin))


def further_combinations(folder):
    like_stock(folder, Plain, times=2)
    like_stock(folder, with_lora, activation_checkpointing=True)
    like_stock(folder, policy=Policy("float32", reduce_every="step"), average_tokens_across_devices=False)
    resumes_after_one_rank_overflowed(folder / "lora", with_lora)
    resumes_after_one_rank_overflowed(
        folder / "half", policy=dataclasses.replace(SCALED, master_weights=False)
    )


if __name__ == "__main__":
    gc.freeze()  # Every `train` collects garbage.
    for name in sys.argv[1:]:
        globals()[name](Path(name))
        print(f"passed {name}\n", end="", flush=True)
    torch.distributed.destroy_process_group()
