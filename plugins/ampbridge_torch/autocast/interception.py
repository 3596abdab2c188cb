"""Kernels for the operators that `torch.autocast` gets wrong. They stand in for a mode that would see every call.

A kernel looks at types only. Nearly always it then passes the call on, and otherwise it hands it to the thread's
`RelayContext`, which has the rules. Every call from Python into torch costs as much as a small kernel's launch,
so the common cases are written out.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from ampbridge.backend import word_set
from ampbridge_torch.autocast import cures, gates, operations
from ampbridge_torch.autocast.arguments import Arguments, Keywords, overflows
from ampbridge_torch.autocast.rounding import HALF_TYPES, LARGEST
from ampbridge_torch.devices import has_few_scores
from ampbridge_torch.private import compiler, dispatcher
from ampbridge_torch.private.dispatcher import Kernel, Operator, owner, set_skipped, without_autocast

_HALVES, _SINGLE = frozenset(HALF_TYPES), torch.float32
_FLOAT16_MAX = LARGEST[torch.float16]
_PRODUCT_KINDS = ("linear", "conv", "matmul")
_ATTENTION = "scaled_dot_product_attention"
_ARITHMETIC = word_set("add sub subtract rsub mul multiply div divide true_divide")
_TAKE_ANY_TYPE = word_set("copy_ relu_ zero_ bernoulli_")
_CHANGE_NO_VALUE = word_set(
    """as_strided_ detach_ requires_grad_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_
    unsqueeze_"""
)

WRITES = word_set("copy_ mul_ div_ add_ relu_ zero_ bernoulli_")
PRODUCTS = (operations.COMMON_PRODUCTS - {_ATTENTION}) | {"convolution"}
COMMON = (
    PRODUCTS
    | WRITES
    | {_ATTENTION}
    | word_set("add sub rsub mul div cat stack pow rsqrt sum softmax")
    | word_set("layer_norm native_layer_norm batch_norm native_batch_norm")
)
"""A model calls these so often that they have kernels only where it needs them."""

# torch's own functions read their arguments faster than the operators do.
_FUNCTIONS: dict[str, Kernel] = {
    "aten::linear": F.linear,
    "aten::addmm": torch.addmm,
    "aten::matmul": torch.matmul,
    "aten::scaled_dot_product_attention": F.scaled_dot_product_attention,
    "aten::softmax.int": torch.softmax,
    "aten::layer_norm": torch.layer_norm,
    "aten::add.Tensor": torch.add,
    "aten::mul.Tensor": torch.mul,
}

Test = Callable[[Arguments, Keywords], bool]


def wants(operator: Operator) -> bool:
    name = operator.name
    if operator.outs or operations.is_in_place(name):
        return name not in _CHANGE_NO_VALUE
    if name == "mean":
        return operator.overload == ""
    return _has_rule(name) or name in (*_ARITHMETIC, "full") or name in operations.TAKES_SCALAR


def is_common(operator: Operator) -> bool:
    return operator.name in COMMON and not operator.outs and not operator.overload.endswith("_mode")


def _has_rule(name: str) -> bool:
    is_listed = operations.KINDS.get(name) in (*_PRODUCT_KINDS, "norm", "softmax")
    return is_listed or cures.rule_for(name) is not None or name in operations.UPDATES_STATISTICS


def _passed_on(function: Kernel, args: Arguments, kwargs: Keywords) -> Any:
    set_skipped(True)
    try:
        return function(*args, **kwargs)
    finally:
        set_skipped(False)


def _by_rule(name: str, function: Kernel, args: Arguments, kwargs: Keywords) -> Any:
    context = owner()
    # torch runs a function that makes a tensor as it runs a kernel.
    is_inner = dispatcher.is_inside_kernel() and name not in ("full", "full_like")
    if is_inner or not context.is_models_call():
        return _passed_on(function, args, kwargs)
    return context.operate(name, function, args, kwargs)


def _types(args: Arguments, kwargs: Keywords) -> set[torch.dtype]:
    found = set()
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.add(value.dtype)
        elif type(value) is list:
            found.update([item.dtype for item in value if isinstance(item, Tensor)])
    return found


def _has_half(args: Arguments, kwargs: Keywords) -> bool:
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            if value.dtype in _HALVES:
                return True
        elif type(value) is list and value and type(value[0]) is not int and _has_half(tuple(value), {}):
            return True
    return False


def _has_mixed_types(args: Arguments, kwargs: Keywords) -> bool:
    types = _types(args, kwargs)
    return not _HALVES.isdisjoint(types) and sum([t.is_floating_point or t.is_complex for t in types]) > 1


def _has_large_number(args: Arguments, kwargs: Keywords) -> bool:
    for value in args:
        if overflows(value, _FLOAT16_MAX):
            return kwargs.get("dtype") in _HALVES or _has_half(args, kwargs)
    return False


def _lacks_one_type(args: Arguments, kwargs: Keywords) -> bool:
    """`torch.autocast` also refuses the half type that is not its own."""
    types = _types(args, kwargs)
    return not _HALVES.isdisjoint(types) and types != {torch.get_autocast_dtype(owner().device_type)}


def _has_half_state(args: Arguments, kwargs: Keywords) -> bool:
    """Batch norm takes half activations beside float32 weights and statistics."""
    return _has_half(args[1:], kwargs) or (_has_half(args[:1], {}) and not owner().casts())


def _is_cast_or_mixed(args: Arguments, kwargs: Keywords) -> bool:
    """`matmul` calls `mv` and `dot` with autocast off, once `torch.autocast` has cast its operands."""
    return owner().casts() or len(_types(args, kwargs)) > 1


def _is_no_plain_lookup(args: Arguments, kwargs: Keywords) -> bool:
    is_sparse = len(args) > 4 and args[4]
    return bool(is_sparse or args[0].dtype is not _SINGLE or owner().half_weights)


def _tested(name: str, function: Kernel, test: Test) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if test(args, kwargs):
            return _by_rule(name, function, args, kwargs)
        return _passed_on(function, args, kwargs)

    return kernel


def _in_float32(name: str, function: Kernel, by_torch: frozenset[str]) -> Kernel:
    """`by_torch` names the types of device on which `torch.autocast` has the same rule."""
    autocast_harms = cures.may_multiply(name) or name in cures.NOT_AS_IN_TORCH

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not _has_half(args, kwargs):
            if not autocast_harms:
                return _passed_on(function, args, kwargs)
            owner().take_note(name)
            with without_autocast():
                return function(*args, **kwargs)
        context = owner()
        is_usual = context.device_type in by_torch and not kwargs and context.casts()
        if is_usual and isinstance(args[0], Tensor) and args[0].is_cpu is context.on_cpu:
            return _passed_on(function, args, kwargs)
        return _by_rule(name, function, args, kwargs)

    return kernel


def _norm(name: str, function: Kernel) -> Kernel:
    """On a CPU as on CUDA, `torch.autocast` needs no help beside float32 weights."""

    def kernel(x: Tensor, *rest: Any, **kwargs: Any) -> Any:
        context = owner()
        is_usual = x.is_cuda or (x.is_cpu and context.on_cpu and not _has_half(rest, kwargs))
        if (is_usual and context.casts()) or not _has_half((x, *rest), kwargs):
            return _passed_on(function, (x, *rest), kwargs)
        return _by_rule(name, function, (x, *rest), kwargs)

    return kernel


def _softmax(function: Kernel) -> Kernel:
    def kernel(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        if scores.dtype not in _HALVES or dtype is _SINGLE:
            return _passed_on(function, (scores, dim, dtype), {})
        context = owner()
        if scores.is_cuda and context.casts():
            return _passed_on(function, (scores, dim, dtype), {})
        if dtype is not None or context.in_backward or context.has_mode or dispatcher.is_inside_kernel():
            return _by_rule("softmax", function, (scores, dim, dtype), {})
        context.take_note("softmax")
        return _passed_on(function, (scores, dim, _SINGLE), {})

    return kernel


def _arithmetic(name: str, function: Kernel) -> Kernel:
    may_gate = name in operations.GATING

    def kernel(a: Any, b: Any, *rest: Any, **kwargs: Any) -> Any:
        if not isinstance(a, Tensor):
            is_plain = not isinstance(b, Tensor) or _suits_half(a) or b.dtype not in _HALVES
        elif not isinstance(b, Tensor):
            is_plain = _suits_half(b) or a.dtype not in _HALVES
        else:
            left, right = a.dtype, b.dtype
            is_plain = (
                left is right
                or (left not in _HALVES and right not in _HALVES)
                or not (
                    left.is_complex
                    or right.is_complex
                    or (may_gate and gates.is_gate(a if left is _SINGLE else b))
                )
            )
        if not is_plain or (kwargs and kwargs.get("rounding_mode") and _has_half((a, b), {})):
            return _by_rule(name, function, (a, b, *rest), kwargs)
        set_skipped(True)
        try:
            return function(a, b, *rest, **kwargs)
        finally:
            set_skipped(False)

    return kernel


def _suits_half(number: Any) -> bool:
    return type(number) is not complex and not overflows(number, _FLOAT16_MAX)


def _attention(function: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        context, mask = owner(), args[3] if len(args) > 3 else None
        half, device = context.kernel_type, context.device_type
        if (
            torch.is_autocast_enabled(device)
            and torch.get_autocast_dtype(device) is half
            and (mask is None or mask.dtype is half or mask.dtype is torch.bool)
            # On a CPU, the lengths of each batch choose between two kernels.
            and (has_few_scores(args[0], args[1]) if context.on_cpu else not args[0].is_cpu)
        ):
            return _passed_on(function, args, kwargs)
        return _by_rule(_ATTENTION, function, args, kwargs)

    return kernel


def _product(name: str, function: Kernel) -> Kernel:
    """Do what `torch.autocast` does, with our own copies of the weights."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        context = owner()
        half, device = context.kernel_type, context.device_type
        if not torch.is_autocast_enabled(device):
            if _has_half(args, kwargs) or (context.layer and any(map(context.is_half_weight, args))):
                return _by_rule(name, function, args, kwargs)
            return _passed_on(function, args, kwargs)
        is_elsewhere = args[0].is_cpu is not context.on_cpu
        if is_elsewhere or torch.get_autocast_dtype(device) is not half or compiler.is_at_work():
            return _by_rule(name, function, args, kwargs)
        for value in args:
            if isinstance(value, Tensor) and (
                (value.dtype is not _SINGLE and value.dtype is not half) or value.layout is not torch.strided
            ):
                return _by_rule(name, function, args, kwargs)
        copies = context.halves
        if not copies.keeps:
            return _passed_on(function, args, kwargs)
        set_skipped(True)
        try:
            # From the last to the first, as torch does. DDP orders its buckets by the first step's gradients.
            operands = [copies.of(x, half) if type(x) is Parameter else x for x in reversed(args)][::-1]
            if copies.was_reused:
                context.take_note(name)
            return function(*operands, **kwargs)
        finally:
            set_skipped(False)

    return kernel


