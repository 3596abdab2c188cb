"""Operators on shapes, indices and bits, in every mode. A program may know a size only when it runs."""

from collections.abc import Sequence

from ampbridge.backend import Tensor
from ampbridge_paddle.private import ir, operators
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private.operators import in_legacy_ir, raw

Size = int | Tensor
"""A number, or an int64 vector of one element."""


def sizes_of(x: Tensor) -> list[Size]:
    if -1 not in x.shape:
        return list(x.shape)
    held = p.cast(p.append("shape", {"Input": x}, "int32"), "int64") if in_legacy_ir() else raw.shape64(x)
    held.stop_gradient = True
    parts = p.split(held, [1] * len(x.shape))
    return [part if size < 0 else size for size, part in zip(x.shape, parts, strict=True)]


def as_tensor(size: Size, beside: Tensor | None = None) -> Tensor:
    place = beside.place if beside is not None and p.is_eager(beside) else None
    return p.full([1], size, "int64", place) if isinstance(size, int) else size


def product(sizes: Sequence[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        is_known = isinstance(result, int) and isinstance(size, int)
        result = result * size if is_known else p.multiply(as_tensor(result), as_tensor(size))
    return result


def count_to(end: Size, beside: Tensor) -> Tensor:
    """Return the int64 numbers from 0 to just below `end`."""
    bounds = [as_tensor(size) for size in (0, end, 1)]
    if in_legacy_ir():
        result = p.append("range", dict(zip(("Start", "End", "Step"), bounds, strict=True)))
        result.desc.set_shape([end if isinstance(end, int) else -1])
    else:
        place = operators.place(beside.place if p.is_eager(beside) else None)
        result = raw.arange(*bounds, operators.DTYPES["int64"], place)
    result.stop_gradient = True
    return result


def head(x: Tensor, count: Size, axis: int = 0) -> Tensor:
    is_known = isinstance(count, int)
    if not in_legacy_ir():
        return raw.slice(x, [axis], [0], [count] if is_known else count, [1 if is_known else -1], [])
    inputs = {"Input": x} if is_known else {"Input": x, "EndsTensor": count}
    ends, flags = ([count], [1]) if is_known else ([-1], [-1])
    return p.append("slice", inputs, axes=[axis], starts=[0], ends=ends, infer_flags=flags, decrease_axis=[])


def section(x: Tensor, start: int, end: int, axis: int) -> Tensor:
    """Slice along an axis, in dygraph or PIR."""
    return raw.slice(x, [axis], [start], [end], [1], [])


def padded(x: Tensor, count: int, axis: int) -> Tensor:
    """Append this many zeros along an axis."""
    amounts = [amount for own in range(len(x.shape)) for amount in (0, count * (own == axis))]
    if in_legacy_ir():
        return p.append("pad", {"X": x}, paddings=amounts, pad_value=0.0)
    return raw.pad(x, amounts, 0.0)


def reshape(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    known = [size if isinstance(size, int) else -1 for size in sizes]
    if known.count(-1) < 2:
        return p.reshape(x, known)
    if not in_legacy_ir():
        return raw.reshape(x, [as_tensor(size) for size in sizes])
    inputs = {"X": x, "ShapeTensor": [p.cast(as_tensor(size), "int32") for size in sizes]}
    result, unused = ir.new_variable(p.dtype_of(x)), ir.new_variable(p.dtype_of(x))
    ir.append_op("reshape2", inputs, {"Out": result, "XShape": unused}, {"shape": known})
    return result


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if not in_legacy_ir():
        return raw.transpose(x, list(order))
    result, unused = ir.new_variable(p.dtype_of(x)), ir.new_variable(p.dtype_of(x))
    ir.append_op("transpose2", {"X": x}, {"Out": result, "XShape": unused}, {"axis": list(order)})
    return result


def interleave(vectors: Sequence[Tensor]) -> Tensor:
    """Join equally long vectors into one that takes an element of each in turn."""
    if in_legacy_ir():
        return p.reshape(p.append("stack", {"X": list(vectors)}, p.dtype_of(vectors[0]), "Y", axis=1), [-1])
    return raw.reshape(raw.stack(list(vectors), 1), [-1])


bitwise_and, bitwise_xor = map(p.elementwise, ("bitwise_and", "bitwise_xor"))


def shift_right(x: Tensor, bits: Tensor) -> Tensor:
    """Keeps the sign."""
    if in_legacy_ir():
        return p.append("bitwise_right_shift", {"x": x, "y": bits}, slot="out", is_arithmetic=True)
    return raw.bitwise_right_shift(x, bits, True)
