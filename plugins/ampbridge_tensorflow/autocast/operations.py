"""TensorFlow's operations, by the names that they have in a graph, grouped by how autocast treats them."""

from ampbridge.backend import word_set, word_table

PRODUCTS = word_table(
    # A "matmul" with a weight among its operands counts as "linear".
    matmul="MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum SparseMatMul SparseTensorDenseMatMul",
    linear="CudnnRNN CudnnRNNV2 CudnnRNNV3 BlockLSTM BlockLSTMV2 LSTMBlockCell GRUBlockCell",
    conv="""Conv Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv2DBackpropInputV2
    Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput""",
)
"""The operations that autocast runs in half precision by default, each with its kind."""

BATCHED_PRODUCTS = word_set("BatchMatMul BatchMatMulV2 BatchMatMulV3")

LISTABLE = word_table(
    norm="FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    softmax="Softmax LogSoftmax",
    activation="Relu Tanh Sigmoid",
    elementwise="Add AddV2 Sub Mul RealDiv",
)
"""The other operations that allow and deny lists cover. They run in half only if a list or `promote` says so."""

VIEWS = word_set(
    """Reshape Transpose ExpandDims Squeeze StridedSlice Slice Split SplitV Unpack Identity BroadcastTo
    StopGradient EnsureShape Cast"""
)
"""The result of applying one of these to a weight still counts as a weight."""

AFTER_PRODUCT = word_set("Reshape Transpose ExpandDims Squeeze Identity EnsureShape BatchToSpaceND")
"""The operations that TensorFlow and Keras may put between a product and its bias."""

RESULT_TYPES = {
    **dict.fromkeys(word_set("Angle Complex ComplexAbs Eig Imag Real"), ("Tout",)),
    **dict.fromkeys(word_set("RFFT RFFT2D RFFT3D RFFTND"), ("Tcomplex",)),
    **dict.fromkeys(word_set("IRFFT IRFFT2D IRFFT3D IRFFTND"), ("Treal",)),
}
"""The attributes that name a result's type, which must be as wide as the inputs are."""

GATHERS = word_set("Gather GatherV2 GatherNd")

ADDITIONS = word_set("Add AddV2")
