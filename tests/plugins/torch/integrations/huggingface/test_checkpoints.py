"""Resuming beside the unbroken run, and what `save_model` writes."""

import dataclasses
import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ampbridge import AmpWarning, CheckpointError, Policy
from torch_masks import SEED, assert_masked_by, factors
from trainer_scenarios import (
    FLOAT32,
    SCALED,
    STOCK,
    Overflow,
    arguments,
    assert_same_bits,
    build,
    callback,
    language_model,
    logged,
    ours,
    trained,
    weights,
    with_lora,
)

pytestmark = pytest.mark.cpu
SAVING = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 3, "warmup_steps": 2}
NO_MASTERS = dataclasses.replace(SCALED, master_weights=False)
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_delay": 2}
PLATEAU |= {"lr_scheduler_kwargs": {"patience": 1, "threshold": 0.5}}


def partly_frozen(seed, dropout):
    model = language_model(seed, dropout)
    model.model.layers[0].mlp.requires_grad_(False)
    return model


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("make", "policy", "changes", "steps"),
    [
        (language_model, dataclasses.replace(SCALED, ema_decay=0.5), {"eval_strategy": "epoch"}, (2, 3, 4)),
        (with_lora, SCALED, {}, (4,)),
        (partly_frozen, NO_MASTERS, PLATEAU, (4,)),
        long(language_model, FLOAT32, {"optim": "adafactor"}, range(1, 6)),
        long(language_model, Policy("bfloat16"), {**PLATEAU, "lr_scheduler_type": "greedy"}, range(1, 6)),
        long(with_lora, Policy("float16"), {"activation_checkpointing": True}, range(1, 6)),
        long(lambda seed, dropout: language_model(seed, dropout).half(), SCALED, {}, range(1, 6)),
    ],
)
def test_resuming_gives_the_bits_of_the_unbroken_run(make, policy, changes, steps, tmp_path):
    def run(seed, folder, *checkpoint):
        return trained(ours(make(seed, 0.2), folder, policy, Overflow(2, 5), **SAVING | changes), *checkpoint)

    whole = run(0, tmp_path / "whole")
    assert logged(whole, "skipped_steps") == [0, 1, 1, 1, 2, 2]
    for step in steps:
        folder = tmp_path / str(step)
        checkpoint = shutil.copytree(tmp_path / "whole" / f"checkpoint-{step}", folder / f"checkpoint-{step}")
        resumed = run(1, folder, True if step == 4 else str(checkpoint))
        for name in ("loss", "learning_rate", "loss_scale", "skipped_steps"):
            assert logged(resumed, name) == logged(whole, name), (step, name)
        states = [trainer.amp.state_dict() for trainer in (resumed, whole)]
        assert states[0].pop("header") == states[1].pop("header")
        assert_same_bits(*states)


def test_seeded_masks_follow_the_micro_batches_through_recomputation_and_a_checkpoint(tmp_path):
    def masks(*checkpoint):
        model, seen = language_model(), []

        def drop(module, inputs):
            seen.append(torch.nn.functional.dropout(torch.ones(64), 0.5, module.training))

        model.model.layers[0].mlp.register_forward_pre_hook(drop)
        changes = SAVING | {"max_steps": 2, "gradient_checkpointing": True, "eval_strategy": "steps"}
        trained(ours(model, tmp_path, dataclasses.replace(SCALED, seed=SEED), **changes), *checkpoint)
        return torch.stack([mask for mask in seen if not mask.all()])

    expected = torch.stack([factors((64,), 0.5, step=step) for step in range(1, 7) for _ in range(2)])
    assert_masked_by(masks(), expected)
    assert_masked_by(masks(str(tmp_path / "checkpoint-1")), expected[6:])


