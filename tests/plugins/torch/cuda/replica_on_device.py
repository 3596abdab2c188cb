"""One of two replicas on the simulated device: `torchrun --nproc-per-node 2 replica_on_device.py FOLDER`."""

import simulated_cuda  # isort: skip

import datetime
import functools
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.nn.parallel import DistributedDataParallel as DDP

import replica_scenarios as shared
from ampbridge import MixedPrecision, Policy, optim
from plugins.torch.replicas.replica_worker import WrappingKit, sharded
from simulated_cuda import collectives

ENGINES = {
    "ddp": lambda model: DDP(model.cuda()),
    "fsdp": sharded,
    "offload": functools.partial(sharded, offload_policy=CPUOffloadPolicy(pin_memory=False)),
}


def the_group_refuses_cpu_tensors(harness, rank, folder):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))


def products_are_half_and_no_value_is_float64(harness, rank, folder):
    torch.manual_seed(0)
    model, types = harness.kit.wrap(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))), set()

    def loss_fn(x):
        types.add((output := model(x)).dtype)
        return output.float().square().mean()

    with simulated_cuda.recorded():
        policy = Policy("float16", level="O2", loss_scale=8, accumulate=2, clip_norm=1)
        amp = MixedPrecision(model, optim.AdamW(0.1), policy)
        reports = [amp.step(loss_fn, torch.ones(2, 4, device="cuda") + rank, weight=2) for _ in range(3)]
        amp.load_state_dict(amp.state_dict())
        assert [bool(report.applied) for report in (*reports, amp.flush())] == [False, True, False, True]
    assert types == {torch.float16}


SCENARIOS = {
    play.__name__: play for play in (the_group_refuses_cpu_tensors, products_are_half_and_no_value_is_float64)
}
SCENARIOS |= {name: play for name, play in shared.SCENARIOS.items() if "without_gradients" not in name}

if __name__ == "__main__":
    collectives.init_process_group(timeout=datetime.timedelta(seconds=90))
    for engine in sys.argv[2:]:
        shared.serve(WrappingKit(ENGINES[engine]), dist.get_rank(), Path(sys.argv[1], engine), SCENARIOS)
    os._exit(0)
