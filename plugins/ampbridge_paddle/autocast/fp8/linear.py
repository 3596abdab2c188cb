"""Which calls are a linear layer's product, and how each is brought into the form of two matrices."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ampbridge import AmpError
from ampbridge.backend import HALF_TYPES, Tensor, word_set
from ampbridge_paddle.autocast.arguments import Arguments, Keywords
from ampbridge_paddle.autocast.fp8.product import Factor, product
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private import shapes

_PARAMETERS = {
    "linear": ("x", "y", "bias"),
    "linear_v2": ("x", "y", "bias", "transpose_y"),
    "__rmatmul__": ("y", "x"),
    "addmm": ("bias", "x", "y", "beta", "alpha"),
    "baddbmm": ("bias", "x", "y", "beta", "alpha"),
    **dict.fromkeys(("matmul", "__matmul__", "mv", "bmm"), ("x", "y", "transpose_x", "transpose_y")),
}
_ALIASES = {"weight": "y", "vec": "y", "other": "y", "mat2": "y", "input": "x"}
_OUT_OF_REACH = word_set("multi_dot fc matmul_with_flatten gemm_epilogue fused_gemm_epilogue")
NAMES = frozenset([*_PARAMETERS, "einsum", *_OUT_OF_REACH])
"""The operators that may multiply an activation with a weight matrix."""

Labels = Sequence[Hashable]


class Contraction(NamedTuple):
    """`alpha * einsum(operands) + beta * bias`, with a label for each axis."""

    operands: Sequence[Tensor]
    labels: Sequence[Labels]
    output: Labels
    bias: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0


def _of_matmul(given: Keywords) -> Contraction | None:
    x, y = given.get("x"), given.get("y")
    if not (p.is_floating(x) and p.is_floating(y)):
        return None

    def labels(rank: int, last: list[Hashable], is_transposed: Any) -> list[Hashable]:
        return [*range(2 - rank, 0), *(last[::-1] if is_transposed else last)] if rank > 1 else ["sum"]

    ranks = len(given["x"].shape), len(given["y"].shape)
    left = labels(ranks[0], ["row", "sum"], given.get("transpose_x"))
    right = labels(ranks[1], ["sum", "column"], given.get("transpose_y"))
    output = [*range(2 - max(ranks), 0), *(label for label in ("row", "column") if label in left + right)]
    factors = (given.get(name, 1.0) for name in ("alpha", "beta"))
    return Contraction((x, y), (left, right), output, given.get("bias"), *factors)


def _of_einsum(equation: str, operands: Sequence[Tensor]) -> Contraction | None:
    inputs, arrow, output = equation.replace(" ", "").lower().partition("->")  # Paddle ignores the case.
    terms = inputs.split(",")
    if len(terms) != len(operands):
        return None

    def labels(term: str, unnamed: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *range(-unnamed if dots else 0, 0), *after]

    unnamed = [len(x.shape) - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return Contraction(operands, list(map(labels, terms, unnamed)), labels(output, max(unnamed)))


def _contraction(name: str, args: Arguments, kwargs: Keywords) -> Contraction | None:
    if name == "einsum":
        return _of_einsum(args[0], p.floating_tensors(args[1:]))
    named = {_ALIASES.get(key, key): value for key, value in kwargs.items()}
    return _of_matmul(dict(zip(_PARAMETERS[name], args, strict=False)) | named)


def _has_matrix(whole: Contraction, place: int) -> bool:
    """Return whether this operand is one matrix that fits the other. If they do not fit, Paddle is left to say so."""
    labels, output = whole.labels, whole.output
    if any(len(own) != len(x.shape) or 0 in x.shape for own, x in zip(labels, whole.operands, strict=True)):
        return False
    if any(len(set(own)) != len(own) for own in (*labels, output)) or set(output) - {*labels[0], *labels[1]}:
        return False
    weight, other = (dict(zip(labels[i], whole.operands[i].shape, strict=True)) for i in (place, 1 - place))
    summed = weight.keys() & other.keys() - set(output)
    is_stack = any(weight[label] != 1 for label in weight.keys() & other.keys() - summed)
    fits = all(other[label] == weight[label] or -1 in (other[label], weight[label]) for label in summed)
    return bool(summed) and bool(weight.keys() - other.keys()) and fits and not is_stack


def find(name: str, args: Arguments, kwargs: Keywords, is_weight: Callable[[Tensor], bool]) -> int | None:
    """Return which of a product's two operands is a linear layer's weight, or None if it has no such form."""
    if name not in _OUT_OF_REACH and (whole := _contraction(name, args, kwargs)) is None:
        return None
    if name in _OUT_OF_REACH or whole is None or len(whole.operands) > 2:
        tensors = p.floating_tensors((args, kwargs))
        if any(is_weight(t) and len(t.shape) == 2 for t in tensors) and not all(map(is_weight, tensors)):
            raise AmpError(
                f"fp8 cannot reach the weight matrix in this call of {name!r}. Write it as products of two "
                "operands, with paddle.matmul or F.linear, or name its layer in half_layers."
            )
        return None
    places = [place for place, operand in enumerate(whole.operands) if is_weight(operand)]
    return (
        places[0] if len(places) == 1 and len(whole.operands) == 2 and _has_matrix(whole, places[0]) else None
    )


def _factor(
    x: Tensor, labels: Labels, summed: Labels, wide: str
) -> tuple[Factor, dict[Hashable, shapes.Size]]:
    """Return an operand as a matrix, and the sizes of the axes that stay. Those are flattened in their order."""
    sizes = dict(zip(labels, shapes.sizes_of(x), strict=True))
    kept = [label for label in labels if label not in summed]
    is_first = list(labels) == [*summed, *kept]
    groups = (summed, kept) if is_first else (kept, summed)
    order = [labels.index(label) for group in groups for label in group]

    def matrix() -> Tensor:
        moved = x if order == sorted(order) else shapes.transpose(x, order)
        flat = [shapes.product([sizes[label] for label in group]) for group in groups]
        return p.cast(shapes.reshape(moved, flat), wide)

    return Factor(matrix, int(not is_first)), {label: sizes[label] for label in kept}


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else p.multiply(x, p.scalar_beside(x, factor, p.dtype_of(x)))


def _part_by_part(left: Factor, right: Factor, width: int, parts: int, recipe: str) -> Tensor:
    """Multiply with each of a packed weight's `parts`, which together have this `width`."""

    def part(index: int) -> Tensor:
        return shapes.section(
            right.matrix(), index * width // parts, (index + 1) * width // parts, 1 - right.summed
        )

    factors = (right._replace(matrix=functools.partial(part, index)) for index in range(parts))
    return p.concat([product([left, factor], recipe) for factor in factors], 1)


