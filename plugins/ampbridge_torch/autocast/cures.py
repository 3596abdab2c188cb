"""The functions that go wrong on half tensors under `native`, each with the rule that cures it.

A rule needs nothing but the call's own arguments. The in-place form of a function
follows the same rule, and writes its result back in the target's type.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from ampbridge.backend import word_set
from ampbridge_torch.autocast import arguments
from ampbridge_torch.autocast.arguments import Arguments, Keywords, get, needs_gradient
from ampbridge_torch.autocast.rounding import HALF_TYPES, LARGEST

Rule = Literal["float32", "sums", "gradient_sums", "one_type"]
"""How a function is run.

float32: in float32, with a float32 result.
sums: in float32, with the result rounded once, to the type of the first operand.
gradient_sums: as `sums`, but only if `may_sum_gradients`, because only its backward pass adds.
one_type: in float32 if its operands have mixed types, which a float32 model never gave it. The two rules
    before it include this one.
"""

_NEEDS_RANGE = """sum nansum mean nanmean prod cumsum cumprod cummax cummin norm var std var_mean std_mean
    logsumexp logcumsumexp normalize cosine_similarity pow __pow__ __rpow__ square exp exp2 expm1 log log1p log2 log10
    rsqrt reciprocal softplus sinh cosh tan dist cdist pdist pairwise_distance renorm trace trapz trapezoid
    cumulative_trapezoid cov corrcoef polygamma digamma lgamma mvlgamma local_response_norm lp_pool1d
    lp_pool2d lp_pool3d"""

# Near 1 a half type has no digits left, so the logarithm of `1 - p` would be infinite and have no gradient.
_PROBABILITIES = "sigmoid softmin gumbel_softmax erfc erfinv logit acos asin atanh arccos arcsin arctanh"

_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits cross_entropy cross_entropy_loss kl_div nll_loss
    nll_loss_nd nll_loss2d ctc_loss l1_loss mse_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss
    hinge_embedding_loss soft_margin_loss
    cosine_embedding_loss margin_ranking_loss multi_margin_loss multilabel_margin_loss triplet_margin_loss
    multilabel_soft_margin_loss triplet_margin_with_distance_loss"""

_NO_KERNEL = """det logdet slogdet inverse pinverse matrix_exp matrix_power cholesky cholesky_inverse
    cholesky_solve triangular_solve lu lu_solve lu_unpack _lu_with_info qr geqrf orgqr ormqr svd svd_lowrank
    pca_lowrank lobpcg vander nuclear_norm frobenius_norm complex polar view_as_complex angle stft quantile
    nanquantile histc histogram histogramdd igamma igammac i0 rrelu avg_pool3d _sparse_mm _sparse_addmm
    sparse_sampled_addmm _sparse_softmax _sparse_log_softmax _sparse_sum spmm hspmm smm sspaddmm"""

# A half type cannot tell apart the pixels of a large image.
_COORDINATES = "affine_grid affine_grid_generator grid_sample grid_sampler grid_sampler_2d grid_sampler_3d"

