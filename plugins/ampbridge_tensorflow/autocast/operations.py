"""TensorFlow's operations, by the names that they have in a graph, grouped by how autocast treats them."""

from typing import Any

from ampbridge.backend import word_set, word_table

PRODUCTS = word_table(
    # A "matmul" with a weight among its operands counts as "linear".
    matmul="MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum SparseMatMul SparseTensorDenseMatMul",
    linear="CudnnRNN CudnnRNNV2 CudnnRNNV3 BlockLSTM BlockLSTMV2 LSTMBlockCell GRUBlockCell",
    conv="""Conv Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv2DBackpropInputV2
    Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput""",
)
"""The operations that autocast runs in half precision by default, each with its kind."""


def is_product(name: str, inputs: list[Any]) -> bool:
    """Whether it is one of `PRODUCTS`. An einsum of one operand only sums or transposes."""
    return name in PRODUCTS and not (name == "Einsum" and len(inputs[0]) == 1)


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

MOVES = word_set(
    """ConcatV2 DepthToSpace EnsureShape ExpandDims Identity Neg Pack Pad Reshape ReverseV2 Slice SpaceToDepth Split
    SplitV Squeeze StopGradient StridedSlice Transpose Unpack SpaceToBatchND BatchToSpaceND"""
)
RESHAPES = word_set("ExpandDims Identity Reshape Squeeze Transpose")
"""The `MOVES` that TensorFlow and Keras may put before a product."""
RECTIFIERS = word_set("MaxPool Relu Relu6")
"""These and `MOVES` give the same values in a half type as in float32."""

SATURATING = word_set("Elu Sigmoid Softmax Tanh")
"""In a half type these reach their bounds, from which a loss may take the logarithm of the distance."""
BROADCASTING = word_set("Add AddV2 Maximum Minimum Mul Pow RealDiv SelectV2 Sub")
ARITHMETIC = (BROADCASTING - {"Pow"}) | SATURATING | word_set("BiasAdd LeakyRelu Selu")
"""Inside a layer, these run in half precision if their operands are half."""

INSPECTIONS = word_set("Cast Fill OnesLike Rank Shape ShapeN Size ZerosLike")
"""The operations that every device has for every type."""

WITHOUT_SUMS = (
    MOVES
    | RECTIFIERS
    | INSPECTIONS
    | word_set("Elu Equal Erf Exp Greater GreaterEqual LeakyRelu Less LessEqual NotEqual Selu Sigmoid Tanh")
)
"""The operations whose half kernels on a CPU form no long sum, forward or backward."""

NEED_ONLY_INPUTS = word_set(
    """Add AddV2 BatchMatMul BatchMatMulV2 BiasAdd Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2
    DepthwiseConv2dNative Einsum MatMul Mul Sub"""
)
"""The operations whose gradients are computed without their result."""

NEED_ONLY_SHAPES = RESHAPES | word_set("Add AddV2 SelectV2 Sub")
"""The operations whose gradients read no floating-point value of the forward pass."""
