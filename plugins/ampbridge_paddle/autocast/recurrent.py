"""Under `exact`, one call of a built-in recurrent layer or cell is one projection.

That holds by itself where Paddle has one operator for the layer. The rest it composes of products and sums.
"""

from collections.abc import Callable
from typing import Any

from paddle import nn

from ampbridge_paddle.autocast import regions
from ampbridge_paddle.autocast.arguments import Arguments, Keywords
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.model import identity
from ampbridge_paddle.private import primitives as p

_CELLS = frozenset(cls.forward for cls in (nn.SimpleRNNCell, nn.LSTMCell, nn.GRUCell))


def is_cell(layer: Any) -> bool:
    return isinstance(layer, nn.SimpleRNNCell | nn.LSTMCell | nn.GRUCell)


def is_composed(layer: Any) -> bool:
    """Return whether a layer is built in, with all its cells, and Paddle does not run it as one operator."""
    if isinstance(layer, nn.LSTM | nn.GRU | nn.SimpleRNN):
        return not layer.could_use_cudnn
    cells = layer.children() if isinstance(layer, nn.RNN | nn.BiRNN) else [layer]
    return all(type(cell).forward in _CELLS for cell in cells)


def as_projection(
    context: AutocastContext, layer: Any, run: Callable[..., Any], args: Arguments, kwargs: Keywords
) -> Any:
    """Round the layer's inputs, weights and results, and nothing in between. `run` calls it under autocast."""
    weights = {identity(p.local(weight)): weight for weight in layer.parameters()}
    weights, args, kwargs = p.map_floating(
        lambda t: context.round_operand(context.operand(t)), (weights, args, kwargs)
    )
    with context.within(region=regions.island(context.run_casting), substitutes=weights):
        result = run(*args, **kwargs)
    # A cell's output is its state too, and their gradients are summed before they are rounded.
    distinct = {id(tensor): tensor for tensor in p.floating_tensors(result)}
    rounded = {key: context.round_result(tensor) for key, tensor in distinct.items()}
    return p.map_floating(lambda tensor: rounded[id(tensor)], result)