# These kernels add one term at a time in the tensor's own type, where a sum of equal terms stops growing
# after 2048 of them in float16, and after 256 in bfloat16.
_SUMS = """index_add index_reduce scatter_add scatter_reduce index_put put _unsafe_masked_index_put_accumulate
    segment_reduce fold col2im adaptive_avg_pool3d interpolate upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
_POOLS = """avg_pool1d avg_pool2d max_pool1d max_pool2d max_pool3d max_pool1d_with_indices
    max_pool2d_with_indices max_pool3d_with_indices"""
_ADAPTIVE_POOLS = """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices
    adaptive_max_pool3d_with_indices"""
_GATHERS = """__getitem__ index index_select gather take take_along_dim repeat_interleave embedding embedding_bag
    unfold im2col pad"""

_ONE_TYPE = """lerp index_copy scatter masked_scatter prelu cross linalg_cross addr allclose isclose heaviside
    meshgrid cartesian_prod cat concat concatenate stack hstack vstack dstack row_stack column_stack _chunk_cat
    addcmul addcdiv atan2 native_layer_norm native_group_norm _softmax_backward_data"""

_LISTS: dict[Rule, str] = {
    "float32": " ".join([_NEEDS_RANGE, _PROBABILITIES, _LOSSES, _NO_KERNEL, _COORDINATES]),
    "sums": _SUMS,
    "gradient_sums": " ".join([_GATHERS, _POOLS, _ADAPTIVE_POOLS]),
    "one_type": _ONE_TYPE,
}
RULES = {name: rule for rule, names in _LISTS.items() for name in word_set(names)}

FLOAT32_FAMILIES = ("linalg_", "fft_", "special_")
"""Functions with these prefixes have the rule `float32`, unless `RULES` gives them another."""

_WITHOUT_OPERATOR = word_set("svd_lowrank pca_lowrank lobpcg grouped_mm_fallback linear_cross_entropy")
"""These have products inside, and are written in Python or belong to another library."""

_MAY_MULTIPLY = word_set(f"{_NO_KERNEL} {_COORDINATES} cdist cov corrcoef")

SAVES_NO_OPERAND = word_set("sum mean exp rsqrt reciprocal sigmoid index index_select cumsum")
"""Common functions whose backward pass needs no floating-point operand."""

NOT_AS_IN_TORCH = word_set("binary_cross_entropy grid_sampler")
"""These have the rule `float32`, and `torch.autocast` has another for them on CUDA."""

_IS_ADAPTIVE = dict.fromkeys(word_set(_POOLS), False) | dict.fromkeys(word_set(_ADAPTIVE_POOLS), True)
_USUAL_OVERLAP = 3
"""Up to this many windows of a pool may share an element along each axis, and it stays in half precision."""


def rule_for(name: str) -> Rule | None:
    return RULES.get(name) or ("float32" if name.startswith(FLOAT32_FAMILIES) else None)


def overflows(args: Arguments, kwargs: Keywords) -> bool:
    """Whether a Python number in the call is too large for the type of a half operand."""
    numbers = [v for v in (*args, *kwargs.values()) if arguments.overflows(v, LARGEST[torch.float16])]
    types = [x.dtype for x in arguments.floating(args, kwargs) if x.dtype in HALF_TYPES] if numbers else []
    return any(arguments.overflows(number, LARGEST[dtype]) for number in numbers for dtype in types)


def refuses_a_type(error: Exception) -> bool:
    """torch has no class for such errors, so they are known by their words."""
    return any(word in str(error).lower() for word in ("half", "float", "complex32", "dtype", "scalar type"))


def hides_from_kernels(name: str, args: Arguments, kwargs: Keywords) -> bool:
    """Whether a call needs a rule, and reaches no operator of torch's as it was made."""
    return name in _WITHOUT_OPERATOR or (name == "__setitem__" and overflows(args, kwargs))


def is_mixed_norm(name: str, operands: Sequence[Any]) -> bool:
    """A CPU's norm takes half values beside float32 weights, computes in float32 and gives half values."""
    if name not in ("layer_norm", "group_norm") or not operands[0].is_cpu:
        return False
    return operands[0].dtype in HALF_TYPES and all(weight.dtype == torch.float32 for weight in operands[1:])


def may_multiply(name: str) -> bool:
    """Whether a function with the rule `float32` may have a product inside, which autocast would round."""
    return name in _MAY_MULTIPLY or name.startswith("linalg_")


def keeps_its_type(name: str, args: Arguments, kwargs: Keywords) -> bool:
    """A mean over some axes adds in float32 and cannot overflow. One over all of them may be the loss."""
    return name == "mean" and get(args, kwargs, 1, "dim") is not None


def may_sum_gradients(name: str, args: Arguments, kwargs: Keywords) -> bool:
    """Whether a call needs a gradient, and might read one element many times."""
    if not needs_gradient(args, kwargs):
        return False
    if name == "pad":
        return bool(get(args, kwargs, 2, "mode") == "replicate")
    if name == "__getitem__":
        return not (isinstance(args[1], torch.Tensor) and args[1].dtype == torch.bool)
    if name == "index":
        return any(part is not None and part.dtype != torch.bool for part in args[1])
    if name not in _IS_ADAPTIVE:
        return True
    if _IS_ADAPTIVE[name]:
        sizes, shape = _sizes(get(args, kwargs, 1, "output_size")), get(args, kwargs, 0, "input").shape
        return bool(max(sizes) > _USUAL_OVERLAP * min(shape[-max(len(sizes), len(shape) - 2) :]))
    window = get(args, kwargs, 1, "kernel_size")
    return max(_sizes(window)) > _USUAL_OVERLAP * min(_sizes(get(args, kwargs, 2, "stride") or window))


def needs_float32_in_place(name: str, rest: Arguments, kwargs: Keywords) -> bool:
    """Whether an in-place function must work on a float32 copy of its half target. `rest` follows the target."""
    if name in ("index_put_", "put_"):
        return bool(get(rest, kwargs, 2, "accumulate"))
    if name == "scatter_":
        return "reduce" in kwargs
    if kwargs.get("rounding_mode"):  # The quotient would be rounded to the half type first.
        return True
    return rule_for(name.removesuffix("_")) in ("float32", "sums")


def _sizes(setting: Any) -> list[int]:
    return [size or 1 for size in (setting if isinstance(setting, (list, tuple)) else [setting])]
