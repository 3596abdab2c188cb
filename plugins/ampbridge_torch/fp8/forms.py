"""The ways in which torch writes a linear layer, each brought to one product of two matrices.

The code here is traced by dynamo. A call that torch would refuse is left to torch, for its error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ampbridge import AmpError
from ampbridge.backend import word_set
from ampbridge_torch.autocast.arguments import Arguments, Keywords, get, is_floating
from ampbridge_torch.fp8 import product
from ampbridge_torch.private import compiler

_SECOND_NAMES = {
    **dict.fromkeys(("matmul", "linalg_matmul", "__matmul__", "__rmatmul__", "inner"), "other"),
    **dict.fromkeys(("mm", "bmm"), "mat2"),
    "mv": "vec",
}
_ADDING = {"addmm": ("mat1", "mat2"), "addmv": ("mat", "vec"), "baddbmm": ("batch1", "batch2")}
CHAINS = word_set("linalg_multi_dot chain_matmul")
NAMES = frozenset([*_SECOND_NAMES, *_ADDING, "linear", "einsum", "tensordot"])

Axes = Sequence[int]


class Attention(NamedTuple):
    """A running call of `multi_head_attention_forward`, whose tensors are time first."""

    width: int
    batch: int


class Forms:
    """Computes one call in FP8. A method returns None if the call is not a linear layer's.

    Args:
        recipe: The policy's.
        is_weight: Tells whether a tensor is a weight that is to be quantized.
        operand: Rounds an operand to half precision.
    """

    def __init__(
        self,
        recipe: str,
        is_weight: Callable[[torch.Tensor], bool],
        operand: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._recipe, self._is_weight, self._operand = recipe, is_weight, operand

    def call(self, name: str, args: Arguments, kwargs: Keywords, attention: Attention | None) -> Any:
        first = get(args, kwargs, 0, "input")
        if name == "linear":
            return self._linear(
                first, get(args, kwargs, 1, "weight"), get(args, kwargs, 2, "bias"), attention
            )
        if name == "einsum":
            return self._einsum(args[0], args[1] if type(args[1]) in (list, tuple) else args[1:])
        if name == "tensordot":
            return self._tensordot(args[0], args[1], get(args, kwargs, 2, "dims"))
        if name in _ADDING:
            a, b = get(args, kwargs, 1, _ADDING[name][0]), get(args, kwargs, 2, _ADDING[name][1])
            return self._added(first, a, b, kwargs.get("beta", 1), kwargs.get("alpha", 1))
        second = get(args, kwargs, 1, _SECOND_NAMES[name])
        if name == "inner":
            return self._contracted(first, second, [-1], [-1])
        return self._matmul(second, first) if name == "__rmatmul__" else self._matmul(first, second)

    def _is_layer(self, a: Any, b: Any) -> bool:
        if not (is_floating(a) and is_floating(b) and (self._is_weight(a) or self._is_weight(b))):
            return False
        if a.is_nested or b.is_nested or a.layout != torch.strided or b.layout != torch.strided:
            raise AmpError("fp8 cannot quantize a nested or sparse tensor. Put this layer in half_layers.")
        return bool(a.ndim and b.ndim)

    def _linear(self, x: Any, w: Any, bias: Any, attention: Attention | None) -> Any:
        if not self._is_layer(x, w) or w.ndim > 2:
            return None
        if attention is None or x.shape[-1] != w.shape[-1]:
            return self._contracted(x, w, [-1], [-1], bias)
        rows, width = self._operand(x).reshape(-1, attention.batch, x.shape[-1]), attention.width
        rows = rows.transpose(0, 1).reshape(-1, x.shape[-1])
        weights = self._operand(w).split(width)
        biases = [None] * len(weights) if bias is None else self._operand(bias).split(width)
        parts = [
            product.linear(rows, weights[i], biases[i], self._recipe, False) for i in range(len(weights))
        ]
        joined = torch.cat(parts, 1).view(attention.batch, -1, w.shape[0])
        return joined.transpose(0, 1).contiguous().view(*x.shape[:-1], w.shape[0])

    def _added(self, term: Any, a: Any, b: Any, beta: Any, alpha: Any) -> Any:
        if beta == 1 and alpha == 1 and b.ndim == 2:
            return self._contracted(a, b, [-1], [0], term)
        result = self._matmul(a, b)
        if result is None:
            return None
        return result * alpha + self._operand(term) * beta if beta else result * alpha

    def _matmul(self, a: Any, b: Any) -> Any:
        if not self._is_layer(a, b):
            return None
        if a.ndim > 2 and b.ndim > 2:  # A stack of matrices is a layer's only if it repeats one.
            stack = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            if self._is_weight(b) and _repeats(b):
                return self._pair(a.expand(*stack, -1, -1), b[(0,) * (b.ndim - 2)])
            if self._is_weight(a) and _repeats(a):
                return self._pair(a[(0,) * (a.ndim - 2)], b.expand(*stack, -1, -1))
            return None
        return self._pair(a, b)

    def _pair(self, a: torch.Tensor, b: torch.Tensor) -> Any:
        result = self._product(a, b, [-1], [max(b.ndim - 2, 0)], None)
        return result.movedim(0, -2).contiguous() if result is not None and a.ndim == 2 < b.ndim else result

    def _tensordot(self, a: Any, b: Any, dims: Any) -> Any:
        dims = dims.tolist() if isinstance(dims, torch.Tensor) else 2 if dims is None else dims
        if type(dims) in (list, tuple) and len(dims) == 2:
            return self._contracted(a, b, *[own if type(own) in (list, tuple) else [own] for own in dims])
        count = dims[0] if type(dims) in (list, tuple) else dims
        return self._contracted(a, b, list(range(-count, 0)), list(range(count)))

    def _einsum(self, equation: str, operands: Sequence[Any]) -> Any:
        if len(operands) != 2 or not self._is_layer(*operands):
            return None
        of_a, of_b, order = _contraction(equation, operands[0].ndim, operands[1].ndim)
        result = self._product(operands[0], operands[1], of_a, of_b, None)
        return None if result is None else result.permute(order)

    def _contracted(self, a: Any, b: Any, of_a: Axes, of_b: Axes, bias: Any = None) -> Any:
        return self._product(a, b, of_a, of_b, bias) if self._is_layer(a, b) else None

    def _product(self, a: torch.Tensor, b: torch.Tensor, of_a: Axes, of_b: Axes, bias: Any) -> Any:
        """`torch.tensordot`, plus a bias."""
        if not of_a or [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
            return None
        (x, rows), (w, columns) = _as_matrix(self._operand(a), of_a), _as_matrix(self._operand(b), of_b)
        bias = None if bias is None else self._operand(bias)
        is_usual = bias is not None and bias.ndim == 1 and list(bias.shape) == columns
        result = product.linear(x, w, bias if is_usual else None, self._recipe, False).view([*rows, *columns])
        return result if bias is None or is_usual else result + bias


def _repeats(stack: torch.Tensor) -> bool:
    axes = range(stack.ndim - 2)
    return all([stack.shape[i] == 1 or (stack.shape[i] > 1 and not stack.stride(i)) for i in axes])  # noqa: C419


def _as_matrix(x: torch.Tensor, summed: Axes) -> tuple[torch.Tensor, list[int]]:
    """Return `x` with the summed axes as its columns, and the sizes of the others."""
    summed = [axis % x.ndim for axis in summed]
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    sizes = [x.shape[axis] for axis in kept]
    return x.permute(kept + summed).reshape(math.prod(sizes), math.prod([x.shape[i] for i in summed])), sizes


@compiler.constant_while_tracing
def _contraction(equation: str, first: int, second: int) -> tuple[Axes, Axes, Axes]:
    """The summed axes of two operands with so many axes, and the order of the result's.

    All are empty if the equation is anything else, such as one with a batch axis in both.
    """
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2:
        return (), (), ()

    def labels(term: str, unnamed: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(place) for place in range(-unnamed, 0) if dots), *after]

    unnamed = [n - len(t.replace("...", "")) for t, n in zip(terms, (first, second), strict=True)]
    a, b = map(labels, terms, unnamed)
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    result, summed = labels(output, max(unnamed)), [label for label in a if label in b]
    kept = [label for label in a + b if label not in summed]
    if [len(a), len(b), len({*a}), len({*b})] != [first, second] * 2 or sorted(kept) != sorted(result):
        return (), (), ()
    return tuple(map(a.index, summed)), tuple(map(b.index, summed)), tuple(map(kept.index, result))