def _in_place(name: str, function: Kernel) -> Kernel:
    has_rule = cures.rule_for(name.removesuffix("_")) in ("float32", "sums") or name == "scatter_"
    takes_scalar, is_plain = name in operations.TAKES_SCALAR, name in _TAKE_ANY_TYPE
    takes_mixed = name in operations.MIXES_IN_PLACE

    def needs_rule(args: Arguments, kwargs: Keywords) -> bool:
        if takes_mixed and not kwargs.get("rounding_mode"):
            is_sum = name in operations.ADDS_IN_PLACE and args[0].dtype is torch.float16
            return is_sum and _has_mixed_types(args, kwargs)
        if name in ("fill_", "index_put_") and args[0].dtype is torch.float16:
            _notice_infinity(args[1 if name == "fill_" else 2])
        if takes_scalar and _has_large_number(args, kwargs):
            return True
        return (_has_half if has_rule or kwargs else _has_mixed_types)(args, kwargs)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        copies = owner().halves
        if copies.memory and args and not dispatcher.is_inside_kernel():
            copies.written(args[0])
        if not is_plain and needs_rule(args, kwargs):
            return _by_rule(name, function, args, kwargs)
        set_skipped(True)
        try:
            return function(*args, **kwargs)
        finally:
            set_skipped(False)

    return kernel


