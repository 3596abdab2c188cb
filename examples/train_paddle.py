"""Train a small classifier in float16 with Paddle."""

import numpy as np
import paddle

import ampbridge

rng = np.random.default_rng(0)
features = rng.normal(size=(100, 64, 20)).astype("float32")
labels = (features @ rng.normal(size=(20, 4))).argmax(-1)

batches = zip(paddle.to_tensor(features), paddle.to_tensor(labels), strict=True)
model = paddle.nn.Sequential(paddle.nn.Linear(20, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 4))


def loss_fn(x, y):
    return paddle.nn.functional.cross_entropy(model(x), y)


policy = ampbridge.Policy("float16", level="O2", clip_norm=1.0)
amp = ampbridge.MixedPrecision(model, ampbridge.optim.AdamW(lr=1e-2), policy)
logger = ampbridge.Logger(every=10)
for x, y in batches:
    logger.log(amp.step(loss_fn, x, y), samples=len(x))
amp.export()
