"""Which gradients a call of `paddle.grad` needs.

It prunes the graph, and then fails if a PyLayer of several inputs returns a gradient that is no longer wanted.
Nothing tells the PyLayer which those are, so they are worked out here in the same way.
"""

import threading
from collections.abc import Sequence
from typing import Any

from paddle.base import core

from ampbridge.backend import Tensor
from ampbridge_paddle.scopes import overriding

ENTRY = core.eager, "run_partial_grad"
"""The function that `paddle.grad` ends in."""
ORIGINAL = getattr(*ENTRY)


class _Thread(threading.local):
    leads_to_input: dict[int, bool] | None = None
    """While `paddle.grad` runs, what is known so far of the graph's nodes, by their addresses."""


_thread = _Thread()


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return [node.node_ptr() for tensor in tensors if (node := tensor.grad_fn) is not None]


def noting_inputs(*arguments: Any) -> Any:
    """Stand in for `ENTRY`."""
    inputs, left_out = arguments[1], arguments[7]
    known = dict.fromkeys(_addresses(left_out), False) | dict.fromkeys(_addresses(inputs), True)
    with overriding(_thread, leads_to_input=known):
        return ORIGINAL(*arguments)


def is_needed(tensor: Tensor) -> bool:
    """Return whether the backward pass that is running wants the gradient of a tensor that has one."""
    known = _thread.leads_to_input
    if known is None:
        return True
    waiting = [first := tensor.grad_fn]
    while first is not None and waiting:
        node = waiting[-1]
        earlier = [] if node.node_ptr() in known else [n for n in node.next_functions if n is not None]
        if unknown := [n for n in earlier if n.node_ptr() not in known]:
            waiting += unknown
        else:
            known.setdefault(waiting.pop().node_ptr(), any(known[n.node_ptr()] for n in earlier))
    return first is not None and known[first.node_ptr()]
