"""torch's functions, listed by how autocast treats them. A function and its method share one name."""

import functools
from typing import Any

import torch

from ampbridge.backend import word_set, word_table
from ampbridge_torch.private import compiler

RECURRENT = word_set("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")

GROUPED = word_set("grouped_mm _grouped_mm grouped_mm_fallback")
"""The products of a mixture of experts. transformers calls the last, its own operator, in a compiled model."""

KINDS = dict.fromkeys(RECURRENT, "linear") | dict.fromkeys(GROUPED, "matmul")
KINDS |= word_table(
    # A "matmul" with a weight among its operands counts as "linear".
    matmul="""linear bilinear matmul __matmul__ __rmatmul__ linalg_matmul mm bmm mv dot vdot inner addmm addmv
    addbmm baddbmm einsum tensordot chain_matmul linalg_multi_dot linalg_vecdot
    scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd""",
    conv="conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc convolution",
    norm="layer_norm group_norm rms_norm batch_norm instance_norm",
    softmax="softmax log_softmax special_softmax special_log_softmax",
    activation="relu gelu silu tanh sigmoid",
    elementwise="""add sub subtract mul multiply div divide true_divide __add__ __radd__ __sub__ __rsub__
    __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__""",
)

COMMON_PRODUCTS = word_set(
    "linear matmul mm bmm addmm baddbmm conv1d conv2d conv3d scaled_dot_product_attention"
)
"""`torch.autocast` casts these on every device."""

SAVES_OPERANDS = (COMMON_PRODUCTS - {"scaled_dot_product_attention"}) | {"__matmul__", "__rmatmul__"}
"""These save nothing for the backward pass but their operands, which they may rearrange."""

GATING = word_set("mul multiply __mul__ __rmul__")

COMPOSITE = word_set("multi_head_attention_forward linear_cross_entropy")
"""These are Python functions that call matrix products, so the context stays active inside them."""

HIGHER_ORDER = word_set("tag_activation_checkpoint wrap_activation_checkpoint cond while_loop")
"""Under torch.compile, these operators take functions as arguments."""

BACKWARD = word_set("backward grad")
DIFFERENTIATING = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)

CHUNKED_LOSSES = word_set(
    "_linear_cross_entropy_batch_chunked _linear_cross_entropy_batch_chunked_no_reduction"
)
"""A projection and a loss in one operator, with the input, weight and bias at positions 0, 1 and 3."""

UPDATES_STATISTICS = word_set(
    "batch_norm instance_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update"
)
"""They write into running statistics, although their names do not say so."""

VECTOR_NORMS = word_set("norm linalg_norm linalg_vector_norm linalg_matrix_norm")
"""They refuse a `dtype` that is narrower than their input."""

TAKES_SCALAR = word_set(
    """masked_fill masked_fill_ where full_like new_full fill_ __setitem__ clamp clamp_ clip mul __mul__
    __rmul__ add __add__ __radd__ sub __sub__ __rsub__"""
)
"""Masks are written with these and numbers such as -1e9, which float16 cannot hold."""

FILLS = word_set("full tensor as_tensor scalar_tensor")
"""They make a float32 tensor from a Python number, unless they are given a type."""

VIEWS = word_set(
    """T mT H mH t transpose swapaxes swapdims permute movedim moveaxis view view_as reshape reshape_as
    flatten unflatten squeeze unsqueeze expand expand_as broadcast_to narrow select __getitem__ chunk split
    split_with_sizes tensor_split unbind diagonal as_strided contiguous cpu detach data"""
)

BROADCASTING = word_set("view reshape unsqueeze expand expand_as broadcast_to __getitem__")
"""The views that fit a gate to what it multiplies."""

CASTS = word_set("to type type_as float double half bfloat16")

INSPECTING = word_set(
    """size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point
    is_complex data_ptr untyped_storage get_device register_hook retain_grad item tolist numpy __array__
    __len__ __hash__ __repr__ __format__ __bool__ __float__ __int__ __index__ __deepcopy__ __reduce_ex__
    __delete__ as_subclass collective register_post_accumulate_grad_hook"""
)
"""They must see the tensor itself, not a working copy."""

IN_PLACE_OPERATORS = word_set("__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__")

MIXES_IN_PLACE = word_set("add_ sub_ mul_ div_ copy_ __iadd__ __isub__ __imul__ __itruediv__ __idiv__")
"""In-place functions that accept operands wider than their target."""

ADDS_IN_PLACE = {"add_": 1, "__iadd__": 1, "sub_": -1, "__isub__": -1}
"""Each with the sign that it gives its operand."""

WEIGHT_ARITHMETIC = word_set(
    """add sub mul div add_ sub_ mul_ div_ __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__
    __imul__ __truediv__ __itruediv__ neg lerp lerp_ addcmul addcdiv clamp clamp_ clip clone normalize
    float to cat stack _foreach_add _foreach_sub _foreach_mul _foreach_div _foreach_lerp _foreach_add_
    _foreach_sub_ _foreach_mul_ _foreach_div_ _foreach_lerp_"""
)
"""New weights are computed from old ones with these. None draws random numbers, so each may run twice."""

SPARSE_FLAGS = {"embedding": (4, 6), "embedding_bag": (5, 7)}
"""The position of the argument `sparse` in the operator, which takes its table first, and in `nn.functional`."""

FLOAT32_SETTINGS = {
    "layer_norm": (4, "eps", 1e-5),
    "group_norm": (4, "eps", 1e-5),
    "rms_norm": (3, "eps", 2.0**-23),
    "instance_norm": (7, "eps", 1e-5),
    "batch_norm": (7, "eps", 1e-5),
    "leaky_relu": (1, "negative_slope", 0.01),
    "leaky_relu_": (1, "negative_slope", 0.01),
    "elu": (1, "alpha", 1.0),
    "elu_": (1, "alpha", 1.0),
}
"""The position, name and default of settings that `exact` rounds to float32, as other frameworks do."""


@compiler.constant_while_tracing
def name_of(func: Any) -> str:
    """The name by which these lists know a function that a mode has caught."""
    return _name(getattr(func, "__module__", ""), getattr(func, "__name__", ""))


@functools.cache
def _name(module: object, name: object) -> str:
    # An operator of `torch.ops` has its overload after a dot.
    return "collective" if str(module).startswith("torch.distributed") else str(name).partition(".")[0]


def is_in_place(name: str) -> bool:
    return name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
