"""Train on two processes: torchrun --nproc-per-node 2 replicas_torch.py ddp (or fsdp)."""

import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import ampbridge

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

rng = np.random.default_rng(0)
features = rng.normal(size=(200, 32, 20)).astype("float32")
labels = (features @ rng.normal(size=(20, 4))).argmax(-1)
mine = slice(dist.get_rank(), None, dist.get_world_size())
batches = zip(*(torch.tensor(data[mine], device=device) for data in (features, labels)), strict=True)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4)).to(device)
model = fully_shard(model) if sys.argv[1:] == ["fsdp"] else torch.nn.parallel.DistributedDataParallel(model)


def loss_fn(x, y):
    return torch.nn.functional.cross_entropy(model(x), y)


policy = ampbridge.Policy("float16", level="O2", clip_norm=1.0, accumulate=2)
amp = ampbridge.MixedPrecision(model, ampbridge.optim.AdamW(lr=1e-2), policy)
logger = ampbridge.Logger(every=20)
for x, y in batches:
    logger.log(amp.step(loss_fn, x, y), samples=len(x) * dist.get_world_size())
amp.save("replicas.safetensors")
dist.destroy_process_group()
time.sleep(1)  # gloo aborts the process if its threads are still releasing tensors when Python exits.