def test_an_adapters_checkpoint_holds_no_base_and_the_optimizer_once(tmp_path):
    trainer = trained(ours(with_lora(), tmp_path, SCALED, **SAVING, max_steps=2))
    folder = tmp_path / "checkpoint-2"
    assert not {"optimizer.pt", "scheduler.pt", "scaler.pt", "model.safetensors"} & set(os.listdir(folder))
    saved = [name for name in load_file(folder / "ampbridge.safetensors") if name.startswith("weight/")]
    assert saved == sorted(f"weight/{name}" for name in trainer.amp.trainable_names)
    trainer.save_model(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(language_model(), tmp_path / "adapter")
    assert_same_bits(weights(loaded), weights(trainer.model))


@pytest.mark.parametrize(
    ("dtype", "policy"), [long(torch.float32, SCALED), (torch.float32, NO_MASTERS), (torch.float16, SCALED)]
)
def test_save_model_writes_the_float32_masters_and_leaves_the_run_alone(dtype, policy, tmp_path):
    trainer = trained(ours(language_model().to(dtype), tmp_path, policy, **SAVING, max_steps=3))
    unsaved = trained(
        ours(language_model().to(dtype), tmp_path, policy, **SAVING | {"save_strategy": "no"}, max_steps=3)
    )
    trainer.save_model(tmp_path / "model")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", use_kernels=False)
    masters = {name: torch.from_numpy(array) for name, array in unsaved.amp.master_weights().items()}
    assert_same_bits(weights(loaded), masters)
    assert_same_bits(weights(trainer.model), weights(unsaved.model))


@pytest.mark.parametrize("make", [language_model, long(with_lora)])
def test_the_best_model_is_loaded_into_a_run_without_masters(make, tmp_path):
    seen = {}
    watcher = callback(
        on_step_end=lambda state, control, model: seen.update({state.global_step: weights(model)})
    )
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
    trainer = trained(ours(make(), tmp_path, NO_MASTERS, watcher, **SAVING, **best, max_steps=4))
    trainer.amp.export()
    assert trainer.state.best_global_step < 4
    expected = {name: value.float() for name, value in seen[trainer.state.best_global_step].items()}
    assert_same_bits(weights(trainer.model), expected)


def test_the_moving_average_can_be_saved_after_training(tmp_path):
    trainer = trained(ours(language_model(), tmp_path, Policy("bfloat16", ema_decay=0.5), max_steps=2))
    with trainer.amp.averaged():
        trainer.save_model()
    saved = load_file(tmp_path / "model.safetensors")["model.norm.weight"].numpy()
    assert (saved == trainer.amp.averaged_weights()["model.norm.weight"]).all()
    assert (saved != trainer.amp.master_weights()["model.norm.weight"]).any()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    trained(ours(language_model(), folder, NO_MASTERS, **SAVING, max_steps=1))
    return folder / "checkpoint-1"


def assert_refused(checkpoint, cause, policy=NO_MASTERS, **changes):
    model = language_model(1)
    with pytest.raises(CheckpointError, match=cause):
        ours(model, checkpoint.parent, policy, **SAVING | changes).train(str(checkpoint))
    assert_same_bits(weights(model), weights(language_model(1)))


@pytest.mark.parametrize("name", ["ampbridge.safetensors", "rng_state.pth"])
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(name, written, tmp_path):
    checkpoint = shutil.copytree(written, tmp_path / "checkpoint-1")
    content = bytearray((checkpoint / name).read_bytes())
    content[len(content) * 3 // 4] ^= 1
    (checkpoint / name).write_bytes(content)
    assert_refused(checkpoint, f"{name}.* damaged")


def test_a_checkpoint_of_other_settings_is_refused(written):
    assert_refused(written, "dtype='float16'", Policy("bfloat16"))
    assert_refused(written, "LambdaLR.*ReduceLROnPlateau", **PLATEAU)


def test_a_checkpoint_without_the_runs_state_is_refused_with_the_cause(tmp_path):
    trained(build(STOCK, language_model(), arguments(tmp_path / "stock", **SAVING, max_steps=1)))
    assert_refused(tmp_path / "stock" / "checkpoint-1", "transformers' own Trainer")
    trained(ours(language_model(), tmp_path, **SAVING, max_steps=1, save_only_model=True))
    assert_refused(tmp_path / "checkpoint-1", "save_only_model")


def test_missing_random_state_is_warned_of(written, tmp_path):
    checkpoint = shutil.copytree(written, tmp_path / "checkpoint-1", ignore=shutil.ignore_patterns("rng*"))
    with pytest.warns(AmpWarning, match="lacks rng_state.pth"):
        ours(language_model(), tmp_path, NO_MASTERS, **SAVING, max_steps=2).train(str(checkpoint))