def _notice_infinity(value: Any) -> None:
    """`scores[mask] = -1e9` has made its number a tensor by now, so only a mode can tell it from -inf."""
    context = owner()
    if type(value) is Tensor and value.is_cpu and not value.ndim and value.isinf():
        context.needs.writes_infinity |= context.has_mode
        context.asks_for_watch = not context.needs.writes_infinity


def _into(operator: Operator) -> Kernel:
    """A buffer for `out` has the type that a float32 model needed, so the results are copied into it."""
    function, name = operator.function(), operator.name
    is_product = operations.KINDS.get(name) in _PRODUCT_KINDS
    test = _has_half if _has_rule(name) else _has_mixed_types

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if dispatcher.is_inside_kernel():
            return _passed_on(function, args, kwargs)
        context, targets = owner(), [kwargs[out] for out in operator.outs]
        context.halves.written(targets)
        differs = test(args, kwargs) or (is_product and context.casts())
        if not differs or any(type(target) is list for target in targets) or not context.is_models_call():
            return _passed_on(function, args, kwargs)
        context.take_note(operator.full_name)
        rest = {key: value for key, value in kwargs.items() if key not in operator.outs}
        try:
            results = operator.packet()(*args, **rest)
        except RuntimeError:  # There may be no such form. Otherwise the error comes again.
            return _passed_on(function, args, kwargs)
        for target, value in zip(targets, [results] if len(targets) == 1 else results, strict=True):
            (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
        return targets[0] if len(targets) == 1 else tuple(targets)

    return kernel


def kernel_of(operator: Operator) -> Kernel:
    function = _FUNCTIONS.get(operator.full_name) or operator.function()
    name = operator.name
    kind, rule = operations.KINDS.get(name), cures.rule_for(name)
    if operator.outs:
        return _into(operator)
    if operations.is_in_place(name):
        return _in_place(name, function)
    if name == _ATTENTION:
        return _attention(function)
    if operator.full_name == "aten::softmax.int":
        return _softmax(function)
    if name in ("layer_norm", "group_norm"):
        return _norm(name, function)
    if name in PRODUCTS:
        return _product(name, function)
    if name in ("mv", "dot"):
        return _tested(name, function, _is_cast_or_mixed)
    if name == "embedding":
        return _tested(name, function, _is_no_plain_lookup)
    if kind in _PRODUCT_KINDS or name in operations.SPARSE_FLAGS:
        return lambda *args, **kwargs: _by_rule(name, function, args, kwargs)
    if name in operations.UPDATES_STATISTICS:
        return _tested(name, function, _has_half_state)
    if rule == "float32" or kind in ("norm", "softmax"):
        is_alike = name not in cures.NOT_AS_IN_TORCH
        by_torch = [device for device in ("cpu", "cuda") if is_alike and operator.has_autocast_kernel(device)]
        return _in_float32(name, function, frozenset(by_torch))
    if name in _ARITHMETIC:
        return _arithmetic(name, function)
    if name in operations.TAKES_SCALAR or name == "full":
        return _tested(name, function, _has_large_number)
    return _tested(name, function, _lacks_one_type if rule == "one_type" else _has_half)
