"""Paddle's operators, listed by what autocast does with them, under their names in dygraph and PIR."""

from ampbridge.backend import word_set, word_table

ARITHMETIC = word_set("__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__")
POWERS = word_set("__pow__ __rpow__")
COMPARISONS = word_set("__lt__ __le__ __gt__ __ge__ __eq__ __ne__")

KINDS = word_table(
    # A "matmul" with a weight among its operands counts as "linear".
    matmul="""linear linear_v2 bilinear matmul __matmul__ __rmatmul__ matmul_with_flatten bmm mv dot addmm
        baddbmm einsum multi_dot fc batch_fc batched_gemm gemm_epilogue fused_gemm_epilogue flash_attn
        flash_attn_qkvpacked flash_attn_unpadded flash_attn_varlen_qkvpacked flash_attn_v3
        flash_attn_v3_varlen flashmask_attention flashmask_attention_v2 memory_efficient_attention""",
    linear="rnn lstm gru gru_unit cudnn_lstm",
    conv="""conv conv2d conv3d conv2d_transpose conv2d_transpose_bias conv3d_transpose depthwise_conv2d
        depthwise_conv2d_bias depthwise_conv2d_transpose depthwise_conv3d_bias deformable_conv""",
    norm="layer_norm group_norm instance_norm rms_norm batch_norm",
    softmax="softmax log_softmax",
    activation="relu gelu silu swish tanh sigmoid",
    elementwise=" ".join(["add subtract multiply divide", *ARITHMETIC]),
)

PRODUCTS = frozenset(name for name, kind in KINDS.items() if kind in ("linear", "conv", "matmul"))

VIEWS = word_set(
    """T transpose reshape flatten squeeze unsqueeze expand expand_as slice strided_slice __getitem__ split
    split_with_num unbind unstack diagonal as_strided view_shape view_slice detach contiguous share_data"""
)

ALIASES = word_set("detach data")
"""Views of a whole tensor that have no gradient."""

IN_PLACE_METHODS = word_set("__setitem__ set_value copy_ set_data")
WRITES_SECOND = word_set("assign_out_ _share_underline_tensor_to")
"""Operators that write their first argument to their second."""

METHODS = ARITHMETIC | POWERS | COMPARISONS | IN_PLACE_METHODS
METHODS |= word_set("__matmul__ __rmatmul__ __mod__ __floordiv__ __neg__ __getitem__")
METHODS |= word_set("T astype detach contiguous clone _share_underline_tensor_to")
"""Tensor methods that reach a kernel without going through Paddle's operator modules."""

LAYERS = word_set("linear linear_v2 bilinear embedding embedding_with_scaled_gradient prelu") | {
    name for name, kind in KINDS.items() if kind in ("linear", "conv", "norm")
}
"""Operators whose results are activations, and never part of a weight's next value."""

RANDOM = word_set(
    """dropout fused_dropout_add rrelu gumbel_softmax bernoulli poisson binomial standard_gamma dirichlet
    shuffle_batch top_p_sampling uniform_inplace uniform_inplace_ gaussian_inplace gaussian_inplace_ exponential_
    uniform_random_batch_size_like fractional_max_pool2d fractional_max_pool3d"""
)
"""Operators that would give another result if they were run again."""

PLAIN_PRODUCTS = {
    "linear": ("x", "weight", "bias"),
    "matmul": ("x", "y", "transpose_x", "transpose_y"),
    "__matmul__": ("x", "y"),
}
"""Products of an input and a matrix, with the names of their arguments."""

NO_HALF_KERNEL = word_set("rnn lstm gru gru_unit cudnn_lstm bilinear mv batch_fc deformable_conv")
"""Products that are emulated even on a device with half kernels. Paddle's AMP does not know of them all."""

KEEP_HALF = (VIEWS | ARITHMETIC) | word_set(
    """add subtract multiply divide scale __neg__ assign clone concat stack where flip roll pad pad3d dropout
    fused_dropout_add relu relu6 leaky_relu gelu silu swish swiglu hardswish hardsigmoid tanh pool2d pool3d
    max_pool2d_with_index pixel_shuffle channel_shuffle fused_rotary_position_embedding"""
)
"""Operators that take half activations as they are, on a device with half kernels. Any other gets float32.

A sigmoid is not among them, since a cross entropy may follow, nor a gather, whose gradient is a long sum.
"""

