"""Operators that work alike in dygraph, PIR and the older program, and that no region sees.

Paddle's own functions will not do: many reject the older program's variables, and in a program they pass
Python numbers through float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from ampbridge import AmpError
from ampbridge.backend import Tensor
from ampbridge_paddle.private import ir, operators, tracing
from ampbridge_paddle.private.operators import in_old_program, raw

HALF_TYPES = ("float16", "bfloat16")
FLOATING_TYPES = (*HALF_TYPES, "float32", "float64")
TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value, paddle.static.Variable)


def is_tensor(value: object) -> bool:
    # Not isinstance: Paddle makes its three tensor classes pass for each other there.
    return any(cls in TENSOR_TYPES for cls in type(value).__mro__)


def is_eager(value: object) -> bool:
    return paddle.Tensor in type(value).__mro__


def dtype_of(x: Tensor) -> str:
    return operators.type_name(x.dtype)


def is_floating(value: Any) -> bool:
    if type(value) is paddle.pir.Value and not value.is_dense_tensor_type():
        return False
    return is_tensor(value) and dtype_of(value) in FLOATING_TYPES


def each(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with every tensor in it converted."""
    if type(value) in (list, tuple):
        return type(value)([each(convert, item) for item in value])
    if type(value) is dict:
        return {key: each(convert, item) for key, item in value.items()}
    return convert(value) if is_tensor(value) else value


