"""What the plugin asks of XLA and oneDNN."""

import os
import subprocess
import sys

import pytest
import tensorflow as tf

from ampbridge_tensorflow.private import compilers


def test_xla_is_seen_and_its_barrier_keeps_a_rounding():
    def rounding(x):
        assert compilers.in_xla()
        return tf.cast(compilers.xla_barrier(tf.cast(x, tf.bfloat16)), tf.float32)

    assert not compilers.in_xla()
    assert tf.function(rounding, jit_compile=True, autograph=False)(tf.constant(1.001)) == 1


def test_xla_reduces_precision_to_nearest_even():
    rounding = compilers.xla_function(lambda x: compilers.xla_reduce_precision(x, 5, 2))
    assert list(rounding(tf.constant([1.125, 1.375, 1e5]))) == [1, 1.5, float("inf")]


def test_a_fused_function_takes_many_shapes_without_a_warning(caplog):
    size = compilers.xla_function(lambda x: tf.size(x) if compilers.is_compiled_by_xla() else None)
    assert [int(size(tf.ones(count))) for count in range(7)] == list(range(7))
    assert "retracing" not in caplog.text


def test_tensorflow_says_whether_onednn_is_on():
    """Without the setting, the answer depends on the CPU."""
    allowed = {"0": [False], "1": [True]}.get(os.environ.get("TF_ENABLE_ONEDNN_OPTS"), [False, True])
    assert compilers.uses_onednn() in allowed


@pytest.mark.long
def test_onednn_is_known_to_be_off():
    """Then bfloat16 products would truncate. TensorFlow reads the setting once, so it takes a new process."""
    code = "from ampbridge_tensorflow.private import compilers; print(compilers.uses_onednn())"
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "0"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == "False"
    )