ONLY_FLOAT32 = word_set(
    """log_loss hinge_loss clip_by_norm l1_norm lrn row_conv im2sequence auc quantize_linear dequantize_linear
    moving_average_abs_max_scale fake_quantize_abs_max fake_quantize_range_abs_max
    fake_quantize_moving_average_abs_max fake_channel_wise_quantize_abs_max fake_quantize_dequantize_abs_max
    fake_quantize_dequantize_moving_average_abs_max fake_channel_wise_quantize_dequantize_abs_max"""
)
"""Operators with no float64 kernel. Their operands after the first are labels or state, and stay unrounded."""

TAKE_PROBABILITIES = word_set("bce_loss log_loss")

COMPOSED_IN_FLOAT32 = word_set(
    """cov corrcoef pinv matrix_exp cholesky_inverse householder_product ormqr svd_lowrank pca_lowrank lstsq
    cond cdist cross_entropy"""
)
"""Functions that Paddle composes of products, and that lose their meaning if those are rounded."""

REFUSE_HALF = word_set(
    "dice_loss cosine_embedding_loss gaussian_nll_loss nan_to_num frac sgn frexp trapezoid cumulative_trapezoid"
)
"""Functions that look at an operand's dtype before any operator, and may refuse a half one."""

COMPARE_DTYPES = word_set(
    "concat stack add_n where multi_dot histogramdd broadcast_tensors scatter_nd_add masked_scatter masked_scatter_"
)
"""Functions that are taken whole, because they compare their operands' dtypes before any operator."""

INSPECTING = word_set(
    """shape shape64 numel is_empty print data parameter set_parameter set_persistable_value fetch
    builtin_combine builtin_split coalesce_tensor"""
)
"""Operators that must see the tensor itself, and not a cast copy of it."""

OPAQUE = word_set(
    """run_program pir_run_program fused_attention fused_feedforward fused_multi_transformer
    fused_multi_transformer_ fused_gate_attention weight_only_linear llm_int8_linear"""
)
"""Operators with matrix products inside them that autocast cannot reach."""

WITH_RULES = (OPAQUE | TAKE_PROBABILITIES | ONLY_FLOAT32) | word_set(
    "batch_norm batch_norm_ create_array array_write_ data cast astype embedding relu"
)
"""Operators that autocast changes under any policy, even if all their operands are float32 activations."""

LEGACY_NAMES = {
    "matmul_v2": "matmul",
    "mul": "matmul",
    "bilinear_tensor_product": "bilinear",
    "elementwise_add": "add",
    "elementwise_sub": "subtract",
    "elementwise_mul": "multiply",
    "elementwise_div": "divide",
    "transpose2": "transpose",
    "reshape2": "reshape",
    "squeeze2": "squeeze",
    "unsqueeze2": "unsqueeze",
    "flatten_contiguous_range": "flatten",
    "expand_v2": "expand",
    "lookup_table_v2": "embedding",
    "brelu": "hardtanh",
    "hard_shrink": "hardshrink",
    "hard_sigmoid": "hardsigmoid",
    **{f"{kind}_interp_v2": f"{kind}_interp" for kind in ("linear", "bilinear", "trilinear", "bicubic")},
    "softmax_with_cross_entropy": "cross_entropy_with_softmax",
}
"""The legacy IR's name for an operator, and its name in dygraph and PIR."""

LISTED_NAMES = word_table(
    matmul="linear linear_v2 __matmul__ __rmatmul__",
    conv="conv2d conv3d conv2d_transpose conv3d_transpose depthwise_conv2d depthwise_conv2d_transpose",
    add="__add__ __radd__",
    subtract="__sub__ __rsub__",
    multiply="__mul__ __rmul__",
    divide="__truediv__ __rtruediv__",
    mean="reduce_mean",
    sum="reduce_sum",
)
"""Operators that the white and black lists of `paddle.amp.auto_cast` do not tell apart, under one name."""
