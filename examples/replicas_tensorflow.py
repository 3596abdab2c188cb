"""Train on every GPU, or on two logical CPUs. With TF_CONFIG set, this is one of several workers."""

import os

import keras
import numpy as np
import tensorflow as tf

import ampbridge

if "TF_CONFIG" in os.environ:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
elif tf.config.list_physical_devices("GPU"):
    strategy = tf.distribute.MirroredStrategy()
else:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

rng = np.random.default_rng(0)
features = rng.normal(size=(6400, 20)).astype("float32")
labels = (features @ rng.normal(size=(20, 4))).argmax(-1)
batches = strategy.experimental_distribute_dataset(
    tf.data.Dataset.from_tensor_slices((features, labels)).batch(64)
)

keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(4)])


def loss_fn(x, y):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, model(x, training=True))


policy = ampbridge.Policy("float16", level="O2", clip_norm=1.0, accumulate=2)
amp = ampbridge.MixedPrecision(model, ampbridge.optim.AdamW(lr=1e-2), policy)
step, logger = amp.compile(loss_fn), ampbridge.Logger(every=20)
for x, y in batches:
    logger.log(step(x, y), samples=64)
amp.save("replicas.safetensors")
