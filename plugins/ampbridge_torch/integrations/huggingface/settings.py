"""Reconciling TrainingArguments with a policy, and refusing those that a run cannot follow."""

import copy
import dataclasses
import math
import os
from typing import Any

from accelerate.utils import parse_flag_from_env
from transformers.utils import is_sagemaker_mp_enabled

from ampbridge import Policy, SettingError
from ampbridge_torch.integrations.accelerate import plain_optimizer
from ampbridge_torch.integrations.optimizers import refuse_neutral

_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_USE_DDP = "Use one device, or DDP under torchrun."
_UNDER_POLICY = "It converts the model for good, and evaluation already runs under the policy."
_REFUSED_ARGUMENTS = {
    "deepspeed": f"DeepSpeed has a step of its own. {_USE_DDP}",
    "fsdp": f"FSDP works in a loop of your own only. {_USE_DDP}",
    "parallelism_config": f"Tensor, context and sequence parallelism split the model. {_USE_DDP}",
    "auto_find_batch_size": "It starts again from half-trained weights. Set the batch size yourself.",
    "fp16_full_eval": _UNDER_POLICY,
    "bf16_full_eval": _UNDER_POLICY,
    "ddp_static_graph": "DDP would delay and replay reductions on its own.",
    "enable_jit_checkpoint": "It saves in the middle of a step. Have a callback set control.should_save.",
}
_REFUSED_VARIABLES = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "Tensor, context or sequence parallelism",
}
_IN_BACKWARD = "It updates during the backward pass, before the gradients are unscaled and checked."
_UNSAVEABLE = "Its state holds objects that only pickle could save."
_REFUSED_OPTIMIZERS = {
    "lomo": _IN_BACKWARD,
    "layerwise": _IN_BACKWARD,
    "galore": _UNSAVEABLE,
    "apollo": _UNSAVEABLE,
    "adamw_torch_4bit": _UNSAVEABLE,
    "adamw_torch_8bit": _UNSAVEABLE,
}
"""By a part of the optimizer's name."""


def unsupported(what: str, why: str) -> SettingError:
    return SettingError(f"{what} is not supported by ampbridge's Trainer. {why}")


def own_copy(args: Any) -> Any:
    """Arguments that the Trainer may write to. A deep copy would lose accelerate's shared state."""
    args = copy.copy(args)
    args.accelerator_config = copy.deepcopy(args.accelerator_config)
    return args


def refuse_arguments(args: Any) -> None:
    """Call it before the Accelerator is made, which would turn some of these on for the whole process."""
    for name, why in _REFUSED_ARGUMENTS.items():
        if getattr(args, name):
            raise unsupported(name, why)
    for variable, what in _REFUSED_VARIABLES.items():
        if parse_flag_from_env(variable):
            raise unsupported(f"{what} ({variable}={os.environ[variable]})", _USE_DDP)
    if is_sagemaker_mp_enabled():
        raise unsupported("SageMaker's model parallelism", _USE_DDP)
    if args.device.type == "xla":
        raise unsupported("An XLA device", "Use a CPU or a GPU.")
    if args.n_gpu > 1:
        cure = "Start one process for each with torchrun, or choose one with CUDA_VISIBLE_DEVICES."
        raise unsupported(f"DataParallel over {args.n_gpu} GPUs", cure)
    if args.save_on_each_node and args.world_size > 1:
        raise unsupported("save_on_each_node", "The first process saves the run. Use a shared folder.")
    name = getattr(args.optim, "value", args.optim)
    _refuse_optimizer_named(name, f"optim={name!r}")


def refuse_optimizer(optimizer: Any) -> None:
    refuse_neutral(optimizer, "The Trainer")
    name = type(plain_optimizer(optimizer)).__name__
    _refuse_optimizer_named(name.lower(), f"The optimizer {name}")


def _refuse_optimizer_named(name: str, shown: str) -> None:
    for part, why in _REFUSED_OPTIMIZERS.items():
        if part in name:
            raise unsupported(shown, f"{why} Choose another optimizer.")


def refuse_model(model: Any) -> None:
    is_split = (getattr(model, "tp_size", None) or 1) > 1
    if is_split or getattr(model, "is_distributed_loading_by_transformers", False):
        raise unsupported("A model that was sharded as it was loaded (distributed_config, tp_plan)", _USE_DDP)


def with_precision(policy: Policy | None, args: Any) -> Policy:
    """The policy, if it has the precision that the arguments ask for. Without one, a policy that has."""
    flags = [name for name in _DTYPES if getattr(args, name)]
    asked = flags[0] if flags else args.mixed_precision
    source = f"{asked}=True" if flags else f"mixed_precision={asked!r}, from ACCELERATE_MIXED_PRECISION,"
    if asked == "no":
        return policy or Policy("float32")
    if asked not in _DTYPES:
        raise unsupported(source, "Use fp16 or bf16.")
    if policy is not None and policy.dtype != _DTYPES[asked]:
        raise SettingError(f"The Trainer has {source} and the policy dtype={policy.dtype!r}. Set one.")
    return policy or Policy(_DTYPES[asked])


def reconcile(policy: Policy, args: Any) -> Policy:
    """Return the policy with the Trainer's accumulation and clipping, and write the policy's into `args`."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}

    def agreed(argument: str, setting: str, unset: object) -> Any:
        theirs, ours = getattr(args, argument), getattr(policy, setting)
        if ours == unset:
            return theirs
        if theirs not in (ours, defaults[argument]):
            raise SettingError(
                f"The Trainer has {argument}={theirs} and the policy {setting}={ours}. Set one."
            )
        return ours

    length = agreed("gradient_accumulation_steps", "accumulate", 1)
    limit = agreed("max_grad_norm", "clip_norm", None) or 0.0
    changes = {"accumulate": length}
    if policy.clip_norm is None and 0 < limit < math.inf:
        is_default = policy.clip_rule == Policy(policy.dtype).clip_rule
        changes |= {"clip_norm": limit, "clip_rule": "torch" if is_default else policy.clip_rule}
    if (args.accelerator_config.gradient_accumulation_kwargs or {}).get("sync_each_batch"):
        changes["reduce_every"] = "step"
    policy = dataclasses.replace(policy, **changes)
    args.gradient_accumulation_steps, args.max_grad_norm = length, limit
    return policy
