"""Viewing a matrix product or an einsum with a weight as the product of two matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ampbridge_tensorflow.autocast.operations import BATCHED_PRODUCTS
from ampbridge_tensorflow.autocast.products import sizes_of

_REST = "."
"""An equation's ellipsis. Its axes are labelled -1, -2 and so on, from the last."""
Labels = list[str | int]
Multiply = Callable[[tf.Tensor, tf.Tensor, tuple[int, int]], tf.Tensor]
"""Multiplies two matrices, summing over the given axis of each."""


def _terms(name: str, attributes: dict[str, Any]) -> list[str]:
    """Return the terms of the operation as an einsum: those of its operands, and then its result's."""
    if name == "Einsum":
        return (
            str(tf.compat.as_str(attributes["equation"])).replace("...", _REST).replace("->", ",").split(",")
        )
    rest = _REST * (name in BATCHED_PRODUCTS)
    left, right = (
        any(map(attributes.get, keys))
        for keys in (("transpose_a", "adjoint_a", "adj_x"), ("transpose_b", "adjoint_b", "adj_y"))
    )
    return [rest + ("ki" if left else "ik"), rest + ("jk" if right else "kj"), rest + "ij"]


def _labels(term: str, rest: Sequence[int]) -> Labels:
    return [label for letter in term for label in (rest if letter == _REST else [letter])]


def _rest_of(term: str, x: tf.Tensor) -> range:
    """Where the number of an operand's axes is not known while tracing, the ellipsis counts as one axis."""
    count = 1 if x.shape.rank is None else x.shape.rank - len(term) + 1
    return range(-count if _REST in term else 0, 0)


class Product(NamedTuple):
    """A product of two operands, by the labels of their axes."""

    terms: list[str]
    operands: list[Labels]
    result: Labels
    weight: int
    """Which operand is the weight."""
    idle: Labels
    """The weight's axes of size 1 that are only broadcast."""

    @classmethod
    def of(
        cls, name: str, operands: Sequence[tf.Tensor], attributes: dict[str, Any], weight: int
    ) -> "Product":
        """Describe one of TensorFlow's matrix products, whose operand number `weight` is the weight."""
        terms = _terms(name, attributes)
        rests = [_rest_of(term, x) for term, x in zip(terms, operands, strict=False)]
        *labels, result = map(_labels, terms, [*rests, max(rests, key=len)])
        sizes = operands[weight].shape if operands[weight].shape.rank else ()
        idle = [
            label
            for label, size in zip(labels[weight], sizes, strict=False)
            if size == 1 and label in result and label in labels[1 - weight]
        ]
        return cls(terms, labels, result, weight, idle)

    @property
    def _shared(self) -> Labels:
        own, other = self.operands[self.weight], self.operands[1 - self.weight]
        return [label for label in own if label in other and label not in self.idle]

    @property
    def sums_over_a_matrix(self) -> bool:
        """False for an elementwise or outer product, and for a weight that is a vector."""
        return len(self.operands[self.weight]) > 1 and any(label not in self.result for label in self._shared)

    @property
    def is_one_matrix(self) -> bool:
        """False for a stack of matrices that each have their own input, and for a diagonal."""
        is_plain = all(len(set(labels)) == len(labels) for labels in (*self.operands, self.result))
        return is_plain and not any(label in self.result for label in self._shared)

    def compute(self, operands: Sequence[tf.Tensor], multiply: Multiply) -> tf.Tensor:
        """Compute it as one call of `multiply`. Each operand's other axes are flattened in their own order."""
        summed, matrices, axes, rest = self._shared, [], [], None
        sizes: dict[str | int, Any] = {}
        for place, (x, labels) in enumerate(zip(operands, self.operands, strict=True)):
            if x.shape.rank is None:
                x, own = _with_known_rank(x, self.terms[place])
                rest = rest if own is None else own
            if place == self.weight and self.idle:
                x = tf.squeeze(x, [labels.index(label) for label in self.idle])
                labels = [label for label in labels if label not in self.idle]
            size_of = dict(zip(labels, sizes_of(x), strict=True))
            kept = [label for label in labels if label not in summed]
            axes.append(0 if kept and labels == summed + kept else 1)
            groups = (kept, summed) if axes[-1] else (summed, kept)
            x = _transposed(x, labels, groups[0] + groups[1])
            matrices.append(_reshaped(x, [math.prod(map(size_of.__getitem__, group)) for group in groups]))
            sizes |= {label: size_of[label] for label in kept}
        product = _reshaped(multiply(matrices[0], matrices[1], (axes[0], axes[1])), list(sizes.values()))
        if dropped := [axis for axis, label in enumerate(sizes) if label not in self.result]:
            product = tf.reduce_sum(product, dropped)
        product = _transposed(product, [label for label in sizes if label in self.result], self.result)
        if rest is None:
            return product
        shape, place = tf.shape(product), self.result.index(-1)
        return tf.reshape(product, tf.concat([shape[:place], rest, shape[place + 1 :]], 0))


def _with_known_rank(x: tf.Tensor, term: str) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Return an operand with its ellipsis as one axis, and the sizes that this axis stands for."""
    if _REST not in term:
        return tf.ensure_shape(x, [None] * len(term)), None
    before, after = map(len, term.split(_REST))
    first, rest, last = tf.split(tf.shape(x), [before, -1, after])
    flat = tf.reshape(x, tf.concat([first, tf.reduce_prod(rest, keepdims=True), last], 0))
    return tf.ensure_shape(flat, [None] * len(term)), rest


def _transposed(x: tf.Tensor, labels: Labels, wanted: Labels) -> tf.Tensor:
    return x if labels == wanted else tf.transpose(x, [labels.index(label) for label in wanted])


def _reshaped(x: tf.Tensor, sizes: list[Any]) -> tf.Tensor:
    is_same = all(isinstance(size, int) for size in sizes) and x.shape.as_list() == sizes
    return x if is_same else tf.reshape(x, sizes or tf.zeros(0, tf.int32))
