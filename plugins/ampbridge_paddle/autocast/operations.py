"""Paddle's operators, listed by what autocast does with them, under their names in dygraph and PIR."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _kind(kind: str, text: str) -> dict[str, str]:
    return dict.fromkeys(text.split(), kind)


ARITHMETIC = _names("__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__")
POWERS = _names("__pow__ __rpow__")
COMPARISONS = _names("__lt__ __le__ __gt__ __ge__ __eq__ __ne__")

KINDS = {
    # A "matmul" with a weight among its operands counts as "linear".
    **_kind(
        "matmul",
        """linear linear_v2 bilinear matmul __matmul__ __rmatmul__ matmul_with_flatten bmm mv dot addmm
        baddbmm einsum multi_dot fc batch_fc batched_gemm gemm_epilogue fused_gemm_epilogue flash_attn
        flash_attn_qkvpacked flash_attn_unpadded flash_attn_varlen_qkvpacked flash_attn_v3
        flash_attn_v3_varlen flashmask_attention flashmask_attention_v2 memory_efficient_attention""",
    ),
    **_kind("linear", "rnn lstm gru gru_unit cudnn_lstm"),
    **_kind(
        "conv",
        """conv conv2d conv3d conv2d_transpose conv2d_transpose_bias conv3d_transpose depthwise_conv2d
        depthwise_conv2d_bias depthwise_conv2d_transpose depthwise_conv3d_bias deformable_conv""",
    ),
    **_kind("norm", "layer_norm group_norm instance_norm rms_norm batch_norm"),
    **_kind("softmax", "softmax log_softmax"),
    **_kind("activation", "relu gelu silu swish tanh sigmoid"),
    **_kind("elementwise", "add subtract multiply divide"),
    **dict.fromkeys(ARITHMETIC, "elementwise"),
}

VIEWS = _names(
    """T transpose reshape flatten squeeze unsqueeze expand expand_as slice strided_slice __getitem__ split
    split_with_num unbind unstack diagonal as_strided view_shape view_slice detach contiguous share_data"""
)

IN_PLACE_METHODS = _names("__setitem__ set_value copy_")

METHODS = (
    ARITHMETIC
    | POWERS
    | COMPARISONS
    | IN_PLACE_METHODS
    | _names(
        "__matmul__ __rmatmul__ __mod__ __floordiv__ __neg__ __getitem__ T astype detach contiguous clone"
    )
)
"""Tensor methods that reach a kernel without going through Paddle's operator modules."""

INSPECTING = _names(
    """shape shape64 numel is_empty print data parameter set_parameter set_persistable_value fetch
    builtin_combine builtin_split coalesce_tensor"""
)
"""Operators that must see the tensor itself, and not a cast copy of it."""

OPAQUE = _names(
    """run_program fused_attention fused_feedforward fused_multi_transformer fused_multi_transformer_
    fused_gate_attention weight_only_linear llm_int8_linear"""
)
"""Operators with matrix products inside them that autocast cannot reach."""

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
    "softmax_with_cross_entropy": "cross_entropy_with_softmax",
}
"""The legacy IR's name for an operator, and its name in dygraph and PIR."""
