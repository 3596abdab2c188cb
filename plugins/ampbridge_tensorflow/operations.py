"""TensorFlow's operations, by the names that they have in a graph, and what a region does with them."""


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

LISTABLE = {
    **_kind("norm", "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"),
    **_kind("softmax", "Softmax LogSoftmax"),
    **_kind("activation", "Relu Tanh Sigmoid"),
    **_kind("elementwise", "Add AddV2 Sub Mul RealDiv"),
}
"""The other kinds that lists name. They run in half precision only where a list or `promote` says so."""

VIEWS = _names(
    """Reshape Transpose ExpandDims Squeeze StridedSlice Slice Split SplitV Unpack Identity BroadcastTo
    StopGradient EnsureShape Cast"""
)
"""What they make of a weight is still a weight."""

AFTER_PRODUCT = _names("Reshape Transpose ExpandDims Squeeze Identity EnsureShape BatchToSpaceND")
"""What TensorFlow and Keras put between a product and its bias."""

ADDITIONS = _names("Add AddV2")

POOLS_3D = {"MaxPool3D": "MaxPool", "AvgPool3D": "AvgPool"}
"""They have no float64 kernel, but their two-dimensional forms do."""
