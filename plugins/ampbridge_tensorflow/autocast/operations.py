"""TensorFlow's operations, by the names that they have in a graph, grouped by how autocast treats them."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _kind(kind: str, text: str) -> dict[str, str]:
    return dict.fromkeys(text.split(), kind)


PRODUCTS = {
    # A "matmul" with a weight among its operands counts as "linear".
    **_kind(
        "matmul", "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum SparseMatMul SparseTensorDenseMatMul"
    ),
    **_kind("linear", "CudnnRNN CudnnRNNV2 CudnnRNNV3 BlockLSTM BlockLSTMV2 LSTMBlockCell GRUBlockCell"),
    **_kind(
        "conv",
        """Conv Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv2DBackpropInputV2
        Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput""",
    ),
}
"""The operations that autocast runs in half precision by default, each with its kind."""

BATCHED_PRODUCTS = _names("BatchMatMul BatchMatMulV2 BatchMatMulV3")

LISTABLE = {
    **_kind("norm", "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"),
    **_kind("softmax", "Softmax LogSoftmax"),
    **_kind("activation", "Relu Tanh Sigmoid"),
    **_kind("elementwise", "Add AddV2 Sub Mul RealDiv"),
}
"""The other operations that allow and deny lists cover. They run in half only if a list or `promote` says so."""

VIEWS = _names(
    """Reshape Transpose ExpandDims Squeeze StridedSlice Slice Split SplitV Unpack Identity BroadcastTo
    StopGradient EnsureShape Cast"""
)
"""The result of applying one of these to a weight still counts as a weight."""

AFTER_PRODUCT = _names("Reshape Transpose ExpandDims Squeeze Identity EnsureShape BatchToSpaceND")
"""The operations that TensorFlow and Keras may put between a product and its bias."""

ADDITIONS = _names("Add AddV2")
