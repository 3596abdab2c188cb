"""Finding the DDP or FSDP2 wrappers around a run's models."""

import gc
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ampbridge import Policy, SettingError
from ampbridge_torch.model import Models
from ampbridge_torch.private.modules import unwrap_compiled
from ampbridge_torch.replicas.base import TorchReplicas
from ampbridge_torch.replicas.ddp import DdpReplicas
from ampbridge_torch.replicas.fsdp import FsdpReplicas


def find_wrappers(models: Sequence[Any]) -> list[Any]:
    """Return the wrappers that reduce these models' gradients, even if the user passed the inner module."""
    if not dist.is_available() or not dist.is_initialized():
        return []
    modules = {module: None for model in models for module in model.modules()}
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and any(isinstance(m, fsdp.FullyShardedDataParallel) for m in modules):
        raise SettingError("The first FSDP flattens weights out of reach. Use FSDP2: fully_shard(model).")
    kinds = (DistributedDataParallel, fsdp.FSDPModule) if fsdp else DistributedDataParallel
    found = [module for module in modules if isinstance(module, kinds)]
    wrappers = (thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel))
    return found or [w for w in wrappers if unwrap_compiled(getattr(w, "module", w)) in modules]


def replicas_of(wrappers: list[Any], models: Models, policy: Policy) -> TorchReplicas | None:
    is_ddp = all(isinstance(wrapper, DistributedDataParallel) for wrapper in wrappers)
    return (DdpReplicas if is_ddp else FsdpReplicas)(wrappers, models, policy) if wrappers else None
