"""Operators that work alike in dygraph, PIR and the legacy IR, and that autocast never intercepts.

Paddle's public functions will not do: many reject the legacy IR's variables, and in a program they pass
Python numbers through float32.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle

from ampbridge import AmpError
from ampbridge.backend import HALF_TYPES, Tensor, map_nested
from ampbridge_paddle.private import ir, operators, tracing
from ampbridge_paddle.private.operators import in_legacy_ir, raw

FLOATING_TYPES = (*HALF_TYPES, "float32", "float64")
# The CPU's cast to float16 returns garbage for 2^-89 <= |x| < 2^-77. No sum with this number lies in that
# range, and adding it changes no value that float16 can tell from 0.
NUDGE = 2.0**-50
_HOST, _FLOAT32 = paddle.CPUPlace(), operators.DTYPES["float32"]
TENSOR_TYPES = frozenset([paddle.Tensor, paddle.pir.Value, paddle.static.Variable])


def is_tensor(value: object) -> bool:
    # Not isinstance: Paddle makes its three tensor classes pass for each other there.
    return not TENSOR_TYPES.isdisjoint(type(value).__mro__)


def is_eager(value: object) -> bool:
    return paddle.Tensor in type(value).__mro__


def dtype_of(x: Tensor) -> str:
    return "float32" if (dtype := x.dtype) is _FLOAT32 else operators.type_name(dtype)


def is_dense(x: Tensor) -> bool:
    """Return False for a PIR value that is a list or an array of tensors."""
    return type(x) is not paddle.pir.Value or bool(x.is_dense_tensor_type())


def is_floating(value: Any) -> bool:
    is_dense_tensor = type(value) is paddle.Tensor or (is_tensor(value) and is_dense(value))
    return is_dense_tensor and operators.type_name(value.dtype) in FLOATING_TYPES


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `convert` to every tensor in nested lists, tuples and dicts."""
    if issubclass(type(value), paddle.Tensor):
        return convert(value)
    return map_nested(lambda leaf: convert(leaf) if is_tensor(leaf) else leaf, value)


