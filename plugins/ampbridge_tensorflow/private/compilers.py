"""XLA, oneDNN and cuDNN, which decide how an operation is computed."""

import importlib
from typing import cast

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import _pywrap_util_port

from ampbridge_tensorflow.private import Function

uses_onednn: Function = _pywrap_util_port.IsMklEnabled
"""Whether a CPU's products run in oneDNN. This depends on the CPU and on TF_ENABLE_ONEDNN_OPTS."""

KERAS_SEES_GPU = (importlib.import_module("keras.src.backend.tensorflow.rnn"), "_is_gpu_available")
"""The function by which Keras's recurrent layers choose cuDNN."""


def address_of(tensor: tf.Tensor) -> int:
    """Return where an eager tensor on a CPU has its values. Views of one buffer have the same address."""
    return int(tensor._numpy().ctypes.data)


def in_xla() -> bool:
    """Whether XLA may compile what is being traced, because it was asked to or by auto-clustering."""
    return is_compiled_by_xla() or (not tf.executing_eagerly() and bool(tf.config.optimizer.get_jit()))


def is_compiled_by_xla() -> bool:
    """Whether XLA must compile what is being traced."""
    in_xla_context = control_flow_util.GraphOrParentsInXlaContext
    return not tf.executing_eagerly() and bool(in_xla_context(tf.compat.v1.get_default_graph()))


def xla_barrier(x: tf.Tensor) -> tf.Tensor:
    """Return `x` as a value that XLA cannot optimise away. It has no gradient."""
    pinned = gen_xla_ops.xla_optimization_barrier([x])[0]
    pinned.set_shape(x.shape)
    return pinned


def xla_reduce_precision(x: tf.Tensor, exponent_bits: int, fraction_bits: int) -> tf.Tensor:
    """Round to nearest-even in a narrower format without subnormals, in a way that XLA fuses and never drops."""
    return gen_xla_ops.xla_reduce_precision(x, exponent_bits, fraction_bits)


def xla_function(function: Function) -> Function:
    """Compile `function` with XLA, without TensorFlow's warning that it is traced for many shapes."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    compiled._omit_frequent_tracing_warning = True
    return cast(Function, compiled)
