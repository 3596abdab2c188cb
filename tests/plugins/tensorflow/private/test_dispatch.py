"""What TensorFlow's registry says about an operation."""

import tensorflow as tf

from ampbridge_tensorflow.private import dispatch


def test_an_operation_is_described_by_its_definition():
    signature = dispatch.signature_of("Sum")
    assert (signature.inputs, signature.parameters) == (("input", "reduction_indices"), ("input", "axis"))
    assert dispatch.signature_of("CropAndResize").lacks_float64 == (False, True, False, False)
    assert dispatch.signature_of("AssignVariableOp") is None


def test_the_types_that_an_operation_accepts():
    assert dispatch.signature_of("CudnnRNNV3").floating == (True, True, True, True, False)
    assert [dispatch.accepts("BlockLSTM", dtype) for dtype in (tf.float16, tf.bfloat16)] == [True, False]