def map_floating(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    if issubclass(type(value), paddle.Tensor):
        return convert(value) if dtype_of(value) in FLOATING_TYPES else value
    return map_nested(lambda leaf: convert(leaf) if is_floating(leaf) else leaf, value)


def floating_tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_floating(found.append, value)
    return found


def local(x: Tensor) -> Tensor:
    """Return a tensor as a variable of the program now being built, or as it is in dygraph.

    Paddle crashes on an eager tensor in a program, and on a variable of another program.
    """
    if paddle.in_dynamic_mode():
        return x
    if is_eager(x):
        if tracing.in_to_static():
            return tracing.traced(x)
        raise AmpError("An eager tensor cannot be used in a program. Feed it through paddle.static.data.")
    home = ir.program_of(x)
    if home is None or home is paddle.static.default_main_program():
        return x
    name = ir.state_name(x)
    if name is None:
        raise AmpError(
            "A tensor of another program was used in this one. Only parameters and persistable variables "
            "can be shared: make it inside this program_guard."
        )
    return ir.declare(x, name)


def viewable(x: Tensor) -> Tensor:
    """Copy state under to_static, which refuses a program that both views some state and writes to it."""
    return copy(x) if tracing.in_to_static() and ir.state_name(x) is not None else x


def append(
    kind: str, inputs: dict[str, Any], dtype: str | None = None, slot: str = "Out", **attrs: Any
) -> Tensor:
    """Append a legacy IR operator with one result, which by default has its first input's dtype."""
    result = ir.new_variable(dtype or dtype_of(next(iter(inputs.values()))))
    ir.append_op(kind, inputs, {slot: result}, attrs)
    return result


def elementwise(name: str, legacy_name: str = "", dtype: str | None = None) -> Callable[..., Tensor]:
    """Return an operator of one or two operands, which the legacy IR calls X and Y."""
    operator, kind = getattr(raw, name), legacy_name or name
    return lambda *x: (
        append(kind, dict(zip("XY", x, strict=False)), dtype) if in_legacy_ir() else operator(*x)
    )


absolute, sqrt, exp, log, cos, copy = map(elementwise, ("abs", "sqrt", "exp", "log", "cos", "assign"))
logical_not, logical_and, logical_or = map(elementwise, ("logical_not", "logical_and", "logical_or"))
isfinite = elementwise("isfinite", "isfinite_v2", "bool")
greater_equal, not_equal = (elementwise(name, dtype="bool") for name in ("greater_equal", "not_equal"))
add, subtract = elementwise("add", "elementwise_add"), elementwise("subtract", "elementwise_sub")
multiply, divide = elementwise("multiply", "elementwise_mul"), elementwise("divide", "elementwise_div")
maximum, minimum = elementwise("maximum", "elementwise_max"), elementwise("minimum", "elementwise_min")
less_than = elementwise("less_than", dtype="bool")
floor, sign, power = map(elementwise, ("floor", "sign", "elementwise_pow"))


def full(shape: Sequence[int], value: float, dtype: str, place: Any = None) -> Tensor:
    if not in_legacy_ir():
        return raw.full(list(shape), float(value), operators.DTYPES[dtype], operators.place(place))
    text = repr(float(value)) if dtype in FLOATING_TYPES else str(int(value))
    result = ir.new_variable(dtype)
    attrs = {"shape": list(shape), "dtype": result.dtype, "value": float(value), "str_value": text}
    ir.append_op("fill_constant", {}, {"Out": result}, attrs)
    result.stop_gradient = True
    return result


def scalar_beside(x: Tensor, value: float, dtype: str) -> Tensor:
    """Return a scalar on the place of `x`."""
    return full((), value, dtype, x.place if is_eager(x) else None)


def cast(x: Tensor, dtype: str) -> Tensor:
    source = dtype_of(x)
    if source == dtype:
        return x
    if in_legacy_ir():
        types = operators.LEGACY_DTYPES
        return append("cast", {"X": x}, dtype, in_dtype=types[source], out_dtype=types[dtype])
    return raw.cast(x, operators.DTYPES[dtype])


def affine(x: Tensor, factor: float, shift: float = 0.0) -> Tensor:
    """Compute `x * factor + shift` in one pass. Both numbers must be float32 values."""
    if in_legacy_ir():
        return append("scale", {"X": x}, scale=factor, bias=shift, bias_after_scale=True)
    if paddle.in_dynamic_mode():
        return raw.scale(x, factor, shift, True)
    held = ir.shared(
        ("factor", repr(factor)), lambda: raw.full([1], factor, operators.DTYPES["float32"], _HOST)
    )
    return raw.scale(x, held, shift, True)


def _integers(values: Sequence[int]) -> Any:
    """Return a shape or a list of axes for an operator. In PIR each would otherwise add an operator of its own."""
    if paddle.in_dynamic_mode():
        return list(values)
    return ir.shared(
        ("integers", *values), lambda: raw.full_int_array(list(values), operators.DTYPES["int64"], _HOST)
    )


def to_half(x: Tensor, dtype: str) -> Tensor:
    """Cast float32 `x` to a real half dtype."""
    if dtype != "float16":
        return cast(x, dtype)
    return cast(at_nearest_float16(x) if operators.TRUNCATES_FLOAT16 else affine(x, 1.0, NUDGE), dtype)


def at_nearest_float16(x: Tensor) -> Tensor:
    """Move float32 values to the nearest float16 ones, for a cast that would truncate. The gradient passes."""
    value = clip(detach(x), -(2.0**17), 2.0**17)
    spread = affine(value, 2.0**13 + 1)
    normal = subtract(spread, subtract(spread, value))  # Veltkamp's split, which keeps 11 bits.
    subnormal = affine(affine(value, 1.0, 0.75), 1.0, -0.75)  # Near 0.75, float32 has float16's least step.
    is_normal = greater_equal(absolute(value), scalar_beside(x, 2.0**-14, "float32"))
    return add(x, detach(subtract(where(is_normal, normal, subnormal), value)))


def clip(x: Tensor, low: float, high: float) -> Tensor:
    return append("clip", {"X": x}, min=low, max=high) if in_legacy_ir() else raw.clip(x, low, high)


def detach(x: Tensor) -> Tensor:
    result = copy(x)
    result.stop_gradient = True
    return result


def assign(target: Tensor, value: Tensor) -> None:
    value = cast(value, dtype_of(target))
    if in_legacy_ir():
        ir.append_op("assign", {"X": value}, {"Out": target}, {})
        return
    frozen = target.stop_gradient
    with paddle.no_grad():
        raw.assign_out_(copy(value) if tracing.in_to_static() else value, target)
    target.stop_gradient = frozen


def where(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """Select elementwise. The arguments that are not scalars must all have the same shape."""
    like = max((condition, yes, no), key=lambda x: len(x.shape))
    condition, yes, no = (
        x if len(x.shape) == len(like.shape) else broadcast(x, like) for x in (condition, yes, no)
    )
    if in_legacy_ir():
        return append("where", {"X": yes, "Y": no, "Condition": condition})
    return raw.where(condition, yes, no)


def broadcast(x: Tensor, like: Tensor) -> Tensor:
    if in_legacy_ir():
        return append("expand_as_v2", {"X": x, "Y": like}, target_shape=list(like.shape))
    return raw.expand(x, like.shape if min(like.shape) >= 0 else raw.shape64(like))


def reduce_sum(x: Tensor, axis: int | None = None) -> Tensor:
    """Sum all elements, or along one axis, which is kept."""
    axes = [] if axis is None else [axis]
    if in_legacy_ir():
        return append("reduce_sum", {"X": x}, dim=axes, keep_dim=bool(axes), reduce_all=not axes)
    return raw.sum(x, axes, x.dtype, bool(axes))


def reduce_max(x: Tensor, axis: int | None = None) -> Tensor:
    axes = [] if axis is None else [axis]
    if in_legacy_ir():
        return append("reduce_max", {"X": x}, dim=axes, keep_dim=bool(axes), reduce_all=not axes)
    return raw.max(x, axes, bool(axes))


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    if in_legacy_ir():
        return append("matmul_v2", {"X": x, "Y": y}, trans_x=transpose_x, trans_y=transpose_y)
    return raw.matmul(x, y, transpose_x, transpose_y)


def take_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    if in_legacy_ir():
        return append("take_along_axis", {"Input": x, "Index": index}, slot="Result", Axis=axis)
    return raw.take_along_axis(x, index, axis)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if list(x.shape) == list(shape):
        return x
    if not in_legacy_ir():
        return raw.reshape(x, _integers(shape))
    result, unused = ir.new_variable(dtype_of(x)), ir.new_variable(dtype_of(x))
    ir.append_op("reshape2", {"X": x}, {"Out": result, "XShape": unused}, {"shape": list(shape)})
    return result


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    if in_legacy_ir():
        return append("concat", {"X": list(tensors)}, dtype_of(tensors[0]), axis=axis)
    return raw.concat(list(tensors), axis)


def stack(scalars: Sequence[Tensor]) -> Tensor:
    """Join scalars into a vector, in dygraph or PIR."""
    return raw.stack(list(scalars), 0)


def sum_of_squares(x: Tensor) -> Tensor:
    """Return it as a vector of one element, with one operator of dygraph or PIR."""
    return raw.squared_l2_norm(x)


def largest_magnitude(x: Tensor) -> Tensor:
    """Return it as a scalar, with one operator of dygraph or PIR."""
    return raw.p_norm(x, math.inf, -1, 0.0, False, True)


def split(vector: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    if len(sizes) == 1:
        return [vector]
    if not in_legacy_ir():
        return list(raw.split(vector, list(sizes), 0))
    parts = [ir.new_variable(dtype_of(vector)) for _ in sizes]
    ir.append_op("split", {"X": vector}, {"Out": parts}, {"sections": list(sizes), "axis": 0})
    return parts


def overwrite(target: Tensor, value: Tensor) -> Tensor:
    """Make `value` the content of `target`, gradient included, as an in-place operator does."""
    return raw.assign_out_(cast(value, dtype_of(target)), target)


def append_adamw(
    rows: Iterable[Sequence[Tensor]],
    lr: Tensor,
    powers: Sequence[Tensor],
    settings: Sequence[float],
    decay: float,
    skip: Tensor | None,
) -> None:
    """Append AdamW to a PIR program, for each row of a weight, its gradient and both moments.

    The `powers` of the betas are for the bias correction, and `settings` is (beta1, beta2, epsilon).
    """
    numbers = [raw.full([1], value, operators.DTYPES["float32"], _HOST) for value in settings]
    flags = bool(decay), False, 1000, False, True, False  # Dense, with no masters, fixed powers, no AMSGrad.
    for w, g, m, v in rows:
        raw.adamw_(w, g, lr, m, v, None, *powers, None, skip, *numbers, 1.0, decay, *flags)


def on_host(x: Tensor) -> Tensor:
    """Copy a value of a PIR program from its accelerator."""
    return raw.memcpy_d2h(x, 0)


# The rest is for eager tensors only.

clip_, add_ = raw.clip_, raw.add_
_CONTIGUOUS, _DETACH = paddle.Tensor.contiguous, paddle.Tensor.detach


def empty(shape: Sequence[int], dtype: str, place: Any) -> Tensor:
    return raw.empty(shape, operators.DTYPES[dtype], place)


def as_matrix(x: Tensor) -> Tensor:
    return raw.reshape(x, [-1, x.shape[-1]])


def column_sums(matrix: Tensor) -> Tensor:
    return raw.sum(matrix, [0], matrix.dtype, False)


def round_trip(x: Tensor, dtype: str) -> Tensor:
    """Cast float32 `x` to a half dtype and back. Small tensors come here hundreds of times in a step."""
    if dtype == "float16":
        x = at_nearest_float16(x) if operators.TRUNCATES_FLOAT16 else raw.scale(x, 1.0, NUDGE, True)
    return raw.cast(raw.cast(x, operators.DTYPES[dtype]), operators.DTYPES["float32"])


def relu_gradient(result: Tensor, gradient: Tensor) -> Tensor:
    return raw.relu_grad(result, gradient)


def contiguous(x: Tensor) -> Tensor:
    """Return the values of `x` in contiguous memory, without a gradient."""
    return x if x.is_contiguous() else _CONTIGUOUS(_DETACH(x))


def view(x: Tensor) -> Tensor:
    return raw.reshape(x, x.shape)


def scale_(x: Tensor, factor: float) -> Tensor:
    return raw.scale_(x, factor, 0.0, True)


def subtract_scaled_(target: Tensor, factor: Tensor, x: Tensor) -> None:
    """Compute `target -= factor * x` in place, which is just what the kernel of plain SGD does."""
    raw.sgd_(target, factor, x, None, False)


def adam_(
    w: Tensor, g: Tensor, m: Tensor, v: Tensor, lr: Tensor, zero: Tensor, settings: Sequence[float]
) -> None:
    """Apply Adam in place. `settings` is (beta1, beta2, epsilon), and `zero` switches bias correction off.

    Unlike Paddle's `adam_` and `adamw_`, the merged kernel allocates nothing.
    """
    flags = False, True, False  # No masters, fixed powers of the betas, no AMSGrad.
    raw.merged_adam_([w], [g], [lr], [m], [v], None, [zero], [zero], None, *settings, *flags)


def fused_adam_(
    columns: Sequence[Sequence[Tensor]], lr: Tensor, zero: Tensor, settings: Sequence[float], decay: float
) -> None:
    """Apply `adam_` to many weights, after multiplying them by `1 - lr * decay`. A GPU takes 60 in one launch.

    The `columns` are the weights, the gradients and both moments.
    """
    w, g, m, v = map(list, columns)
    zeros = [zero] * len(w)
    flags = bool(decay), False, True, False  # AdamW, no masters, fixed powers of the betas, no AMSGrad.
    raw.fused_adam_(w, g, lr, m, v, None, zeros, zeros, None, None, *settings, 2**16, decay, *flags)


def momentum_(columns: Sequence[Sequence[Tensor]], lr: Tensor, momentum: float, nesterov: bool) -> None:
    """Apply SGD with momentum in place. The `columns` are the weights, the gradients and the velocities."""
    w, g, v = map(list, columns)
    raw.merged_momentum_(w, g, v, [lr], None, momentum, nesterov, [], [], False, 1.0)


def divide_all_(tensors: Sequence[Tensor], divisor: Tensor) -> None:
    """Divide finite tensors in place, in one launch. It is the kernel that GradScaler unscales with."""
    raw.check_finite_and_unscale_(list(tensors), divisor)


lerp_ = raw.lerp_
