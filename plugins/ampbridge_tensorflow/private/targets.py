"""The private functions and methods that are replaced while an autocast block is open."""

import tensorflow as tf
from keras.src import backend as keras_backend
from keras.src import ops as keras_ops
from keras.src.backend.tensorflow import random as keras_random
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell
from keras.src.losses import loss as keras_loss
from keras.src.ops import nn as keras_nn
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.operators import control_flow as autograph_control_flow
from tensorflow.python.data.ops import structured_function
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import execute
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.framework import op_def_library, tensor_conversion_registry
from tensorflow.python.ops import (
    cond_v2,
    custom_gradient,
    gradients_util,
    nn_ops,
    resource_variable_ops,
    while_v2,
)
from tensorflow.python.ops.parallel_for import control_flow_ops as pfor_loops
from tensorflow.python.ops.parallel_for import pfor

RUN_EAGER_OPERATION = (pywrap_tfe, "TFE_Py_FastPathExecute")
ADD_GRAPH_OPERATION = (op_def_library, "_apply_op_helper")
RECORD_OPERATION = (execute, "record_gradient")
CONVERT = (tensor_conversion_registry, "convert")
KERAS_MATMUL = (keras_ops, "matmul")
KERAS_SETTINGS = {
    target: place
    for target, place in {
        (getattr(keras_backend, "ops", keras_backend).nn, "elu"): ("alpha", 1),
        (keras_nn, "_layer_normalization"): ("epsilon", 4),
        (keras_nn, "_rms_normalization"): ("epsilon", 3),
    }.items()
    if hasattr(*target)  # Older releases have these norms only as layers.
}
"""The functions behind `keras.ops` that take an epsilon or a slope, each with that argument's name and position."""

NEW_VARIABLE = (resource_variable_ops.ResourceVariable, "__init__")
NEW_VARIABLE_IN_FUNCTION = (polymorphic_function.UnliftedInitializerVariable, "__init__")
READ_VARIABLE = (resource_variable_ops.BaseResourceVariable, "_read_variable_op")
ASSIGN_SLICE = (resource_variable_ops.BaseResourceVariable, "_strided_slice_assign")

PUSH_TAPE = (tf.GradientTape, "_push_tape")
POP_TAPE = (tf.GradientTape, "_pop_tape")
WATCH_TANGENTS = (tf.autodiff.ForwardAccumulator, "_watch")
SYMBOLIC_GRADIENTS = (gradients_util, "_GradientsHelper")
CUSTOM_GRADIENTS = [(custom_gradient, "_eager_mode_decorator"), (custom_gradient, "_graph_mode_decorator")]

CALL_FUNCTION = (polymorphic_function.Function, "__call__")
TRACE_FUNCTION = (polymorphic_function.Function, "_get_concrete_function_garbage_collected")
CALL_TRACE = (concrete_function.ConcreteFunction, "_call_flat")
COND = (cond_v2, "cond_v2")
CASE = (cond_v2, "indexed_case")
WHILE = (while_v2, "while_loop")
CHECK_BRANCHES = (autograph_control_flow, "verify_single_cond_var")
CHECK_LOOP = (autograph_control_flow, "_verify_single_loop_var")
WRAP_DATASET_FUNCTION = (structured_function.StructuredFunctionWrapper, "__init__")
VECTORIZE = (pfor.PFor, "convert")

DROPOUT = (nn_ops, "_dropout")
KERAS_DROPOUT = (keras_random, "dropout")
KERAS_CELL_MASKS = [(DropoutRNNCell, "get_dropout_mask"), (DropoutRNNCell, "get_recurrent_dropout_mask")]
TRACE_TO_VECTORIZE = (pfor_loops, "_pfor_impl")

RUN_REPLICAS = (distribute_lib.StrategyExtendedV1, "call_for_each_replica")
KERAS_LOSS_SCALING = [
    (keras_loss, name)
    for name in ("scale_loss_for_distribution", "unscale_loss_for_distribution")
    if hasattr(keras_loss, name)  # Older releases never divide a loss among the replicas.
]
