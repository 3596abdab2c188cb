"""TrainingArguments against a policy."""

import copy
import importlib
import os
import sys

import pytest
import torch
import transformers

from ampbridge import PluginError, Policy, SettingError, optim
from ampbridge_torch.huggingface import Trainer
from trainer_scenarios import (
    STOCK,
    Plain,
    arguments,
    assert_trained_alike,
    build,
    language_model,
    ours,
    trained,
)

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("policy", "changes", "expected"),
    [
        (None, {}, Policy("float32", clip_norm=1, clip_rule="torch")),
        (None, {"fp16": True, "max_grad_norm": 0}, Policy("float16")),
        (None, {"bf16": True, "max_grad_norm": float("inf")}, Policy("bfloat16")),
        (Policy("float16", level="O2"), {"fp16": True, "max_grad_norm": 0}, Policy("float16", level="O2")),
        (
            Policy("bfloat16", clip_rule="bert"),
            {"max_grad_norm": 2, "gradient_accumulation_steps": 4},
            Policy("bfloat16", clip_rule="bert", clip_norm=2, accumulate=4),
        ),
        (
            Policy("bfloat16", clip_norm=2, accumulate=4),
            {"max_grad_norm": 2, "gradient_accumulation_steps": 4},
            Policy("bfloat16", clip_norm=2, accumulate=4),
        ),
        (
            None,
            {
                "max_grad_norm": 0,
                "accelerator_config": {
                    "gradient_accumulation_kwargs": {"num_steps": 2, "sync_each_batch": True}
                },
            },
            Policy("float32", accumulate=2, reduce_every="step"),
        ),
    ],
)
def test_a_default_takes_the_other_sides_value(policy, changes, expected, tmp_path):
    assert ours(Plain(), tmp_path, policy, **changes).amp.policy == expected


def test_the_policys_values_set_the_trainers_steps_and_leave_the_users_arguments_alone(tmp_path):
    args = arguments(tmp_path, accelerator_config={"gradient_accumulation_kwargs": {}})
    before = copy.deepcopy(args.to_dict())
    policy = Policy("float32", accumulate=3, clip_norm=0.5, clip_rule="torch")
    trainer = trained(build(Trainer, language_model(), args, policy=policy))
    assert args.to_dict() == before
    same = arguments(tmp_path, gradient_accumulation_steps=3, max_grad_norm=0.5)
    assert_trained_alike(trainer, trained(build(STOCK, language_model(), same)))


def test_arguments_changed_on_the_trainer_hold_for_the_next_run(tmp_path):
    trainer = ours(Plain(), tmp_path, max_steps=1)
    trainer.args.max_grad_norm, trainer.args.gradient_accumulation_steps = 3, 2
    assert trained(trainer).amp.policy == Policy("float32", clip_norm=3, clip_rule="torch", accumulate=2)


@pytest.mark.parametrize(
    ("policy", "changes", "message"),
    [
        (Policy("float16", accumulate=2), {"gradient_accumulation_steps": 3}, "steps=3 .* accumulate=2"),
        (Policy("float16", clip_norm=1), {"max_grad_norm": 0.5}, "max_grad_norm=0.5 .* clip_norm=1"),
        (Policy("float16", clip_norm=1), {"max_grad_norm": 0}, "max_grad_norm=0 .* clip_norm=1"),
        (Policy("float16"), {"bf16": True}, "bf16=True .* dtype='float16'"),
        (Policy("float32"), {"fp16": True}, "fp16=True .* dtype='float32'"),
        ("float16", {}, "must be a Policy"),
    ],
)
def test_values_that_disagree_are_refused_and_named(policy, changes, message, tmp_path):
    with pytest.raises(SettingError, match=message):
        ours(Plain(), tmp_path, policy, **changes)


