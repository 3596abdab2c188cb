"""What the default device can do."""

import functools

import tensorflow as tf

_LEAST_CAPABILITY = {"float16": (7, 0), "bfloat16": (8, 0)}


@functools.cache
def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


@functools.cache
def has_xla() -> bool:
    """A GPU that a device plugin supplies, as Apple's does, has none."""
    return not has_gpu() or bool(tf.test.is_built_with_gpu_support())


def has_half_kernels(dtype: str) -> bool:
    """Tensor cores for the type. A CPU's half products can be far slower than its float32 ones."""
    if dtype not in _LEAST_CAPABILITY or not has_gpu():
        return False
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    return bool(details.get("compute_capability", (0, 0)) >= _LEAST_CAPABILITY[dtype])
