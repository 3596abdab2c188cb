"""Train on two processes: python -m paddle.distributed.launch --nproc_per_node 2 replicas_paddle.py"""

import numpy as np
import paddle
import paddle.distributed as dist

import ampbridge

dist.init_parallel_env()

rng = np.random.default_rng(0)
features = rng.normal(size=(200, 32, 20)).astype("float32")
labels = (features @ rng.normal(size=(20, 4))).argmax(-1)
mine = slice(dist.get_rank(), None, dist.get_world_size())
batches = zip(paddle.to_tensor(features[mine]), paddle.to_tensor(labels[mine]), strict=True)

paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(20, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 4))
model = paddle.DataParallel(model)


def loss_fn(x, y):
    return paddle.nn.functional.cross_entropy(model(x), y)


policy = ampbridge.Policy("float16", level="O2", clip_norm=1.0, accumulate=2)
amp = ampbridge.MixedPrecision(model, ampbridge.optim.AdamW(lr=1e-2), policy)
logger = ampbridge.Logger(every=20)
for x, y in batches:
    logger.log(amp.step(loss_fn, x, y), samples=len(x) * dist.get_world_size())
amp.save("replicas.safetensors")
