"""Train a small classifier in float16 with TensorFlow."""

import keras
import numpy as np
import tensorflow as tf

import ampbridge

rng = np.random.default_rng(0)
features = rng.normal(size=(100, 64, 20)).astype("float32")
labels = (features @ rng.normal(size=(20, 4))).argmax(-1)

batches = tf.data.Dataset.from_tensor_slices((features, labels))
model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(4)])


def loss_fn(x, y):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, model(x, training=True))


policy = ampbridge.Policy("float16", level="O2", clip_norm=1.0)
amp = ampbridge.MixedPrecision(model, ampbridge.optim.AdamW(lr=1e-2), policy)
logger = ampbridge.Logger(every=10)
for x, y in batches:
    logger.log(amp.step(loss_fn, x, y), samples=len(x))
amp.export()