def each_floating(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    return each(lambda tensor: convert(tensor) if is_floating(tensor) else tensor, value)


def floating_tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    each_floating(found.append, value)
    return found


def local(x: Tensor) -> Tensor:
    """A tensor as the program now being built knows it. Paddle crashes on one from elsewhere."""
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
    """to_static refuses a program that takes a view of some state and also writes to it."""
    return copy(x) if tracing.in_to_static() and ir.state_name(x) is not None else x


def append(
    kind: str, inputs: dict[str, Any], dtype: str | None = None, slot: str = "Out", **attrs: Any
) -> Tensor:
    """An operator of the older program with one result, by default of its first input's type."""
    result = ir.new_variable(dtype or dtype_of(next(iter(inputs.values()))))
    ir.append_op(kind, inputs, {slot: result}, attrs)
    return result


def _unary(name: str, old_name: str = "", dtype: str | None = None) -> Callable[[Tensor], Tensor]:
    operator = getattr(raw, name)
    return lambda x: append(old_name or name, {"X": x}, dtype) if in_old_program() else operator(x)


def _binary(name: str, old_name: str = "", dtype: str | None = None) -> Callable[[Tensor, Tensor], Tensor]:
    operator = getattr(raw, name)
    return lambda x, y: (
        append(old_name or name, {"X": x, "Y": y}, dtype) if in_old_program() else operator(x, y)
    )


absolute, sqrt, exp, log, cos = map(_unary, ("abs", "sqrt", "exp", "log", "cos"))
copy = _unary("assign")
isfinite = _unary("isfinite", "isfinite_v2", "bool")
logical_not = _unary("logical_not")
logical_and, logical_or = _binary("logical_and"), _binary("logical_or")
greater_equal, not_equal = _binary("greater_equal", dtype="bool"), _binary("not_equal", dtype="bool")
add, subtract = _binary("add", "elementwise_add"), _binary("subtract", "elementwise_sub")
multiply, divide = _binary("multiply", "elementwise_mul"), _binary("divide", "elementwise_div")


def full(shape: Sequence[int], value: float, dtype: str) -> Tensor:
    if not in_old_program():
        return raw.full(list(shape), float(value), operators.NEW_TYPES[dtype], operators.place())
    text = repr(float(value)) if dtype in FLOATING_TYPES else str(int(value))
    result = ir.new_variable(dtype)
    attrs = {
        "shape": list(shape),
        "dtype": operators.OLD_TYPES[dtype],
        "value": float(value),
        "str_value": text,
    }
    ir.append_op("fill_constant", {}, {"Out": result}, attrs)
    result.stop_gradient = True
    return result


def cast(x: Tensor, dtype: str) -> Tensor:
    source = dtype_of(x)
    if source == dtype:
        return x
    if in_old_program():
        types = operators.OLD_TYPES
        return append("cast", {"X": x}, dtype, in_dtype=types[source], out_dtype=types[dtype])
    return raw.cast(x, operators.NEW_TYPES[dtype])


def affine(x: Tensor, factor: float, shift: float = 0.0) -> Tensor:
    """`x * factor + shift` in one pass. Both numbers must be float32 values."""
    if in_old_program():
        return append("scale", {"X": x}, scale=factor, bias=shift, bias_after_scale=True)
    return raw.scale(x, factor, shift, True)


def clip(x: Tensor, least: float, most: float) -> Tensor:
    return append("clip", {"X": x}, min=least, max=most) if in_old_program() else raw.clip(x, least, most)


def detach(x: Tensor) -> Tensor:
    result = copy(x)
    result.stop_gradient = True
    return result


def assign(target: Tensor, value: Tensor) -> None:
    value = cast(value, dtype_of(target))
    if in_old_program():
        ir.append_op("assign", {"X": value}, {"Out": target}, {})
        return
    frozen = target.stop_gradient
    with paddle.no_grad():
        raw.assign_out_(copy(value) if tracing.in_to_static() else value, target)
    target.stop_gradient = frozen


def where(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """Each argument is a scalar or has the one other shape."""
    like = max((condition, yes, no), key=lambda x: len(x.shape))
    condition, yes, no = (
        x if len(x.shape) == len(like.shape) else _spread(x, like) for x in (condition, yes, no)
    )
    if in_old_program():
        return append("where", {"X": yes, "Y": no, "Condition": condition})
    return raw.where(condition, yes, no)


def _spread(scalar: Tensor, like: Tensor) -> Tensor:
    if in_old_program():
        return append("expand_as_v2", {"X": scalar, "Y": like}, target_shape=list(like.shape))
    return raw.expand(scalar, like.shape if min(like.shape) >= 0 else raw.shape64(like))


def total(x: Tensor, axis: int | None = None) -> Tensor:
    """The sum of everything, or along one axis, which is kept."""
    axes = [] if axis is None else [axis]
    if in_old_program():
        return append("reduce_sum", {"X": x}, dim=axes, keep_dim=bool(axes), reduce_all=not axes)
    return raw.sum(x, axes, x.dtype, bool(axes))


def largest(x: Tensor, axis: int | None = None) -> Tensor:
    axes = [] if axis is None else [axis]
    if in_old_program():
        return append("reduce_max", {"X": x}, dim=axes, keep_dim=bool(axes), reduce_all=not axes)
    return raw.max(x, axes, bool(axes))


def take_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    if in_old_program():
        return append("take_along_axis", {"Input": x, "Index": index}, slot="Result", Axis=axis)
    return raw.take_along_axis(x, index, axis)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if list(x.shape) == list(shape):
        return x
    if not in_old_program():
        return raw.reshape(x, list(shape))
    result, unused = ir.new_variable(dtype_of(x)), ir.new_variable(dtype_of(x))
    ir.append_op("reshape2", {"X": x}, {"Out": result, "XShape": unused}, {"shape": list(shape)})
    return result


def join(vectors: Sequence[Tensor]) -> Tensor:
    if in_old_program():
        return append("concat", {"X": list(vectors)}, dtype_of(vectors[0]), axis=0)
    return raw.concat(list(vectors), 0)


def split(vector: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    if len(sizes) == 1:
        return [vector]
    if not in_old_program():
        return list(raw.split(vector, list(sizes), 0))
    parts = [ir.new_variable(dtype_of(vector)) for _ in sizes]
    ir.append_op("split", {"X": vector}, {"Out": parts}, {"sections": list(sizes), "axis": 0})
    return parts


def overwrite(target: Tensor, value: Tensor) -> Tensor:
    """Make `value` the content of `target`, gradient and all, as an in-place operator does."""
    return raw.assign_out_(cast(value, dtype_of(target)), target)