def test_the_launchers_precision_counts_as_set(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert ours(Plain(), tmp_path, None).amp.policy.dtype == "bfloat16"
    with pytest.raises(SettingError, match="ACCELERATE_MIXED_PRECISION.*float16"):
        ours(Plain(), tmp_path, Policy("float16"))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(SettingError, match="fp8"):
        ours(Plain(), tmp_path, None)


def test_accelerates_autocast_is_off_for_this_trainer_and_stays_on_for_others(tmp_path):
    model, types, variables = Plain(), [], dict(os.environ)
    model.head.register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    args, policy = arguments(tmp_path, bf16=True, max_steps=1), Policy("bfloat16", deny_ops=["linear"])
    earlier = build(STOCK, model, args)
    trained(build(Trainer, model, args, policy=policy)).evaluate()
    assert set(types) == {torch.float32}
    assert [name for name in os.environ.keys() - variables if name.startswith("ACCELERATE")] == []
    for stock in (earlier, build(STOCK, model, args)):
        types.clear()
        stock.train()
        assert types == [torch.bfloat16]
    with pytest.raises(SettingError, match="keep_fp32_wrapper=False"):
        build(Trainer, model, args).train()


REFUSED = dict.fromkeys(["auto_find_batch_size", "fp16_full_eval", "bf16_full_eval", "fsdp"], True)
REFUSED |= {"ddp_static_graph": True, "enable_jit_checkpoint": True}
REFUSED |= {"deepspeed": "config.json", "parallelism_config": object()}
OPTIMIZERS = ["lomo", "adalomo", "galore_adamw_layerwise", "galore_adamw", "apollo_adamw", "adamw_torch_4bit"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *((name, value, name) for name, value in REFUSED.items()),
        *(("optim", name, name) for name in OPTIMIZERS),
        ("_n_gpu", 2, "DataParallel over 2 GPUs"),
    ],
)
def test_an_unsupported_argument_is_refused_by_name(name, value, message, tmp_path):
    args = arguments(tmp_path)
    assert hasattr(args, name)
    setattr(args, name, value)  # Some would need their packages, or several devices, to be set earlier.
    with pytest.raises(SettingError, match=f"{message}.* is not supported"):
        Trainer(Plain(), args)


@pytest.mark.parametrize("engine", ["DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG"])
def test_an_engine_that_the_launcher_chose_is_refused(engine, tmp_path, monkeypatch):
    args = arguments(tmp_path)
    monkeypatch.setenv(f"ACCELERATE_USE_{engine}", "true")
    with pytest.raises(SettingError, match=engine):
        Trainer(Plain(), args)


def test_a_split_model_and_a_layerwise_optimizer_are_refused(tmp_path):
    model = Plain()
    optimizer = transformers.trainer_pt_utils.LayerWiseDummyOptimizer({})
    with pytest.raises(SettingError, match="LayerWiseDummyOptimizer"):
        Trainer(model, arguments(tmp_path), optimizers=(optimizer, None))
    model.tp_size = 2
    with pytest.raises(SettingError, match="tp_plan"):
        ours(model, tmp_path)


@pytest.mark.parametrize("missing", ["transformers", "accelerate", "_get_grad_norm"])
def test_a_missing_package_or_method_is_named(missing, monkeypatch):
    package = "ampbridge_torch.integrations.huggingface"
    monkeypatch.delitem(sys.modules, package)
    if missing.startswith("_"):
        monkeypatch.delattr(STOCK, missing)
    else:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(PluginError, match=f"{missing}.*pip install"):
        importlib.import_module(package)


def test_what_needs_a_neutral_optimizer_is_refused(tmp_path):
    with pytest.raises(SettingError, match="rounding='kahan'.*loop of your own"):
        ours(Plain(), tmp_path, Policy("bfloat16", level="O2", master_weights=False, rounding="kahan"))
    with pytest.raises(SettingError, match="only torch's optimizers"):
        Trainer(Plain(), arguments(tmp_path), optimizers=(optim.AdamW(moments="bfloat16"), None))
