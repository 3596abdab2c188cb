"""A recurrent stack with seeded dropout. Paddle's operator draws its own masks, so it runs one level at a time."""

import functools
from collections.abc import Sequence
from typing import Any

from ampbridge.backend import Tensor
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.dropout import masks
from ampbridge_paddle.helpers import listed
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private import shapes, stock_dropout


def run(
    context: AutocastContext, source: masks.Source, layer: Any, x: Tensor, states: Any, lengths: Any
) -> Any:
    """Return what the layer does. For autocast it is still one operator, with no rounding between the levels."""
    operands = x, listed(states), *stock_dropout.stack_operands(layer), lengths
    out, _, last = context.call("rnn", functools.partial(_levels, source, layer), operands, {})
    return out, tuple(last) if len(last) > 1 else last[0]


def _levels(
    source: masks.Source,
    layer: Any,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    scratch: Any,
    lengths: Any,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the output, a tensor in place of the operator's scratch, and the final states."""
    depth, ways = layer.num_layers, layer.num_directions
    starts = [p.split(state, [ways] * depth) for state in states]
    matrices, biases = weights[: 2 * ways * depth], weights[2 * ways * depth :]
    x, ends = x if layer.time_major else shapes.transpose(x, (1, 0, 2)), []
    for level in range(depth):
        if level:
            x = masks.drop_between_levels(source, x, layer.dropout, time_first=True)
        own = slice(2 * ways * level, 2 * ways * (level + 1))
        start = [parts[level] for parts in starts]
        x, end = stock_dropout.run_level(layer, x, start, [*matrices[own], *biases[own]], lengths, scratch)
        ends.append(end)
    x = x if layer.time_major else shapes.transpose(x, (1, 0, 2))
    return x, x, [p.concat(parts) for parts in zip(*ends, strict=True)]
