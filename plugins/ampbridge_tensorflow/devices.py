"""What the default device can do."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

import tensorflow as tf

from ampbridge_tensorflow.private import compilers

LARGE = 2**16
"""From this many elements on, a pass over a tensor costs more than a call into XLA."""
_LEAST_CAPABILITY = {"float16": (7, 0), "bfloat16": (8, 0)}


@functools.cache
def has_gpu() -> bool:
    """Whether TensorFlow can use a GPU, which is then the default device."""
    return bool(tf.config.get_visible_devices("GPU"))


def is_worth_fusing(shape: Sequence[int] | tf.TensorShape) -> bool:
    """Whether a tensor of this shape is large enough to gain from an XLA kernel."""
    has_xla = (
        not has_gpu() or tf.test.is_built_with_gpu_support()
    )  # A pluggable GPU, such as Apple's, has none.
    return bool(has_xla and (tf.TensorShape(shape).num_elements() or 0) >= LARGE)


def are_on_default_device(variables: Iterable[tf.Variable]) -> bool:
    """Whether all the variables are on the device that runs the step. XLA cannot reach any other."""
    with tf.init_scope():
        return {variable.device for variable in variables} <= {tf.fill((), 0.0).device}


@functools.cache
def _has_bfloat16_instructions() -> bool:
    """Ask Linux. TensorFlow only says whether oneDNN accepts bfloat16, which it may do by slow emulation."""
    try:
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False


def has_tensor_cores(dtype: str) -> bool:
    """Whether the device is a GPU that computes in this half type, with sums in float32."""
    return has_gpu() and has_half_kernels(dtype)


@functools.cache
def _compute_capability() -> tuple[int, int]:
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    major, minor = details.get("compute_capability", (0, 0))
    return major, minor


def has_half_kernels(dtype: str) -> bool:
    """Whether the device has tensor cores or instructions for the type. Without them, half is far slower."""
    if not has_gpu():
        return dtype == "bfloat16" and compilers.uses_onednn() and _has_bfloat16_instructions()
    return dtype in _LEAST_CAPABILITY and _compute_capability() >= _LEAST_CAPABILITY[dtype]