def _in_fp8(name: str, place: int, recipe: str, parts: int, /, *args: Any, **kwargs: Any) -> Tensor:
    whole = _contraction(name, args, kwargs)
    assert whole is not None
    x, weight = whole.operands[1 - place], whole.operands[place]
    of_x, output, dtype = whole.labels[1 - place], list(whole.output), p.dtype_of(x)
    wide = "float64" if dtype == "float64" else "float32"
    # An axis along which the weight is broadcast is its own, and is dropped at the end.
    of_weight = [(label,) if label in of_x and label in output else label for label in whole.labels[place]]
    summed = [label for label in of_weight if label in of_x]
    x = p.copy(x) if p.is_eager(x) and dtype in HALF_TYPES else x  # The model may write to it later.
    (left, rows), (right, columns) = _factor(x, of_x, summed, wide), _factor(weight, of_weight, summed, wide)
    sizes = rows | columns
    width = shapes.product(list(columns.values()))
    result = (
        product([left, right], recipe) if parts == 1 else _part_by_part(left, right, width, parts, recipe)
    )
    result, labels = shapes.reshape(result, list(sizes.values())), list(sizes)
    dropped = [label for label in labels if label not in output]
    for label in dropped:
        result = p.reduce_sum(result, labels.index(label))
    if (order := [labels.index(label) for label in (*dropped, *output)]) != sorted(order):
        result = shapes.transpose(result, order)
    result = _scaled(
        shapes.reshape(result, [sizes[label] for label in output]) if dropped else result, whole.alpha
    )
    if whole.bias is not None:
        result = p.add(result, _scaled(p.cast(whole.bias, wide), whole.beta))
    return p.cast(result, dtype)


def in_fp8(name: str, place: int, recipe: str, parts: int) -> Callable[..., Tensor]:
    """Return the stand-in for a call in which `find` found a weight. It takes operands that are rounded already."""
    return functools.partial(_in_fp8, name, place, recipe, parts)
