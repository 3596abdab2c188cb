"""What the default device can do."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

import tensorflow as tf

from ampbridge_tensorflow import private

LARGE = 2**16
"""From this many elements on, a pass over a tensor costs more than a call into XLA."""
_LEAST_CAPABILITY = {"float16": (7, 0), "bfloat16": (8, 0)}


@functools.cache
def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


@functools.cache
def has_xla() -> bool:
    """A GPU that a device plugin supplies, as Apple's does, has none."""
    return not has_gpu() or bool(tf.test.is_built_with_gpu_support())


def is_worth_fusing(shape: Sequence[int] | tf.TensorShape) -> bool:
    return (tf.TensorShape(shape).num_elements() or 0) >= LARGE and has_xla()


def are_here(variables: Iterable[tf.Variable]) -> bool:
    """Whether all are on the device that a step runs on. XLA cannot reach any other."""
    with tf.init_scope():
        return {variable.device for variable in variables} <= {tf.fill((), 0.0).device}


@functools.cache
def _has_bfloat16_instructions() -> bool:
    """TensorFlow tells only whether oneDNN takes the type, which it also does by slow emulation."""
    try:
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False


def has_half_kernels(dtype: str) -> bool:
    """Tensor cores or instructions for the type. Without them half products are far slower than float32."""
    if not has_gpu():
        return dtype == "bfloat16" and private.uses_onednn() and _has_bfloat16_instructions()
    if dtype not in _LEAST_CAPABILITY:
        return False
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    return bool(details.get("compute_capability", (0, 0)) >= _LEAST_CAPABILITY[dtype])
